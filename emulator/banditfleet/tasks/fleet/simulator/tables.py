"""A plan and one run of it, laid out as the arrays that the compiled kernel takes.

A *stretch* is a span of rounds in which a machine has one noise. A *phase* is one in which its arms
keep their means. A *stop* is a round after which the kernel has something to do besides a check.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditfleet.simulation.grid import curve_rounds
from banditfleet.tasks.fleet.ending import ending_after
from banditfleet.tasks.fleet.regret import DIGITS, as_digits, worth
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.summary import table_owners
from banditfleet_agent.comparison.state import State, new_state
from banditfleet_agent.evidence import new_evidence
from banditfleet_agent.exclusion import paper
from banditfleet_agent.roster import new_roster
from banditfleet_agent.selection import BLOCK
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.protocol import MAX_ROUNDS
from banditfleet_core.streams import derive, machine_seed
from banditfleet_core.usercode.calling import MAX_SETTINGS
from banditfleet_machines.emulated import BanditSettings, policy_key, stream_keys
from banditfleet_machines.noise import PARAM_TYPES, SETTING_KEYS, timeline
from banditfleet_machines.rewards import Gaussian, InOrder, Replay

Records = NDArray[Any]

NONE, CALIBRATED, PAPER = range(3)
"""The sets of rules."""
_RULE_SETS = {"none": NONE, "calibrated": CALIBRATED, "paper": PAPER}

BERNOULLI, GAUSSIAN, REPLAY, IN_ORDER = range(4)
"""The sources of rewards."""

DOWN, UP, READMIT, POINT, END = range(5)
"""What happens at a stop. At a `POINT`, the curves get a value."""

# Room for the numbers that a user's file is given: its settings, the built-in ones, and a few more.
_SETTINGS = "settings", float, (MAX_SETTINGS + len(PARAM_TYPES) + 8,)

_STRETCH = np.dtype(
    [("last", int), ("is_class", bool), *PARAM_TYPES.items(), _SETTINGS], align=True
)
_PHASE = np.dtype(
    [("last", int), ("best", int), ("worst", int), ("source", int), ("sd", float)], align=True
)
_STOP = np.dtype([("after", int), ("kind", int), ("number", int)])  # a machine's, or a point's
_POINT = np.dtype([("earned", int, (DIGITS,)), ("caught", int)])
_PROGRESS = np.dtype(
    [
        ("stop", int),  # the number of the next one
        ("earned", int, (DIGITS,)),  # what the pulls in RunState.pulled are worth
        ("second_chances", int),
    ]
)
_MACHINE = np.dtype(
    [
        ("stretch", int),  # its current row of World.stretches
        ("phase", int),  # its current row of World.phases
        ("noise_key", int),
        ("reward_key", int),
        ("pulls", int),
        ("spent", int),  # the pulls that its current noise has changed
        ("last_reward", float),  # NaN before the first
        ("policy_key", int),
        ("chooser", int),  # the number of the user's file that picks its commands, or 0
        ("updates", bool),  # whether that file has `update`
        ("memory", int),  # the length of that file's memory
        ("class_command", int),  # these three are addresses for `call_back`, or 0
        ("class_pull", int),
        ("class_update", int),
        _SETTINGS,
        ("tally", int),  # its current row of RunState.pulled
        ("honest_through", int),
        ("excluded_at", int),  # 0 while it is not excluded
        ("down", bool),
    ],
    align=True,
)


class Setup(NamedTuple):
    """The agent's settings and the scheduled faults, which all seeds share."""

    rules: int
    rounds: int
    check_every: int
    readmit_after: int
    telemetry: bool
    paper: paper.PaperTerms
    stops: Records
    worth: NDArray[np.int32]  # `as_digits`, what a pull earns in each cell of RunState.pulled
    checks: int = 0  # the address of the calibrated rules' kernel


class World(NamedTuple):
    """The machines' noises and arms, which all seeds share.

    A stretch or a phase holds through its round `last`, and then the next row takes over.
    """

    stretches: Records
    tables: Floats  # by stretch: `pull.table`
    phases: Records
    means: Floats  # by phase and arm. A Gaussian arm's is the mean before clamping.
    offsets: Ints  # by phase and arm: where its rewards begin in `values`
    values: Floats  # the rewards of all traces
    rounds: int


class RunState(NamedTuple):
    """All that changes in one run, apart from the rules' own state."""

    machines: Records
    indices: Floats  # by machine and command: the policy's index
    memory: Floats  # by machine: `turn.memory`
    pulled: Ints  # by row and arm: how often it was really pulled. The last column is for no arm.
    recent: Ints  # by machine and arm: the pulls that are not yet in `pulled`
    progress: Records  # it has one element
    points: Records  # of the curves
    playing: Ints  # room to list the machines that are not excluded
    pool: Ints  # room to list the machines that can be selected
    key: int  # of the selection's random stream
    masks: Ints  # by block of rounds and place in the pool: a bit for each round it is selected in
    picks: Ints  # room for `selection.draw`
    leaders: Ints  # these three are for Algorithm 2
    former_leaders: Ints
    lines: Ints


class Tables:
    """One plan, laid out once for all its seeds."""

    def __init__(self, plan: FleetPlan) -> None:
        self._agent = agent = plan.agent
        bandits = [machine.bandit for machine in plan.machines.values() if machine.bandit]
        self._shape = len(bandits), len(agent.arms)
        of_means, of_faults = _changes(bandits)
        self.curve_rounds = curve_rounds(agent.rounds, [of_means, of_faults])
        self.ending_after = ending_after(agent.rounds, of_means)
        # `pulled` has a row for each phase. Machines with the same arms share their owner's rows.
        owners = table_owners(bandits)
        rows = (len(each.rewards.starts) * (owners[m] == m) for m, each in enumerate(bandits))
        self.tally_rows = [0, *accumulate(rows)]
        self.machines = np.zeros(len(bandits), _MACHINE)  # as each run starts
        self.machines["tally"] = [self.tally_rows[owner] for owner in owners]
        turns = (machine.turns_after for machine in plan.machines.values())
        self.machines["honest_through"] = [MAX_ROUNDS if at is None else at for at in turns]
        self.machines["last_reward"] = np.nan
        noises = _lay_out_noises(bandits, self._shape[1], agent.rounds, self.machines)
        rewards = _lay_out_rewards(bandits, self._shape[1], self.machines)
        self.world = World(*noises, *rewards, agent.rounds)
        exclusion = agent.exclusion
        means = np.vstack([bandits[owner].rewards.means for owner in dict.fromkeys(owners)])
        self.setup = Setup(
            CALIBRATED if exclusion.compares else _RULE_SETS[exclusion.rules],
            agent.rounds,
            exclusion.check_every,
            exclusion.readmit_after or 0,
            agent.telemetry,
            paper.terms_of(agent),
            _stops(plan, self.curve_rounds),
            as_digits(worth(means)),
        )

    def run_state(self, seed: int) -> RunState:
        size, arms = self._shape
        machines = self.machines.copy()
        keys = [stream_keys(machine_seed(seed, name)) for name in self._agent.machines]
        machines["noise_key"], machines["reward_key"] = zip(*keys, strict=True)
        for machine in machines["chooser"].nonzero()[0]:
            machines[machine]["policy_key"] = policy_key(
                machine_seed(seed, self._agent.machines[machine])
            )
        playing, pool, leaders, former_leaders, lines = np.zeros((5, size), np.int64)
        return RunState(
            machines=machines,
            indices=np.full(self._shape, np.inf),
            memory=np.zeros((size, machines["memory"].max())),
            pulled=np.zeros(self.setup.worth.shape[:2], np.int64),
            recent=np.zeros((size, arms + 1), np.int64),
            progress=np.zeros(1, _PROGRESS),
            points=np.zeros(len(self.curve_rounds), _POINT),
            playing=playing,
            pool=pool,
            key=derive(seed, "selection"),
            masks=np.zeros((self.setup.check_every // BLOCK + 1, size), np.int64),
            picks=np.zeros(BLOCK, np.int64),
            leaders=leaders,
            former_leaders=former_leaders,
            lines=lines,
        )

    def agent_state(self, seed: int) -> State:
        agent = replace(self._agent, seed=seed)
        return new_state(agent, new_evidence(agent), new_roster(self._shape[0]))


def _changes(bandits: Sequence[BanditSettings]) -> list[set[int]]:
    """The rounds after which some arm's mean changes, and those after which some fault does."""
    of_means = {
        each.starts[phase + 1] - 1
        for each in {id(bandit.rewards): bandit.rewards for bandit in bandits}.values()
        for phase in np.flatnonzero(np.diff(each.means, axis=0).any(axis=1)).tolist()
    }
    of_faults = {
        first - 1
        for noises in {bandit.noises for bandit in bandits}
        for (_, before), (first, after) in pairwise(timeline(noises))
        if before.faulty or after.faulty
    }
    return [of_means, of_faults]


def _stops(plan: FleetPlan, points: list[int]) -> Records:
    """All stops in order. A round's point comes before its faults, which affect later rounds."""
    numbers = {id: machine for machine, id in enumerate(plan.machine_ids)}
    stops = [(round, POINT, point) for point, round in enumerate(points)]
    stops += (
        (fault.at, DOWN if fault.verb.undone_by else UP, numbers[fault.target])
        for fault in plan.fleet_faults
        if fault.starts_or_ends_outage
    )
    stops += ((at, READMIT, numbers[id]) for at, id in plan.agent.readmissions)
    return np.array([*sorted(stops, key=lambda stop: stop[0]), (MAX_ROUNDS + 1, END, 0)], _STOP)


def _lay_out_noises(
    bandits: Sequence[BanditSettings], arms: int, rounds: int, machines: Records
) -> tuple[Records, Floats]:
    """The stretches and their tables. It also puts each of `machines` at its first stretch."""
    stretches: list[tuple[float, ...]] = []
    tables = []
    first_rows: dict[object, int] = {}
    for bandit in bandits:
        if bandit.noises not in first_rows:
            first_rows[bandit.noises] = len(stretches)
            starts, noises = zip(*timeline(bandit.noises), strict=True)
            for first, last, noise in zip(starts, _last_rounds(starts), noises, strict=True):
                params, table = noise.resolve(first, arms, rounds)
                numbers = (
                    0 if noise.is_file and key in SETTING_KEYS else getattr(params, key)
                    for key in PARAM_TYPES
                )
                stretches.append((last, noise.is_class, *numbers, 0))
                tables.append(table)
    machines["stretch"] = [first_rows[bandit.noises] for bandit in bandits]
    return np.array(stretches, _STRETCH), np.array(tables)


def _lay_out_rewards(
    bandits: Sequence[BanditSettings], arms: int, machines: Records
) -> tuple[Records, Floats, Ints, Floats]:
    """The phases, means, offsets and values. It also puts each of `machines` at its first phase."""
    phases: list[tuple[int, int, int, int, float]] = []
    means, offsets, values = [], [], [np.zeros(0)]
    first_rows: dict[int, int] = {}
    stored = 0
    for rewards in {id(bandit.rewards): bandit.rewards for bandit in bandits}.values():
        first_rows[id(rewards)] = len(phases)
        own_offsets = np.zeros(arms + 1, np.int64)
        source, sd = BERNOULLI, 0.0
        means.append(rewards.centres if isinstance(rewards, Gaussian) else rewards.means)
        if isinstance(rewards, Gaussian):
            source, sd = GAUSSIAN, rewards.sd
        elif isinstance(rewards, Replay):
            source = REPLAY
            own_offsets = rewards.offsets + stored
            values.append(rewards.values)
            stored += len(rewards.values)
        elif isinstance(rewards, InOrder):
            source = IN_ORDER
            own_offsets = np.arange(arms + 1) * len(rewards.steps) + stored
            values.append(rewards.steps.T.ravel())
            stored += rewards.steps.size
        for last, row in zip(_last_rounds(rewards.starts), rewards.means, strict=True):
            phases.append((last, row.argmax(), row.argmin(), source, sd))
            offsets.append(own_offsets)
    machines["phase"] = [first_rows[id(bandit.rewards)] for bandit in bandits]
    return np.array(phases, _PHASE), np.vstack(means), np.array(offsets), np.concatenate(values)


def _last_rounds(starts: Sequence[int]) -> list[int]:
    return [*(start - 1 for start in starts[1:]), MAX_ROUNDS]
