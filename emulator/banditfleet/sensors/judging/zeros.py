"""Angles and running totals, whose readings cannot be compared as they stand."""

import numpy as np

from banditfleet.sensors.judging.middle import known, mean_angle, quantile, sample
from banditfleet.sensors.judging.scale import LASTING
from banditfleet.sensors.judging.table import Table
from banditfleet_core.arrays import Floats

_PERIODS = 360.0, 2 * np.pi
_NEAR_AN_END = 1 / 16  # of a turn, which is one point of a vane's compass


def about_their_direction(table: Table, period: float) -> Table:
    """Turns angles so that they wrap opposite their usual direction, where they seldom are."""
    some = table.values[:, sample(len(table.places))]
    return table.less(np.full(len(some), mean_angle(some.ravel(), period)), period)


def apparent_period(readings: tuple[Floats, ...]) -> float | None:
    """A full turn, if the readings fill one and most sensors keep jumping from end to end."""
    low = quantile(np.array([each.min() for each in readings]))
    high = quantile(np.array([each.max() for each in readings]))
    for period in _PERIODS:
        near = period * _NEAR_AN_END
        if period - 2 * near <= high - low <= period * 1.001 and (
            -near / 100 <= low <= near or abs(low + high) <= near
        ):
            # A lamp also jumps from end to end, but it does not come up to an end by degrees.
            wraps = [
                np.count_nonzero(np.abs(np.diff(each)) > 0.75 * period) >= 2
                and len(np.unique(each[(each > high - period / 4) | (each < low + period / 4)])) > 4
                for each in readings
            ]
            if 2 * sum(wraps) > len(wraps):
                return period
    return None


def are_totals(table: Table) -> bool:
    """Whether most sensors rise and never fall, as meters do."""
    some = table.values[:, sample(len(table.places))]
    changes = (np.diff(known(values)) for values in some)
    rising = sum((each >= 0).all() and np.count_nonzero(each) >= LASTING / 4 for each in changes)
    return bool(2 * rising > len(some))


def from_their_starts(table: Table) -> Table | None:
    """Totals less what each began with, or None if most began alike.

    Then one that did not is wrong. A meter that joins later starts from what the others have then.
    """
    values, zeros = table.values, np.full(len(table.values), np.nan)
    firsts = table.fresh.argmax(axis=1)
    for first in np.unique(firsts):
        earlier = np.flatnonzero(firsts < first)[:LASTING]
        so_far = quantile(np.array([known(values[s, : first + 1])[-1] - zeros[s] for s in earlier]))
        zeros[firsts == first] = values[firsts == first, first] - so_far
    rise = quantile(np.nanmax(values, axis=1) - zeros)
    return table.less(zeros) if quantile(np.abs(zeros - quantile(zeros))) > rise / 50 else None
