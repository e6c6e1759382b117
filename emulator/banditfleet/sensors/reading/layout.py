"""Finds the separator and the header among the first lines of a CSV file."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from banditfleet.sensors.reading.cells import is_number, is_time

MAX_TITLE_LINES = 50
LAYOUT_LINES = MAX_TITLE_LINES + 30  # the layout is found from this many lines,
_LAYOUT_CELLS = 16  # and from this many cells of each
INFLUX_ANNOTATIONS = ("#group", "#datatype", "#default")

_SEPARATORS = "\t;|,"  # the comma comes last, since it may be a decimal mark
_TIME_HEADING = re.compile("time|date|zeit|datum|fecha|created|changed|epoch", re.I)
_PORT = re.compile(r"port ?\d+", re.I)
_MAX_HEADER_LINES = 4


class Layout(NamedTuple):
    separator: str
    header_line: int | None  # None if the file has no header
    headings: list[str]
    first_row: int  # its line, past any rows of units
    key_heading: str  # the heading to search for, to find further headers


def find_layout(
    lines: Sequence[str], expected: Collection[str], *, for_trace: bool
) -> Layout | None:
    """None if the lines hold no number and no time.

    The separator is the one that gives the most numbers and times, unless some line has all the
    `expected` headings.
    """
    for number in range(min(len(lines), MAX_TITLE_LINES + 1) if expected else 0):
        for separator in reversed(_SEPARATORS):
            headings = headings_of(cells_of(lines[number], separator))
            by_lower_case = {heading.lower(): heading for heading in headings}
            if all(heading.lower() in by_lower_case for heading in expected):
                key = max((by_lower_case[heading.lower()] for heading in expected), key=len)
                return Layout(separator, number, headings, number + 1, key)
    text = "".join(lines)
    split = {each: [cells_of(line, each) for line in lines] for each in _SEPARATORS if each in text}
    if not (found := [each for each, rows in split.items() if any(_are_data(rows))]):
        rows = [cells_of(line.strip().removeprefix("# "), " ") for line in lines]
        return _layout_by_content(rows, " ", for_trace) if any(_are_data(rows)) else None
    separator = max(found, key=lambda each: sum(_are_data(split[each]))) if found[1:] else found[0]
    return _layout_by_content(split[separator], separator, for_trace)


def _layout_by_content(rows: Sequence[list[str]], separator: str, for_trace: bool) -> Layout:
    """Tells data from the rest by a key column: the one with the most times, or else numbers.

    Of the lines that have no time or number there, the header is the one that fits the data best.
    """
    cells = [cell for row in rows for cell in row[:_LAYOUT_CELLS]]
    places = [at for row in rows for at in range(len(row))[:_LAYOUT_CELLS]]
    times, numbers = (Counter(compress(places, map(test, cells))) for test in (is_time, is_number))
    has_times = 2 * max(times.values(), default=0) >= max(numbers.values(), default=0)
    counts, is_data = (times, is_time) if has_times else (numbers, is_number)
    key = counts.most_common(1)[0][0]
    data = [number for number, row in enumerate(rows) if key < len(row) and is_data(row[key])]
    if not for_trace and [rows[number][key].isalpha() for number in data[:2]] == [True, False]:
        del data[0]  # "No" above numbers is their heading, and no switch that is off
    width = Counter(len(rows[number]) for number in data).most_common(1)[0][0]
    whole = [rows[number] for number in data if len(rows[number]) == width]
    is_full = any(headings_of(row[-1:]) for row in whole)
    filled = width if is_full else max(len(headings_of(row)) for row in whole)

    def rank_as_header(number: int) -> tuple[bool, bool, int]:
        headings = headings_of(rows[number])
        count = len({*headings} - {""})
        # Unquoted decimal commas can make the rows twice as wide as the header.
        wide_enough = count >= 2 and len(headings) - headings.count("") >= filled // 2
        plausible = wide_enough and headings[0] not in INFLUX_ANNOTATIONS
        names_the_time = key < len(headings) and bool(_TIME_HEADING.search(headings[key]))
        fits = filled <= len(headings) <= width
        return plausible, names_the_time and fits, min(count, filled) + fits

    middle = data[len(data) // 2]  # a title may look like data, so the first says too little
    candidates = sorted({*range(min(middle, MAX_TITLE_LINES + 1))} - {*data})
    header = max(candidates, key=rank_as_header, default=None)
    if header is None or not rank_as_header(header)[0]:
        first = next(number for number in data if len(rows[number]) == width)
        return Layout(separator, None, [""] * width, first, "")
    headings = headings_of(rows[header])
    first = header + 1
    while first not in data and first < middle and not any(map(is_number, rows[first])):
        first += 1
    return Layout(separator, header, headings, first, headings[key] if key < len(headings) else "")


def whole_header(lines: Sequence[str], layout: Layout) -> tuple[list[str], list[str]]:
    """Each column's heading, and its caption: what the rows below the header say, such as a unit.

    A second row joins the headings if it takes both to tell the columns apart, as with "Port 1"
    and "Port 2" above "Temperature" and "Temperature".
    """
    headings, line, width = layout.headings, layout.header_line, len(layout.headings)
    if line is None:
        return headings, [""] * width
    nearby = range(max(line - _MAX_HEADER_LINES + 1, 0), min(layout.first_row, len(lines)))
    rows = {n: headings_of(cells_of(lines[n], layout.separator)) for n in nearby if n != line}
    rows = {n: row + [""] * (width - len(row)) for n, row in rows.items() if len(row) <= width}
    below = [row for n, row in rows.items() if n > line]
    captions = [" ".join(row[at] for row in below).strip() for at in range(width)]
    is_distinct = len({*headings[1:]} - {""}) == width - 1
    for number, row in rows.items():
        upper, lower = (row, headings) if number < line else (headings, row)
        # A merged cell is saved in its first column only.
        spread = list(upper)
        for at in range(2, width):
            spread[at] = spread[at] or spread[at - 1]
        joined = [f"{a} {b}".strip() for a, b in zip(spread, lower, strict=True)]
        if _TIME_HEADING.search(headings[0]) or not row[0]:
            joined[0] = headings[0]
        names_ports = width > 1 and all(map(_PORT.fullmatch, spread[1:]))
        if len({*joined}) == width and any(lower[1:]) and (names_ports or not is_distinct):
            return joined, captions
    return headings, captions


def cells_of(line: str, separator: str) -> list[str]:
    line = line[: csv.field_size_limit()]
    if '"' in line or separator == " ":
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(separator) if line.strip("\n") else []
    return list(map(str.strip, cells))


def headings_of(cells: Sequence[str]) -> list[str]:
    """A header's cells, without a comment mark and without empty ones at the end."""
    headings = [cell.lstrip("\ufeff").strip().removeprefix("# ") for cell in cells]
    while headings and not headings[-1]:
        headings.pop()
    return headings


def _are_data(rows: Sequence[list[str]]) -> Iterator[bool]:
    """For each cell in the rows that have several, whether it is a number or a time."""
    cells = (cell for row in rows if len(row) > 1 for cell in row[:_LAYOUT_CELLS])
    return (is_number(cell) or is_time(cell) for cell in cells)
