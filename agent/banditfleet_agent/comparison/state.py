"""All that the calibrated rules know and keep, as arrays that compiled code can take.

A machine is compared with its *peers*, each of which has a *seat*. In a small fleet, machine m has
seat m. In a large one, a *panel* of machines drawn at random fills a fixed number of seats.
A machine's *leader* is the command that has earned it most of late.
"""

import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditfleet_agent.comparison.pairs import Pairing, new_pairing
from banditfleet_agent.comparison.scores import Bets, new_bets, new_scores
from banditfleet_agent.evidence import Evidence
from banditfleet_agent.roster import Roster
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.arrays import Flags, Floats, Ints
from banditfleet_core.policies import POLICY_NUMBERS
from banditfleet_core.registry import UserSteps
from banditfleet_core.streams import bits, derive

MOST_WITHOUT_A_PANEL = 64
PANEL_SEATS = 32

DECAY = 0.75  # of E and C, at each check

OWN_POLICY = -1  # a user's policy that has no index
UNJUDGED = -2  # a user's index that `wasteful` cannot use: not monotone, or in a stored record
NO_RULE = NOBODY = -1
NOTHING, EVERYTHING = -2, -1  # in place of the command that a second chance cleared

_MACHINE = np.dtype(
    [
        ("rule", int),  # the number of the rule that convicted it
        ("policy", int),  # the number of its policy's index
        ("exploration", float),
        ("kin", int),  # equal for machines that run the same policy with the same settings
        ("leader", int),
        ("cleared", int),  # the command that the last check cleared, or NOTHING or EVERYTHING
        ("cleared_at", int),  # the last round in which its whole record was cleared
        ("strayed", int),  # the checks in a row at which its leader was not the fleet's
        ("reminders", int),  # how often straying has made it try the fleet's leader again
        # These three are for `stubborn`, under a user's policy with no index.
        ("repeated", int),  # the only command that it has given since it first lagged
        ("repeated_since", int),  # the round in which it first lagged
        ("repeats", int),  # how often it has lagged again, or -1 once it gives another command
        ("probation", int),  # the checks that are left before it serves as a peer again
        # These are for `trials`.
        ("incumbent", int),
        ("lead", float),  # D: the challenger's rewards less the incumbent's
        ("squares", float),  # Q: the squares of those differences
        ("replaced", int),  # the incumbent that lost its place at the last check, or NOTHING
        ("won_at", int),  # the round of its last win, while that can still be undone, or 0
        ("loser", int),  # the incumbent that lost then
        ("losers_mean", float),  # and what that had lately earned for each attempt
        ("false_wins", int),
        ("sits_out", int),  # the trials that it must yet sit out for those
        # And these for `frozen`.
        ("last_reward", float),
        ("missing_changes", float),  # how often it should have changed, since it last did
        ("frozen_in", int),  # the last check, as its round, in which it was frozen above 0
    ]
)
_TRIAL = np.dtype(
    [
        ("begun", int),  # the number of trials so far
        ("challenger", int),
        ("checks", int),  # since the last trial began, or the run
        ("slots", int),
        ("forced_until", int),  # the last forced round of this check, or 0 if nobody is forced
    ]
)
_HABIT = np.dtype(
    [
        ("last", float),  # reward
        ("attempts", int),  # the first ones in their slots that gave a reward
        ("changes", int),
        # These two are as of the last check, and 0 if there were too few changes to tell.
        ("rate", float),  # the changes for each attempt
        ("mean", float),
    ]
)
_FROM_SETTINGS = "policy", "exploration", "kin"
_QUORUM = np.dtype(
    [
        ("machines", int),  # the length of State.judged
        ("majority", int),  # v
        ("outvoted", int),  # the peers that must be against a machine for this rule to hold
        ("trailing", int),  # the same for this rule
    ]
)


class Terms(NamedTuple):
    """The settings that the rules need."""

    h: int
    built_in: bool  # False if only the user's own rules judge, and there are no second chances
    honest: int
    same_arms: bool
    drift: bool
    trials: bool
    trials_after: int  # see `AgentSettings`
    period: int  # the rounds between two checks
    panel_quorum: int  # q, or 0 in a fleet so small that every machine is a peer
    key: int  # of the random stream of U. No machine can derive it from its own seed.


class State(NamedTuple):
    """What a rule's `holds` is given. A user's may read all but the names in `NOT_FOR_RULES`."""

    terms: Terms
    evidence: Evidence
    roster: Roster
    pairing: Pairing
    bets: Bets
    machines: NDArray[np.void]
    earnings: Floats  # E, by machine and command: recent rewards, which decide the leader
    first_given: Ints  # by machine and command: the round of the first check that saw it given
    followers: Ints  # by command: the machines whose leader it is
    judged: Ints  # lists the machines that are neither excluded nor suspect
    quorum: NDArray[np.void]  # it has one element
    peers: Ints  # the machine in each seat
    waiting: Flags  # by machine: it has not had a seat yet
    draw: Ints  # the order in which machines get seats
    scores: NDArray[np.void]  # by machine, kind and seat. `peers.py` numbers the kinds.
    raised: NDArray[np.uint8]  # by machine and seat: a bit for each kind that may have reached Θ
    pooled: Flags  # by seat: whether the `all` scores have had their deposit in this check
    extra_rules: Ints  # the numbers of the users' rules
    paired_at: NDArray[np.int32]  # by machine and seat: the last check with a pair, as its round
    trial: NDArray[np.void]  # it has one element
    # The next two are by machine and command, and have no commands without drift.
    usage: Floats  # C: recent attempts, which decide the incumbent
    habits: NDArray[np.void]  # how its rewards have varied
    # One number: the slots with rewards that differ, since enough peers for a verdict are frozen.
    unheard_dissent: Ints
    queues: Ints  # these two are scratch space for `trials`
    next_in_queue: Ints
    nearness: Floats  # by machine: what `measure_nearness` last found


NOT_FOR_RULES = {
    "log": "evidence.log",  # its order follows the batches, and the simulator leaves out rounds
    "nearness": "nearness",  # it is measured whenever the live view asks
    "extra_rules": "extra_rules",  # addresses in this process
    # Scratch space, which holds places in the log and what the live view left there.
    "pairing": "pairing",
    "queues": "queues",
    "next_in_queue": "next_in_queue",
}
"""The fields that one scenario and seed do not fix, each with its path from the `State`."""


def new_state(settings: AgentSettings, evidence: Evidence, roster: Roster) -> State:
    exclusion, (size, arms) = settings.exclusion, evidence.counts.shape
    panel = size > MOST_WITHOUT_A_PANEL
    seats = PANEL_SEATS if panel else size
    most = max(size, settings.most_machines)  # see `changes`
    # δ is split into so many equal shares, since each pair of machines may err.
    shares = 4 * PANEL_SEATS * most if most > MOST_WITHOUT_A_PANEL else most * max(most - 1, 1)
    threshold = shares / exclusion.delta
    draw, quorum = _draw_panel(settings) if panel else (np.arange(size, dtype=np.int64), 0)
    terms = Terms(
        h=settings.h,
        built_in=exclusion.rules == "calibrated",
        honest=exclusion.honest,
        same_arms=exclusion.same_arms,
        drift=exclusion.allow_drift,
        trials=exclusion.trials,
        trials_after=settings.trials_after,
        period=settings.period,
        panel_quorum=quorum,
        key=derive(settings.seed, "pairing"),
    )
    kinds = (3 if panel else 2) * (arms + 1) if exclusion.compares else 0
    machines = np.zeros(size, _MACHINE)
    machines["rule"], machines["cleared"], machines["repeats"] = NO_RULE, NOTHING, -1
    machines["replaced"] = NOTHING
    _note_policies(settings, machines)
    extra_rules = [steps.number for steps in user_rules(settings)]
    bets = new_bets(threshold, float(exclusion.tolerance))
    return State(
        terms=terms,
        evidence=evidence,
        roster=roster,
        pairing=new_pairing(size, arms, len(evidence.log.rewards), drift=terms.drift),
        bets=bets,
        machines=machines,
        earnings=np.zeros((size, arms)),
        first_given=np.zeros((size, arms), np.int64),
        followers=np.zeros(arms, np.int64),
        judged=np.zeros(size, np.int64),
        quorum=np.zeros(1, _QUORUM),
        peers=draw[:seats].copy(),
        waiting=np.isin(np.arange(size), draw[seats:]),
        draw=draw,
        scores=new_scores((size, kinds, seats), bets),
        raised=np.zeros((size, seats), np.uint8),
        pooled=np.zeros(seats, np.bool_),
        extra_rules=np.array(extra_rules, np.int64),
        paired_at=np.zeros((size, seats), np.int32),
        trial=np.zeros(1, _TRIAL),
        usage=np.zeros(evidence.forced_sums.shape),
        habits=np.zeros(evidence.forced_sums.shape, _HABIT),
        unheard_dissent=np.zeros(1, np.int64),
        queues=np.zeros((2, size), np.int64),
        next_in_queue=np.zeros(len(evidence.log.rewards) if terms.trials else 0, np.int64),
        nearness=np.ones(size),
    )


def _draw_panel(settings: AgentSettings) -> tuple[Ints, int]:
    """The order in which machines get seats, and q. Devices added since the draw come last."""
    (number, drawn, honest), delta = settings.draw, settings.exclusion.delta
    key = derive(settings.seed, f"panel {number}" if number else "panel")
    ranks = {id: (0, bits(key, machine)) for machine, id in enumerate(drawn)}
    ids = settings.machines
    order = sorted(range(len(ids)), key=lambda machine: ranks.get(ids[machine], (1, machine)))
    chance = delta / (50 * number * (number + 1) if number else 4)  # see `changes`
    return np.array(order, np.int64), panel_quorum(len(drawn), honest, chance)


def learnt_by_machine(state: State) -> dict[str, NDArray[Any]]:
    """What the checks have found out about each machine alone."""
    names = (name for name in _MACHINE.names or () if name not in _FROM_SETTINGS)
    own = {name: state.machines[name] for name in names}
    by_command = "earnings", "first_given", "usage", "habits"
    return own | {name: getattr(state, name) for name in by_command}


def learnt(state: State) -> dict[str, NDArray[Any]]:
    """All that one check leaves to the next. The rest is settings and scratch space."""
    others = "peers", "waiting", "scores", "raised", "paired_at", "trial", "unheard_dissent"
    return learnt_by_machine(state) | {name: getattr(state, name) for name in others}


def _note_policies(settings: AgentSettings, machines: NDArray[np.void]) -> None:
    machines["policy"] = POLICY_NUMBERS.get(settings.policy.name, OWN_POLICY)
    machines["exploration"] = settings.policy.exploration
    kinds: dict[int, int] = {}
    for row, name in zip(machines, settings.machines, strict=True) if settings.policies else ():
        if policy := settings.policies.get(name):
            number, exploration = (
                POLICY_NUMBERS.get(policy.in_hello.name, OWN_POLICY),
                policy.in_hello.exploration,
            )
            if (own := policy.own) and own.has_index:
                number = UNJUDGED
                if settings.recorded is None and own.loaded.monotone:
                    number, exploration = own.loaded.steps.number, own.loaded.params.exploration
            row["policy"], row["exploration"] = number, exploration
            row["kin"] = kinds.setdefault(id(policy), len(kinds) + 1)


def user_rules(settings: AgentSettings) -> list[UserSteps]:
    """Load the users' rules. There are none while a record is only being read."""
    names = settings.exclusion.extra_rules if settings.recorded is None else ()
    return [settings.modules.load_file(name, _rule_steps) for name in names]


def _rule_steps(name: str, module: ModuleType) -> UserSteps:
    own_holds = module.holds

    def holds(state: State, machine: int) -> bool:
        return bool(own_holds(state, machine))

    return UserSteps(name, module, {"holds": holds})


def panel_quorum(machines: int, honest: int, chance: float) -> int:
    """q: the faulty machines draw this many seats or more with a probability of `chance` at most.

    It is the least such number. All but `honest` of the machines are taken to be faulty.
    """
    panels, reaching = math.comb(machines, PANEL_SEATS), 0
    for seats in range(PANEL_SEATS, -1, -1):
        reaching += math.comb(machines - honest, seats) * math.comb(honest, PANEL_SEATS - seats)
        if reaching / panels > chance:
            break
    return seats + 1
