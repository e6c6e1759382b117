"""A first look at a log: how far its sensors may differ, and where each one changed or froze."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from banditfleet_core.arrays import Flags, Floats, Ints

LASTING = 32  # so many readings in a row are no accident
BLOCK_CELLS = 1 << 17  # worked on at once, so that they stay in the processor's cache

_BRIEF = 4  # steps by which a sound sensor may lead or lag the others
_BY_CHANCE = 1e-4  # that a sound sensor has such a run of equal readings anywhere in its log
_OFTEN = 8  # changes of one size
_SAMPLE = 4_096
_SIGMA_PER_CHANGE = 1.05  # for normal noise, σ over the median size of a change


class Middle(NamedTuple):
    """By step. With an even count of readings the two medians differ. NaN with too few."""

    lower: Floats
    upper: Floats
    spread: Floats

    @property
    def median(self) -> Floats:
        return (self.lower + self.upper) / 2


def middle_of(readings: Floats, fewest: int = 2) -> Middle:
    """Sorting rows is several times quicker than `np.nanmedian`, and puts the gaps last."""
    ordered = np.array(readings, order="C")
    ordered.sort(axis=1)
    count = readings.shape[1] - np.count_nonzero(np.isnan(ordered), axis=1)
    steps, rank = np.arange(len(ordered)), (count - 1) // 2
    lower = np.where(count >= fewest, ordered[steps, rank], np.nan)
    upper = np.where(count >= fewest, ordered[steps, count // 2], np.nan)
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

    def felt_by(self, sensor: int, reading: float, median: Floats) -> Floats:
        """The median's course, without the part that would leave a sound sensor at `reading`."""
        stops_at = reading - float(self.offsets[sensor])
        if reading >= self.top:
            return np.minimum(median, stops_at)
        return np.maximum(median, stops_at) if reading <= self.bottom else median

    def is_at_an_end(self, middle: Middle) -> Flags:
        return (middle.upper >= self.top) | (middle.lower <= self.bottom)


@dataclass(frozen=True)
class Survey:
    tolerance: float  # ε, the least margin: as given, or else `slack` or more
    slack: float  # the margin with no spread: as given, or else a tenth of the median's span
    tolerance_given: bool
    spread: float  # in a usual step
    noise: float  # σ of a usual sensor about the median
    changed: Flags  # by step and sensor: the reading differs from the one before
    frozen: Flags  # by step and sensor
    clipping: Clipping


class _Run(NamedTuple):
    """Lasting equal readings of one sensor."""

    sensor: int
    steps: slice
    reading: float
    odd: bool  # it otherwise changes at most readings, and is not at an end of its range


def survey(
    values: Floats, fresh: Flags, tolerance: float | None, course: Floats | None = None
) -> Survey:
    """`values` is by step and sensor. `fresh` is False in a gap, and where a value is only held.

    `course` is the measured quantity by step, if that is known better than from the median of all.
    """
    blocks = [middle_of(values[block]) for block in _blocks(values)]
    middle = Middle(*map(np.concatenate, zip(*blocks, strict=True)))
    median, changed = middle.median, np.zeros(values.shape, bool, "F")
    resolutions, noises = np.zeros((2, values.shape[1]))
    runs: list[_Run] = []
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
    slack = slack_of(median if course is None else course) if tolerance is None else tolerance
    if tolerance is None:
        tolerance = max(slack, 2 * usual(resolutions))
        if slack < noise:  # the quantity stands still, so its span says nothing of what matters
            tolerance = max(tolerance, min(10 * noise, usual(np.abs(median)) / 20))
    clipping = _clipping(values, median, changed)
    frozen = _frozen(values, median, runs, tolerance, resolutions, clipping)
    return Survey(tolerance, slack, given, usual(middle.spread), noise, changed, frozen, clipping)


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
    runs: list[_Run],
    tolerance: float,
    resolutions: Floats,
    clipping: Clipping,
) -> Flags:
    """The runs in which the others moved.

    An odd run needs less movement, and is held against the sensors that are in none. So even a
    majority that freezes does not outvote the rest.
    """
    odd, frozen = np.zeros(values.shape, bool, "F"), np.zeros(values.shape, bool, "F")
    for run in runs:
        if run.odd:
            odd[run.steps, run.sensor] = True
    moving = median.copy()
    for block in _blocks(values):
        if odd[block].any():
            moving[block] = middle_of(np.where(odd[block], np.nan, values[block]), 1).median
    for sensor, steps, reading, is_odd in runs:
        digit, felt = resolutions[sensor], clipping.felt_by(sensor, reading, median[steps])
        if ranges_over(felt, 2 * max(tolerance, digit)) or (
            is_odd and ranges_over(moving[steps], max(tolerance, 10 * digit))
        ):
            frozen[steps, sensor] = True
    return frozen


def usual(numbers: Floats) -> float:
    """The median of an even sample."""
    known = numbers[~np.isnan(numbers)]
    return float(np.median(known[:: len(known) // _SAMPLE + 1])) if len(known) else 0.0


def slack_of(course: Floats) -> float:
    """A tenth of the quantity's span."""
    known = course[~np.isnan(course)]
    return float(np.ptp(np.percentile(known, [1, 99]))) / 10 if len(known) else 0.0


def _resolution(readings: Floats, changes: Floats) -> float:
    """The sensor's last digit. A jump is too rare to be one, and a switch's step too large."""
    sizes = np.abs(changes)
    least = float(sizes.min(initial=np.inf))
    if np.count_nonzero(sizes < 1.5 * least) >= _OFTEN and 8 * least <= np.abs(readings).max():
        return least
    return min(least, 1.0, usual(np.abs(readings)) / 40)


def _equal_runs(sensor: int, steps: Ints, readings: Floats, moved: Ints) -> list[_Run]:
    edges = np.concatenate([[0], moved + 1, [len(readings)]])
    lengths = np.diff(edges)
    lasting = np.flatnonzero(lengths >= LASTING)
    if not len(lasting):
        return []
    lively = len(moved) > max(LASTING, 0.8 * (len(readings) - lengths[lasting].sum()))
    lasting = lasting[_are_unlikely(readings, readings[edges[lasting]], lengths[lasting])]
    stuck_at = readings[edges[lasting]]
    odd = lively & (readings.min() < stuck_at) & (stuck_at < readings.max())
    firsts, lasts = steps[edges[lasting]], steps[edges[lasting + 1] - 1]
    runs = zip(map(slice, firsts, lasts + 1), stuck_at, odd, strict=True)
    return [_Run(sensor, *run) for run in runs]


def _are_unlikely(readings: Floats, values: Floats, lengths: Ints) -> Flags:
    """Which runs are no chance, given how often the sensor gives their value otherwise.

    Where readings are random and mostly the same, as a count of packets that arrive is, long runs
    are usual.
    """
    ordered = np.sort(readings)
    counts = np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values)
    shares = (counts - lengths) / np.maximum(len(readings) - lengths, 1)
    unlikely: Flags = len(readings) * shares**lengths < _BY_CHANCE
    return unlikely


def ranges_over(median: Floats, enough: float) -> bool:
    """Whether it ranged over more than `enough`, leaving out its briefest extremes."""
    known = np.sort(median[~np.isnan(median)])
    return len(known) > 4 * _BRIEF and bool(known[-1 - _BRIEF] - known[_BRIEF] > enough)
