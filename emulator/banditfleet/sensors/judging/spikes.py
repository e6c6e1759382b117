"""Finds the sensors that read wildly now and then, too seldom to move the mean of a window."""

from collections.abc import Iterator

import numpy as np

from banditfleet.sensors.judging.comparison import Comparison
from banditfleet.sensors.judging.dating import Grade, Stretch, faults_in
from banditfleet.sensors.judging.limits import Limits
from banditfleet.sensors.judging.means import Means, window_means
from banditfleet.sensors.judging.middle import known, quantile
from banditfleet.sensors.judging.scale import BRIEF
from banditfleet_core.arrays import Flags, Floats

_DROPOUTS, _SPIKES = 0.04, 0.05  # shares of a window's readings


def spiking(comparison: Comparison, means: Means, limits: Limits, window: int) -> Iterator[Stretch]:
    """Where a long window has too many far readings for each to be a lone spike.

    Dropouts to one value are a fault. Spikes that the quantity could have made, as passing smoke
    does, are only suspect.
    """
    if comparison.scale.is_switch:
        return
    median = known(comparison.middle.median)
    low, high = median.min(initial=np.inf), median.max(initial=-np.inf)
    enough = max(BRIEF, _DROPOUTS * min(window, comparison.steps) / 4)
    for sensor in np.flatnonzero(means.strays.sum(axis=1) >= enough).tolist():
        sizes, readings = np.abs(comparison.to_judge(sensor)), comparison.values[sensor]
        strays, spikes = sizes > limits.brief + limits.coarseness[sensor], sizes > limits.clip
        if strays.sum() < enough:
            continue
        values, counts = np.unique(readings[strays], return_counts=True)
        if 2 * counts.max() > counts.sum():
            value = values[counts.argmax()]  # an error code is wrong even where it is near
            # Those in shorter episodes count too, or the rest would seem too few.
            sizes = np.abs(comparison.deviations(sensor))
            dropouts = (readings == value) & ((sizes > limits.brief) | (not low <= value <= high))
            for start, stop in _often(dropouts, sizes, _DROPOUTS, window):
                yield Stretch(sensor, start, stop, "faulty")
            continue
        grade: Grade = "suspect" if low <= quantile(readings[spikes]) <= high else "faulty"
        for start, stop in _often(spikes, sizes, _SPIKES, window):
            yield Stretch(sensor, start, stop, grade)


def _often(marked: Flags, sizes: Floats, share: float, window: int) -> Iterator[tuple[int, int]]:
    """The stretches in which over this share of the readings that were judged are marked."""
    series = np.where(np.isnan(sizes), np.nan, marked)
    share = max(share, (BRIEF - 1) / min(window, len(series)))
    over = window_means(series, window) > share
    for start, stop in faults_in(series, over, np.full(len(over), share), window):
        if marked[start:stop].sum() >= BRIEF:
            yield start, stop
