"""A sensor's figures over the whole log, whatever its status."""

from typing import NamedTuple

import numpy as np

from banditfleet.sensors.judging.middle import line_through, quantile, sample
from banditfleet.sensors.judging.scale import BRIEF, LASTING, Scale
from banditfleet.sensors.judging.units import rounded
from banditfleet.sensors.reading.quantities import MIN_SENSORS
from banditfleet.sensors.reading.series import runs
from banditfleet_core.arrays import Flags, Floats, Ints

_LEAST_GAIN = np.log(1.25)  # an odd gain is at least this far from 1


class Fit(NamedTuple):
    """A straight line through a sensor's readings against the median. None if it cannot be told."""

    offset: float | None = None
    gain: float | None = None
    scatter: float | None = None


def fit_of(offsets: Floats, median: Floats, scale: Scale) -> Fit:
    """The farthest 1% of the offsets on each side are drawn in, so that spikes weigh little."""
    if len(offsets) < 2:
        return Fit()
    ordered, spikes = np.sort(offsets), len(offsets) // 100
    offsets = np.minimum(np.maximum(offsets, ordered[spikes]), ordered[-1 - spikes])
    moves = median.max() - median.min() > max(scale.span / 2, 4 * scale.digit)
    has_gain = moves and len(offsets) >= LASTING and not (scale.is_still or scale.period)
    line = line_through(median * has_gain, offsets)
    scatter = float(((offsets - line(median)) ** 2).sum() / len(offsets)) ** 0.5
    # A slope that the scatter leaves uncertain by a tenth is no gain.
    has_gain &= scatter < 0.1 * max(1 + line.slope, 1) * median.std() * len(offsets) ** 0.5
    return Fit(rounded(line.y), rounded(1 + line.slope) if has_gain else None, rounded(scatter))


def odd_gains(fits: list[Fit], scale: Scale) -> list[int]:
    """The sensors that follow the quantity far less than their peers do, or far more.

    Where it is mostly low, as rain and dust are, their mean offsets stay small all the same.
    """
    gains = np.log(np.array([fit.gain for fit in fits], float).clip(min=0.01))
    ordered = np.sort(gains[~np.isnan(gains)])
    if len(ordered) < MIN_SENSORS:
        return []
    distances = np.abs(gains - quantile(ordered))
    pack = quantile(distances, 0.75 if len(ordered) >= BRIEF else 0.5)
    odd = distances > 2.5 * (1 + 3 / len(ordered)) * pack + _LEAST_GAIN
    odd &= not scale.clipped_by  # one that reaches the end of its range first seems to follow less
    # A factor of two beyond the others' quartile is odd in any company.
    quartile = 1 + (len(ordered) - 2) // 4
    odd |= (gains < ordered[quartile] - np.log(2)) | (gains > ordered[-1 - quartile] + np.log(2))
    return np.flatnonzero(odd).tolist()


def uptime_and_gaps(has_value: Flags, times: Ints, step: int) -> tuple[float, Ints]:
    """The share of steps that the sensor covers at its own pace, and the long runs it does not."""
    if has_value.all():
        return 1.0, np.zeros((0, 2), int)
    missing = runs(~has_value)
    lengths = missing[:, 1] - missing[:, 0]
    pace = quantile(np.diff(np.flatnonzero(has_value)).astype(float)) or 1.0
    is_long = lengths >= max(BRIEF * pace, min(LASTING, len(has_value) / 4))
    lost = (lengths + 1 - pace)[lengths + 1 > 1.5 * pace].sum()
    # A pace that is no whole number of steps leaves some empty, though no reading is missing.
    intervals = np.diff(times)
    covered = len(times) * quantile(intervals[sample(len(intervals))] / step)
    lost = min(lost, max(len(has_value) - covered, lengths[is_long].sum()))
    return round(float(1 - lost / len(has_value)), 4), missing[is_long]
