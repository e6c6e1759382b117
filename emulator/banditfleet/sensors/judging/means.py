"""Each sensor's means over windows of any length. Deviations are in slacks throughout."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from banditfleet.sensors.judging.comparison import Comparison
from banditfleet.sensors.judging.middle import chunks, sample
from banditfleet.sensors.judging.scale import BRIEF
from banditfleet_core.arrays import Floats

Measure = Literal["offset", "size", "roughness"]
"""The deviation, its absolute value, and the absolute value of its change."""

MEASURES: tuple[Measure, ...] = "size", "offset", "roughness"
MIN_READINGS = 4  # for a mean

_BLOCK = BRIEF // 2  # steps that are summed once, so that no window needs the readings again


class Means:
    def __init__(self, comparison: Comparison, stray: float, clip: float) -> None:
        """Deviations are clipped to ±`clip`, so that a lone spike moves no mean far."""
        self._comparison, self._stray, self._clip = comparison, stray, clip
        parts = chunks(comparison.values)
        self.strays = np.zeros((comparison.sensors, len(parts)), int)  # beyond `stray`, by chunk
        shape = comparison.sensors, -(-comparison.steps // _BLOCK)
        self._sums = {measure: _Blocks(np.zeros(shape, np.float32)) for measure in MEASURES}
        self._counts = {measure: _Blocks(np.zeros(shape, np.uint8)) for measure in MEASURES}
        self.update(parts)

    def update(self, parts: list[slice]) -> None:
        """Sums these `chunks` anew."""
        for steps in parts:
            deviations = self.clipped(self._comparison.to_judge(slice(None), steps))
            chunk = steps.start // (steps.stop - steps.start)
            self.strays[:, chunk] = np.count_nonzero(np.abs(deviations) > self._stray, axis=1)
            blocks = slice(steps.start // _BLOCK, steps.stop // _BLOCK)
            for measure in MEASURES:
                sums, counts = _sums_and_counts(_measured(deviations, measure), _BLOCK)
                self._sums[measure].set(blocks, sums)
                self._counts[measure].set(blocks, counts)

    def over(self, window: int, measure: Measure) -> Floats:
        """By sensor and window. Window i begins at step i·w/2, but the last ends with the log.

        A mean needs a quarter of the readings that the sensor usually has in a window.
        """
        sums, counts = self._sums[measure].over(window), self._counts[measure].over(window)
        some = counts[:, sample(counts.shape[1])]
        usual = some.sum(axis=1) / np.maximum(np.count_nonzero(some, axis=1), 1)
        counts[counts < np.maximum(usual / 4, MIN_READINGS)[:, None]] = np.nan
        sums /= counts
        return sums

    def series(self, sensor: int, measure: Measure) -> Floats:
        """What the means are taken of, by step."""
        return _measured(self.clipped(self._comparison.to_judge(sensor)), measure)

    def clipped(self, deviations: Floats) -> Floats:
        """Single precision is then enough, and twice as quick."""
        clipped: Floats = deviations.clip(-self._clip, self._clip).astype(np.float32)
        return clipped


class _Blocks:
    """Sums by sensor and block. Longer windows are summed from the halves of the last ones."""

    def __init__(self, sums: NDArray[Any]) -> None:
        self._sums = self._halves = sums
        self._half = 1  # the blocks in each of `_halves`

    def set(self, blocks: slice, sums: NDArray[Any]) -> None:
        self._sums[:, blocks] = sums
        self._halves, self._half = self._sums, 1

    def over(self, window: int) -> NDArray[Any]:
        """`window` is never shorter than the one before."""
        half = window // 2 // _BLOCK
        halves = _block_sums(self._halves.astype(np.float32, copy=False), half // self._half)
        if half > 1:
            self._halves, self._half = halves, half
        sums: NDArray[Any] = halves[:, :-1] + halves[:, 1:] if halves.shape[1] > 1 else +halves
        sums[:, -1] = self._sums[:, -2 * half :].sum(axis=1, dtype=np.float32)
        return sums


def window_means(series: Floats, window: int) -> Floats:
    """Of one sensor's series, over the same windows as `Means.over`."""
    sums, counts = (
        _Blocks(each).over(window)[0] for each in _sums_and_counts(series[None], _BLOCK)
    )
    means: Floats = sums / np.where(counts >= MIN_READINGS, counts, np.nan)
    return means


def brief_means(numbers: Floats, min_count: int = MIN_READINGS) -> Floats:
    """By sensor, over the shortest windows laid end to end."""
    sums, counts = _sums_and_counts(numbers, BRIEF)
    return sums / np.where(counts >= min_count, counts, np.nan)


def _measured(deviations: Floats, measure: Measure) -> Floats:
    if measure == "roughness":
        return np.abs(np.diff(deviations, prepend=np.float32(np.nan)))
    return np.abs(deviations) if measure == "size" else deviations


def _sums_and_counts(numbers: Floats, length: int) -> tuple[Floats, NDArray[np.uint8]]:
    present = ~np.isnan(numbers)
    counts = _block_sums(present.view(np.uint8), length)
    return _block_sums(np.where(present, numbers, 0), length), counts


def _block_sums(numbers: NDArray[Any], length: int) -> NDArray[Any]:
    """Along the last axis. `length` is a power of two, and the last block may be short.

    Adding neighbours in pairs is four times quicker than `sum` over a short axis.
    """
    for _ in range(length.bit_length() - 1):
        pairs = numbers[:, :-1:2] + numbers[:, 1::2]
        numbers = np.column_stack([pairs, numbers[:, -1]]) if numbers.shape[1] % 2 else pairs
    return numbers
