"""Readings that wrap, as a vane's do at north."""

from dataclasses import replace

import numpy as np

from banditfleet.sensors.judging.middle import mean_angle, quantile, sample
from banditfleet.sensors.judging.table import Table
from banditfleet_core.arrays import Floats

_PERIODS = 360.0, 2 * np.pi
_NEAR_AN_END = 1 / 16  # of a turn, which is one point of a vane's compass


def about_their_direction(table: Table, period: float) -> Table:
    """Turns angles so that their median wraps opposite its usual direction, where it seldom is."""
    direction = float(mean_angle(table.values[:, sample(len(table.places))].ravel(), period))
    return replace(table, values=table.values - direction, zero=direction)


def apparent_period(readings: tuple[Floats, ...]) -> float | None:
    """A full turn, if the readings fill one and most sensors keep wrapping."""
    low = quantile(np.array([each.min() for each in readings]))
    high = quantile(np.array([each.max() for each in readings]))
    for period in _PERIODS:
        near = period * _NEAR_AN_END
        fills_a_turn = period - 2 * near <= high - low <= period * 1.001
        begins_as_angles_do = -near / 100 <= low <= near or abs(low + high) <= near
        if fills_a_turn and begins_as_angles_do:
            wrapping = sum(_wraps((each - low) / period) for each in readings)
            if 2 * wrapping > len(readings):
                return period
    return None


def _wraps(turns: Floats) -> bool:
    """A lamp also jumps from end to end, but not by degrees. Clouds make more jumps of half way."""
    jumps = np.abs(np.diff(turns))
    across, halfway = np.sum(jumps > 0.75), np.sum((jumps > 0.5) & (jumps <= 0.75))
    by_degrees = all(len(np.unique(turns[end])) > 1 for end in (turns < 0.25, turns > 0.75))
    return bool(across >= 2 and across > halfway and by_degrees)
