"""Finds the table in the first lines of a file: what separates its cells, and its header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from banditfleet.sensors.reading.cells import is_time
from banditfleet.sensors.reading.numbers import is_number

MAX_TITLE_LINES = 50
LINES_TO_SEE = MAX_TITLE_LINES + 30

INFLUX_ANNOTATIONS = ("#group", "#datatype", "#default")

_SEPARATORS = "\t;|,"  # the comma comes last, since it may be a decimal mark
_TIME_WORD = re.compile("time|date|zeit|datum|fecha|created|changed|epoch", re.I)
_CELLS_TO_SEE = 16


class Layout(NamedTuple):
    separator: str
    header: int | None  # its line, counting from 0; None if the file has none
    headings: list[str]
    first_row: int  # past any rows of units
    anchor: str  # a heading by which to know the header if it comes again


def find_layout(lines: Sequence[str], wanted: Collection[str] = ()) -> Layout | None:
    """The header is the first line with all `wanted` headings, or else the one most like one."""
    split = {each: [cells_of(line, each) for line in lines] for each in _SEPARATORS}
    for number in range(min(len(lines), MAX_TITLE_LINES + 1) if wanted else 0):
        for separator in reversed(_SEPARATORS):
            headings = headings_of(split[separator][number])
            by_key = {heading.lower(): heading for heading in headings}
            if all(heading.lower() in by_key for heading in wanted):
                anchor = max((by_key[heading.lower()] for heading in wanted), key=len)
                return Layout(separator, number, headings, number + 1, anchor)
    separator = max(split, key=lambda each: _data_cells(split[each]))
    if not _data_cells(split[separator]):
        separator = " "
        split[" "] = [cells_of(line.strip().removeprefix("# "), " ") for line in lines]
    return _by_content(split[separator], separator) if _data_cells(split[separator]) else None


def cells_of(line: str, separator: str) -> list[str]:
    reader = csv.reader(
        [line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True
    )
    return [cell.strip() for cell in next(reader)]


def headings_of(cells: Sequence[str]) -> list[str]:
    """Without those at the end that are empty."""
    headings = [cell.lstrip("\ufeff").strip().removeprefix("# ") for cell in cells]
    while headings and not headings[-1]:
        headings.pop()
    return headings


def _data_cells(rows: Sequence[list[str]]) -> int:
    cells = (cell for row in rows if len(row) > 1 for cell in row[:_CELLS_TO_SEE])
    return sum(is_number(cell) or is_time(cell) for cell in cells)


def _by_content(rows: Sequence[list[str]], separator: str) -> Layout:
    """Rows of data have a time, or else a number, in one column. The header has neither there."""
    times, numbers = (
        Counter(at for row in rows for at, cell in enumerate(row[:_CELLS_TO_SEE]) if test(cell))
        for test in (is_time, is_number)
    )
    timed = 2 * max(times.values(), default=0) >= max(numbers.values(), default=0)
    key, test = (
        ((times if timed else numbers).most_common(1)[0][0]),
        is_time if timed else is_number,
    )
    data = [number for number, row in enumerate(rows) if key < len(row) and test(row[key])]
    width = Counter(len(rows[number]) for number in data).most_common(1)[0][0]
    filled = max(len(headings_of(rows[number])) for number in data if len(rows[number]) == width)

    def likeness(number: int) -> tuple[bool, bool, int]:
        headings = headings_of(rows[number])
        count = len({*headings} - {""})
        # Unquoted decimal commas can make the rows twice as wide as the header.
        wide_enough = count >= 2 and len(headings) - headings.count("") >= filled // 2
        plausible = wide_enough and headings[0] not in INFLUX_ANNOTATIONS
        named = key < len(headings) and bool(_TIME_WORD.search(headings[key]))
        fits = filled <= len(headings) <= width
        return plausible, named and fits, min(count, filled) + fits

    above = data[len(data) // 2]
    candidates = [n for n in range(min(above, MAX_TITLE_LINES + 1)) if n not in data]
    header = max(candidates, key=likeness, default=None)
    if header is None or not likeness(header)[0]:
        first = next(number for number in data if len(rows[number]) == width)
        return Layout(separator, None, [""] * width, first, "")
    headings = headings_of(rows[header])
    first = header + 1
    while first not in data and first < above and not any(map(is_number, rows[first])):
        first += 1
    anchor = headings[key] if key < len(headings) else ""
    return Layout(separator, header, headings, first, anchor)
