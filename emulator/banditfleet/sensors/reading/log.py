"""A log: each sensor's readings through time, from a long or a wide table."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from fnmatch import fnmatchcase
from functools import reduce
from os import PathLike

import numpy as np
import pandas as pd

from banditfleet.sensors.reading.cells import NO_TIME
from banditfleet.sensors.reading.columns import Columns, Hints
from banditfleet.sensors.reading.moments import moment
from banditfleet.sensors.reading.numbers import to_numbers
from banditfleet.sensors.reading.quantities import comparable, without_housekeeping
from banditfleet.sensors.reading.rows import by_group, names_in, strays
from banditfleet.sensors.reading.sheet import FileTable, FrameTable, Table
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.files import expanded
from banditfleet_core.names import listing, lookalikes

_MOST_SHORT = 0.05  # of all rows; any more are how the file is written

_Readings = dict[str, tuple[Ints, Floats]]  # by machine; NaN is no reading


@dataclass(frozen=True, eq=False)
class Log:
    machines: tuple[str, ...]
    times: tuple[Ints, ...]  # for each machine: sorted, in ns since 1970
    values: tuple[Floats, ...]  # for each machine: finite, one for each time
    zone: tzinfo | None  # None if the file names none
    columns: dict[str, str]  # the headings chosen: "time", and in a long log "machine" and "value"
    notes: tuple[str, ...]  # what was skipped or assumed, a sentence each
    lapses: tuple[Ints, ...] = ()  # for each machine of a long log: when it said it had no value

    @property
    def on_change(self) -> bool:
        """Whether the file says that it holds only changes, as Home Assistant's does."""
        return self.columns.get("time") == "last_changed"

    def moment(self, ns: int) -> datetime:
        """A time as the file has it."""
        return moment(ns, self.zone)


def read_log(
    source: str | PathLike[str] | pd.DataFrame,
    *,
    time: str | None = None,
    machine: str | None = None,
    value: str | None = None,
    only: Iterable[str] = (),
) -> Log:
    """`time`, `machine` and `value` are headings, and `only` holds patterns of machines' names."""
    table = FrameTable(source) if isinstance(source, pd.DataFrame) else _open(source)
    given = {"time": time, "machine": machine, "value": value}
    columns = Columns(table, Hints(given, lambda role, text: f"--{role} {shlex.quote(text)}"))
    if not (timed := columns.time()):
        raise columns.ask(f"no column of times among {table.choices()}", "time")
    globs = [only] if isinstance(only, str) else list(only)
    if named := columns.sensor():
        readings, zone, chosen = _read_long(table, columns, timed, named, value)
    elif value:
        raise columns.ask(f"no column names the machines among {table.choices()}", "machine")
    else:
        (readings, zone), chosen = _read_wide(table, columns, globs), {}
    found = [name for name, (_, values) in readings.items() if not np.isnan(values).all()]
    if not found:
        raise table.error(f"no readings under {table.choices()}; a reading is a time and a number")
    machines = _select(table, found, globs)
    seen = [*readings, *([] if named else columns.labels(constant=True))]
    if not globs and (empty := sorted({*seen} - {*found})):
        table.notes.append(f"Left out, since they hold no number: {listing(empty, 5)}.")
    if pair := lookalikes(machines):
        table.notes.append(
            f'"{pair[0]}" and "{pair[1]}" count as two sensors, though they look alike.'
        )
    chosen = {"time": "+".join(timed), **chosen}
    return log_of({name: readings[name] for name in machines}, zone, chosen, table.notes)


def log_of(
    readings: _Readings, zone: tzinfo | None, columns: dict[str, str], notes: Iterable[str]
) -> Log:
    times, values, lapses = zip(*(_in_order(*each) for each in readings.values()), strict=True)
    is_long = "machine" in columns  # an empty cell of a wide log says nothing
    return Log(tuple(readings), times, values, zone, columns, tuple(notes), lapses * is_long)


def _open(path: str | PathLike[str]) -> FileTable:
    table = FileTable(expanded(path))
    table.skip_rows_without(set(table.headings), unless_over=_MOST_SHORT)
    return table


def _read_wide(
    table: Table, columns: Columns, globs: Sequence[str]
) -> tuple[_Readings, tzinfo | None]:
    sensors = columns.numbers()
    sensors = _matching(sensors, globs) or sensors
    clocks = columns.clocks(sensors)
    rows = table.read([heading for clock in clocks for heading in clock], sensors)
    readings, garbled, undated = {}, [], set[int]()
    for clock, own in clocks.items():
        times, zone, *_ = columns.read_times(rows, clock)
        timeless = times == NO_TIME
        lost = rows.loc[timeless, [*clock, *own]]
        undated.update(lost.index[(lost.notna() & (lost != "")).any(axis=1)])
        order: Ints | slice = slice(None)
        if timeless.any() or (np.diff(times) < 0).any():
            order = np.argsort(times, kind="stable")[timeless.sum() :]
        times = times[order]
        for sensor in own:
            values, bad = to_numbers(rows[sensor], table.mark)
            readings[sensor] = times, values[order]
            garbled += list(rows.index[bad & ~timeless])
    table.note_timeless(undated)
    table.note_skipped(garbled, "cell", "with no number")
    return readings, zone


def _read_long(
    table: Table, columns: Columns, timed: list[str], machine: list[str], wanted: str | None
) -> tuple[_Readings, tzinfo | None, dict[str, str]]:
    quantity = columns.quantity()
    if wanted and quantity and not columns.find(wanted):
        candidates = columns.unnamed_values()
    else:
        candidates, wanted = columns.values(), None
    if len(candidates := without_housekeeping(candidates)) != 1:
        problem = f"any of {table.choices(candidates)} could hold the readings"
        problem = problem if candidates else f"no column of numbers among {table.choices()}"
        raise columns.ask(problem, "value", next(iter(candidates), "HEADING"))
    value = candidates[0]
    rows = table.read([*timed, *machine, *filter(None, [quantity])], [value])
    if quantity and quantity.lower() != "unit_of_measurement":
        rows = _of_one_quantity(table, columns, rows, quantity, wanted)
    times, zone, *_ = columns.read_times(rows)
    values, _ = to_numbers(rows[value], table.mark)
    parts = [rows[heading] for heading in machine]
    codes, names = names_in(reduce(lambda a, b: a.astype(str) + " " + b.astype(str), parts))
    timeless, nameless, empty = times == NO_TIME, codes < 0, np.isnan(values)
    table.note_timeless(rows.index[timeless & ~(nameless & empty)])
    table.note_skipped(rows.index[nameless & ~timeless], "row", "with no machine's name")
    table.note_skipped(rows.index[empty & ~timeless & ~nameless], "cell", "with no number")
    codes[timeless] = -1
    stray = strays(codes)
    table.note_skipped(rows.index[stray], "row", "with a name that hardly any other has")
    codes[stray] = -1
    readings = {names[code]: (times[own], values[own]) for code, own in by_group(codes)}
    return readings, zone, {"machine": "+".join(machine), "value": value}


def _of_one_quantity(
    table: Table, columns: Columns, rows: pd.DataFrame, heading: str, wanted: str | None
) -> pd.DataFrame:
    """Of a run's export it takes the arm that was pulled most. Other kinds cannot be guessed."""
    codes, names = names_in(rows[heading])
    counts = np.bincount(codes[codes >= 0], minlength=len(names))
    kinds = [name for name, count in zip(names, counts, strict=True) if count > 1] or names
    if wanted is None and len(kinds) < 2:
        return rows
    if wanted is None and heading.lower() == "arm":
        wanted = names[counts.argmax()]
        table.notes.append(f"These are the pulls of arm {wanted}. --value names another arm.")
    if wanted is None or wanted not in names:
        raise columns.ask(f'by "{heading}", the rows measure {listing(kinds)}', "value", kinds[0])
    return rows[codes == names.index(wanted)]


def _matching(names: Iterable[str], globs: Sequence[str]) -> list[str]:
    return [n for n in names if n in globs or any(fnmatchcase(n, glob) for glob in globs)]


def _select(table: Table, names: list[str], globs: Sequence[str]) -> tuple[str, ...]:
    for glob in globs:
        if not _matching(names, [glob]):
            raise table.error(f"--only {glob!r} matches none of {listing(names)}")
    return tuple(_matching(names, globs)) if globs else comparable(table, names)


def _in_order(times: Ints, values: Floats) -> tuple[Ints, Floats, Ints]:
    """The readings, and the times that have none."""
    if (times[1:] < times[:-1]).any():
        order = np.argsort(times, kind="stable")
        times, values = times[order], values[order]
    gaps = np.isnan(values)
    return (times[~gaps], values[~gaps], times[gaps]) if gaps.any() else (times, values, times[:0])
