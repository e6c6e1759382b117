"""Turns the paths that a user gave into sheets: folders, gzip, zip, workbooks, Parquet and text."""

import gzip
import io
import os
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, time
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pandas as pd

from banditfleet.sensors.reading.messages import sheet_of_json_lines, sheet_of_mqtt
from banditfleet.sensors.reading.sheet import (
    FileSheet,
    FrameSheet,
    NoLogError,
    Sheet,
    as_utf8,
    check_size,
    printable,
    read_file,
    read_stream,
)
from banditfleet_core.errors import InputError
from banditfleet_core.files import unreadable

MAX_FILES = 20_000

_MAX_DEPTH = 3  # of archives within archives
_MAX_SHARE_TOO_SHORT = 0.05  # of a CSV file's rows
_FLAGS_HEADINGS = ["time", "sensor", "value", "flag"]  # as `judge --flags` writes them
_LOG_SUFFIX = re.compile(
    r"(\.(csv|tsv|tab|txt|dat|log|jsonl?|ndjson|xls[xm]?|parquet|pq|zip))?(\.gz)?$", re.I
)
_PLAINLY_NO_LOG = re.compile(
    r"([.~]|__MACOSX$|thumbs\.db|desktop\.ini).*|(readme|licen[cs]e)(\.\w+)?|"
    r".*\.(html?|md|rst|pdf|docx?|png|jpe?g|gif|svg|py|ipynb|sh|toml|ya?ml)",
    re.I,
)


class Found(NamedTuple):
    sheet: Sheet
    route: tuple[str, ...]  # its folders and its stem, then those within an archive or a workbook
    is_named: bool  # the user named its file, and did not just name a folder or an archive


class Files:
    """Every sheet at some paths. `value` and `machine` name keys of MQTT messages."""

    def __init__(self, paths: Sequence[Path], value: str | None, machine: str | None) -> None:
        self.found: list[Found] = []
        self.read: list[Path] = []
        self.passed_over: list[NoLogError] = []  # what might have been a log
        self._keys, self._bytes, self._count = (value, machine), 0, 0
        seen = set()
        for path in paths:
            for file in self._files_in(path) if os.path.isdir(path) else [path]:  # noqa: PTH112
                if (real := os.path.realpath(file)) not in seen:
                    seen.add(real)
                    self.read.append(file)
                    self._add(str(file), _route(file), read_file(file), is_named=file == path)
        flags = [each for each in self.found if _holds_flags(each.sheet)]
        if len(flags) < len(self.found):
            self.passed_over += [each.sheet.no_log("judge --flags wrote it") for each in flags]
            self.found = [each for each in self.found if not _holds_flags(each.sheet)]
            # Such a file is no input, so `--flags` may write it again.
            names = {each.sheet.name for each in flags}
            self.read = [path for path in self.read if str(path) not in names]

    def _files_in(self, folder: Path) -> Iterator[Path]:
        def refuse(error: OSError) -> None:
            raise unreadable(Path(error.filename), error)

        for parent, folders, names in os.walk(folder, onerror=refuse):
            folders[:] = sorted(name for name in folders if not _is_hidden(name))
            for name in sorted(names, key=_natural):
                path = Path(parent, name)
                if self._may_be_log(str(path)) and (path.is_file() or not path.exists()):
                    yield path

    def _may_be_log(self, name: str) -> bool:
        path = PurePosixPath(name)
        if _PLAINLY_NO_LOG.fullmatch(path.name):
            return False
        self._count += 1
        if self._count > MAX_FILES:
            raise InputError(f"{name}: there are more than {MAX_FILES:,} files; name fewer")
        if path.suffix[1:].isalpha() and _stem(path.name) == path.name:
            self.passed_over.append(NoLogError(f"{name}: no log by its suffix; name it to read it"))
            return False
        return True

    def _add(
        self, name: str, route: tuple[str, ...], data: bytes, *, is_named: bool, depth: int = 0
    ) -> None:
        """Tells the format by the first bytes, since a pipe has no suffix."""
        if depth > _MAX_DEPTH:
            raise InputError(f"{name}: archives within archives; unpack it first")
        try:
            if data.startswith(b"\x1f\x8b"):
                with _reading(name, "gzip file"), gzip.open(io.BytesIO(data)) as stream:
                    data = read_stream(f"{name}, unpacked", stream)
                self._add(name, route, data, is_named=is_named, depth=depth + 1)
            elif data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                self._add_zip(name, route, data, depth)
            elif data.startswith(b"\xd0\xcf\x11\xe0"):
                self._add_workbook(name, route, data)
            else:
                self._spend(name, len(data))
                self.found.append(Found(self._sheet(name, data), route, is_named))
        except NoLogError as error:
            if is_named:
                raise
            self.passed_over.append(error)

    def _spend(self, name: str, size: int) -> None:
        self._bytes += size
        check_size(f"{name}, unpacked and with the files before it", self._bytes)

    def _add_zip(self, name: str, route: tuple[str, ...], data: bytes, depth: int) -> None:
        with _reading(name, "zip file"):
            archive = zipfile.ZipFile(io.BytesIO(data))
        members = sorted(archive.infolist(), key=lambda member: _natural(member.filename))
        # zipfile unpacks no more than the size that a member declares.
        check_size(f"{name}, unpacked", self._bytes + sum(each.file_size for each in members))
        if "xl/workbook.xml" in archive.namelist():
            self._add_workbook(name, route, data)
            return
        if {"mimetype", "[Content_Types].xml"} & {*archive.namelist()}:
            raise NoLogError(f"{name}: a document, but no Excel workbook; save it as .xlsx or CSV")
        for member in members:
            *folders, last = member.filename.replace("\\", "/").split("/")
            inner = f"{name}/{printable(member.filename)}"
            if not last or any(map(_is_hidden, folders)) or not self._may_be_log(inner):
                continue
            if member.flag_bits & 1:
                raise InputError(f"{inner}: it is encrypted; unpack it with its password first")
            with _reading(name, "zip file"), archive.open(member) as stream:
                content = read_stream(inner, stream)
            inner_route = (*route, *folders, _stem(last))
            self._add(inner, inner_route, content, is_named=False, depth=depth + 1)

    def _add_workbook(self, name: str, route: tuple[str, ...], data: bytes) -> None:
        """Each sheet goes the way of a CSV file, since it has the same titles and rows of units."""
        with _reading(name, "workbook", extra="excel"), warnings.catch_warnings(action="ignore"):
            tables = pd.read_excel(
                io.BytesIO(data), sheet_name=None, header=None, dtype=object, na_filter=False
            )
        tables = {title: table for title, table in tables.items() if not table.empty}
        for title, table in tables.items():
            text = table.apply(_as_typed).to_csv(header=False, index=False).encode()
            place = f'{name}, sheet "{printable(title)}"'
            own_route = (*route, title) if len(tables) > 1 else route
            self._add(place, own_route, text, is_named=False)

    def _sheet(self, name: str, data: bytes) -> Sheet:
        if data.startswith(b"PAR1\x15"):
            with _reading(name, "Parquet file", extra="parquet"):
                from pyarrow.parquet import read_metadata

                shape = read_metadata(io.BytesIO(data))
                self._spend(name, 8 * shape.num_rows * shape.num_columns)
                return FrameSheet(name, pd.read_parquet(io.BytesIO(data)))
        # Before the encoding is guessed, since one binary payload would mislead the guess.
        if messages := sheet_of_mqtt(name, data, *self._keys):
            return messages
        text = as_utf8(name, data)
        if text is not data and (messages := sheet_of_mqtt(name, text, *self._keys)):
            return messages
        if messages := sheet_of_json_lines(name, text):
            return messages
        sheet = FileSheet(name, text, for_trace=False)
        sheet.skip_rows_without(set(sheet.headings), _MAX_SHARE_TOO_SHORT)
        return sheet


def _holds_flags(sheet: Sheet) -> bool:
    return sheet.headings == _FLAGS_HEADINGS and {*sheet.sample["flag"]} <= {*"1234"}


@contextmanager
def _reading(name: str, kind: str, extra: str = "") -> Iterator[None]:
    """Gives one error for all that a library raises on a damaged file, which is of any type."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if extra and isinstance(error, ImportError):
            fix = f"pip install 'banditfleet[{extra}]'"
            raise InputError(f"{name}: reading a {kind} takes another package: {fix}") from None
        raise InputError(
            f"{name}: not a {kind} that can be read ({printable(str(error)):.100}); "
            "copy it again, or save it as CSV"
        ) from None


def _as_typed(column: pd.Series) -> pd.Series:
    """A workbook's column on single lines, and its dates without the midnight that pandas adds."""
    only_days = all(cell.time() == time() for cell in column if isinstance(cell, datetime))

    def text(cell: object) -> str:
        is_day = only_days and isinstance(cell, datetime)
        return f"{cell:%Y-%m-%d}" if is_day else " ".join(str(cell).split())

    return column.map(text)


def _is_hidden(folder: str) -> bool:
    return folder.startswith((".", "__MACOSX")) and folder not in (".", "..")


def _route(path: Path) -> tuple[str, ...]:
    return (*Path(os.path.abspath(path)).parent.parts, _stem(path.name))  # noqa: PTH100


def _stem(name: str) -> str:
    return _LOG_SUFFIX.sub("", name, count=1)


def _natural(name: str) -> str:
    """Sorts unit-2 before unit-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
