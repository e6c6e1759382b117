"""Finds the sensors that read wildly now and then, too seldom to move the mean of a window."""

from collections.abc import Iterator

import numpy as np

from banditfleet.sensors.judging.comparison import Comparison
from banditfleet.sensors.judging.dating import Grade, Stretch, faults_in
from banditfleet.sensors.judging.limits import Limits
from banditfleet.sensors.judging.means import Means, window_means
from banditfleet.sensors.judging.middle import known, quantile
from banditfleet.sensors.judging.scale import BRIEF

_SHARE = 0.05  # of a window's readings


def spiking(comparison: Comparison, means: Means, limits: Limits, window: int) -> Iterator[Stretch]:
    """Where so many readings of a long window are clipped that they are no lone spikes.

    Spikes that the quantity could have made, as passing smoke does, are only suspect.
    """
    share = max(_SHARE, BRIEF / min(window, comparison.steps))
    candidates = (means.over(window, "size") > share * limits.clip).any(axis=1)
    median = known(comparison.middle.median)
    for sensor in np.flatnonzero(candidates).tolist():
        sizes = np.abs(comparison.to_judge(sensor))
        spikes = np.where(np.isnan(sizes), np.nan, sizes > limits.clip)
        over = window_means(spikes, window) > share
        for start, stop in faults_in(spikes, over, np.full(len(over), share), window):
            readings = comparison.values[sensor, start:stop][spikes[start:stop] == 1]
            usual = quantile(readings)
            is_possible = median.min() <= usual <= median.max() and np.mean(readings == usual) < 0.5
            grade: Grade = "suspect" if is_possible else "faulty"
            if len(readings) >= BRIEF:
                yield Stretch(sensor, start, stop, grade)
