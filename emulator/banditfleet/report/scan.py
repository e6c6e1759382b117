"""One pass over a fleet's pulls. What it keeps does not grow with the rounds."""

from collections.abc import Iterable, Sequence

import numpy as np

from banditfleet.record.pulls import UNKNOWN, Pulls
from banditfleet.scenario import FleetPlan
from banditfleet.scoring import ideal_means, worth
from banditfleet_core.arrays import Flags, Floats, Ints


class Bins:
    """Sums over stretches of rounds. Bin i has those after `edges[i]`, up to `edges[i + 1]`."""

    def __init__(self, after: int, last: int, count: int) -> None:
        self.edges: Ints = np.unique(np.linspace(after, last, count + 1).round().astype(np.int64))
        self.totals: Floats = np.zeros(len(self.edges) - 1)
        self.counts: Floats = np.zeros(len(self.edges) - 1)

    def add(self, rounds: Ints, values: Floats | Flags) -> None:
        """`rounds` lie within the bins."""
        bins = np.searchsorted(self.edges, rounds) - 1
        self.totals += np.bincount(bins, values, len(self.totals))
        self.counts += np.bincount(bins, minlength=len(self.totals))

    @property
    def middles(self) -> list[float]:
        return list((self.edges[:-1] + 1 + self.edges[1:]) / 2)

    @property
    def means(self) -> list[float]:
        """NaN where a bin is empty."""
        return list(self.totals / np.where(self.counts > 0, self.counts, np.nan))


class Comparison:
    """One machine beside all the others, over time."""

    def __init__(
        self, machine: int, after: int, last: int, bins: int, command: int | None, *, share: bool
    ) -> None:
        """It follows the reward of `command` or of all, or with `share` how often it is given."""
        self.own, self.others = Bins(after, last, bins), Bins(after, last, bins)
        self._machine, self._command, self._share = machine, command, share

    def add(self, pulls: Pulls) -> None:
        start, end = np.searchsorted(pulls.round, self.own.edges[[0, -1]], "right")
        round, machine, arm, reward, _ = (column[start:end] for column in pulls)
        values = arm == self._command if self._share else reward
        wanted = (arm == self._command) | self._share | (self._command is None)
        own = machine == self._machine
        for bins, rows in (self.own, wanted & own), (self.others, wanted & ~own):
            bins.add(round[rows], values[rows])


class Scan:
    def __init__(self, plan: FleetPlan, rounds: int, *, has_truth: bool) -> None:
        shape = len(plan.machines), len(plan.agent.arms)
        self.counts: Ints = np.zeros(shape, dtype=np.int64)
        self.sums: Floats = np.zeros(shape)
        self.rewards = Bins(0, rounds, 100)
        self._earned = Bins(0, rounds, 600)
        self._truth = _Truth(plan) if has_truth else None

    def read(self, pieces: Iterable[Pulls], comparisons: Sequence[Comparison]) -> None:
        for piece in pieces:
            made = ~np.isnan(piece.reward)
            pulls = Pulls._make(column[made] for column in piece)
            np.add.at(self.counts, (pulls.machine, pulls.arm), 1)
            np.add.at(self.sums, (pulls.machine, pulls.arm), pulls.reward)
            self.rewards.add(pulls.round, pulls.reward)
            if self._truth:
                self._earned.add(pulls.round, self._truth.worth(pulls))
            for comparison in comparisons:
                comparison.add(pulls)

    def regret(self) -> tuple[list[float], list[float]]:
        """Some rounds, and the regret up to each."""
        assert self._truth
        rounds = self._earned.edges
        regret = self._truth.ideal(rounds) - np.cumsum([0, *self._earned.totals])
        return rounds.tolist(), regret.tolist()


class _Truth:
    """The terms of `scoring`'s regret, pull by pull."""

    def __init__(self, plan: FleetPlan) -> None:
        sources = [machine.bandit.rewards for machine in plan.machines.values() if machine.bandit]
        distinct = {id(source.means): source.means for source in sources}
        places = {key: place for place, key in enumerate(distinct)}
        self._table_of = np.array([places[id(source.means)] for source in sources])
        self._tables = np.array([worth(means) for means in distinct.values()])
        self._starts = np.array(sources[0].starts)
        self._ideal = plan.agent.h * ideal_means(plan)

    def worth(self, pulls: Pulls) -> Floats:
        assert UNKNOWN not in pulls.pulled
        phases = np.searchsorted(self._starts, pulls.round, "right") - 1
        values: Floats = self._tables[self._table_of[pulls.machine], phases, pulls.pulled]
        return values

    def ideal(self, rounds: Ints) -> Floats:
        """What could have been earned up to each of `rounds`."""
        bounds = np.minimum([*self._starts, np.inf], rounds[:, None] + 1)
        ideal: Floats = np.diff(bounds) @ self._ideal
        return ideal
