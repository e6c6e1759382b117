"""Reads the chosen columns of a sheet into tidy rows: a time, a machine, an arm and values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from banditfleet.sensors.reading.cells import NO_TIME, NameColumn, Times, to_numbers
from banditfleet.sensors.reading.clocks import read_times
from banditfleet.sensors.reading.columns import Roles
from banditfleet.sensors.reading.quantities import likeliest
from banditfleet.sensors.reading.series import places_by_code
from banditfleet.sensors.reading.sheet import Sheet
from banditfleet_core.arrays import Flags, Floats, Ints
from banditfleet_core.names import check_name, from_cell, listing

WATCH_HEADINGS = ["time", "sensor", "value", "alert"]
"""Those of a log that `watch` writes. A row with an alert is no reading, and no lapse."""


class Series(NamedTuple):
    """One column's values in the rows of one machine and arm, in the order of time."""

    machine: str | None  # None in a wide table
    arm: str | None  # None with no column of arms
    heading: str
    rows: Ints  # their places among all rows
    times: Ints
    values: Floats


@dataclass(eq=False)
class Rows:
    """Tidy rows, in the order of the file. Every array has one entry a row."""

    sheet: Sheet
    lines: Ints
    times: Times  # all 0 if times were not read
    machines: NameColumn | None
    arms: NameColumn | None
    kept: Flags  # False for a row that is skipped
    # By heading, the parts of `Numbers`:
    values: dict[str, Floats] = field(default_factory=dict)
    unreadable: dict[str, Flags] = field(default_factory=dict)
    units: dict[str, NameColumn] = field(default_factory=dict)

    def skip(self, rows: Flags, why: str) -> None:
        self.sheet.note_skipped(self.lines[rows & self.kept], "row", why)
        self.kept &= ~rows

    def skip_rare_names(self, codes: Ints) -> None:
        """Skips the rows of a name that has one or two values, where another has a hundred.

        Such a name is taken to be garbled, unless over 1% of all rows have one.
        """
        counts = np.bincount(codes + 1) * len(self.values)
        counts[0] = 0
        rare = (counts > 0) & (counts <= 2)
        if counts.max() >= 100 and counts[rare].sum() <= 0.01 * (len(codes) * len(self.values)):
            self.skip(rare[codes + 1], "with a name that hardly any other has")

    def series(self) -> Iterator[Series]:
        """The kept rows, by machine, then by arm, then by column."""
        groups = self.machines.codes if self.machines else np.zeros(len(self.lines), np.int64)
        if self.arms:
            groups = groups * len(self.arms.names) + self.arms.codes
        kept = np.flatnonzero(self.kept)
        for places in places_by_code(groups[kept]):
            rows = kept[places]
            machine, arm = (
                column.names[column.codes[rows[0]]] if column else None
                for column in (self.machines, self.arms)
            )
            times = self.times.ns[rows]  # a wide table's sensors share these
            is_whole = len(rows) == len(self.lines)  # then the columns need no copy
            if (times[1:] < times[:-1]).any():
                order = np.argsort(times, kind="stable")
                rows, times, is_whole = rows[order], times[order], False
            for heading, values in self.values.items():
                own = np.ascontiguousarray(values) if is_whole else values[rows]
                yield Series(machine, arm, heading, rows, times, own)


def read_rows(
    sheet: Sheet, roles: Roles, *, timed: bool = True, exact: bool = False, fractions: bool = False
) -> list[Rows]:
    """The rows of each log in the sheet. There is one log, unless several stand side by side.

    Rows that lack a time or a name are skipped, and what is skipped is noted in the sheet.

    `exact` parses numbers with Python, right to the last bit, as a digest needs. pandas is faster.
    `fractions` says that they lie in [0, 1], so that 84% is 0.84, and so is 0,840.
    """
    logs = [(roles.time if timed else (), roles.values)]
    if roles.side_by_side:
        logs = [((time,), tuple(values)) for time, values in roles.side_by_side.items()]
    texts = [each for time, _ in logs for each in time] + roles.names
    has_alerts = sheet.headings == WATCH_HEADINGS and not roles.rules.for_trace
    cells = sheet.read([*texts, *roles.values]) if exact else sheet.read(texts, roles.values)
    if has_alerts:
        cells = cells[cells[roles.values[0]].replace("", None).notna()]
    if roles.quantity:
        cells = _of_one_quantity(sheet, roles, cells, roles.quantity)
    return [_tidy(sheet, roles, cells, time, values, fractions=fractions) for time, values in logs]


def _tidy(
    sheet: Sheet,
    roles: Roles,
    cells: pd.DataFrame,
    time: Sequence[str],
    headings: Sequence[str],
    *,
    fractions: bool,
) -> Rows:
    machines = _read_names(cells, roles.machine) if roles.machine else None
    times = Times(np.zeros(len(cells), np.int64), None)
    if time:
        times = read_times(sheet, roles, {each: cells[each] for each in time}, machines)
    arms = _read_names(cells, [roles.arm]) if roles.arm else None
    timeless, nameless = times.ns == NO_TIME, np.zeros(len(cells), bool)
    for column in filter(None, [machines, arms]):
        nameless |= column.codes < 0
    # A blank row lacks both, but nothing is lost with it, so it gets no note.
    kept = np.ones(len(cells), bool)
    if (timeless | nameless).any():
        lacking = cells.loc[timeless | nameless, [*time, *roles.names, *headings]]
        kept[timeless | nameless] = (lacking.notna() & (lacking != "")).any(axis=1)

    rows = Rows(sheet, cells.index.to_numpy(), times, machines, arms, kept)
    rows.skip(timeless, "with no time, or one far from all others")
    rows.skip(nameless, "with no machine or no arm" if arms else "with no machine's name")
    mark = "either" if fractions else sheet.decimal_mark
    for heading in headings:
        values, unreadable, units = to_numbers(
            cells[heading],
            mark,
            percent_as_fraction=fractions,
            as_written=not roles.rules.for_trace,
        )
        if units := units or (_read_names(cells, [roles.unit]) if roles.unit else None):
            rows.units[heading] = units
        rows.values[heading], rows.unreadable[heading] = values, unreadable
        sheet.note_skipped(rows.lines[unreadable & rows.kept], "cell", "with no number")
    return rows


def _of_one_quantity(sheet: Sheet, roles: Roles, cells: pd.DataFrame, heading: str) -> pd.DataFrame:
    """The rows of the wanted quantity. In a run's export that is by default the most pulled arm."""
    wanted, (codes, names) = roles.wanted_quantity, _read_names(cells, [heading])
    counts = np.bincount(codes[codes >= 0], minlength=len(names))
    quantities = [name for name, count in zip(names, counts, strict=True) if count > 1] or names
    if wanted is None and len(quantities) < 2:
        return cells
    if wanted is None and heading.lower() == "arm":
        wanted = names[counts.argmax()]
        sheet.note(f"These are the pulls of arm {wanted}. --value names another arm.")
    if wanted is None or wanted not in names:
        raise sheet.error(
            f'by "{heading}", the rows measure {listing(quantities) or "nothing"}; '
            f"give {roles.hints.option('value', likeliest(quantities or ['HEADING']))}"
        )
    return cells[codes == names.index(wanted)]


def _read_names(cells: pd.DataFrame, headings: Sequence[str]) -> NameColumn:
    """Several columns are joined with spaces."""
    joined = reduce(lambda a, b: a.astype(str) + " " + b.astype(str), map(cells.get, headings))
    codes, distinct = pd.factorize(joined)
    places: dict[str, int] = {}
    place_of_code = np.full(len(distinct) + 1, -1)  # the code of a missing cell is -1
    for code, cell in enumerate(distinct):
        try:
            name = check_name(from_cell(str(cell).strip()))
        except ValueError:
            continue
        place_of_code[code] = places.setdefault(name, len(places))
    return NameColumn(place_of_code[codes], list(places))
