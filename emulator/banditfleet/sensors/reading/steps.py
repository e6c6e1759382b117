"""Puts sensors with their own clocks and rates on one grid of time steps."""

from dataclasses import dataclass, replace

import numpy as np

from banditfleet.sensors.reading.log import Log
from banditfleet.sensors.reading.moments import DAY, SECOND
from banditfleet_core.arrays import Flags, Floats, Ints
from banditfleet_core.errors import InputError

MAX_CELLS = 250_000_000  # steps × machines

_ROUND_SECONDS = (1, 2, 5, 10, 15, 20, 30, 60, 120, 300, 600, 900, 1200, 1800, 3600, DAY // SECOND)
_ENOUGH = 20_000  # readings, to tell a sensor's habits by
_FEWEST_CHANGES = 12


@dataclass(frozen=True, eq=False)
class Steps:
    start: int  # in ns since 1970; step s begins at start + s·step
    step: int  # in ns
    values: Floats  # steps × machines; NaN in a gap
    fresh: Flags  # False in a gap, and where the last value is merely held


class TooManyStepsError(InputError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}; give a longer --step, or a part of the log")
        self.problem = problem


def on_steps(log: Log, step: int | None = None, *, fewest: int = 1, bridge: bool = False) -> Steps:
    """Each step has a sensor's last reading in it.

    `step` is in ns. By default it is the usual time between a sensor's readings, and long enough
    for `fewest` sensors to read. With `bridge`, a sensor that is slower than that keeps its value
    until its next reading is overdue.
    """
    distinct = {id(times): times for times in log.times}  # a wide log's sensors may share theirs
    intervals = {key: _usual_interval(times) for key, times in distinct.items()}
    step = step or _usual_step([intervals[id(times)] for times in log.times], fewest)
    early = step // 10  # a clock that aims at the full minute may be just before it
    start = (min(int(times[0]) for times in log.times) + early) // step * step
    count = (max(int(times[-1]) for times in log.times) + early - start) // step + 1
    if count * len(log.machines) > MAX_CELLS:
        raise TooManyStepsError(
            f"{count:,} steps of {step / SECOND:g} s for {len(log.machines):,} sensors are more "
            f"than {MAX_CELLS:,} cells"
        )
    values = np.full((len(log.machines), count), np.nan)
    fresh = np.zeros(values.shape, bool)
    placed, places = None, np.zeros(0, np.int64)
    for machine, (times, readings) in enumerate(zip(log.times, log.values, strict=True)):
        if times is not placed:
            placed, places = times, (times + (early - start)) // step
        row = values[machine]
        row[places] = readings
        fresh[machine] = ~np.isnan(row)
        if log.on_change:
            reach = count
        elif _reports_on_change(times[:_ENOUGH], readings[:_ENOUGH]):
            reach = 2 * int(np.diff(places).max())
        else:
            reach = int(1.5 * intervals[id(times)] / step) if bridge else 0
        if reach:
            lapses = log.lapses[machine] if log.lapses else times[:0]
            ends = np.append(lapses, np.iinfo(np.int64).max // 2)[np.searchsorted(lapses, times)]
            _hold(row, places, np.minimum((ends + (early - start)) // step, places + reach + 1))
    return Steps(start, step, values.T, fresh.T)


def without_refills(log: Log) -> Log:
    """Without the rows that repeat a slow sensor's last reading, as Grafana's `fill` does."""
    times, values = zip(*map(_without_refills, log.times, log.values), strict=True)
    return replace(log, times=times, values=values)


def _without_refills(times: Ints, values: Floats) -> tuple[Ints, Floats]:
    """Such a sensor changes at a slow and steady pace, and among more values than a switch has."""
    changes = np.flatnonzero(np.diff(values[:_ENOUGH])) + 1
    if 4 * len(changes) > len(values[:_ENOUGH]) or len({*values[changes]}) < _FEWEST_CHANGES:
        return times, values
    waits = np.diff(times[changes])
    pace = int(np.median(waits))
    if pace < 4 * _usual_interval(times) or np.mean(np.abs(waits - pace) < pace / 10) < 0.7:
        return times, values
    changed = np.diff(values, prepend=np.nan) != 0
    # A value that outlasts the pace by half was read again.
    age = times - np.maximum.accumulate(np.where(changed, times, times[0]))
    again = np.maximum(age - pace // 2, 0) // pace
    kept = changed | (np.diff(again, prepend=0) > 0)
    return times[kept], values[kept]


def _usual_interval(times: Ints) -> float:
    """0 if there is none."""
    intervals = np.diff(times)[:: len(times) // _ENOUGH + 1]
    return float(np.median(intervals[intervals > 0])) if intervals.any() else 0.0


def _usual_step(intervals: list[float], fewest: int) -> int:
    """That of the middle sensor, as a round figure."""
    known = sorted(filter(None, intervals)) or [SECOND]
    usual = max(known[len(known) // 2], *known[:fewest])
    nearest = min(_ROUND_SECONDS, key=lambda seconds: abs(seconds * SECOND / usual - 1)) * SECOND
    if abs(nearest / usual - 1) < 0.15:
        return nearest
    unit = next((n * SECOND for n in (3600, 60, 1) if usual >= 2 * n * SECOND), None)
    return round(usual / unit) * unit if unit else max(int(float(f"{usual:.2g}")), 1)


def _reports_on_change(times: Ints, values: Floats) -> bool:
    """It never repeats a value, though it often moves by its least step, and it keeps no pace."""
    changes = np.abs(np.diff(values))
    if len(changes) < _FEWEST_CHANGES or np.mean(changes == 0) > 0.01:
        return False
    if np.mean(changes < 1.5 * changes[changes > 0].min()) < 0.25:
        return False
    short, long = np.quantile(np.diff(times), [0.1, 0.9])
    return bool(long > 1.5 * short)


def _hold(row: Floats, places: Ints, ends: Ints) -> None:
    """Fill the gap after each reading with it, up to the step of its end."""
    steps = np.arange(places[0], len(row))
    last = np.searchsorted(places, steps, "right") - 1
    held = steps < ends[last]
    row[steps[held]] = row[places[last[held]]]
