"""Finds the sensors that hardly follow the quantity, or that swing far more than it does.

Among a few sensors that differ much, such a one may stay within the limits of every window.
"""

import numpy as np

from banditfleet.sensors.judging.comparison import Comparison
from banditfleet.sensors.judging.dating import Stretch
from banditfleet.sensors.judging.middle import Ranked, sample
from banditfleet.sensors.judging.scale import LASTING
from banditfleet.sensors.reading.quantities import MIN_SENSORS
from banditfleet_core.arrays import Floats

_FACTOR = 2  # beyond the quartile of the other sensors' swings


def odd_gains(comparison: Comparison, found: list[Stretch]) -> list[Stretch]:
    """A suspect stretch over the whole log, for each such sensor that has no other."""
    scale, steps = comparison.scale, sample(comparison.steps)
    if scale.tolerance or scale.period or scale.is_still or scale.is_switch:
        return []
    left_out = comparison.faulty[:, steps] | np.isnan(comparison.values[:, steps])
    own, others = (
        _swings(np.where(left_out, np.nan, each))
        for each in (comparison.values[:, steps], comparison.middle.median[steps])
    )
    # A swing must be well above the noise and the last digit to tell a gain.
    others[others < 5 * np.maximum(scale.noise, scale.digits)] = np.nan
    gains = own / np.where(others > 0, others, np.nan)
    ordered = np.sort(gains[~np.isnan(gains)])
    if len(ordered) < MIN_SENSORS:
        return []
    quartile = 1 + (len(ordered) - 2) // 4  # of the others, so not counting the sensor itself
    odd = (gains < ordered[quartile] / _FACTOR) | (gains > _FACTOR * ordered[-1 - quartile])
    odd[[stretch.sensor for stretch in found]] = False
    odd &= ~comparison.faulty.any(axis=1)
    return [
        Stretch(
            sensor,
            int((~np.isnan(comparison.values[sensor])).argmax()),
            comparison.steps,
            "suspect",
        )
        for sensor in np.flatnonzero(odd).tolist()
    ]


def _swings(values: Floats) -> Floats:
    """By sensor, the range from the 10th to the 90th percentile."""
    ranked = Ranked(values.T)
    tenth = ranked.count // 10
    swings = ranked.at(ranked.count - 1 - tenth) - ranked.at(tenth)
    return np.where(ranked.count >= LASTING, swings, np.nan)
