"""A log: the readings of sensors that measure one quantity, through time."""

import fnmatch
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from banditfleet.sensors.reading.cells import moment
from banditfleet.sensors.reading.columns import DEVICE_HEALTH, Columns, Hints, quantity_of
from banditfleet.sensors.reading.rows import read_rows
from banditfleet.sensors.reading.sheet import FileSheet, FrameSheet, Sheet
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.files import expanded
from banditfleet_core.names import listing, lookalikes

Source: TypeAlias = str | PathLike[str] | Sequence[str | PathLike[str]] | pd.DataFrame
"""A file, a folder, several of either, or a data frame."""

MIN_SENSORS = 3  # to compare; of two that disagree, either could be wrong

_MAX_SHARE_TOO_SHORT = 0.05  # of all rows
_STATISTIC = re.compile(
    r"average|avg|mean|median|min(imum)?|max(imum)?|sum|total|st\.?d(ev)?", re.I
)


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
    sheet = _open(source)
    globs = [only] if isinstance(only, str) else list(only)
    hints = Hints({"time": time, "machine": machine, "value": value}, time_format, _option)
    columns = Columns(sheet, hints)
    roles = columns.for_judging(lambda sensors: _matching(sensors, globs) or sensors)
    readings: dict[str, tuple[Ints, Floats]] = {}
    for rows in read_rows(sheet, roles):
        if rows.machines:  # each row of a long log is a reading, so an empty cell is a loss too
            (heading,) = roles.values
            empty = rows.kept & np.isnan(rows.values[heading]) & ~rows.unreadable[heading]
            sheet.note_skipped(rows.lines[empty], "cell", "with no number")
            rows.skip_rare_names(np.where(rows.kept, rows.machines.codes, -1))
        readings |= {s.machine or s.heading: (s.times, s.values) for s in rows.series()}

    found = [name for name, (_, values) in readings.items() if not np.isnan(values).all()]
    if not found:
        raise sheet.error(f"no readings under {sheet.quoted()}; a reading is a time and a number")
    for glob in globs:
        if not _matching(found, [glob]):
            raise sheet.error(f"--only {glob!r} matches none of {listing(found)}")
    sensors = _matching(found, globs) if globs else _of_one_quantity(sheet, found)
    seen = [*readings, *([] if roles.machine else columns.labels(constant=True))]
    if not globs and (without_numbers := sorted({*seen} - {*found})):
        sheet.note(f"Left out, since they hold no number: {listing(without_numbers, 5)}.")
    if pair := lookalikes(sensors):
        sheet.note(f'"{pair[0]}" and "{pair[1]}" count as two sensors, though they look alike.')
    chosen = {"time": "+".join(roles.time)}
    if roles.machine:
        chosen |= {"machine": "+".join(roles.machine), "value": roles.values[0]}
    log = log_of({name: readings[name] for name in sensors}, rows.zone, chosen, sheet.notes())
    if isinstance(source, pd.DataFrame):
        return log
    return replace(log, name=Path(sheet.name).name, files=(Path(sheet.name),))


def _open(source: Source) -> Sheet:
    if isinstance(source, pd.DataFrame):
        return FrameSheet(source)
    sheet = FileSheet(expanded(source if isinstance(source, str | PathLike) else source[0]))
    sheet.skip_rows_without(set(sheet.headings), _MAX_SHARE_TOO_SHORT)
    return sheet


def _option(name: str, text: str) -> str:
    return f"--{name.replace('_', '-')} {shlex.quote(text)}"


def _matching(names: Iterable[str], globs: Sequence[str]) -> list[str]:
    return [n for n in names if n in globs or any(fnmatch.fnmatchcase(n, glob) for glob in globs)]


def _of_one_quantity(sheet: Sheet, names: Sequence[str]) -> list[str]:
    """The sensors of the one quantity that, by their names, enough of them measure."""
    # A column "mean" is a statistic of the sensors, unless several columns are called that.
    sensors = [name for name in names if not _STATISTIC.fullmatch(name) or f"{name} (2)" in names]
    by_quantity = defaultdict(list)
    for name in sensors if len(sensors) >= MIN_SENSORS else names:
        by_quantity[quantity_of(name)].append(name)
    # A sensor whose name tells nothing may measure anything, and most often temperature.
    unknown = by_quantity.pop("", [])
    if len(unknown) >= MIN_SENSORS:
        by_quantity["temperature"] += unknown
    common = [each for each, members in by_quantity.items() if len(members) >= MIN_SENSORS]
    common = [each for each in common if each not in DEVICE_HEALTH] or common
    if len(by_quantity) > 1 and len(common) != 1:
        examples = listing(members[0] for members in by_quantity.values())
        glob = _example_glob(by_quantity, common)
        raise sheet.error(
            f"the sensors measure different things, by names such as {examples}; "
            f"choose those of one kind with --only, such as --only '{glob}'"
        )
    kept = {*unknown, *by_quantity[next(iter(common or by_quantity), "")]}
    if others := sorted({*names} - kept):
        sheet.note(
            f"Left out, since they measure something else: {listing(others, 5)}. "
            "--only chooses the sensors."
        )
    return [name for name in names if name in kept]


def _example_glob(by_quantity: Mapping[str, list[str]], quantities: Sequence[str]) -> str:
    """A glob that picks just the sensors of one of the quantities, by a word in their names."""
    for members in (by_quantity[each] for each in quantities):
        for word in re.findall(r"[^\W\d_]+", members[0]):
            if fnmatch.filter(chain(*by_quantity.values()), f"*{word}*") == members:
                return f"*{word}*"
    return "*temp*"
