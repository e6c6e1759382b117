"""Finds the steps at which a fault began and ended, from the windows in which it showed."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from banditfleet.sensors.judging.means import MIN_READINGS
from banditfleet.sensors.judging.middle import SAMPLE, known, quantile
from banditfleet.sensors.judging.scale import LASTING
from banditfleet.sensors.reading.series import runs
from banditfleet_core.arrays import Flags, Floats

Grade = Literal["faulty", "suspect"]


class Stretch(NamedTuple):
    """Steps in which a sensor was wrong."""

    sensor: int
    start: int
    stop: int
    grade: Grade
    frozen: bool = False


def faults_in(
    series: Floats, over: Flags, limits: Floats, window: int
) -> Iterator[tuple[int, int]]:
    """The start and the stop of each fault. `series` is by step, and the others are by window."""
    dated_to = 0
    for first, last in runs(over).tolist():
        stop = min((last + 1) * window // 2, len(series))
        if stop <= dated_to:
            continue
        start = max(min(first * window // 2, stop - window), 0)
        limit = float(limits[first:last].min())
        start, dated_to = dated(series, start, stop, limit, window)
        if np.count_nonzero(series[start:dated_to] > limit / 2) >= MIN_READINGS:  # no mere spikes
            yield start, dated_to


def dated(series: Floats, start: int, stop: int, limit: float, window: int) -> tuple[int, int]:
    """The stretch around these steps with the greatest sum of the series less a cut.

    The cut is half of the limit, so that an episode ends only once the sensor is well back among
    its peers. For a sensor that always read near the limit it is more, up to half of its fault.
    """
    inside = known(series[start:stop])
    if not len(inside):
        return start, stop
    before = quantile(series[max(start - SAMPLE, 0) : start : 7])
    cut = min(max(2 * before, limit / 2), max(float(inside.mean()), limit) / 2)
    peak = start + int((series[start:stop] == inside.max()).argmax())
    lull = max(LASTING, window) * cut  # a longer one parts two faults
    earlier = _extent(series[:peak][::-1], cut, peak - start, lull)
    return peak - earlier, peak + 1 + _extent(series[peak + 1 :], cut, stop - peak, lull)


def _extent(series: Floats, cut: float, inside: int, lull: float) -> int:
    """How many of these steps to take. Past `inside`, a fall of `lull` in the sum ends it."""
    length = inside + 4 * LASTING
    while True:
        gains = np.concatenate(([0.0], series[:length] - cut))
        sums = np.where(np.isnan(gains), 0, gains).cumsum()
        fallen = (np.maximum.accumulate(sums) - sums > lull)[inside:]
        if fallen.any():
            return int(sums[: inside + int(fallen.argmax()) + 1].argmax())
        if length >= len(series):
            return int(sums.argmax())
        length *= 4
