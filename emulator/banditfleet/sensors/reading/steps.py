"""Puts sensors with their own clocks and rates on one grid of equal time steps."""

from dataclasses import dataclass, replace
from itertools import starmap
from typing import NamedTuple

import numpy as np

from banditfleet.sensors.reading.cells import DAY, SECOND
from banditfleet.sensors.reading.log import SensorLog
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.errors import InputError

MAX_CELLS = 250_000_000  # steps × machines

_ROUND_SECONDS = (1, 2, 5, 10, 15, 20, 30, 60, 120, 300, 600, 900, 1200, 1800, 3600, DAY // SECOND)
_SAMPLE = 20_000  # readings, from which to tell how a sensor reports
_MIN_CHANGES = 12  # fewer tell nothing about that
_BURST = SECOND * 9 // 10  # the messages of one report are closer than this
_NEVER = 2**61  # as a step


class Grid(NamedTuple):
    start: int  # in ns since 1970; step s begins at start + s·step
    step: int  # in ns

    def places(self, times: Ints) -> Ints:
        """The step that each time falls in."""
        return (times - self.start) // self.step

    def begins(self, place: int) -> int:
        return self.start + self.step * int(place)


@dataclass(frozen=True, eq=False)
class Steps:
    start: int  # in ns since 1970; step s begins at start + s·step
    step: int  # in ns
    values: Floats  # steps × machines; NaN in a gap


def on_steps(log: SensorLog) -> Steps:
    """Every step from the first reading to the last, as a trace is replayed.

    A step gets each sensor's last reading in it. A sensor that reports only on change holds its
    value until the next, and any other for one and a half of its usual intervals.
    """
    intervals = usual_intervals(log)
    step = usual_step(intervals, min_sensors=1)
    early = step // 10  # a clock that aims at the full minute may be just before it
    start = (min(int(times[0]) for times in log.times) + early) // step * step
    grid = Grid(start - early, step)
    count = max(int(grid.places(times[-1])) for times in log.times) + 1
    check_size(count, step, log, "use a part of it")
    steps, values = np.arange(count), np.full((len(log.machines), count), np.nan)
    for machine, row in enumerate(values):
        longest = hold_on_change(log, machine, grid) or int(1.5 * intervals[machine] / step)
        hold(row, steps, log, machine, grid, longest)
    return Steps(start, step, values.T)


def check_size(count: int, step: int, log: SensorLog, fix: str) -> None:
    if count * len(log.machines) > MAX_CELLS:
        raise InputError(
            f"the log's {count:,} steps of {step / SECOND:g} s for {len(log.machines):,} sensors "
            f"are more than {MAX_CELLS:,} cells; {fix}"
        )


def hold_on_change(log: SensorLog, machine: int, grid: Grid) -> int:
    """For how many steps a value lasts, if the sensor reports only on change. Otherwise 0."""
    times, readings = log.times[machine], log.values[machine]
    if log.on_change:
        return _NEVER
    if _reports_on_change(times[:_SAMPLE], readings[:_SAMPLE]):
        return 2 * int(np.diff(grid.places(times)).max())
    return 0


def hold(row: Floats, steps: Ints, log: SensorLog, machine: int, grid: Grid, longest: int) -> None:
    """Gives each of these steps the sensor's latest reading, unless that is too old or lapsed."""
    times = log.times[machine]
    places, lapses = grid.places(times), log.lapses[machine] if log.lapses else times[:0]
    lapsed = np.append(grid.places(lapses), _NEVER)[np.searchsorted(lapses, times)]
    last_steps = np.clip(lapsed - 1, places, places + longest)
    latest = np.searchsorted(places, steps, "right") - 1
    held = (latest >= 0) & (steps <= last_steps[latest])
    row[held] = log.values[machine][latest[held]]


def without_repeats(log: SensorLog) -> SensorLog:
    """Drops the rows that only repeat a reading, as in a burst, or as Grafana's `fill` writes."""
    reports = map(_last_of_each_burst, log.times, log.values)
    times, values = zip(*starmap(_without_repeats, reports), strict=True)
    return replace(log, times=times, values=values)


def _last_of_each_burst(times: Ints, values: Floats) -> tuple[Ints, Floats]:
    """Zigbee2MQTT sends a device's whole state once for each quantity that the device reports."""
    waits = np.diff(times[:_SAMPLE])
    in_burst = waits < _BURST
    if not 0.1 * len(waits) < np.count_nonzero(in_burst) < 0.95 * len(waits):
        return times, values
    repeats = np.diff(values[:_SAMPLE])[in_burst] == 0
    if repeats.mean() < 0.25 or np.median(waits[~in_burst]) < 5 * _BURST:
        return times, values
    is_last = np.append(np.diff(times) >= _BURST, True)
    return times[is_last], values[is_last]


def _without_repeats(times: Ints, values: Floats) -> tuple[Ints, Floats]:
    """Such a sensor changes at a slow and steady pace, and among more values than a switch has."""
    some = values[:_SAMPLE]
    changes = np.flatnonzero(some[1:] != some[:-1]) + 1
    if 4 * len(changes) > len(some) or len({*values[changes]}) < _MIN_CHANGES:
        return times, values
    waits = np.diff(times[changes])
    pace = int(np.median(waits))
    if pace < 4 * _usual_interval(times) or np.mean(np.abs(waits - pace) < pace / 10) < 0.7:
        return times, values
    changed = np.diff(values, prepend=np.nan) != 0
    # If a value is still there half a pace after the next was due, the sensor has read it again.
    age = times - np.maximum.accumulate(np.where(changed, times, times[0]))
    times_read_again = np.maximum(age - pace // 2, 0) // pace
    kept = changed | (np.diff(times_read_again, prepend=0) > 0)
    return times[kept], values[kept]


def usual_intervals(log: SensorLog) -> list[float]:
    distinct = {id(times): times for times in log.times}  # a wide log's sensors may share theirs
    intervals = {key: _usual_interval(times) for key, times in distinct.items()}
    return [intervals[id(times)] for times in log.times]


def _usual_interval(times: Ints) -> float:
    """The median time between readings, or 0 if all are at one time."""
    intervals = np.diff(times)[:: len(times) // _SAMPLE + 1]
    return float(np.median(intervals[intervals > 0])) if intervals.any() else 0.0


def usual_step(intervals: list[float], min_sensors: int) -> int:
    """The median of the sensors' intervals as a round figure, and enough for `min_sensors`."""
    known = sorted(filter(None, intervals)) or [SECOND]
    usual = max(known[len(known) // 2], *known[:min_sensors])
    nearest = min(_ROUND_SECONDS, key=lambda seconds: abs(seconds * SECOND / usual - 1)) * SECOND
    if abs(nearest / usual - 1) < 0.15:
        return nearest
    unit = next((n * SECOND for n in (3600, 60, 1) if usual >= 2 * n * SECOND), None)
    return round(usual / unit) * unit if unit else max(int(float(f"{usual:.2g}")), 1)


def _reports_on_change(times: Ints, values: Floats) -> bool:
    """Such a sensor never repeats a value, often moves by its last digit, and reads irregularly."""
    changes = np.abs(np.diff(values))
    if len(changes) < _MIN_CHANGES or np.mean(changes == 0) > 0.01:
        return False
    if np.mean(changes < 1.5 * changes[changes > 0].min()) < 0.25:
        return False
    short, long = np.quantile(np.diff(times), [0.1, 0.9])
    return bool(long > 1.5 * short)
