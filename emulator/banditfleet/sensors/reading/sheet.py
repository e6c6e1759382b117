"""A file or a data frame as a table: headings, a sample to choose columns by, and the rows.

pandas reads the cells. It cannot say which lines it would skip or pad, so the separators of
every line are counted first, and only the lines whose count is odd get a closer look.
"""

import csv
import io
import math
import re
import unicodedata
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from charset_normalizer import CharsetMatch, from_bytes

from banditfleet.sensors.reading.layout import (
    INFLUX_ANNOTATIONS,
    LINES_TO_SEE,
    cells_of,
    find_layout,
    headings_of,
)
from banditfleet.sensors.reading.numbers import NO_VALUE, Mark, decimal_mark, is_number
from banditfleet_core.arrays import Flags, Ints
from banditfleet_core.errors import InputError
from banditfleet_core.files import unreadable
from banditfleet_core.names import listing

MAX_BYTES = 2_000_000_000
MAX_COLUMNS = 20_000

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_ENCODINGS += ["cp1252", "cp1251", "cp932", "latin_1"]  # the last takes any bytes
_PACKED = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"SQLite format", b"PAR1")
_MOST_TOO_LONG = 0.05  # of all rows; any more are no accident
_SAMPLE_CELLS = 6_000
_LINES_AT_ONCE = 20_000


class Table(ABC):
    """Rows are numbered by their line in the file."""

    name: str
    headings: list[str]  # distinct and not empty
    sample: dict[str, list[str]]  # by heading: the first rows, and then rows from all over
    mark: Mark = "."
    unit = "line"

    def __init__(self) -> None:
        self.notes: list[str] = []

    @abstractmethod
    def read(self, texts: Sequence[str], numbers: Sequence[str] = ()) -> pd.DataFrame:
        """These columns. Those of `numbers` that hold nothing else come as numbers."""

    def note_skipped(self, lines: Iterable[int], noun: str, why: str) -> None:
        """`lines` has a line for each cell or row that was skipped."""
        every = np.fromiter(lines, np.int64)
        if len(every):
            distinct = [f"{line}" for line in np.unique(every)[:4]]
            where = ", ".join(distinct[:3]) + (" and more" if distinct[3:] else "")
            what = f"{len(every):,} {noun}{'s' * (len(every) > 1)} {why}"
            self.notes.append(f"Skipped {what}, at {self.unit}{'s' * bool(distinct[1:])} {where}.")

    def note_timeless(self, lines: Iterable[int]) -> None:
        self.note_skipped(lines, "row", "with no time, or one far from all others")

    def error(self, problem: str, line: int | None = None) -> InputError:
        return InputError(f"{self.name}{f', {self.unit} {line}' if line else ''}: {problem}")

    def choices(self, headings: Iterable[str] | None = None) -> str:
        return listing(f'"{heading:.60}"' for heading in headings or self.headings)


class FrameTable(Table):
    unit = "row"

    def __init__(self, frame: pd.DataFrame) -> None:
        super().__init__()
        self.name = "the data frame"
        if not isinstance(frame.index, pd.RangeIndex) or frame.index.name:
            is_time = isinstance(frame.index, pd.DatetimeIndex) and not frame.index.name
            frame = frame.reset_index(names="time" if is_time else None, allow_duplicates=True)
        flat = frame.columns.to_flat_index()
        names = (" ".join(map(str, c)).strip() if isinstance(c, tuple) else str(c) for c in flat)
        self.headings = _distinct(list(names))
        self._frame = frame.set_axis(self.headings, axis=1).reset_index(drop=True)
        if frame.empty:
            raise self.error("it has no rows")
        some = self._frame.iloc[_spread(len(frame), len(self.headings))]
        self.sample = _as_text(some)

    def read(self, texts: Sequence[str], numbers: Sequence[str] = ()) -> pd.DataFrame:
        return self._frame[[*texts, *numbers]]


class FileTable(Table):
    """`widths` has the number of cells in each row, by its line."""

    def __init__(self, path: Path, wanted: Collection[str] = ()) -> None:
        """`wanted` are headings that mark the header, if the file has them."""
        super().__init__()
        self.name = str(path)
        self._data = _utf8(path)
        self._starts = _line_starts(self._data)
        count = len(self._starts) - 1
        layout = find_layout([self._line(n) for n in range(min(count, LINES_TO_SEE))], wanted)
        if layout is None:
            raise self.error("no table of numbers; it needs a header, and a row for each reading")
        if len(layout.headings) > MAX_COLUMNS:
            raise self.error(f"more than {MAX_COLUMNS:,} columns; keep fewer")
        self.separator, self.header = layout.separator, layout.headings
        self._widths = np.concatenate([np.diff(at) + 1 for _, at in self._find(self.separator)])
        self.header_width = int(self._widths[layout.header or 0])
        self._is_row: Flags = np.arange(count) >= layout.first_row
        self._continues: Flags = np.zeros(count, bool)  # within a quoted cell of the line before
        self._parts = self._find_parts(layout.anchor)
        self._check_rows()
        self.headings = list(dict.fromkeys(h for header in self._parts for h in _distinct(header)))
        rows = np.flatnonzero(self._is_row)
        if not len(rows):
            raise self.error("no rows below the header; add one for each reading")
        self.widths = pd.Series(self._widths[rows], rows + 1)
        some = np.zeros(count, bool)
        some[rows[_spread(len(rows), len(self.headings))]] = True
        self.sample = _as_text(self._parse(some, self.headings, ()))
        cells = (cell for row in zip(*self.sample.values(), strict=True) for cell in row)
        self.mark = decimal_mark(cells, self.separator)

    def read(self, texts: Sequence[str], numbers: Sequence[str] = ()) -> pd.DataFrame:
        return self._parse(self._is_row, texts, numbers)

    def skip_rows_without(self, headings: Collection[str], unless_over: float = 1.0) -> None:
        """Skip the rows that end before any of these columns, unless over that share of rows do."""
        short = np.zeros_like(self._is_row)
        for header, lines in self._parts.items():
            places = (at for at, each in enumerate(_distinct(header), 1) if each in headings)
            short |= lines & self._is_row & (self._widths < max(places, default=0))
        if short.sum() <= max(unless_over * self._is_row.sum(), 1):
            self._is_row &= ~short
            self.note_skipped(np.flatnonzero(short) + 1, "row", "with too few cells")
        if not self._is_row.any():
            raise self.error("every row has fewer cells than the header; check the separators")

    def _line(self, number: int) -> str:
        return self._data[self._starts[number] : self._starts[number + 1]].decode()

    def _find(self, character: str) -> Iterator[tuple[Ints, Ints]]:
        """For some lines at a time: its places in the data, and the first of each line's."""
        data = np.frombuffer(self._data, np.uint8)
        for first in range(0, len(self._starts) - 1, _LINES_AT_ONCE):
            starts = self._starts[first : first + _LINES_AT_ONCE + 1]
            places = np.flatnonzero(data[starts[0] : starts[-1]] == ord(character)) + starts[0]
            yield places, np.searchsorted(places, starts)

    def _has_odd_quotes(self) -> Flags:
        """The lines with a quotation mark that opens no cell, or that is not closed."""
        data, found = np.frombuffer(self._data, np.uint8), []
        for places, firsts in self._find('"'):
            counts = np.diff(firsts)
            lines = np.repeat(np.arange(len(counts)), counts)
            opens = (np.arange(len(places)) - firsts[lines]) % 2 == 0
            within = ~np.isin(data[places - 1], list(f'\n"{self.separator}'.encode()))
            odd = counts % 2 == 1
            odd[lines[opens & within]] = True
            found.append(odd)
        return np.concatenate(found)

    def _find_parts(self, anchor: str) -> dict[tuple[str, ...], Flags]:
        """The lines under each header. InfluxDB writes several tables, and people join files."""
        header, first = tuple(self.header), int(self._is_row.argmax())
        headers = {first: header}
        again = re.compile(re.escape(anchor.encode()) + rb'"? *[\n%b]' % self.separator.encode())
        for match in again.finditer(self._data, self._starts[first]) if anchor else ():
            line = int(np.searchsorted(self._starts, match.start(), "right")) - 1
            headings = tuple(headings_of(cells_of(self._line(line), self.separator)))
            alike = 3 * len({*headings} & {*header}) > 2 * len({*header})
            if alike and anchor in headings and not any(map(is_number, {*headings} - {*header})):
                headers[line] = headings
                self._is_row[line] = False
                while self._line(line := line - 1).startswith(INFLUX_ANNOTATIONS):
                    self._is_row[line] = False
        parts = {each: np.zeros_like(self._is_row) for each in {*headers.values()} | {header}}
        for (start, each), end in zip(headers.items(), [*headers, None][1:], strict=True):
            parts[each][start:end] = True
        return dict(sorted(parts.items(), key=lambda part: (part[0] != header, part[0])))

    def _check_rows(self) -> None:
        """Leave out the empty lines, and those that do not fit under their header."""
        due = sum(len(header) * lines for header, lines in self._parts.items())
        due = np.asarray(due)
        last = np.frombuffer(self._data, np.uint8)[self._starts[1:] - 2]
        fits = self._widths - (last == ord(self.separator)) * (self._widths > due) == due
        odd = self._is_row & (~fits | self._has_odd_quotes() | (self.separator == " "))
        garbled, too_long = [], []
        for line in np.flatnonzero(odd).tolist():
            if not self._is_row[line]:
                continue
            reader = csv.reader(
                self._lines_from(line), delimiter=self.separator, skipinitialspace=True, strict=True
            )
            try:
                cells = next(reader)
            except csv.Error:
                garbled.append(line + 1)
                self._is_row[line] = False
                continue
            self._widths[line] = len(cells)
            if "".join(cells[due[line] :]).strip():
                too_long.append(line + 1)
                self._is_row[line] = False
            elif not "".join(cells).strip():
                self._is_row[line] = False
            if reader.line_num > 1:
                self._is_row[line + 1 : line + reader.line_num] = False
                self._continues[line + 1 : line + reader.line_num] = True
        if len(too_long) > _MOST_TOO_LONG * self._is_row.sum():
            raise self.error(
                "more cells than the header has; put quotes around a value that holds the "
                "separator, such as a number with a decimal comma",
                too_long[0],
            )
        self.note_skipped(too_long, "row", "with too many cells")
        self.note_skipped(garbled, "row", "with a stray quotation mark")

    def _lines_from(self, first: int) -> Iterator[str]:
        return map(self._line, range(first, len(self._starts) - 1))

    def _parse(self, rows: Flags, texts: Sequence[str], numbers: Sequence[str]) -> pd.DataFrame:
        frames = [
            self._parse_part(rows & lines, _distinct(header), texts, numbers)
            for header, lines in self._parts.items()
        ]
        frame = frames[0] if len(frames) == 1 else pd.concat(frames).sort_index()
        return frame.reindex(columns=[*texts, *numbers])

    def _parse_part(
        self, rows: Flags, headings: list[str], texts: Sequence[str], numbers: Sequence[str]
    ) -> pd.DataFrame:
        lines = rows
        if self._continues.any():
            lines = rows[np.maximum.accumulate(np.arange(len(rows)) * ~self._continues)]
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
                    decimal="," if self.mark == "," else ".",
                    keep_default_na=False,
                    na_values={heading: [*NO_VALUE] for heading in numbers},
                    skipinitialspace=True,
                    skip_blank_lines=False,
                )
            frame.index = np.flatnonzero(rows) + 1
        except ValueError:
            raise self.error("a quoted cell never ends; check its quotation marks") from None
        return frame


def _utf8(path: Path) -> bytes:
    """The file's text, with every line ended by a line feed."""
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > MAX_BYTES
            data = b"" if too_large else file.read(None if path.is_file() else MAX_BYTES)
    except OSError as error:
        raise unreadable(path, error) from None
    if too_large:
        raise InputError(f"{path}: larger than {MAX_BYTES:,} bytes; use a part of it")
    if data.startswith(_PACKED):
        raise InputError(f"{path}: a workbook, an archive or a database; save it as CSV")
    guesses = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    data = str(min(guesses, key=_unlikeliness)).encode()
    data = data.removeprefix("\ufeff".encode())
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in data:
        # A power cut leaves zeros. They spoil the cell that they are in, but no row after them.
        data = re.sub(rb"\n\x1a(?=[^\n])", b"\n", re.sub(rb"\0+", b"\x1a", data))
    return data if data.endswith(b"\n") else data + b"\n"


def _unlikeliness(guess: CharsetMatch) -> tuple[bool, float, int]:
    """A log has too few words to tell its language by, so of equals the commoner encoding wins.

    Nothing passes for UTF-8 by chance, except UTF-16, which has a zero in its first character.
    """
    is_utf8 = guess.encoding == "utf_8" and 0 not in guess.raw[:2]
    return not is_utf8, guess.chaos, _ENCODINGS.index(guess.encoding)


def _line_starts(data: bytes) -> Ints:
    """The last is the end of the data."""
    array, block = np.frombuffer(data, np.uint8), 1 << 22
    ends = (
        np.flatnonzero(array[at : at + block] == 10) + at + 1 for at in range(0, len(data), block)
    )
    return np.concatenate([np.zeros(1, np.int64), *ends])


def _distinct(headings: Sequence[str]) -> list[str]:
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


def _spread(rows: int, columns: int) -> Ints:
    """The first rows, and others at uneven distances, so that no period in the rows hides any."""
    count = max(_SAMPLE_CELLS // columns, 40)
    scattered = (np.arange(count) * 0.618033988749895 % 1 * rows).astype(np.int64)
    return np.union1d(np.arange(min(rows, count // 2)), scattered)


def _as_text(frame: pd.DataFrame) -> dict[str, list[str]]:
    cells = frame.astype(object).where(frame.notna(), "")
    return {heading: [str(cell).strip() for cell in cells[heading].tolist()] for heading in frame}
