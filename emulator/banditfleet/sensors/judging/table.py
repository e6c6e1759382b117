"""A log as a table of sensors by steps, in which its readings can be compared."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from banditfleet.sensors.judging.middle import wrapped
from banditfleet.sensors.reading.log import SensorLog
from banditfleet.sensors.reading.quantities import MIN_SENSORS
from banditfleet.sensors.reading.series import distinct
from banditfleet.sensors.reading.steps import (
    Grid,
    check_size,
    hold,
    hold_on_change,
    usual_intervals,
    usual_step,
)
from banditfleet_core.arrays import Flags, Floats, Ints

OUTAGE_STEPS = 32  # with no reading of any sensor

_HUGE = 1e60


@dataclass(frozen=True, eq=False)
class Table:
    """It has only the steps in which some sensor read, so an outage counts against no sensor."""

    grid: Grid
    places: Ints  # of its steps on the grid
    values: Floats  # by sensor and step; NaN in a gap
    fresh: Flags  # by sensor and step; False in a gap, and where an earlier reading is held
    cut_off: frozenset[int] = frozenset()  # they would hold a reading at the end, but for an outage
    zero: float = 0.0  # what was subtracted from angles
    has_rises: bool = False  # the values are the rises of running totals

    def without(self, steps: Flags) -> Self:
        values, fresh = (each.compress(~steps, axis=1) for each in (self.values, self.fresh))
        return replace(self, places=self.places[~steps], values=values, fresh=fresh)


def bounded(log: SensorLog) -> SensorLog:
    """Some loggers write the largest float for an error, and squaring that would overflow."""
    values = (v.clip(-_HUGE, _HUGE) if max(-v.min(), v.max()) > _HUGE else v for v in log.values)
    return replace(log, values=tuple(values))


def table_of(log: SensorLog, step: int | None, period: float | None) -> Table:
    """A step holds the mean of a sensor's readings in it. `step` is in ns.

    A sensor that reports only on change has its latest reading instead.
    """
    usual = usual_step(usual_intervals(log), MIN_SENSORS)
    step = step or usual
    # Readings fall in the middle of their steps, so that a clock's jitter moves none to the next.
    grid = Grid(min(int(times[0]) for times in log.times) - min(step, usual) // 2, step)
    places = _places_with_readings(log, grid)
    check_size(len(places), step, log, "use a part of it, or give a longer --step")
    values = np.full((len(log.machines), len(places)), np.nan)
    fresh, cut_off = np.zeros(values.shape, bool), set()
    for sensor, (times, readings) in enumerate(zip(log.times, log.values, strict=True)):
        if not sensor or times is not log.times[sensor - 1]:
            own = grid.places(times)
            firsts = np.flatnonzero(np.append(True, own[1:] != own[:-1]))
            steps = _steps_of(own[firsts], places)
        fresh[sensor, steps] = True
        if longest := hold_on_change(log, sensor, grid):
            hold(values[sensor], places, log, sensor, grid, longest)
            if not log.on_change and _end_at_outages(values[sensor], fresh[sensor], places):
                cut_off.add(sensor)
        else:
            values[sensor, steps] = _means(readings, firsts, period)
    return Table(grid, places, values, fresh, frozenset(cut_off))


def _end_at_outages(held: Floats, fresh: Flags, places: Ints) -> bool:
    """No reading holds past an outage of the whole log, which may have hidden its change.

    Returns whether that took the sensor's last value.
    """
    outages = np.cumsum(np.diff(places, prepend=places[0]) > OUTAGE_STEPS)
    is_stale = outages > np.maximum.accumulate(np.where(fresh, outages, 0))
    ends_stale = bool(is_stale[-1] and not np.isnan(held[-1]))
    held[is_stale] = np.nan
    return ends_stale


def _places_with_readings(log: SensorLog, grid: Grid) -> Ints:
    clocks = {id(times): times for times in log.times}.values()
    count = max(int(grid.places(times[-1])) for times in clocks) + 1
    if count > sum(map(len, clocks)):  # mostly empty, so a mark for each step would cost more
        return distinct(grid.places(np.concatenate(list(clocks))))
    has_reading = np.zeros(count, bool)
    for times in clocks:
        has_reading[grid.places(times)] = True
    return np.flatnonzero(has_reading)


def _steps_of(own: Ints, places: Ints) -> Ints | slice:
    """Where a sensor's places are among all. Most logs need no search."""
    if len(own) == len(places):
        return slice(None)
    return own if len(places) == places[-1] + 1 else np.searchsorted(places, own)


def _means(readings: Floats, firsts: Ints, period: float | None) -> Floats:
    """Each is taken about its first reading, so that equal readings give exactly that one."""
    if len(firsts) == len(readings):
        return readings
    counts = np.diff(firsts, append=len(readings))
    offsets = wrapped(readings - np.repeat(readings[firsts], counts), period)
    means: Floats = readings[firsts] + np.add.reduceat(offsets, firsts) / counts
    return means
