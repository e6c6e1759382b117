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
from itertools import chain, zip_longest
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from banditfleet.sensors.reading.cells import NO_VALUE, DecimalMark, decimal_mark, is_number
from banditfleet.sensors.reading.layout import (
    INFLUX_ANNOTATIONS,
    LAYOUT_LINES,
    cells_of,
    find_layout,
    headings_of,
    whole_header,
)
from banditfleet.sensors.reading.series import distinct, runs
from banditfleet_core.arrays import Flags, Ints
from banditfleet_core.errors import InputError
from banditfleet_core.files import unreadable
from banditfleet_core.names import listing

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

MAX_BYTES = 2_000_000_000
MAX_COLUMNS = 20_000

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_ENCODINGS += ["cp1252", "cp1251", "cp932", "latin_1"]  # Latin-1 accepts any bytes
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"SQLite format", b"PAR1")
_MAX_SHARE_TOO_LONG = 0.05  # of all rows; beyond it the file is malformed, not just damaged
_SAMPLE_CELLS = 6_000
_MANY_COLUMNS = 50
_BYTES_AT_ONCE = 1 << 18  # what the processor's cache holds


class NoLogError(InputError):
    """The file holds no readings through time. In a folder, it is passed over."""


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
        self.captions: dict[str, str] = {}  # by heading: the cells below it, such as a unit
        self.title = ""  # the lines above the header
        self.roles: dict[str, str] = {}  # headings by role, where the file's format settles them

    @abstractmethod
    def read(self, texts: Sequence[str], numbers: Sequence[str] = ()) -> pd.DataFrame:
        """The columns with these headings, in any order, indexed by line.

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

    def place(self, line: int) -> str:
        return f"{self._row_word} {line}"

    def error(self, problem: str, line: int | None = None) -> InputError:
        place = f"{self.name}, {self.place(line)}" if line else self.name
        return InputError(f"{place}: {problem}")

    def no_log(self, problem: str) -> NoLogError:
        return NoLogError(f"{self.name}: {problem}")

    def quoted(self, headings: Iterable[str] | None = None) -> str:
        """These headings, or else all, as a list for a message."""
        return listing(f'"{heading:.60}"' for heading in headings or self.headings)


class FrameSheet(Sheet):
    """A data frame. An index that holds more than row numbers becomes a column."""

    _row_word = "row"

    def __init__(
        self, name: str, frame: pd.DataFrame, lines: Ints | list[int] | None = None
    ) -> None:
        """`lines` has each row's line, if the frame was made from a text file."""
        super().__init__()
        self.name = name
        if not _numbers_the_rows(frame.index):
            unnamed_times = isinstance(frame.index, pd.DatetimeIndex) and not frame.index.name
            frame = frame.reset_index(
                names="time" if unnamed_times else None, allow_duplicates=True
            )
        flat = frame.columns.to_flat_index()
        names = (" ".join(map(str, c)).strip() if isinstance(c, tuple) else str(c) for c in flat)
        self.headings = _distinct(list(names))
        self._frame = frame.set_axis(self.headings, axis=1).reset_index(drop=True)
        if frame.empty:
            raise self.no_log("it has no rows")
        if lines is not None:
            self._frame.index, self._row_word = np.asarray(lines), "line"
        self.sample = _as_text(self._frame.iloc[_sample_rows(len(frame), len(self.headings))])

    def read(self, texts: Sequence[str], numbers: Sequence[str] = ()) -> pd.DataFrame:
        frame = self._frame[[*texts, *numbers]]
        # A list or a dict in a cell cannot be hashed, as the readers of cells need.
        for heading in frame.columns[frame.dtypes == np.object_]:
            if pd.api.types.infer_dtype(frame[heading]).startswith(("mixed", "unknown")):
                frame = frame.assign(**{heading: frame[heading].map(str, na_action="ignore")})
        return frame


def _numbers_the_rows(index: pd.Index) -> bool:
    """It still does after rows were dropped, sorted or joined. Unix times are far larger."""
    return not index.name and pd.api.types.is_integer_dtype(index) and not (index >= 5e8).any()


class FileSheet(Sheet):
    """A CSV file. Lines count from 1 in all that it gives out, and from 0 within."""

    def __init__(
        self, name: str, text: bytes, expected: Collection[str] = (), *, for_trace: bool = True
    ) -> None:
        """`text` comes from `as_utf8`.

        If one of the first lines has all the `expected` headings, that line is the header.
        Except in a trace, the rows next to the header may add to the headings.
        """
        super().__init__()
        self.name, self._data = name, text
        self._starts = _line_starts(self._data)
        count = len(self._starts) - 1
        first_lines = list(io.StringIO(text[: self._starts[min(count, LAYOUT_LINES)]].decode()))
        if (layout := find_layout(first_lines, expected, for_trace=for_trace)) is None:
            raise self.no_log("no table of numbers; it needs a header, and a row for each reading")
        if len(layout.headings) > MAX_COLUMNS:
            raise self.error(f"more than {MAX_COLUMNS:,} columns; keep fewer")
        self.separator = layout.separator
        self.header = layout.headings  # as the file has them, so some may be empty or equal
        self.title = "".join(first_lines[: layout.header_line or 0])
        self._own_headings = _distinct(self.header)
        if not for_trace:
            headings, captions = whole_header(first_lines, layout)
            self._own_headings = _distinct(headings)
            self.captions = dict(zip(self._own_headings, captions, strict=True))
        self._widths = self._count(self.separator) + 1
        self.header_width = int(self._widths[layout.header_line or 0])
        self._is_row: Flags = np.arange(count) >= layout.first_row
        self._continues: Flags = np.zeros(count, bool)  # a quoted cell of the line before goes on
        self._lines_under = self._find_headers(layout.key_heading)
        self._skip_malformed_rows()
        every_heading = (each for header in self._lines_under for each in self._headings(header))
        self.headings = list(dict.fromkeys(every_heading))
        rows = np.flatnonzero(self._is_row)
        if not len(rows):
            raise self.no_log("no rows below the header; add one for each reading")
        self._rows_at_first = rows
        sampled = np.zeros(count, bool)
        sampled[rows[_sample_rows(len(rows), len(self.headings))]] = True
        self.sample = self._texts(sampled)
        cells = chain.from_iterable(zip(*self.sample.values(), strict=True))
        self.decimal_mark = decimal_mark(cells, self.separator)

    @property
    def row_widths(self) -> pd.Series:
        """The number of cells by line, also for the rows that `skip_rows_without` has skipped."""
        return pd.Series(self._widths[self._rows_at_first], self._rows_at_first + 1)

    def read(self, texts: Sequence[str], numbers: Sequence[str] = ()) -> pd.DataFrame:
        return self._parse(self._is_row, texts, numbers)

    def skip_rows_without(self, headings: Collection[str], max_share: float = 1.0) -> None:
        """Skips the rows that end before one of these columns.

        If more than `max_share` of the rows do, the file just leaves out empty cells at the end
        of a row, and all rows are kept.
        """
        short = np.zeros_like(self._is_row)
        for header, lines in self._lines_under.items():
            places = (at for at, each in enumerate(self._headings(header), 1) if each in headings)
            short |= lines & self._is_row & (self._widths < max(places, default=0))
        if short.sum() <= max(max_share * self._is_row.sum(), 1):
            self._is_row &= ~short
            self.note_skipped(np.flatnonzero(short) + 1, "row", "with too few cells")
        if not self._is_row.any():
            raise self.error("every row has fewer cells than the header; check the separators")

    def _line(self, number: int) -> str:
        return self._data[self._starts[number] : self._starts[number + 1]].decode()

    def _headings(self, header: Sequence[str]) -> list[str]:
        return self._own_headings if list(header) == self.header else _distinct(header)

    def _blocks(self) -> Iterator[Ints]:
        """The starts of a few lines at a time, and the end of the last, to save memory."""
        count = len(self._starts) - 1
        at_once = _BYTES_AT_ONCE * count // len(self._data) + 1
        return (self._starts[first : first + at_once + 1] for first in range(0, count, at_once))

    def _count(self, character: str) -> Ints:
        """How often each line has the character."""
        data = np.frombuffer(self._data, np.uint8)
        counts = [
            np.add.reduceat(data[at[0] : at[-1]] == ord(character), at[:-1] - at[0], dtype=np.int32)
            for at in self._blocks()
        ]
        return np.concatenate(counts, dtype=np.int64)

    def _has_irregular_quotes(self) -> Flags:
        """The lines with a quotation mark that opens within a cell, or that is not closed."""
        if b'"' not in self._data:
            return np.zeros_like(self._is_row)
        data, found = np.frombuffer(self._data, np.uint8), []
        for starts in self._blocks():
            offsets = np.flatnonzero(data[starts[0] : starts[-1]] == ord('"')) + starts[0]
            firsts = np.searchsorted(offsets, starts)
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
        # A single byte is found much faster, and rows of numbers lack most letters.
        start = int(self._starts[first])
        may_recur = key_heading and all(
            self._data.find(n, start) >= 0 for n in key_heading.encode()
        )
        for match in key.finditer(self._data, start) if may_recur else ():
            line = int(np.searchsorted(self._starts, match.start(), "right")) - 1
            headings = tuple(headings_of(cells_of(self._line(line), self.separator)))
            alike = 3 * len({*headings} & {*header}) > 2 * len({*header})
            has_new_numbers = any(map(is_number, {*headings} - {*header}))
            if alike and key_heading in headings and not has_new_numbers:
                headers[line] = headings
                self._is_row[line] = False
                while self._line(line := line - 1).startswith(INFLUX_ANNOTATIONS):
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

    def _texts(self, rows: Flags) -> dict[str, list[str]]:
        """The cells of a few rows, by heading. `csv` is done with them before pandas has begun."""
        table = np.full((len(self.headings), np.count_nonzero(rows)), "", object)
        texts = dict(zip(self.headings, table, strict=True))
        for header, lines in self._lines_under.items():
            text = io.StringIO(b"".join(self._pieces(rows & lines)).decode())
            try:
                cells = list(csv.reader(text, delimiter=self.separator, skipinitialspace=True))
            except csv.Error:  # a cell is longer than its limit
                return _as_text(self._parse(rows, self.headings, ()))
            own, columns = lines[rows], zip_longest(*cells, fillvalue="")
            for heading, column in zip(self._headings(header), columns, strict=False):
                texts[heading][own] = list(map(str.strip, column))
        return dict(zip(self.headings, table.tolist(), strict=True))

    def _pieces(self, rows: Flags) -> list[memoryview]:
        """The text of these rows, with the further lines that their quoted cells take."""
        lines = rows
        if self._continues.any():
            first_line_of_row = np.maximum.accumulate(np.arange(len(rows)) * ~self._continues)
            lines = rows[first_line_of_row]
        data = memoryview(self._data)
        return [data[start:end] for start, end in self._starts[runs(lines)].tolist()]

    def _no_value(self) -> list[str]:
        """The words for no value that the rows may have. pandas is slow to take each one."""
        start = self._starts[self._is_row.argmax()]
        absent = {each for each in "nN#" if self._data.find(each.encode(), start) < 0}
        return list(filter(absent.isdisjoint, NO_VALUE))

    def _parse(self, rows: Flags, texts: Sequence[str], numbers: Sequence[str]) -> pd.DataFrame:
        frames = [
            self._parse_under(self._headings(header), rows & lines, texts, numbers)
            for header, lines in self._lines_under.items()
        ]
        return frames[0] if len(frames) == 1 else pd.concat(frames).sort_index()

    def _parse_under(
        self, headings: list[str], rows: Flags, texts: Sequence[str], numbers: Sequence[str]
    ) -> pd.DataFrame:
        """Gives pandas just these rows, so that it has none to skip and each keeps its line."""
        header = self.separator.join(["_"] * len(headings)).encode() + b"\n"
        text = _Joined([memoryview(header), *self._pieces(rows)])
        # A sensor may be called "NA", but only a long table has names. pandas is slow to take a
        # list for each column.
        words = self._no_value()
        no_value = words if len(numbers) > _MANY_COLUMNS else dict.fromkeys(numbers, words)
        try:
            with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
                frame = pd.read_csv(
                    io.BufferedReader(text),
                    sep=self.separator,
                    header=0,
                    names=headings,
                    index_col=False,
                    usecols=list({*texts, *numbers} & {*headings}),
                    # As a category, 01 may become 1. And one type is quicker than one a column.
                    dtype=dict.fromkeys(texts, object) if numbers else object,
                    decimal="," if self.decimal_mark == "," else ".",
                    keep_default_na=False,
                    na_values=no_value,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                )
            frame.index = np.flatnonzero(rows) + 1
        except ValueError:
            raise self.error("a quoted cell never ends; check its quotation marks") from None
        return frame


class _Joined(io.RawIOBase):
    """Pieces of a file, read one after another with no copy of the whole."""

    def __init__(self, pieces: list[memoryview]) -> None:
        self._pieces = pieces[::-1]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._pieces:
            return 0
        piece = self._pieces.pop()
        count = min(len(piece), len(buffer))
        buffer[:count] = piece[:count]
        if count < len(piece):
            self._pieces.append(piece[count:])
        return count


def printable(text: str) -> str:
    cleaned = "".join(each if each.isprintable() else " " for each in text).strip()
    return unicodedata.normalize("NFC", cleaned)


def _distinct(headings: Sequence[str]) -> list[str]:
    """Printable headings, with "column 3" for an empty one and "mean (2)" for a repeated one."""
    seen = Counter[str]()
    names = []
    for place, heading in enumerate(headings, 1):
        name = first = printable(heading) or f"column {place}"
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
    if rows <= count // 2:
        return np.arange(rows)
    scattered = (np.arange(count) * 0.618033988749895 % 1 * rows).astype(np.int64)
    return distinct(np.concatenate([np.arange(count // 2), scattered]))


def _as_text(frame: pd.DataFrame) -> dict[str, list[str]]:
    cells = frame.astype(object).to_numpy()
    columns = np.where(pd.isna(cells), "", cells).T.tolist()
    texts = ([str(cell).strip() for cell in column] for column in columns)
    return dict(zip(frame.columns, texts, strict=True))


# From bytes to lines


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            check_size(str(path), path.stat().st_size)
            return file.read() if path.is_file() else read_stream(str(path), file)
    except OSError as error:
        raise unreadable(path, error) from None


def read_stream(name: str, stream: IO[bytes] | io.BufferedIOBase) -> bytes:
    """Reads a pipe or a packed file, whose size is not known beforehand."""
    whole = io.BytesIO()
    while block := stream.read(_BYTES_AT_ONCE):
        check_size(name, whole.tell() + len(block))
        whole.write(block)
    return whole.getvalue()


def check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{name}: larger than {MAX_BYTES:,} bytes; use a part of it")


def as_utf8(name: str, data: bytes) -> bytes:
    """A file's text, with every line ended by a line feed."""
    if data.startswith(_BINARY_SIGNATURES):
        raise NoLogError(f"{name}: a workbook, an archive or a database; save it as CSV")
    if not _is_plain_utf8(data):
        from charset_normalizer import from_bytes  # slow to load, and seldom needed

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


def _is_plain_utf8(data: bytes) -> bool:
    """Whether it is UTF-8, does not begin as UTF-16 does, and declares no other encoding."""
    start = data[:8192].lower()
    if 0 in start[:2] or b"coding" in start or b"charset" in start:
        return False
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def _encoding_rank(guess: "CharsetMatch") -> tuple[bool, float, int]:
    """The lowest wins: UTF-8, then the least garbled text, then the commonest encoding.

    The library's own ranking goes by language, and a log has too few words for that. Only UTF-16
    passes for UTF-8 by chance, and it has a zero byte in its first character.
    """
    is_utf8 = guess.encoding == "utf_8" and 0 not in guess.raw[:2]
    return not is_utf8, guess.chaos, _ENCODINGS.index(guess.encoding)


def _line_starts(data: bytes) -> Ints:
    """The offset of each line, and then the length of the data."""
    array, block = np.frombuffer(data, np.uint8), _BYTES_AT_ONCE
    ends = (
        np.flatnonzero(array[at : at + block] == ord("\n")) + at + 1
        for at in range(0, len(data), block)
    )
    return np.concatenate([np.zeros(1, np.int64), *ends])
