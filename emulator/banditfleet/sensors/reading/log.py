"""A log: the readings of sensors that measure one quantity, through time."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from banditfleet.sensors.reading.cells import unsettled_days
from banditfleet.sensors.reading.choice import choose_sensors, matching
from banditfleet.sensors.reading.clocks import check_jumps_back, parse_zone
from banditfleet.sensors.reading.columns import Columns, Hints, Roles, option
from banditfleet.sensors.reading.files import Files, Found
from banditfleet.sensors.reading.joining import Part, join, merged, shared_zone
from banditfleet.sensors.reading.moments import moment
from banditfleet.sensors.reading.rows import Rows, Series, read_rows
from banditfleet.sensors.reading.sheet import FrameSheet, NoLogError, printable
from banditfleet.sensors.reading.units import Readings, in_shared_units, units_in, usual_spelling
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.errors import InputError
from banditfleet_core.files import expanded
from banditfleet_core.names import listing, lookalikes

Source: TypeAlias = str | PathLike[str] | Sequence[str | PathLike[str]] | pd.DataFrame
"""A file, a folder, several of either, or a data frame."""

FRAME = "the data frame"  # its place in a message

_MAX_NOTES_ON_FILES = 12


@dataclass(frozen=True, eq=False)
class SensorLog:
    machines: tuple[str, ...]
    times: tuple[Ints, ...]  # for each machine: sorted, in ns since 1970
    values: tuple[Floats, ...]  # for each machine: finite, one for each time
    zone: tzinfo | None  # None if the file names none
    columns: dict[str, str]  # the headings chosen: "time", and in a long log "machine" and "value"
    notes: tuple[str, ...]  # what was skipped or assumed, a sentence each
    lapses: tuple[Ints, ...] = ()  # for each machine of a long log: the times of rows with no value
    name: str = "the table"  # or the file's or the folder's name, or "3 files"
    files: tuple[Path, ...] = ()  # every file that was read

    @property
    def on_change(self) -> bool:
        """Whether the file says that it holds only changes, as Home Assistant's does."""
        return self.columns.get("time") == "last_changed"

    def moment(self, ns: int) -> datetime:
        """A time as the file has it."""
        return moment(ns, self.zone)


def log_of(
    readings: Mapping[str, tuple[Ints, Floats]],
    zone: tzinfo | None,
    columns: dict[str, str],
    notes: Iterable[str],
) -> SensorLog:
    """`readings` has each machine's sorted times, and its values, with NaN where it had none."""
    times, values, lapses = zip(*(_without_nan(*each) for each in readings.values()), strict=True)
    if "machine" not in columns:  # in a wide log, an empty cell says nothing about its sensor
        lapses = ()
    return SensorLog(tuple(readings), times, values, zone, columns, tuple(notes), lapses)


def _without_nan(times: Ints, values: Floats) -> tuple[Ints, Floats, Ints]:
    """The times and values of the readings, and the times that have none."""
    gaps = np.isnan(values)
    return (times[~gaps], values[~gaps], times[gaps]) if gaps.any() else (times, values, times[:0])


def read_log(
    source: Source,
    *,
    time: str | None = None,
    time_format: str | None = None,
    zone: str | None = None,
    machine: str | None = None,
    value: str | None = None,
    only: Iterable[str] = (),
) -> SensorLog:
    """Reads the sensors that `judge` compares. The arguments are `judge`'s."""
    globs = [only] if isinstance(only, str) else list(only)
    headings = {"time": time, "machine": machine, "value": value}
    hints = Hints(headings, time_format, option, None if zone is None else parse_zone(zone))
    if isinstance(source, pd.DataFrame | pd.Series):
        place, name, files = FRAME, "the table", []
        found, passed_over = [Found(FrameSheet(place, pd.DataFrame(source)), (name,), True)], []
    else:
        paths = [*map(expanded, [source] if isinstance(source, str | PathLike) else source)]
        opened = Files(paths, value, machine)
        found, passed_over, files = opened.found, opened.passed_over, opened.read
        place = name = f"{len(files):,} files"
        if len(paths) == 1:
            place, name = str(paths[0]), printable(Path(os.path.abspath(paths[0])).name)  # noqa: PTH100

    parts, notes = _read_parts(found, hints, globs, passed_over)
    if not parts:
        raise (
            passed_over[0]
            if passed_over
            else InputError(f"{place}: there is no log; name a file, or a folder that holds some")
        )
    shown_in = shared_zone(parts)
    readings, globs = join(place, parts, globs, notes)
    readings = dict(zip(readings, in_shared_units([*readings.values()], notes), strict=True))
    columns = parts[0].columns
    sensors = choose_sensors(place, readings, globs, notes, wide="machine" not in columns)
    if pair := lookalikes(sensors):
        notes.append(f'"{pair[0]}" and "{pair[1]}" count as two sensors, though they look alike.')
    chosen = {each: (readings[each].times, readings[each].values) for each in sensors}
    log = log_of(chosen, shown_in, columns, dict.fromkeys(notes))
    return replace(log, name=name, files=tuple(files))


def _read_parts(
    found: list[Found], hints: Hints, globs: Sequence[str], passed_over: list[NoLogError]
) -> tuple[list[Part], list[str]]:
    """What each sheet holds, and the notes on them. It empties `found`, to free their bytes."""
    several, named = len(found) > 1, {each.sheet.name for each in found if each.is_named}

    @contextmanager
    def unless_no_log(each: Found) -> Iterator[None]:
        try:
            yield
        except NoLogError as error:
            if each.is_named:
                raise
            passed_over.insert(0, error)  # it came nearer to being a log than those before

    def choose(sensors: list[str]) -> list[str]:  # of several files, a glob may pick some
        return ([] if several else matching(sensors, globs)) or sensors

    planned, days = [], set[str]()
    while found:
        with unless_no_log(each := found.pop()):
            columns = Columns(
                each.sheet, replace(hints, headings={**hints.headings, **each.sheet.roles})
            )
            roles = columns.for_judging(choose, among_files=several)
            labels = [] if roles.machine else columns.labels(constant=True)
            planned.append((each, roles, labels))
            days |= unsettled_days(each.sheet.title.split())
            for heading in roles.time if several else ():
                days |= unsettled_days(each.sheet.sample[heading])

    parts, without_numbers, files_by_note = [], set[str](), defaultdict(list)
    while planned:
        each, roles, labels = planned.pop()
        with unless_no_log(each):
            rules = roles.rules._replace(
                other_days=sorted(days), day=_day_in(each.route) if several else None
            )
            part, empty = _read_part(each, replace(roles, rules=rules))
            parts.append(part)
            without_numbers |= {*labels, *empty}
            for note in each.sheet.notes():
                files_by_note[note].append(each.sheet.name)

    for part in _lists_of_sensors(parts, named):
        parts.remove(part)
        passed_over.append(NoLogError(f"{part.name}: one row for each name, unlike the logs"))
    notes = [
        note if len(names) >= len(parts) else f"{listing(names, 2)}: {note}"
        for note, names in files_by_note.items()
    ]
    notes = _at_most(notes) + _at_most([f"Passed over {error}." for error in passed_over])
    without_numbers -= {name for part in parts for name in part.readings}
    if without_numbers and not globs:
        notes.append(f"Left out, since they hold no number: {listing(sorted(without_numbers))}.")
    return parts, notes


def _lists_of_sensors(parts: Sequence[Part], named: Collection[str]) -> list[Part]:
    """The tables beside the logs that have a row for each sensor, as with the day it was set up."""
    rows = {part: max(len(each.times) for each in part.readings.values()) for part in parts}
    logs = [part.columns for part in parts if rows[part] > 1]
    return [
        part
        for part in parts
        if rows[part] == 1 and "machine" in part.columns and part.name not in named
        if logs and part.columns not in logs
    ]


def _at_most(notes: list[str]) -> list[str]:
    more = len(notes) - _MAX_NOTES_ON_FILES
    return notes if more < 2 else [*notes[:-more], f"There are {more:,} more notes of that kind."]


def _day_in(route: Sequence[str]) -> str | None:
    """The date in a file's name, or in its folders'."""
    days = re.findall(r"(?<!\d)(20\d\d)[-_./]?([01]\d)[-_./]?([0-3]\d)(?!\d)", "/".join(route[-3:]))
    return "-".join(days[-1]) if days else None


def _read_part(found: Found, roles: Roles) -> tuple[Part, list[str]]:
    """Also gives the sensors that have no reading."""
    sheet, readings, notes = found.sheet, {}, list[str]()
    units = units_in({heading: sheet.captions.get(heading, "") for heading in roles.values})
    for rows in read_rows(sheet, roles):
        if rows.machines:  # each row of a long log is a reading, so an empty cell is a loss too
            (heading,) = roles.values
            empty = rows.kept & np.isnan(rows.values[heading]) & ~rows.unreadable[heading]
            sheet.note_skipped(rows.lines[empty], "cell", "with no number")
            rows.skip_rare_names(np.where(rows.kept, rows.machines.codes, -1))
        is_sorted = not (rows.times.ns[1:] < rows.times.ns[:-1]).any()
        for series in rows.series():
            if not is_sorted and (series.rows[1:] < series.rows[:-1]).any():
                own = np.sort(series.rows)
                values = rows.values[series.heading][own]
                check_jumps_back(sheet, rows.lines[own], rows.times.ns[own], values)
            pieces = _by_unit(rows, series, units[series.heading])
            readings[series.machine or series.heading] = merged(pieces, notes)
    for note in notes:
        sheet.note(note)
    filled = {name: each for name, each in readings.items() if not np.isnan(each.values).all()}
    if not filled:
        raise sheet.no_log(f"no readings under {sheet.quoted()}; a reading is a time and a number")
    columns = {"time": "+".join(roles.time)}
    if roles.machine:
        columns |= {"machine": "+".join(roles.machine), "value": roles.values[0]}
    ends = [time for each in filled.values() for time in (each.times[0], each.times[-1])]
    clock = rows.times._replace(ns=np.array([min(ends), max(ends)]))
    return Part(sheet.name, found.route, filled, clock, columns), [*readings.keys() - filled.keys()]


def _by_unit(rows: Rows, series: Series, unit: str) -> list[Readings]:
    """A sensor's readings in each unit that its cells have, or else in that of its heading."""
    caption = rows.sheet.captions.get(series.heading, "")
    whole = Readings(series.times, series.values, unit, caption)
    if not (units := rows.units.get(series.heading)):
        return [whole]
    codes, names = units.codes[series.rows], [*map(usual_spelling, units.names), ""]
    return [
        Readings(whole.times[own], whole.values[own], names[code] or whole.unit, caption)
        for code in np.unique(codes)
        for own in [codes == code]
    ]
