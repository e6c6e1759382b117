"""Puts sensors with their own clocks and rates on one grid of equal time steps."""

from dataclasses import dataclass, replace

import numpy as np

from banditfleet.sensors.reading.cells import DAY, SECOND
from banditfleet.sensors.reading.log import SensorLog
from banditfleet_core.arrays import Flags, Floats, Ints
from banditfleet_core.errors import InputError

MAX_CELLS = 250_000_000  # steps × machines

_ROUND_SECONDS = (1, 2, 5, 10, 15, 20, 30, 60, 120, 300, 600, 900, 1200, 1800, 3600, DAY // SECOND)
_SAMPLE = 20_000  # readings, from which to tell how a sensor reports
_MIN_CHANGES = 12  # fewer tell nothing about that


@dataclass(frozen=True, eq=False)
class Steps:
    start: int  # in ns since 1970; step s begins at start + s·step
    step: int  # in ns
    values: Floats  # steps × machines; NaN in a gap
    fresh: Flags  # steps × machines; False in a gap, and where an earlier reading is held


def on_steps(
    log: SensorLog, step: int | None = None, *, min_sensors: int = 1, hold_slow: bool = False
) -> Steps:
    """Each step gets each sensor's last reading in it.

    `step` is in ns. By default it is the usual time between a sensor's readings, and long enough
    for `min_sensors` to read. A sensor that reports only on change holds its value until the next.
    With `hold_slow`, any other holds its value for one and a half of its usual intervals.
    """
    distinct = {id(times): times for times in log.times}  # a wide log's sensors may share theirs
    intervals = {key: _usual_interval(times) for key, times in distinct.items()}
    step = step or _usual_step([intervals[id(times)] for times in log.times], min_sensors)
    early = step // 10  # a clock that aims at the full minute may be just before it
    start = (min(int(times[0]) for times in log.times) + early) // step * step
    count = (max(int(times[-1]) for times in log.times) + early - start) // step + 1
    if count * len(log.machines) > MAX_CELLS:
        raise InputError(
            f"the log's {count:,} steps of {step / SECOND:g} s for {len(log.machines):,} sensors "
            f"are more than {MAX_CELLS:,} cells; use a part of it or, with judge, "
            "give a longer --step"
        )
    values = np.full((len(log.machines), count), np.nan)
    fresh = np.zeros(values.shape, bool)
    last_times, places = None, np.zeros(0, np.int64)  # places: the step of each reading
    for machine, (times, readings) in enumerate(zip(log.times, log.values, strict=True)):
        if times is not last_times:
            last_times, places = times, (times + (early - start)) // step
        row = values[machine]
        row[places] = readings
        fresh[machine] = ~np.isnan(row)
        if log.on_change:
            hold_steps = count
        elif _reports_on_change(times[:_SAMPLE], readings[:_SAMPLE]):
            hold_steps = 2 * int(np.diff(places).max())
        else:
            hold_steps = int(1.5 * intervals[id(times)] / step) if hold_slow else 0
        if hold_steps:
            lapses, never = log.lapses[machine] if log.lapses else times[:0], 2**62 - 1
            next_lapse = np.append(lapses, never)[np.searchsorted(lapses, times)]
            ends = np.minimum((next_lapse + (early - start)) // step, places + hold_steps + 1)
            _hold(row, places, ends)
    return Steps(start, step, values.T, fresh.T)


def without_repeats(log: SensorLog) -> SensorLog:
    """Drops the rows that only repeat a slow sensor's last reading, as Grafana's `fill` writes."""
    times, values = zip(*map(_without_repeats, log.times, log.values), strict=True)
    return replace(log, times=times, values=values)


def _without_repeats(times: Ints, values: Floats) -> tuple[Ints, Floats]:
    """Such a sensor changes at a slow and steady pace, and among more values than a switch has."""
    changes = np.flatnonzero(np.diff(values[:_SAMPLE])) + 1
    if 4 * len(changes) > len(values[:_SAMPLE]) or len({*values[changes]}) < _MIN_CHANGES:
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


def _usual_interval(times: Ints) -> float:
    """The median time between readings, or 0 if all are at one time."""
    intervals = np.diff(times)[:: len(times) // _SAMPLE + 1]
    return float(np.median(intervals[intervals > 0])) if intervals.any() else 0.0


def _usual_step(intervals: list[float], min_sensors: int) -> int:
    """The median of the sensors' intervals, as a round figure."""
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


def _hold(row: Floats, places: Ints, ends: Ints) -> None:
    """Repeats the reading at each place, up to its end or to the next reading."""
    steps = np.arange(places[0], len(row))
    last = np.searchsorted(places, steps, "right") - 1
    held = steps < ends[last]
    row[steps[held]] = row[places[last[held]]]
