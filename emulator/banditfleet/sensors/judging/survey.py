"""A first look at a log: how far its sensors may differ, and where each one changed or froze."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from banditfleet_core.arrays import Flags, Floats, Ints

LASTING = 32  # this many readings in a row are no accident
BLOCK_CELLS = 1 << 17  # worked on at once, so that they stay in the processor's cache

_MAX_LAG = 4  # steps by which a sound sensor may lead or lag the others
_BY_CHANCE = 1e-4  # a run of equal readings may be frozen if it is less likely than this
_OFTEN = 8  # this many changes of the least size show that it is the last digit
_SAMPLE = 4_096
_SIGMA_PER_CHANGE = 1.05  # for normal noise, σ over the median size of a change


class Middle(NamedTuple):
    """The two middle readings of each step, which are equal for an odd count. NaN with too few."""

    lower: Floats
    upper: Floats
    spread: Floats  # the median distance of the readings from `lower`

    @property
    def median(self) -> Floats:
        return (self.lower + self.upper) / 2


def middle_of(readings: Floats, min_count: int = 2) -> Middle:
    """Sorting rows is several times quicker than `np.nanmedian`, and puts the gaps last."""
    ordered = np.array(readings, order="C")
    ordered.sort(axis=1)
    count = readings.shape[1] - np.count_nonzero(np.isnan(ordered), axis=1)
    steps, rank = np.arange(len(ordered)), (count - 1) // 2
    lower = np.where(count >= min_count, ordered[steps, rank], np.nan)
    upper = np.where(count >= min_count, ordered[steps, count // 2], np.nan)
    ordered -= lower[:, None]
    np.abs(ordered, out=ordered).sort(axis=1)
    return Middle(lower, upper, ordered[steps, rank])


class Clipping(NamedTuple):
    """Sensors stop at the ends of their range, as hygrometers do in fog. That is no fault.

    One that reads high stops before the others do. Once most have stopped, they seem to agree
    better than they do.
    """

    bottom: float  # the median's lowest value in the log
    top: float
    offsets: Floats  # by sensor: how far it usually reads above the median, in between

    def median_for(self, sensor: int, reading: float, median: Floats) -> Floats:
        """The median, cut off where this sensor would stop at `reading` even if it is sound."""
        stops_at = reading - float(self.offsets[sensor])
        if reading >= self.top:
            return np.minimum(median, stops_at)
        return np.maximum(median, stops_at) if reading <= self.bottom else median

    def is_at_an_end(self, middle: Middle) -> Flags:
        return (middle.upper >= self.top) | (middle.lower <= self.bottom)


@dataclass(frozen=True)
class Survey:
    tolerance: float  # ε, the least margin: as given, or else at least `base_margin`
    base_margin: float  # the margin at no spread: as given, or a tenth of the median's span
    tolerance_given: bool
    spread: float  # in a usual step
    noise: float  # σ of a usual sensor about the median
    changed: Flags  # by step and sensor: the reading differs from the one before
    frozen: Flags  # by step and sensor
    clipping: Clipping


class _EqualRun(NamedTuple):
    """A long run of equal readings from one sensor."""

    sensor: int
    steps: slice
    reading: float
    unusual: bool  # the sensor usually changes at every reading, and is not at an end of its range


def survey(
    values: Floats, fresh: Flags, tolerance: float | None, sound_median: Floats | None = None
) -> Survey:
    """`values` is by step and sensor. `fresh` is False in a gap, and where a value is only held.

    `sound_median` is the median of the sound sensors by step, if an earlier pass has found them.
    """
    blocks = [middle_of(values[block]) for block in _blocks(values)]
    middle = Middle(*map(np.concatenate, zip(*blocks, strict=True)))
    median, changed = middle.median, np.zeros(values.shape, bool, "F")
    resolutions, noises = np.zeros((2, values.shape[1]))
    runs: list[_EqualRun] = []
    for sensor in range(values.shape[1]):
        steps = np.flatnonzero(fresh[:, sensor])
        readings = values[:, sensor][steps]
        changes = np.diff(readings)
        moved = np.flatnonzero(changes != 0)
        changed[:, sensor][steps[moved + 1]] = True
        resolutions[sensor] = _resolution(readings, changes[moved])
        noises[sensor] = _SIGMA_PER_CHANGE * usual(np.abs(changes - np.diff(median[steps])))
        runs += _equal_runs(sensor, steps, readings, moved)
    noise = usual(noises)
    given = tolerance is not None
    if tolerance is not None:
        base_margin = tolerance
    else:
        base_margin = base_margin_of(median if sound_median is None else sound_median)
        tolerance = max(base_margin, 2 * usual(resolutions))
        if base_margin < noise:  # the quantity stands still, so its span says nothing
            tolerance = max(tolerance, min(10 * noise, usual(np.abs(median)) / 20))
    clipping = _clipping(values, median, changed)
    frozen = _frozen(values, median, runs, tolerance, resolutions, clipping)
    spread = usual(middle.spread)
    return Survey(tolerance, base_margin, given, spread, noise, changed, frozen, clipping)


def _clipping(values: Floats, median: Floats, changed: Flags) -> Clipping:
    bottom, top = np.nanmin(median, initial=np.inf), np.nanmax(median, initial=-np.inf)
    between = np.flatnonzero((bottom < median) & (median < top))
    if not len(between):
        return Clipping(bottom, top, np.zeros(values.shape[1]))
    steps = between[:: len(between) // _SAMPLE + 1]
    offsets = np.where(changed[steps], values[steps] - median[steps, None], np.nan)
    return Clipping(bottom, top, np.nan_to_num(middle_of(offsets.T, LASTING).median))


def _blocks(values: Floats) -> list[slice]:
    rows = max(BLOCK_CELLS // values.shape[1], 1)
    return [slice(start, start + rows) for start in range(0, len(values), rows)]


def _frozen(
    values: Floats,
    median: Floats,
    runs: list[_EqualRun],
    tolerance: float,
    resolutions: Floats,
    clipping: Clipping,
) -> Flags:
    """Marks the runs of equal readings during which the other sensors moved.

    An unusual run needs less movement, and is compared with the sensors that are in no such run.
    So even a majority that freezes does not outvote the rest.
    """
    unusual, frozen = np.zeros(values.shape, bool, "F"), np.zeros(values.shape, bool, "F")
    for run in runs:
        if run.unusual:
            unusual[run.steps, run.sensor] = True
    moving = median.copy()
    for block in _blocks(values):
        if unusual[block].any():
            moving[block] = middle_of(np.where(unusual[block], np.nan, values[block]), 1).median
    for sensor, steps, reading, is_unusual in runs:
        digit, expected = resolutions[sensor], clipping.median_for(sensor, reading, median[steps])
        if ranges_over(expected, 2 * max(tolerance, digit)) or (
            is_unusual and ranges_over(moving[steps], max(tolerance, 10 * digit))
        ):
            frozen[steps, sensor] = True
    return frozen


def usual(numbers: Floats) -> float:
    """The median of an evenly spaced sample, or 0 if there is no number."""
    known = numbers[~np.isnan(numbers)]
    return float(np.median(known[:: len(known) // _SAMPLE + 1])) if len(known) else 0.0


def base_margin_of(median: Floats) -> float:
    """A tenth of the quantity's span."""
    known = median[~np.isnan(median)]
    return float(np.ptp(np.percentile(known, [1, 99]))) / 10 if len(known) else 0.0


def _resolution(readings: Floats, changes: Floats) -> float:
    """The size of the sensor's last digit.

    That is its least change, unless that is rare, as a jump is, or large, as a switch's step is.
    """
    sizes = np.abs(changes)
    least = float(sizes.min(initial=np.inf))
    if np.count_nonzero(sizes < 1.5 * least) >= _OFTEN and 8 * least <= np.abs(readings).max():
        return least
    return min(least, 1.0, usual(np.abs(readings)) / 40)


def _equal_runs(sensor: int, steps: Ints, readings: Floats, moved: Ints) -> list[_EqualRun]:
    edges = np.concatenate([[0], moved + 1, [len(readings)]])
    lengths = np.diff(edges)
    lasting = np.flatnonzero(lengths >= LASTING)
    if not len(lasting):
        return []
    changes_often = len(moved) > max(LASTING, 0.8 * (len(readings) - lengths[lasting].sum()))
    lasting = lasting[_are_unlikely(readings, readings[edges[lasting]], lengths[lasting])]
    stuck_at = readings[edges[lasting]]
    unusual = changes_often & (readings.min() < stuck_at) & (stuck_at < readings.max())
    firsts, lasts = steps[edges[lasting]], steps[edges[lasting + 1] - 1]
    runs = zip(map(slice, firsts, lasts + 1), stuck_at, unusual, strict=True)
    return [_EqualRun(sensor, *run) for run in runs]


def _are_unlikely(readings: Floats, values: Floats, lengths: Ints) -> Flags:
    """Which runs are too long to be chance, given how often the sensor has their value elsewhere.

    Where readings are random and mostly the same, as a count of packets that arrive is, long runs
    are usual.
    """
    ordered = np.sort(readings)
    counts = np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values)
    shares = (counts - lengths) / np.maximum(len(readings) - lengths, 1)
    unlikely: Flags = len(readings) * shares**lengths < _BY_CHANCE
    return unlikely


def ranges_over(median: Floats, enough: float) -> bool:
    """Whether the median ranged over more than `enough`, leaving out its briefest extremes."""
    known = np.sort(median[~np.isnan(median)])
    return len(known) > 4 * _MAX_LAG and bool(known[-1 - _MAX_LAG] - known[_MAX_LAG] > enough)
