"""A plan and a run's state as flat arrays, which is all that compiled code can take."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditfleet_agent.evidence import Evidence
from banditfleet_agent.rules import algorithm2, charges, spans, trial, witnesses
from banditfleet_agent.selection import BLOCK
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.limits import MAX_ROUNDS
from banditfleet_core.streams import derive
from banditfleet_machines.emulated import BanditSettings, stream_keys
from banditfleet_machines.faults import Fault, resolve, timeline
from banditfleet_machines.rewards import Replay

Records = NDArray[Any]

NONE, CALIBRATED, PAPER = range(3)
_RULE_SETS = {"none": NONE, "calibrated": CALIBRATED, "paper": PAPER}

_STRETCH = np.dtype([("last", int), *Fault.__annotations__.items()], align=True)
_PHASE = np.dtype([("last", int), ("best", int), ("worst", int), ("replayed", bool)], align=True)
_MACHINE = np.dtype(
    [
        ("stretch", int),  # its current row of World.stretches,
        ("phase", int),  # of World.phases,
        ("tally", int),  # and of Fleet.pulled
        ("noise_key", int),
        ("reward_key", int),
        ("pulls", int),
        ("spent", int),
        ("convicted_at", int),
        ("excluded", bool),
    ],
    align=True,
)


class Setup(NamedTuple):
    terms: trial.Terms
    rules: int
    rounds: int
    check_every: int
    warm_up: int
    c1: float


class World(NamedTuple):
    """The ground truth, which every seed shares. Each row holds through its round `last`."""

    stretches: Records
    laws: Floats
    phases: Records
    means: Floats
    offsets: Ints
    values: Floats


class Fleet(NamedTuple):
    """The machines in one run, and the selection's working space."""

    machines: Records
    indices: Floats
    pulled: Ints
    active: Ints
    turns: Ints
    masks: Ints
    picks: Ints


class Court(NamedTuple):
    """What the rules know and keep in one run."""

    ledger: spans.Ledger
    panel: witnesses.Panel
    levels: Floats
    bench: trial.Bench
    docket: charges.Docket
    leaders: Ints
    former_leaders: Ints
    lines: Ints


class Tables:
    """One plan, laid out once for all its seeds."""

    def __init__(self, agent: AgentSettings, bandits: Sequence[BanditSettings]) -> None:
        self._agent = agent
        self._shape = len(bandits), len(agent.arms)
        self.tally_rows = [0, *accumulate(len(bandit.rewards.starts) for bandit in bandits)]
        self._machines = np.zeros(len(bandits), _MACHINE)
        self._machines["tally"] = self.tally_rows[:-1]
        self.world = World(*self._lay_out_noises(bandits), *self._lay_out_rewards(bandits))
        exclusion = agent.exclusion
        self.setup = Setup(
            trial.terms_of(agent),
            _RULE_SETS[exclusion.rules],
            agent.rounds,
            exclusion.check_every,
            algorithm2.warm_up(agent.rounds),
            float(exclusion.c1),
        )
        self._levels = spans.span_levels(agent) if self.setup.rules == CALIBRATED else np.zeros(1)

    def open_fleet(self, seed: int) -> Fleet:
        size, arms = self._shape
        machines = self._machines.copy()
        keys = [stream_keys(derive(seed, "machine", name)) for name in self._agent.machines]
        machines["noise_key"], machines["reward_key"] = zip(*keys, strict=True)
        pulled = np.zeros((self.tally_rows[-1], arms + 1), np.int64)
        active, turns, masks = np.zeros((3, size), np.int64)
        indices, picks = np.full(self._shape, np.inf), np.zeros(BLOCK, np.int64)
        return Fleet(machines, indices, pulled, active, turns, masks, picks)

    def open_court(self) -> Court:
        size, arms = self._shape
        ledger = spans.open_ledger(Evidence(size, arms), len(self._levels) - 1)
        bench, docket = trial.open_bench(size, arms), charges.open_docket(size)
        panel = witnesses.open_panel(self._agent)
        return Court(ledger, panel, self._levels, bench, docket, *np.zeros((3, size), np.int64))

    def _lay_out_noises(self, bandits: Sequence[BanditSettings]) -> tuple[Records, Floats]:
        stretches: list[tuple[float, ...]] = []
        laws = []
        first_rows: dict[object, int] = {}
        for bandit in bandits:
            if bandit.noises not in first_rows:
                first_rows[bandit.noises] = len(stretches)
                starts, noises = zip(*timeline(bandit.noises), strict=True)
                for last, noise in zip(_last_rounds(starts), noises, strict=True):
                    fault, law = resolve(noise, self._shape[1], self._agent.rounds)
                    stretches.append((last, *fault))
                    laws.append(law)
        self._machines["stretch"] = [first_rows[bandit.noises] for bandit in bandits]
        return np.array(stretches, _STRETCH), np.array(laws)

    def _lay_out_rewards(
        self, bandits: Sequence[BanditSettings]
    ) -> tuple[Records, Floats, Ints, Floats]:
        phases: list[tuple[int, int, int, bool]] = []
        means, offsets, values = [], [], [np.zeros(0)]
        first_rows: dict[int, int] = {}
        stored = 0
        for rewards in {id(bandit.rewards): bandit.rewards for bandit in bandits}.values():
            first_rows[id(rewards)] = len(phases)
            own_offsets = np.zeros(self._shape[1] + 1, np.int64)
            if isinstance(rewards, Replay):
                own_offsets = rewards.offsets + stored
                values.append(rewards.values)
                stored += len(rewards.values)
            for last, row in zip(_last_rounds(rewards.starts), rewards.means, strict=True):
                phases.append((last, row.argmax(), row.argmin(), isinstance(rewards, Replay)))
                means.append(row)
                offsets.append(own_offsets)
        self._machines["phase"] = [first_rows[id(bandit.rewards)] for bandit in bandits]
        return np.array(phases, _PHASE), np.array(means), np.array(offsets), np.concatenate(values)


def _last_rounds(starts: Sequence[int]) -> list[int]:
    return [*(start - 1 for start in starts[1:]), MAX_ROUNDS]
