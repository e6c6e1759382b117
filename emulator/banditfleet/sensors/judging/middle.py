"""Medians and quartiles across sensors, and a few other helpers for arrays with gaps."""

import math
from typing import NamedTuple

import numpy as np

from banditfleet_core.arrays import Flags, Floats, Ints

SAMPLE = 4_096  # numbers that are enough for a median

_CHUNK_CELLS = 1 << 17  # worked on at once, so that they stay in the processor's cache


class Ranked:
    """The sensors' numbers in order, for each step or window.

    Sorting is several times quicker than `np.nanmedian`, and puts the gaps last.
    """

    def __init__(self, numbers: Floats) -> None:
        self._ordered = np.array(numbers.T, order="C")
        self._ordered.sort(axis=1)
        self.count: Ints = len(numbers) - np.count_nonzero(np.isnan(numbers), axis=0)

    def at(self, rank: Ints) -> Floats:
        if len(rank) and rank.min() == rank.max():  # as with no gaps
            return self._ordered[:, rank[0]]
        return self._ordered[np.arange(len(rank)), rank]

    def median(self) -> Floats:
        return (self.at((self.count - 1) // 2) + self.at(self.count // 2)) / 2

    def upper_quartile(self) -> Floats:
        return self.at(3 * (self.count - 1) // 4)


class Middle(NamedTuple):
    """Of the sensors, by step."""

    median: Floats
    voters: Ints  # how many they are
    gap: Floats  # between the lower and the upper half of an even count, and otherwise 0
    scatter: Floats  # within the wider of those halves

    def at(self, steps: Ints | Flags) -> "Middle":
        return Middle(self.median[steps], self.voters[steps], self.gap[steps], self.scatter[steps])


def middle_of(values: Floats, period: float | None, left_out: Flags | None = None) -> Middle:
    """`values` is by sensor and step. Angles wrap at `period`."""
    parts = []
    for steps in chunks(values):
        readings = values[:, steps]
        if left_out is not None:
            readings = np.where(left_out[:, steps], np.nan, readings)
        if period:
            direction = mean_angle(readings, period)
            readings = direction + wrapped(readings - direction, period)
        ranked = Ranked(readings)
        half, last = ranked.count // 2, ranked.count - 1
        inset = half // 4
        lower = ranked.at(half - 1 - inset) - ranked.at(inset)
        upper = ranked.at(last - inset) - ranked.at(np.minimum(half + inset, last))
        gap = ranked.at(half) - ranked.at(last // 2)
        parts.append((ranked.median(), ranked.count, gap, np.maximum(lower, upper) / 2))
    return Middle(*map(np.concatenate, zip(*parts, strict=True)))


def chunks(values: Floats) -> list[slice]:
    """The steps in parts, each a multiple of 64 long so that no short window straddles two."""
    length = max(_CHUNK_CELLS // len(values) // 64, 1) * 64
    return [slice(start, start + length) for start in range(0, values.shape[1], length)]


def wrapped(differences: Floats, period: float | None) -> Floats:
    """Differences of angles, taken the short way round."""
    return differences - period * np.round(differences / period) if period else differences


def mean_angle(angles: Floats, period: float) -> Floats:
    """Along the first axis."""
    radians = (angles % period * (2 * np.pi / period)).astype(np.float32)
    sines, cosines = np.nansum(np.sin(radians), axis=0), np.nansum(np.cos(radians), axis=0)
    mean: Floats = np.arctan2(sines, cosines, dtype=float) * period / (2 * np.pi)
    return mean


def known(numbers: Floats) -> Floats:
    gaps = np.isnan(numbers)
    return numbers[~gaps] if gaps.any() else numbers


def sample(length: int, most: int = SAMPLE) -> slice:
    """Evenly spaced places among so many. Their distance shares no factor with an hour or a day."""
    distance = length // most + 1
    while math.gcd(distance, 2 * 3 * 5) > 1:
        distance += 1
    return slice(None, None, distance)


def quantile(numbers: Floats, share: float = 0.5) -> float:
    """Of a sample, or 0 if there is no number. It is several times quicker than `np.quantile`."""
    numbers = known(numbers)
    ordered = np.sort(numbers[sample(len(numbers))])
    if not len(ordered):
        return 0.0
    rank = share * (len(ordered) - 1)
    below, above = float(ordered[math.floor(rank)]), float(ordered[math.ceil(rank)])
    return below + (above - below) * (rank % 1)


class Line(NamedTuple):
    x: float  # a point on it
    y: float
    slope: float

    def __call__(self, x: Floats) -> Floats:
        return self.y + self.slope * (x - self.x)


def line_through(x: Floats, y: Floats) -> Line:
    """By least squares. It is level if x never changes."""
    # About the first x, so that equal ones give exactly 0.
    moved, mean_y = x - x[0], float(y.sum()) / len(y)
    mean_moved = float(moved.sum()) / len(x)
    moved -= mean_moved
    squares = float((moved * moved).sum())
    slope = float((moved * (y - mean_y)).sum()) / squares if squares else 0.0
    return Line(float(x[0]) + mean_moved, mean_y, slope)
