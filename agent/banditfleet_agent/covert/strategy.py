"""The loop that all modes share: wait, pull, weigh the evidence."""

import math
from typing import Literal, NamedTuple

import numpy as np

from banditfleet_agent.covert import modes, paper
from banditfleet_agent.covert.ledger import Ledger, advance, overlaps, quadrature
from banditfleet_agent.covert.state import (
    MODES,
    Constants,
    CovertSettings,
    Keys,
    Observations,
    all_seen,
    keys_of,
    no_observations,
    observe,
)
from banditfleet_core.arrays import Floats
from banditfleet_core.streams import uniform

NO_PULL = -1

_BUDGETED, _PAPER = MODES.index("budgeted"), MODES.index("paper")


def constants_of(settings: CovertSettings) -> Constants:
    level = paper.level if settings.mode == "paper" else modes.level
    return Constants(
        mode=MODES.index(settings.mode),
        eta=float(settings.eta),
        surprise=-math.log(settings.delta),
        level=level(len(settings.warden), settings.delta),
        max_steps=settings.max_steps,
        max_pulls=settings.max_pulls,
        overlap=overlaps(settings.warden),
        nodes=quadrature(settings.warden),
    )


def next_pull(
    constants: Constants, keys: Keys, seen: Observations, ledger: Ledger
) -> tuple[Ledger, int]:
    """Algorithm 1, lines 2 to 11: the ledger after the next step that pulls, and that step's arm.

    The null steps before it are skipped in one draw. The arm is NO_PULL once a limit is reached.
    """
    pulls = ledger.pulls
    while ledger.steps < constants.max_steps and pulls < constants.max_pulls:
        if constants.mode == _BUDGETED:
            alpha, cost = modes.propose_budgeted(constants, seen, ledger)
        elif constants.mode == _PAPER:
            alpha, cost = paper.propose(constants, seen, pulls, keys.ties), 0.0
        else:
            alpha, cost = modes.propose_open(seen, pulls, keys.ties), 0.0
        ledger = advance(constants, ledger, keys.waits, seen.mix, alpha, cost)
        if ledger.pulls > pulls:
            return ledger, draw_arm(seen.mix, uniform(keys.arms, pulls))
    return ledger, NO_PULL


def draw_arm(mix: Floats, draw: float) -> int:
    """Arms are drawn, never tracked: a warden can predict tracking, and the ledger assumes not."""
    chosen = NO_PULL
    for arm in range(len(mix)):
        if mix[arm] > 0 and draw >= 0:
            chosen = arm
            draw -= mix[arm]
    return chosen


def weigh(constants: Constants, seen: Observations, ledger: Ledger) -> tuple[float, float]:
    """Algorithm 1, line 1: the evidence for the leader, and the threshold that it must pass."""
    if not all_seen(seen, ledger.pulls):
        return 0.0, constants.level
    if constants.mode == _PAPER:
        return paper.contest(constants, seen, ledger.steps)
    return modes.closest_contest(constants, seen)


class PullRecord(NamedTuple):
    """One pull, and where it left the agent."""

    number: int  # counted from 1
    step: int
    arm: int
    reward: float
    evidence: float
    threshold: float
    spent: float


class Strategy:
    """The agent's decisions in one run. It does no I/O: pull `arm`, then call `observe`.

    The same settings and rewards give the same decisions, so a run resumes by replaying rewards.
    """

    def __init__(self, settings: CovertSettings) -> None:
        self._constants, self._keys = constants_of(settings), keys_of(settings.seed)
        self._seen = no_observations(len(settings.warden))
        self.best_arm: int | None = None
        self.arm = NO_PULL
        self.ledger = Ledger(0, 0, self._constants.eta, 0.0)
        """The account up to and including the step that pulls `arm`."""
        self._advance()

    @property
    def outcome(self) -> Literal["identified", "undecided"] | None:
        """None while there is an arm to pull."""
        if self.best_arm is not None:
            return "identified"
        return "undecided" if self.arm == NO_PULL else None

    @property
    def counts(self) -> list[int]:
        return [int(count) for count in self._seen.counts]

    def observe(self, reward: float) -> PullRecord:
        """Take the reward of `arm`, and move on to the next pull or to the outcome."""
        ledger, arm = self.ledger, self.arm
        observe(self._seen, arm, reward)
        evidence, threshold = map(float, weigh(self._constants, self._seen, ledger))
        if evidence > threshold:
            self.best_arm, self.arm = int(np.argmax(self._seen.means)), NO_PULL
        else:
            self._advance()
        spent = float(ledger.spent)
        return PullRecord(ledger.pulls, ledger.steps, arm, reward, evidence, threshold, spent)

    def _advance(self) -> None:
        self.ledger, self.arm = next_pull(self._constants, self._keys, self._seen, self.ledger)
