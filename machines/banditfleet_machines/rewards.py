"""Where an emulated machine's rewards come from: Bernoulli or Gaussian arms, or a trace."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import ClassVar, Self

import numpy as np

from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.distributions import ziggurat
from banditfleet_core.streams import uniforms


def clamped(reading: float) -> float:
    return 0.0 if reading <= 0.0 else min(reading, 1.0)


def bernoulli_reward(mean: float, draw: float) -> float:
    return 1.0 if draw < mean else 0.0


def scattered_reward(centre: float, sd: float, draw: float) -> float:
    """`draw` is from N(0, 1)."""
    return clamped(centre + sd * draw)


def replayed_reward(values: Floats, offsets: Ints, arm: int, draw: float) -> float:
    """One of the arm's rows, drawn with replacement."""
    first = offsets[arm]
    return float(values[first + int(draw * (offsets[arm + 1] - first))])


def reward_in_order(values: Floats, first: int, steps: int, round: int, rounds: int) -> float:
    """An arm's steps are `values[first:first + steps]`, and the rounds are spread over them."""
    step = round - 1 if steps == rounds else (round - 1) * steps // rounds  # dividing is slow
    return float(values[first + step])


class Bernoulli:
    """Arms that pay 1 or 0. From round `starts[i]` on, their means are `means[i]`."""

    is_binary = True  # whether each reward is 0 or 1

    def __init__(self, starts: Sequence[int], means: Sequence[Sequence[float]] | Floats) -> None:
        self.starts = tuple(starts)
        self.means: Floats = np.array(means, dtype=np.float64)
        self._rows: list[list[float]] = self.means.tolist()  # quicker to look one up in

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Bernoulli)
            and self.starts == other.starts
            and np.array_equal(self.means, other.means)
        )

    def __repr__(self) -> str:
        return f"Bernoulli({self.starts}, {self.means.tolist()})"

    def reward(self, phase: int, arm: int, draw: float) -> float:
        return bernoulli_reward(self._rows[phase][arm], draw)


class Gaussian:
    """Arms that pay a draw from N(centre, sd²), clamped to [0, 1]. Phases are as in `Bernoulli`.

    `means` are those of the clamped rewards, so near 0 and 1 they lie inside the centres.
    """

    is_binary = False

    def __init__(
        self, starts: Sequence[int], centres: Sequence[Sequence[float]], sd: float
    ) -> None:
        self.starts = tuple(starts)
        self.centres: Floats = np.array(centres, dtype=np.float64)
        self.sd = sd
        self.means: Floats = np.array(
            [[c + (_overshoot(c, sd) - _overshoot(1 - c, sd)) for c in row] for row in centres]
        )

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Gaussian)
            and (self.starts, self.sd) == (other.starts, other.sd)
            and np.array_equal(self.centres, other.centres)
        )

    def reward(self, phase: int, arm: int, draw: float) -> float:
        return scattered_reward(self.centres.item(phase, arm), self.sd, draw)


def _overshoot(distance: float, sd: float) -> float:
    """The mean of max(X − distance, 0), for X from N(0, sd²)."""
    if sd == 0:
        return 0.0
    z = distance / sd
    density, tail = math.exp(-z * z / 2) / math.sqrt(2 * math.pi), math.erfc(z / math.sqrt(2)) / 2
    return sd * density - distance * tail


@dataclass(frozen=True, eq=False)
class Replay:
    """Arms that pay what a trace recorded. Arm k's rows are `values[offsets[k]:offsets[k + 1]]`."""

    values: Floats
    offsets: Ints
    starts: ClassVar[tuple[int, ...]] = (1,)

    @classmethod
    def of(cls, rows: Sequence[Sequence[float] | Floats]) -> Self:
        """From the rewards of each arm in turn. Every arm needs at least one."""
        offsets = np.array([0, *accumulate(map(len, rows))], dtype=np.int64)
        return cls(np.concatenate(rows, dtype=np.float64), offsets)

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
    def is_binary(self) -> bool:
        return bool(((self.values == 0) | (self.values == 1)).all())

    @cached_property
    def means(self) -> Floats:
        return np.array([[math.fsum(rows) / len(rows) for rows in self.rows]])

    def reward(self, phase: int, arm: int, draw: float) -> float:
        return replayed_reward(self.values, self.offsets, arm, draw)


@dataclass(frozen=True, eq=False)
class InOrder:
    """Arms that pay what a trace recorded at the round's time, and NaN in a gap."""

    steps: Floats  # by step and arm
    means: Floats  # over the whole trace
    rounds: int
    starts: ClassVar[tuple[int, ...]] = (1,)
    is_binary: ClassVar[bool] = False  # a step's reward is a mean of rows

    def reward(self, phase: int, arm: int, round: int) -> float:
        return reward_in_order(self.steps[:, arm], 0, len(self.steps), round, self.rounds)


Rewards = Bernoulli | Gaussian | Replay | InOrder


def reward_draws(rewards: Rewards, key: int, first: int, count: int) -> Floats:
    """What `rewards.reward` takes for so many pulls, from number `first` on."""
    if isinstance(rewards, Gaussian):
        return np.array([ziggurat(key, pull) for pull in range(first, first + count)])
    return uniforms(key, first, count)
