"""The loop that all modes share: wait, pull, weigh the evidence."""

import math
from typing import Literal, NamedTuple

import numpy as np

from banditfleet_agent.covert import budgeted, paper, stopping
from banditfleet_agent.covert import open as open_mode
from banditfleet_agent.covert.divergence import overlaps, quadrature
from banditfleet_agent.covert.ledger import Ledger, advance
from banditfleet_agent.covert.settings import MODES, CovertSettings
from banditfleet_agent.covert.state import (
    Keys,
    Record,
    Task,
    all_seen,
    blank_record,
    keys_of,
    observe,
)
from banditfleet_core.arrays import Floats
from banditfleet_core.streams import uniform

NO_PULL = -1

_BUDGETED, _PAPER = MODES.index("budgeted"), MODES.index("paper")


def task_of(settings: CovertSettings) -> Task:
    level = paper.level if settings.mode == "paper" else stopping.level
    return Task(
        mode=MODES.index(settings.mode),
        eta=float(settings.eta),
        surprise=-math.log(settings.delta),
        level=level(len(settings.warden), settings.delta),
        max_steps=settings.max_steps,
        max_pulls=settings.max_pulls,
        overlap=overlaps(settings.warden),
        nodes=quadrature(settings.warden),
    )


def next_pull(task: Task, keys: Keys, record: Record, ledger: Ledger) -> tuple[Ledger, int]:
    """Algorithm 1, lines 2 to 11: the ledger after the next step that pulls, and that step's arm.

    The null steps before it are skipped in one draw. The arm is NO_PULL once a limit is reached.
    """
    pulls = ledger.pulls
    while ledger.steps < task.max_steps and pulls < task.max_pulls:
        if task.mode == _BUDGETED:
            alpha, cost = budgeted.propose(task, record, ledger)
        elif task.mode == _PAPER:
            alpha, cost = paper.propose(task, record, pulls, keys.ties), 0.0
        else:
            alpha, cost = open_mode.propose(record, pulls, keys.ties), 0.0
        ledger = advance(task, ledger, keys.waits, record.mix, alpha, cost)
        if ledger.pulls > pulls:
            return ledger, draw_arm(record.mix, uniform(keys.arms, pulls))
    return ledger, NO_PULL


def draw_arm(mix: Floats, draw: float) -> int:
    """Arms are drawn, never tracked: a warden can predict tracking, and the ledger assumes not."""
    chosen = NO_PULL
    for arm in range(len(mix)):
        if mix[arm] > 0 and draw >= 0:
            chosen = arm
            draw -= mix[arm]
    return chosen


def weigh(task: Task, record: Record, ledger: Ledger) -> tuple[float, float]:
    """Algorithm 1, line 1: the evidence for the leader, and the threshold that it must pass."""
    if not all_seen(record, ledger.pulls):
        return 0.0, task.level
    if task.mode == _PAPER:
        return paper.contest(task, record, ledger.steps)
    return stopping.closest_contest(task, record)


class Pull(NamedTuple):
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
        self._task, self._keys = task_of(settings), keys_of(settings.seed)
        self._record = blank_record(len(settings.warden))
        self.best_arm: int | None = None
        self.arm = NO_PULL
        self.ledger = Ledger(0, 0, self._task.eta, 0.0)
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
        return [int(count) for count in self._record.counts]

    def observe(self, reward: float) -> Pull:
        """Take the reward of `arm`, and move on to the next pull or to the outcome."""
        ledger, arm = self.ledger, self.arm
        observe(self._record, arm, reward)
        evidence, threshold = map(float, weigh(self._task, self._record, ledger))
        if evidence > threshold:
            self.best_arm, self.arm = int(np.argmax(self._record.means)), NO_PULL
        else:
            self._advance()
        spent = float(ledger.spent)
        return Pull(ledger.pulls, ledger.steps, arm, reward, evidence, threshold, spent)

    def _advance(self) -> None:
        self.ledger, self.arm = next_pull(self._task, self._keys, self._record, self.ledger)
