"""Running totals, such as those of meters, which began wherever each one stood."""

from dataclasses import replace

import numpy as np

from banditfleet.sensors.judging.middle import SAMPLE, known, quantile
from banditfleet.sensors.judging.scale import BRIEF
from banditfleet.sensors.judging.table import Table
from banditfleet_core.arrays import Floats, Ints

_MOST_FALLS = 0.05  # of the rises, for a reset at midnight or a wild row


def mostly_rise(table: Table) -> bool:
    """Whether most sensors hardly ever fall. Meters do not, but nor does a cell as it charges."""
    rising = 0
    for values in (some := table.values[:: len(table.values) // 16 + 1]):
        changes = np.diff(known(values)[: 16 * SAMPLE])
        rises, falls = np.count_nonzero(changes > 0), np.count_nonzero(changes < 0)
        rising += bool(rises >= BRIEF and falls <= _MOST_FALLS * rises)
    return 2 * rising > len(some)


def began_apart(table: Table) -> bool:
    """Whether the sensors' starts are all over the place. If just one is far off, it is wrong."""
    readings = [known(values) for values in table.values]
    starts = np.array([quantile(each[: BRIEF + 1]) for each in readings])
    rise = quantile(np.array([quantile(each, 0.95) for each in readings]) - starts)
    distances = np.abs(starts - quantile(starts))
    spread = float(np.sort(distances)[3 * (len(distances) - 1) // 4])  # never the farthest
    return spread > rise or (spread > rise / 10 and bool(distances.max() < 10 * spread))


def as_rises(table: Table) -> Table:
    """Each total's rise per step, over the last 8 steps.

    That evens out a coarse last digit, and makes a reset last long enough to be an episode.
    """
    rises = np.full(table.values.shape, np.nan)
    now, then = table.places[BRIEF:], table.places[:-BRIEF]
    for values, row in zip(table.values, rises, strict=True):
        row[BRIEF:] = (values[BRIEF:] - _at(then, table, values)) / (now - then)
    fresh = table.fresh & ~np.isnan(rises)
    if not fresh.any():
        return table
    return replace(table, values=rises, fresh=fresh, has_rises=True).without(~fresh.any(axis=0))


def _at(places: Ints, table: Table, values: Floats) -> Floats:
    """A total between its readings, unless it missed some there."""
    steps = np.flatnonzero(~np.isnan(values))
    waits = np.diff(steps)
    between = np.interp(places, table.places[steps], values[steps], left=np.nan, right=np.nan)
    for gap in np.flatnonzero(waits > 2 * quantile(waits.astype(float))):
        between[steps[gap] + 1 : steps[gap + 1]] = np.nan
    return between
