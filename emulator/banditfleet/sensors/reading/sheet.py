"""Finds the table in a CSV file or a data frame, and gives its headings and cells.

pandas parses the cells, but cannot say which lines it would skip or pad. So the separators in
every line are counted first, and the few lines with an unexpected count are checked one by one.
"""

import csv
import io
import math
import re
import unicodedata
import warnings
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from charset_normalizer import CharsetMatch, from_bytes

from banditfleet.sensors.reading.cells import (
    NO_VALUE,
    DecimalMark,
    decimal_mark,
    is_number,
    is_time,
)
from banditfleet_core.arrays import Flags, Ints
from banditfleet_core.errors import InputError
from banditfleet_core.files import unreadable
from banditfleet_core.names import listing

MAX_BYTES = 2_000_000_000
MAX_COLUMNS = 20_000
MAX_TITLE_LINES = 50

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_ENCODINGS += ["cp1252", "cp1251", "cp932", "latin_1"]  # Latin-1 accepts any bytes
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"SQLite format", b"PAR1")
_SEPARATORS = "\t;|,"  # the comma comes last, since it may be a decimal mark
_INFLUX_ANNOTATIONS = ("#group", "#datatype", "#default")
_TIME_HEADING = re.compile("time|date|zeit|datum|fecha|created|changed|epoch", re.I)
_LAYOUT_LINES = MAX_TITLE_LINES + 30  # the layout is found from this many lines,
_LAYOUT_CELLS = 16  # and from this many cells of each
_MAX_SHARE_TOO_LONG = 0.05  # of all rows; beyond it the file is malformed, not just damaged
_SAMPLE_CELLS = 6_000
_LINES_AT_ONCE = 20_000


class Sheet(ABC):
    """A table of cells. It also collects the notes on what was skipped or assumed in reading it."""

    name: str
    headings: list[str]  # distinct and not empty
    sample: dict[str, list[str]]  # by heading: the first rows, and then rows from all over
    decimal_mark: DecimalMark = "."
    _row_word = "line"  # what messages call the number of a row

    def __init__(self) -> None:
        self._skipped = defaultdict[tuple[str, str], list[Ints]](list)
        self._remarks: list[str] = []

    @abstractmethod
    def read(self, texts: Sequence[str], numbers: Sequence[str] = ()) -> pd.DataFrame:
        """The columns with these headings, indexed by line.

        A column in `numbers` comes as floats or integers if it holds only plain numbers.
        """

    def note(self, sentence: str) -> None:
        if sentence not in self._remarks:
            self._remarks.append(sentence)

    def note_skipped(self, lines: Ints | list[int], noun: Literal["row", "cell"], why: str) -> None:
        """`lines` has the line of each skipped row or cell. Calls with one reason make one note."""
        if len(lines):
            self._skipped[noun, why].append(np.asarray(lines))

    def notes(self) -> list[str]:
        sentences = []
        for (noun, why), parts in self._skipped.items():
            lines = np.unique(np.concatenate(parts))
            count = len(lines) if noun == "row" else sum(map(len, parts))
            what = f"{count:,} {noun}{'s' if count > 1 else ''} {why}"
            where = f"{self._row_word}{'s' if len(lines) > 1 else ''} "
            where += ", ".join(map(str, lines[:3])) + (" and more" if len(lines) > 3 else "")
            sentences.append(f"Skipped {what}, at {where}.")
        return sentences + self._remarks

    def error(self, problem: str, line: int | None = None) -> InputError:
        place = f"{self.name}, {self._row_word} {line}" if line else self.name
        return InputError(f"{place}: {problem}")

    def quoted(self, headings: Iterable[str] | None = None) -> str:
        """These headings, or else all, as a list for a message."""
        return listing(f'"{heading:.60}"' for heading in headings or self.headings)


class FrameSheet(Sheet):
    """A user's data frame. An index that holds more than row numbers becomes a column."""

    _row_word = "row"

    def __init__(self, frame: pd.DataFrame) -> None:
        super().__init__()
        self.name = "the data frame"
        if not isinstance(frame.index, pd.RangeIndex) or frame.index.name:
            unnamed_times = isinstance(frame.index, pd.DatetimeIndex) and not frame.index.name
            frame = frame.reset_index(
                names="time" if unnamed_times else None, allow_duplicates=True
            )
        flat = frame.columns.to_flat_index()
        names = (" ".join(map(str, c)).strip() if isinstance(c, tuple) else str(c) for c in flat)
        self.headings = _distinct(list(names))
        self._frame = frame.set_axis(self.headings, axis=1).reset_index(drop=True)
        if frame.empty:
            raise self.error("it has no rows")
        self.sample = _as_text(self._frame.iloc[_sample_rows(len(frame), len(self.headings))])

    def read(self, texts: Sequence[str], numbers: Sequence[str] = ()) -> pd.DataFrame:
        return self._frame[[*texts, *numbers]]


class FileSheet(Sheet):
    """A CSV file. Lines count from 1 in all that it gives out, and from 0 within."""

    def __init__(self, path: Path, expected: Collection[str] = ()) -> None:
        """If one of the first lines has all the `expected` headings, that line is the header."""
        super().__init__()
        self.name = str(path)
        self._data = _read_as_utf8(path)
        self._starts = _line_starts(self._data)
        count = len(self._starts) - 1
        layout = _find_layout([self._line(n) for n in range(min(count, _LAYOUT_LINES))], expected)
        if layout is None:
            raise self.error("no table of numbers; it needs a header, and a row for each reading")
        if len(layout.headings) > MAX_COLUMNS:
            raise self.error(f"more than {MAX_COLUMNS:,} columns; keep fewer")
        self.separator = layout.separator
        self.header = layout.headings  # as the file has them, so some may be empty or equal
        self._widths = np.concatenate([np.diff(at) + 1 for _, at in self._find(self.separator)])
        self.header_width = int(self._widths[layout.header_line or 0])
        self._is_row: Flags = np.arange(count) >= layout.first_row
        self._continues: Flags = np.zeros(count, bool)  # a quoted cell of the line before goes on
        self._lines_under = self._find_headers(layout.key_heading)
        self._skip_malformed_rows()
        every_heading = (heading for header in self._lines_under for heading in _distinct(header))
        self.headings = list(dict.fromkeys(every_heading))
        rows = np.flatnonzero(self._is_row)
        if not len(rows):
            raise self.error("no rows below the header; add one for each reading")
        self.row_widths = pd.Series(self._widths[rows], rows + 1)  # the number of cells, by line
        sampled = np.zeros(count, bool)
        sampled[rows[_sample_rows(len(rows), len(self.headings))]] = True
        self.sample = _as_text(self._parse(sampled, self.headings, ()))
        cells = (cell for row in zip(*self.sample.values(), strict=True) for cell in row)
        self.decimal_mark = decimal_mark(cells, self.separator)

    def read(self, texts: Sequence[str], numbers: Sequence[str] = ()) -> pd.DataFrame:
        return self._parse(self._is_row, texts, numbers)

    def skip_rows_without(self, headings: Collection[str], max_share: float = 1.0) -> None:
        """Skips the rows that end before one of these columns.

        If more than `max_share` of the rows do, the file just leaves out empty cells at the end
        of a row, and all rows are kept.
        """
        short = np.zeros_like(self._is_row)
        for header, lines in self._lines_under.items():
            places = (at for at, each in enumerate(_distinct(header), 1) if each in headings)
            short |= lines & self._is_row & (self._widths < max(places, default=0))
        if short.sum() <= max(max_share * self._is_row.sum(), 1):
            self._is_row &= ~short
            self.note_skipped(np.flatnonzero(short) + 1, "row", "with too few cells")
        if not self._is_row.any():
            raise self.error("every row has fewer cells than the header; check the separators")

    def _line(self, number: int) -> str:
        return self._data[self._starts[number] : self._starts[number + 1]].decode()

    def _find(self, character: str) -> Iterator[tuple[Ints, Ints]]:
        """Finds a character, in one block of lines at a time to save memory.

        Yields its offsets in the data, and for each line the index at which its offsets begin.
        """
        data = np.frombuffer(self._data, np.uint8)
        for first in range(0, len(self._starts) - 1, _LINES_AT_ONCE):
            starts = self._starts[first : first + _LINES_AT_ONCE + 1]
            offsets = np.flatnonzero(data[starts[0] : starts[-1]] == ord(character)) + starts[0]
            yield offsets, np.searchsorted(offsets, starts)

    def _has_irregular_quotes(self) -> Flags:
        """The lines with a quotation mark that opens within a cell, or that is not closed."""
        data, found = np.frombuffer(self._data, np.uint8), []
        for offsets, firsts in self._find('"'):
            counts = np.diff(firsts)
            lines = np.repeat(np.arange(len(counts)), counts)
            opens = (np.arange(len(offsets)) - firsts[lines]) % 2 == 0
            within_cell = ~np.isin(data[offsets - 1], list(f'\n"{self.separator}'.encode()))
            irregular = counts % 2 == 1
            irregular[lines[opens & within_cell]] = True
            found.append(irregular)
        return np.concatenate(found)

    def _find_headers(self, key_heading: str) -> dict[tuple[str, ...], Flags]:
        """Each header, with the lines under it. The file's first header comes first.

        A file has several if InfluxDB wrote it, or if someone joined files. A further header has
        the key heading, and over two thirds of the first one's headings.
        """
        header, first = tuple(self.header), int(self._is_row.argmax())
        headers = {first: header}
        key = re.compile(re.escape(key_heading.encode()) + rb'"? *[\n%b]' % self.separator.encode())
        for match in key.finditer(self._data, self._starts[first]) if key_heading else ():
            line = int(np.searchsorted(self._starts, match.start(), "right")) - 1
            headings = tuple(_headings_of(_cells_of(self._line(line), self.separator)))
            alike = 3 * len({*headings} & {*header}) > 2 * len({*header})
            has_new_numbers = any(map(is_number, {*headings} - {*header}))
            if alike and key_heading in headings and not has_new_numbers:
                headers[line] = headings
                self._is_row[line] = False
                while self._line(line := line - 1).startswith(_INFLUX_ANNOTATIONS):
                    self._is_row[line] = False
        under = {each: np.zeros_like(self._is_row) for each in {*headers.values()} | {header}}
        for (start, each), end in zip(headers.items(), [*headers, None][1:], strict=True):
            under[each][start:end] = True
        return dict(sorted(under.items(), key=lambda item: (item[0] != header, item[0])))

    def _skip_malformed_rows(self) -> None:
        """Skips empty lines, rows with more cells than their header, and rows with bad quotes."""
        expected = np.asarray(sum(len(each) * lines for each, lines in self._lines_under.items()))
        last_character = np.frombuffer(self._data, np.uint8)[self._starts[1:] - 2]
        spare_separator = (last_character == ord(self.separator)) & (self._widths > expected)
        fits = self._widths - spare_separator == expected
        # A run of spaces is one separator, so counting spaces says nothing about a row's width.
        to_check = self._is_row & (~fits | self._has_irregular_quotes() | (self.separator == " "))
        badly_quoted, too_long = [], []
        for line in np.flatnonzero(to_check).tolist():
            if not self._is_row[line]:
                continue
            onward = map(self._line, range(line, len(self._is_row)))
            reader = csv.reader(
                onward, delimiter=self.separator, skipinitialspace=True, strict=True
            )
            try:
                cells = next(reader)
            except csv.Error:
                badly_quoted.append(line + 1)
                self._is_row[line] = False
                continue
            self._widths[line] = len(cells)
            if "".join(cells[expected[line] :]).strip():
                too_long.append(line + 1)
                self._is_row[line] = False
            elif not "".join(cells).strip():
                self._is_row[line] = False
            if reader.line_num > 1:
                self._is_row[line + 1 : line + reader.line_num] = False
                self._continues[line + 1 : line + reader.line_num] = True
        if len(too_long) > _MAX_SHARE_TOO_LONG * self._is_row.sum():
            raise self.error(
                "more cells than the header has; put quotes around a value that holds the "
                "separator, such as a number with a decimal comma",
                too_long[0],
            )
        self.note_skipped(too_long, "row", "with too many cells")
        self.note_skipped(badly_quoted, "row", "with a stray quotation mark")

    def _parse(self, rows: Flags, texts: Sequence[str], numbers: Sequence[str]) -> pd.DataFrame:
        frames = [
            self._parse_under(_distinct(header), rows & lines, texts, numbers)
            for header, lines in self._lines_under.items()
        ]
        frame = frames[0] if len(frames) == 1 else pd.concat(frames).sort_index()
        return frame.reindex(columns=[*texts, *numbers])

    def _parse_under(
        self, headings: list[str], rows: Flags, texts: Sequence[str], numbers: Sequence[str]
    ) -> pd.DataFrame:
        """Gives pandas just these rows, so that it has none to skip and each keeps its line."""
        lines = rows
        if self._continues.any():
            first_line_of_row = np.maximum.accumulate(np.arange(len(rows)) * ~self._continues)
            lines = rows[first_line_of_row]
        edges = self._starts[np.flatnonzero(np.diff(lines, prepend=False, append=False))]
        data = memoryview(self._data)
        header = self.separator.join(["_"] * len(headings)).encode() + b"\n"
        text = b"".join([header, *(data[start:end] for start, end in edges.reshape(-1, 2))])
        try:
            with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
                frame = pd.read_csv(
                    io.BytesIO(text),
                    sep=self.separator,
                    header=0,
                    names=headings,
                    index_col=False,
                    usecols=list({*texts, *numbers} & {*headings}),
                    dtype=dict.fromkeys(texts, object),  # as a category, 01 may become 1
                    decimal="," if self.decimal_mark == "," else ".",
                    keep_default_na=False,
                    na_values={heading: [*NO_VALUE] for heading in numbers},
                    skipinitialspace=True,
                    skip_blank_lines=False,
                )
            frame.index = np.flatnonzero(rows) + 1
        except ValueError:
            raise self.error("a quoted cell never ends; check its quotation marks") from None
        return frame


def _distinct(headings: Sequence[str]) -> list[str]:
    """Printable headings, with "column 3" for an empty one and "mean (2)" for a repeated one."""
    seen = Counter[str]()
    names = []
    for place, heading in enumerate(headings, 1):
        printable = "".join(each if each.isprintable() else " " for each in heading).strip()
        name = first = unicodedata.normalize("NFC", printable) or f"column {place}"
        while seen[name]:
            seen[first] += 1
            name = f"{first} ({seen[first]})"
        seen[name] = 1
        names.append(name)
    return names


def _sample_rows(rows: int, columns: int) -> Ints:
    """The first rows, and others from all over the table.

    Those are spaced by the golden ratio. At even distances they could all be one sensor's, in a
    table whose sensors take turns.
    """
    count = max(_SAMPLE_CELLS // columns, 40)
    scattered = (np.arange(count) * 0.618033988749895 % 1 * rows).astype(np.int64)
    return np.union1d(np.arange(min(rows, count // 2)), scattered)


def _as_text(frame: pd.DataFrame) -> dict[str, list[str]]:
    cells = frame.astype(object).where(frame.notna(), "")
    return {heading: [str(cell).strip() for cell in cells[heading].tolist()] for heading in frame}


# From bytes to lines


def _read_as_utf8(path: Path) -> bytes:
    """The file's text, with every line ended by a line feed."""
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > MAX_BYTES
            data = b"" if too_large else file.read(None if path.is_file() else MAX_BYTES)
    except OSError as error:
        raise unreadable(path, error) from None
    if too_large:
        raise InputError(f"{path}: larger than {MAX_BYTES:,} bytes; use a part of it")
    if data.startswith(_BINARY_SIGNATURES):
        raise InputError(f"{path}: a workbook, an archive or a database; save it as CSV")
    guesses = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    data = str(min(guesses, key=_encoding_rank)).encode()
    data = data.removeprefix("\ufeff".encode())
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in data:
        # A power cut leaves a run of NULs. Within a cell it becomes one control character, which
        # makes the cell unreadable. At the start of a row it is dropped, since that row is whole.
        data = re.sub(rb"\n\x1a(?=[^\n])", b"\n", re.sub(rb"\0+", b"\x1a", data))
    return data if data.endswith(b"\n") else data + b"\n"


def _encoding_rank(guess: CharsetMatch) -> tuple[bool, float, int]:
    """The lowest wins: UTF-8, then the least garbled text, then the commonest encoding.

    The library's own ranking goes by language, and a log has too few words for that. Only UTF-16
    passes for UTF-8 by chance, and it has a zero byte in its first character.
    """
    is_utf8 = guess.encoding == "utf_8" and 0 not in guess.raw[:2]
    return not is_utf8, guess.chaos, _ENCODINGS.index(guess.encoding)


def _line_starts(data: bytes) -> Ints:
    """The offset of each line, and then the length of the data."""
    array, block = np.frombuffer(data, np.uint8), 1 << 22
    ends = (
        np.flatnonzero(array[at : at + block] == ord("\n")) + at + 1
        for at in range(0, len(data), block)
    )
    return np.concatenate([np.zeros(1, np.int64), *ends])


# Finding the separator and the header


class _Layout(NamedTuple):
    separator: str
    header_line: int | None  # None if the file has no header
    headings: list[str]
    first_row: int  # its line, past any rows of units
    key_heading: str  # the heading to search for, to find further headers


def _find_layout(lines: Sequence[str], expected: Collection[str]) -> _Layout | None:
    """None if the lines hold no number and no time.

    The separator is the one that gives the most numbers and times, unless some line has all the
    `expected` headings.
    """
    split = {each: [_cells_of(line, each) for line in lines] for each in _SEPARATORS}
    for number in range(min(len(lines), MAX_TITLE_LINES + 1) if expected else 0):
        for separator in reversed(_SEPARATORS):
            headings = _headings_of(split[separator][number])
            by_lower_case = {heading.lower(): heading for heading in headings}
            if all(heading.lower() in by_lower_case for heading in expected):
                key = max((by_lower_case[heading.lower()] for heading in expected), key=len)
                return _Layout(separator, number, headings, number + 1, key)
    separator = max(split, key=lambda each: _count_data_cells(split[each]))
    if not _count_data_cells(split[separator]):
        separator = " "
        split[" "] = [_cells_of(line.strip().removeprefix("# "), " ") for line in lines]
    rows = split[separator]
    return _layout_by_content(rows, separator) if _count_data_cells(rows) else None


def _layout_by_content(rows: Sequence[list[str]], separator: str) -> _Layout:
    """Tells data from the rest by a key column: the one with the most times, or else numbers.

    Of the lines that have no time or number there, the header is the one that fits the data best.
    """
    times, numbers = (
        Counter(at for row in rows for at, cell in enumerate(row[:_LAYOUT_CELLS]) if test(cell))
        for test in (is_time, is_number)
    )
    has_times = 2 * max(times.values(), default=0) >= max(numbers.values(), default=0)
    counts, is_data = (times, is_time) if has_times else (numbers, is_number)
    key = counts.most_common(1)[0][0]
    data = [number for number, row in enumerate(rows) if key < len(row) and is_data(row[key])]
    width = Counter(len(rows[number]) for number in data).most_common(1)[0][0]
    filled = max(len(_headings_of(rows[number])) for number in data if len(rows[number]) == width)

    def rank_as_header(number: int) -> tuple[bool, bool, int]:
        headings = _headings_of(rows[number])
        count = len({*headings} - {""})
        # Unquoted decimal commas can make the rows twice as wide as the header.
        wide_enough = count >= 2 and len(headings) - headings.count("") >= filled // 2
        plausible = wide_enough and headings[0] not in _INFLUX_ANNOTATIONS
        names_the_time = key < len(headings) and bool(_TIME_HEADING.search(headings[key]))
        fits = filled <= len(headings) <= width
        return plausible, names_the_time and fits, min(count, filled) + fits

    middle = data[len(data) // 2]  # a title may look like data, so the first says too little
    candidates = [n for n in range(min(middle, MAX_TITLE_LINES + 1)) if n not in data]
    header = max(candidates, key=rank_as_header, default=None)
    if header is None or not rank_as_header(header)[0]:
        first = next(number for number in data if len(rows[number]) == width)
        return _Layout(separator, None, [""] * width, first, "")
    headings = _headings_of(rows[header])
    first = header + 1
    while first not in data and first < middle and not any(map(is_number, rows[first])):
        first += 1
    return _Layout(separator, header, headings, first, headings[key] if key < len(headings) else "")


def _cells_of(line: str, separator: str) -> list[str]:
    reader = csv.reader(
        [line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True
    )
    return [cell.strip() for cell in next(reader)]


def _headings_of(cells: Sequence[str]) -> list[str]:
    """A header's cells, without a comment mark and without empty ones at the end."""
    headings = [cell.lstrip("\ufeff").strip().removeprefix("# ") for cell in cells]
    while headings and not headings[-1]:
        headings.pop()
    return headings


def _count_data_cells(rows: Sequence[list[str]]) -> int:
    cells = (cell for row in rows if len(row) > 1 for cell in row[:_LAYOUT_CELLS])
    return sum(is_number(cell) or is_time(cell) for cell in cells)
