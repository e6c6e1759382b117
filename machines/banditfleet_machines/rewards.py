"""Where an emulated machine's rewards come from: Bernoulli arms, or the rows of a trace."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import ClassVar, Self

import numpy as np

from banditfleet_core.arrays import Floats, Ints


def bernoulli_reward(mean: float, draw: float) -> float:
    return 1.0 if draw < mean else 0.0


def replayed_reward(values: Floats, offsets: Ints, arm: int, draw: float) -> float:
    """One of the arm's rows, drawn with replacement."""
    first = offsets[arm]
    return float(values[first + int(draw * (offsets[arm + 1] - first))])


class Bernoulli:
    """Arms that pay 1 or 0. From round `starts[i]` on, their means are `means[i]`."""

    def __init__(self, starts: Sequence[int], means: Sequence[Sequence[float]] | Floats) -> None:
        self.starts = tuple(starts)
        self.means: Floats = np.array(means, dtype=np.float64)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Bernoulli)
            and self.starts == other.starts
            and np.array_equal(self.means, other.means)
        )

    def __repr__(self) -> str:
        return f"Bernoulli({self.starts}, {self.means.tolist()})"

    def reward(self, phase: int, arm: int, draw: float) -> float:
        return bernoulli_reward(self.means.item(phase, arm), draw)


@dataclass(frozen=True, eq=False)
class Replay:
    """Arms that pay what a trace recorded. Arm k's rows are `values[offsets[k]:offsets[k + 1]]`."""

    values: Floats
    offsets: Ints
    starts: ClassVar[tuple[int, ...]] = (1,)

    @classmethod
    def of(cls, rows: Sequence[Sequence[float]]) -> Self:
        """From the rewards of each arm in turn. Every arm needs at least one."""
        offsets = np.array([0, *accumulate(map(len, rows))], dtype=np.int64)
        return cls(np.fromiter(chain.from_iterable(rows), dtype=np.float64), offsets)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Replay)
            and np.array_equal(self.values, other.values)
            and np.array_equal(self.offsets, other.offsets)
        )

    @property
    def rows(self) -> list[Floats]:
        return np.split(self.values, self.offsets[1:-1])

    @cached_property
    def means(self) -> Floats:
        return np.array([[math.fsum(rows) / len(rows) for rows in self.rows]])

    def reward(self, phase: int, arm: int, draw: float) -> float:
        return replayed_reward(self.values, self.offsets, arm, draw)


Rewards = Bernoulli | Replay
