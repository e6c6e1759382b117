"""A plan and one run of it, laid out as the arrays that the kernel takes."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from banditfleet.simulation.grid import curve_rounds
from banditfleet.tasks.fleet.regret import worth
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.simulator.pulling import STATE, Records, lay_out
from banditfleet.tasks.fleet.summary import table_owners
from banditfleet_agent.comparison.state import State, new_state
from banditfleet_agent.evidence import new_evidence
from banditfleet_agent.exclusion import paper
from banditfleet_agent.roster import new_roster
from banditfleet_agent.selection import BLOCK
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.protocol import MAX_ROUNDS
from banditfleet_core.streams import derive, machine_seed
from banditfleet_machines.emulated import policy_key, stream_keys

NONE, CALIBRATED, PAPER = range(3)
_RULE_SETS = {"none": NONE, "calibrated": CALIBRATED, "paper": PAPER}

DOWN, UP, READMIT, POINT, END = range(5)
"""What happens at a stop. A `POINT` is one of the curves'."""

_STOP = np.dtype([("after", int), ("kind", int), ("number", int)])  # of the machine, or the point
_POINT = np.dtype([("earned", float), ("caught", int)])
_PROGRESS = np.dtype([("stop", int), ("earned", float), ("second_chances", int)])
_MACHINE = np.dtype(
    [
        *STATE,
        ("tally", int),  # its current row of RunState.pulled
        ("honest_through", int),
        ("excluded_at", int),  # 0 while it is not excluded
        ("down", bool),
    ],
    align=True,
)


class Setup(NamedTuple):
    rules: int
    rounds: int
    check_every: int
    readmit_after: int
    paper: paper.PaperTerms
    stops: Records
    worth: Floats  # of each cell of RunState.pulled


class RunState(NamedTuple):
    """The machines in one run, and the selection's working space."""

    machines: Records
    indices: Floats
    memory: Floats  # by machine, for a user's policy
    pulled: Ints
    recent: Ints  # by machine: the pulls that are not yet in `pulled`
    progress: Records  # one element: the next stop, and what `pulled` is worth
    points: Records
    playing: Ints
    pool: Ints
    key: int
    masks: Ints  # by block of rounds and place in the pool
    picks: Ints
    leaders: Ints  # these three are Algorithm 2's
    former_leaders: Ints
    lines: Ints


class Tables:
    """One plan, laid out once for all its seeds."""

    def __init__(self, plan: FleetPlan) -> None:
        self._agent = agent = plan.agent
        bandits = [machine.bandit for machine in plan.machines.values() if machine.bandit]
        self._shape = len(bandits), len(agent.arms)
        self.curve_rounds = curve_rounds(agent.rounds)
        owners = table_owners(bandits)
        rows = (len(each.rewards.starts) * (owners[m] == m) for m, each in enumerate(bandits))
        self.tally_rows = [0, *accumulate(rows)]
        self._machines = np.zeros(len(bandits), _MACHINE)
        self._machines["tally"] = [self.tally_rows[owner] for owner in owners]
        turns = (machine.turns_after for machine in plan.machines.values())
        self._machines["honest_through"] = [MAX_ROUNDS if at is None else at for at in turns]
        self.world = lay_out(bandits, agent.rounds, self._machines)
        if any(bandit.has_files for bandit in bandits):
            from banditfleet.tasks.fleet.simulator.linking import link_files  # it loads Numba

            link_files(bandits, agent.rounds, self.world, self._machines)
        exclusion = agent.exclusion
        self.setup = Setup(
            _RULE_SETS[exclusion.rules],
            agent.rounds,
            exclusion.check_every,
            exclusion.readmit_after or 0,
            paper.terms_of(agent),
            _stops(plan, self.curve_rounds),
            worth(np.vstack([bandits[owner].rewards.means for owner in dict.fromkeys(owners)])),
        )

    def run_state(self, seed: int) -> RunState:
        size, arms = self._shape
        machines = self._machines.copy()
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
            pulled=np.zeros(self.setup.worth.shape, np.int64),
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


def _stops(plan: FleetPlan, points: list[int]) -> Records:
    """In order. A round's point comes before its faults, which act on the rounds that follow."""
    numbers = {id: machine for machine, id in enumerate(plan.machine_ids)}
    stops = [(round, POINT, point) for point, round in enumerate(points)]
    stops += (
        (fault.at, DOWN if fault.verb.undone_by else UP, numbers[fault.target])
        for fault in plan.faults
        if fault.is_machine_outage
    )
    stops += ((at, READMIT, numbers[id]) for at, id in plan.agent.readmissions)
    return np.array([*sorted(stops, key=lambda stop: stop[0]), (MAX_ROUNDS + 1, END, 0)], _STOP)
