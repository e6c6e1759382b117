"""Finds the runs of equal readings during which the other sensors moved."""

from typing import NamedTuple

import numpy as np

from banditfleet.sensors.judging.middle import known, middle_of, quantile
from banditfleet.sensors.judging.scale import LASTING, Scale
from banditfleet.sensors.judging.table import Table
from banditfleet.sensors.reading.series import runs
from banditfleet_core.arrays import Floats

_MAX_LAG = 4  # steps by which a sound sensor may lead or lag the others
_BY_CHANCE = 1e-4  # a run of equal readings may be frozen if it is less likely than this


class Run(NamedTuple):
    """A long run of equal readings from one sensor."""

    sensor: int
    start: int
    stop: int
    reading: float
    unusual: bool  # the sensor usually changes at every reading, and has not just reached an end


def frozen_runs(table: Table, course: Floats, scale: Scale) -> list[Run]:
    """`course` is the median of all sensors, by step.

    An unusual run needs less movement, and is compared with the sensors that are in no such run.
    So even a majority that freezes does not outvote the rest.
    """
    found = [
        run
        for sensor in range(len(table.values))
        for run in _equal_runs(table, sensor, course, scale)
    ]
    ends = np.nanmin(course, initial=np.inf), np.nanmax(course, initial=-np.inf)
    offsets = {
        sensor: _usual_offset(table.values[sensor], course, ends)
        for sensor in {run.sensor for run in found}
    }
    frozen, doubtful = [], []
    for run in found:
        # Sensors stop at the ends of their range, as hygrometers do in fog, and one that reads high
        # stops first. So the others count as moving only up to where this one would stop.
        stops_at = run.reading - offsets[run.sensor]
        low = stops_at if run.reading <= ends[0] else -np.inf
        high = stops_at if run.reading >= ends[1] else np.inf
        enough = scale.least_movement(scale.digits[run.sensor])
        moved = ranges_over(course[run.start : run.stop].clip(low, high), enough)
        if moved and _two_others_move(table, run, enough):
            frozen.append(run)
        elif run.unusual:
            doubtful.append(run)
    if doubtful:
        moving = _median_without(table, [run for run in found if run.unusual], scale.period)
        for run in doubtful:
            others = known(moving[run.start : run.stop])
            # When a whole logger stalls, the odd jump of one sensor does not show that it is live.
            changes = int(np.count_nonzero(np.diff(others)))
            enough = scale.least_movement(10 * scale.digits[run.sensor]) / 2
            moved = changes >= LASTING / 2 and ranges_over(others, enough)
            # A still quantity never moves that far, but its sound sensors go on flickering.
            if moved or (scale.is_still and changes >= max(len(others), LASTING) / 2):
                frozen.append(run)
    return frozen


def ranges_over(median: Floats, enough: float) -> bool:
    """Whether the median ranged over more than `enough`, leaving out its briefest extremes."""
    ordered = np.sort(known(median))
    if len(ordered) <= 4 * _MAX_LAG:
        return False
    return bool(ordered[-1 - _MAX_LAG] - ordered[_MAX_LAG] > enough)


def _two_others_move(table: Table, run: Run, enough: float) -> bool:
    """Where sensors differ much, the median may be just one of them, going its own way."""
    present = moved = 0
    for sensor, values in enumerate(table.values[:, run.start : run.stop]):
        if sensor != run.sensor and len(readings := known(values)):
            present, moved = present + 1, moved + int(np.ptp(readings) > enough)
            if moved == 2:
                break
    return moved >= min(present, 2)


def _usual_offset(values: Floats, course: Floats, ends: tuple[float, float]) -> float:
    """How far a sensor reads above the median while both move."""
    moving = (ends[0] < course) & (course < ends[1]) & (np.diff(values, prepend=np.nan) != 0)
    offsets = known((values - course)[moving])
    return quantile(offsets) if len(offsets) >= LASTING else 0.0


def _median_without(table: Table, found: list[Run], period: float | None) -> Floats:
    left_out = np.zeros(table.values.shape, bool)
    for run in found:
        left_out[run.sensor, run.start : run.stop] = True
    return middle_of(table.values, period, left_out).median


def _equal_runs(table: Table, sensor: int, course: Floats, scale: Scale) -> list[Run]:
    fresh = table.fresh[sensor]
    readings = table.values[sensor] if fresh.all() else table.values[sensor, fresh]
    equal = readings[1:] == readings[:-1]
    repeats = runs(equal)
    firsts, lasts = repeats[repeats[:, 1] - repeats[:, 0] >= LASTING - 1].T
    if not len(firsts):
        return []
    lengths, stuck_at = lasts - firsts + 1, readings[firsts]
    changes = np.count_nonzero(~equal)
    changes_often = changes > max(LASTING, 0.8 * (len(readings) - lengths.sum()))
    ordered = np.sort(readings)
    counts = np.searchsorted(ordered, stuck_at, "right") - np.searchsorted(ordered, stuck_at)
    elsewhere = counts - lengths  # how often the sensor has each run's value outside it
    # Where readings are random and mostly the same, as a count of packets is, long runs are usual.
    shares = elsewhere / np.maximum(len(readings) - lengths, 1)
    unlikely = len(readings) * shares**lengths < _BY_CHANCE
    is_no_end = (ordered[0] < stuck_at) & (stuck_at < ordered[-1])
    jumped = (firsts > 0) & (np.abs(stuck_at - readings[firsts - 1]) > scale.span)
    unusual = changes_often & (is_no_end | (jumped & (elsewhere < LASTING)))
    steps = np.flatnonzero(fresh)
    starts, stops = steps[firsts], steps[lasts] + 1
    # Most runs are nights, in which nothing moved. Those are ruled out here, all at once.
    edges = np.c_[starts, stops - 1].ravel()
    moved = np.fmax.reduceat(course, edges)[::2] > np.fmin.reduceat(course, edges)[::2]
    kept = (moved | unusual) & unlikely
    fields = (each[kept].tolist() for each in (starts, stops, stuck_at, unusual))
    return [Run(sensor, *run) for run in zip(*fields, strict=True)]
