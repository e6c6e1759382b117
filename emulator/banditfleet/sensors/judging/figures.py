"""A sensor's figures over the whole log, whatever its status."""

from typing import NamedTuple

import numpy as np

from banditfleet.sensors.judging.findings import Findings
from banditfleet.sensors.judging.middle import line_through, quantile, runs, sample
from banditfleet.sensors.judging.scale import BRIEF, LASTING
from banditfleet.sensors.judging.units import rounded
from banditfleet_core.arrays import Flags, Ints


class Fit(NamedTuple):
    """A straight line through a sensor's readings against the median. None if it cannot be told."""

    offset: float | None = None
    gain: float | None = None
    scatter: float | None = None


def fit_of(found: Findings, sensor: int, compared: Flags) -> Fit:
    steps = np.flatnonzero(compared & found.active)
    steps = steps[sample(len(steps))]
    if len(steps) < 2:
        return Fit()
    offsets, median = found.offsets(sensor, steps), found.median[steps]
    ordered, spikes = np.sort(offsets), len(steps) // 100
    offsets = offsets.clip(ordered[spikes], ordered[-1 - spikes])
    scale = found.scale
    has_gain = not (scale.is_still or scale.period) and np.ptp(median) > 2 * scale.digit
    line = line_through(median * has_gain, offsets)
    scatter = rounded(float(np.std(offsets - line(median))))
    return Fit(rounded(line.y), rounded(1 + line.slope) if has_gain else None, scatter)


def uptime_and_gaps(has_value: Flags) -> tuple[float, Ints]:
    """The share of steps that the sensor covers at its own pace, and the long runs it does not."""
    if has_value.all():
        return 1.0, np.zeros((0, 2), int)
    steps, missing = np.flatnonzero(has_value), runs(~has_value)
    pace = quantile(np.diff(steps).astype(float)) or 1.0
    lengths = missing[:, 1] - missing[:, 0]
    lost = (lengths + 1 - pace)[lengths + 1 > 1.5 * pace].sum()
    is_long = lengths >= max(BRIEF * pace, min(LASTING, len(has_value) / 4))
    return rounded(1 - lost / len(has_value)), missing[is_long]
