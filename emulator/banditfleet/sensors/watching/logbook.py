"""The CSV file that `watch` appends to, and the latest part of it in memory.

A row is a reading, or else an alert, which has no value. The file is all of the state: the alerts
that stand are those that it last gives for each sensor.
"""

import csv
import fcntl
import io
import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import BinaryIO, Self
from unicodedata import normalize

import numpy as np
import pandas as pd

from banditfleet.sensors.reading.rows import WATCH_HEADINGS
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.files import cannot_write
from banditfleet_core.names import csv_cell, from_cell, to_cell

MAX_READINGS = 1_000_000
"""The latest part of the log has this many."""

ALL = ""
"""Stands for a sensor in an alert that is about all of them."""

_STANDING = "faulty", "silent", "no-data", "undecided"
_ENDING = "ok", "recovered", "suspect", "back", "watching"  # each ends an alert that stands

_HEADER = ",".join(WATCH_HEADINGS).encode()
_STILL = "still "  # marks a row that repeats an alert, to keep it within the latest part
_BLOCK_BYTES = 1 << 20
_ROWS_AT_ONCE = 20_000
_LONGEST_ROW = 1_000
_SET_BACK_MS = 3_600_000  # `judge` can sort out a clock that goes back by less
_EPOCH = datetime.fromtimestamp(0, UTC)


class Logbook:
    """A context manager. It takes up an earlier log, but only the sensors that are `wanted`."""

    def __init__(self, path: Path, wanted: Callable[[str], bool] = lambda name: True) -> None:
        self.path, self._wanted = path, wanted
        self.sensors: dict[str, int] = {}  # each one's number
        self.alerts: dict[str, str] = {}  # the status of each that stands, by sensor
        self.unreadable_rows = 0  # of those that it took up
        self._cells: list[str] = []  # by number
        self._times, self._numbers, self._values = array("q"), array("i"), array("d")
        self._since_restated = 0  # readings

    def __enter__(self) -> Self:
        try:
            self._file = self._open()
            self._load()
        except OSError as error:
            raise InputError(cannot_write(self.path, error)) from None
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        """The readings in its latest part."""
        return min(len(self._times), MAX_READINGS)

    def add_readings(self, time_ms: int, readings: Sequence[tuple[str, float]]) -> None:
        """They are in the file when this returns, so `kill -9` cannot lose them."""
        if self._times and time_ms < self._times[-1] - _SET_BACK_MS:
            self._keep_last(0)
        numbers = [self._number(name) for name, _ in readings]
        time, cells = _stamp(time_ms), self._cells
        rows = (
            f"{time},{cells[number]},{value!r},\n"
            for number, (_, value) in zip(numbers, readings, strict=True)
        )
        self._write("".join(rows))
        self._times.extend([time_ms] * len(numbers))
        self._numbers.extend(numbers)
        self._values.extend([value for _, value in readings])
        self._since_restated += len(numbers)
        if self._since_restated >= MAX_READINGS // 2:
            self._restate(time_ms)

    def add_alerts(self, time_ms: int, alerts: Iterable[tuple[str, str]]) -> None:
        """Each is a sensor and a status. They are on the disk when this returns."""
        rows = []
        for name, status in alerts:
            rows.append(f"{_stamp(time_ms)},{csv_cell(name)},,{status}\n")
            self._follow(name, status)
        self._write("".join(rows), durably=True)

    def latest(self) -> pd.DataFrame:
        """A copy of the latest part's readings, in UTC, and with the names as the file has them."""
        self._keep_last(MAX_READINGS)
        times = np.array(self._times, "datetime64[ms]")
        sensors = pd.Categorical.from_codes(np.array(self._numbers), [*map(to_cell, self.sensors)])
        columns = pd.DatetimeIndex(times, tz=UTC), sensors, np.array(self._values)
        return pd.DataFrame(dict(zip(WATCH_HEADINGS, columns, strict=False)), copy=False)

    def follow_rotation(self, time_ms: int) -> None:
        """If the file was moved, deleted or emptied, go on in a new one under the same name."""
        try:
            ours = os.fstat(self._file.fileno())
            if not (self.path.exists() and os.path.samestat(ours, self.path.stat())):
                self._file.close()
                self._file = self._open()
            elif not _has_header(self._file):  # it may have got some rows since it was emptied
                self._file.seek(0)
                rows = self._file.read().decode(errors="replace")
                self._file.truncate(0)
                self._write(f"{_HEADER.decode()}\n{rows}")
            else:
                return
            self._restate(time_ms)
        except OSError as error:
            raise RunError(cannot_write(self.path, error)) from None

    def _number(self, name: str) -> int:
        if name not in self.sensors:
            self.sensors[name] = len(self._cells)
            self._cells.append(csv_cell(name))
        return self.sensors[name]

    def _follow(self, name: str, status: str) -> None:
        if status in _STANDING:
            self.alerts[name] = status
        elif status in _ENDING:
            self.alerts.pop(name, None)

    def _keep_last(self, readings: int) -> None:
        for column in self._times, self._numbers, self._values:
            del column[: max(len(column) - readings, 0)]

    def _restate(self, time_ms: int) -> None:
        time, self._since_restated = _stamp(time_ms), 0
        rows = (f"{time},{csv_cell(name)},,{_STILL}{each}\n" for name, each in self.alerts.items())
        self._write("".join(rows))

    def _write(self, rows: str, *, durably: bool = False) -> None:
        try:
            data = rows.encode()
            while data:  # the file has no buffer, in which a failed write could linger
                data = data[self._file.write(data) :]
            if durably:
                os.fsync(self._file.fileno())
        except OSError as error:
            raise RunError(cannot_write(self.path, error)) from None

    # Taking up an earlier log

    def _open(self) -> BinaryIO:
        if self.path.exists() and not self.path.is_file():
            raise InputError(f"{self.path} is not a file. Give --out one, such as readings.csv.")
        file = self.path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise InputError(
                f"Another watch is writing to {self.path}. Stop it, or give another --out."
            ) from None
        if not os.fstat(file.fileno()).st_size:
            file.write(_HEADER + b"\n")
        elif not _has_header(file):
            file.close()
            raise InputError(
                f"{self.path} does not begin with {_HEADER.decode()}, so watch did not write it, "
                "or another program has saved it since. It is left as it is. Give another --out."
            )
        return file

    def _load(self) -> None:
        with pd.read_csv(
            io.BytesIO(self._tail()),
            usecols=range(len(WATCH_HEADINGS)),
            dtype=str,
            keep_default_na=False,
            encoding_errors="replace",
            chunksize=_ROWS_AT_ONCE,
        ) as pieces:
            for rows in pieces:
                self._take_up(rows)
        set_back = np.flatnonzero(np.diff(self._times) < -_SET_BACK_MS)
        self._since_restated = len(self._times)  # at most
        self._keep_last(len(self._times) - 1 - set_back[-1] if len(set_back) else MAX_READINGS)

    def _take_up(self, rows: pd.DataFrame) -> None:
        """Rows that cannot be read are passed over, as `judge` passes over them."""
        times = pd.to_datetime(rows["time"], format="ISO8601", utc=True, errors="coerce")
        names = {
            cell: normalize("NFC", from_cell(cell.strip())) for cell in rows["sensor"].unique()
        }
        wanted = [cell for cell, name in names.items() if name == ALL or self._wanted(name)]
        is_kept = times.notna() & rows["sensor"].isin(wanted)

        alerts = rows[is_kept & (rows["alert"] != "") & (rows["value"] == "")]
        for cell, status in zip(alerts["sensor"], alerts["alert"], strict=True):
            self._follow(names[cell], status.removeprefix(_STILL))

        is_reading = np.isfinite(pd.to_numeric(rows["value"], errors="coerce"))
        is_reading &= rows["sensor"] != ALL
        self.unreadable_rows += int((times.isna() | ~(is_reading | (rows["alert"] != ""))).sum())
        is_kept &= is_reading
        codes, cells = pd.factorize(rows["sensor"][is_kept])
        numbers = np.array([self._number(names[cell]) for cell in cells], np.int32)
        self._times.extend(times[is_kept].dt.as_unit("ms").astype("int64").tolist())
        self._numbers.extend(numbers[codes].tolist())
        self._values.extend(map(float, rows["value"][is_kept].tolist()))  # right to the last bit

    def _tail(self) -> bytes:
        """Whole rows, from far enough back to hold the latest part. A torn last row is removed."""
        size = start = self._file.seek(0, os.SEEK_END)
        blocks: list[bytes] = []
        readings = 0
        while start and readings <= MAX_READINGS:
            stop, start = start, max(start - _BLOCK_BYTES, 0)
            self._file.seek(start)
            blocks.append(self._file.read(stop - start))
            readings += blocks[-1].count(b",\n") + blocks[-1].count(b",\r\n")
        text = b"".join(reversed(blocks))
        whole, _, last = text.rpartition(b"\n")
        if last and (not whole or _is_whole(last)):  # an editor may leave out the last line break
            self._write("\n")
        elif last:
            self._file.truncate(size - len(last))
            text = whole
        rows = text.partition(b"\n")[2].replace(b"\0", b"")  # a power cut can leave zeros
        if b'"' in rows:  # a quote that is never closed would swallow the rows after it
            rows = b"\n".join(row for row in rows.split(b"\n") if row.count(b'"') % 2 == 0)
        return b"\n".join([_HEADER, rows])


def _has_header(file: BinaryIO) -> bool:
    first = os.pread(file.fileno(), 100, 0).removeprefix(b"\xef\xbb\xbf").partition(b"\n")[0]
    return first.rstrip(b"\r") == _HEADER


def _is_whole(row: bytes) -> bool:
    """One that was cut short could read as another number, or another status."""
    text = row.decode(errors="replace").replace("\0", "")
    if len(text) > _LONGEST_ROW or "\r" in text:  # no crash of ours wrote that, so it must stay
        return True
    cells = next(csv.reader([text]))
    if len(cells) != len(WATCH_HEADINGS):
        return False
    *_, value, alert = cells
    return alert.removeprefix(_STILL) in (*_STANDING, *_ENDING) if alert else bool(value)


def local_time(time_ms: int) -> datetime:
    return (_EPOCH + timedelta(milliseconds=time_ms)).astimezone()


def _stamp(time_ms: int) -> str:
    return local_time(time_ms).isoformat(timespec="milliseconds")
