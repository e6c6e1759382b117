"""The tables of run.db, and the checksums that show whether they are as they were written.

Each row ends in its CRC-32. In a log, which only grows, each CRC starts from that of the row
before, so a missing row shows and any stretch of rows can be checked alone. The seal is one row
that every commit rewrites. It says where each log ends, and what the checksums of each other table
add up to. See docs/internals/record.md.
"""

import sqlite3
import struct
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pydantic_core import from_json, to_json

Row = Sequence[Any]

FORMAT = 3  # the database's `user_version`
# A commit logs whole pages, though it changes few bytes of each. Small pages leave less to flush.
PAGE_BYTES = 1024
EARLIER_PAGE_BYTES = 4096  # in a run that release 0.3.0 or an earlier one began
LOGS = "batches", "events", "pulls", "pace", "snapshot"
MAPS = "facts", "memos"  # in these, a new row replaces the one with the same key
START = -1, 0  # the key and the checksum that precede a log's first row

_COLUMNS = {
    "facts": "name TEXT PRIMARY KEY, value TEXT NOT NULL",
    "memos": "machine INTEGER PRIMARY KEY, memo TEXT",
    "batches": "first INTEGER PRIMARY KEY, last INTEGER NOT NULL, data BLOB NOT NULL",
    "events": "number INTEGER PRIMARY KEY, round INTEGER NOT NULL, kind TEXT NOT NULL,"
    " machine TEXT, text TEXT NOT NULL, detail TEXT NOT NULL, time REAL NOT NULL",
    "pulls": "number INTEGER PRIMARY KEY, step INTEGER NOT NULL, arm INTEGER NOT NULL,"
    " reward REAL NOT NULL, evidence REAL NOT NULL, threshold REAL NOT NULL, spent REAL NOT NULL",
    "pace": "round INTEGER PRIMARY KEY, time REAL NOT NULL, round_s REAL NOT NULL",
    "snapshot": "piece INTEGER PRIMARY KEY, data BLOB NOT NULL",
    "seal": "value TEXT NOT NULL",
}
SCHEMA = {
    table: f"CREATE TABLE {table} ({columns}, checksum INTEGER NOT NULL)"
    + (" WITHOUT ROWID" if table == "facts" else "")
    for table, columns in _COLUMNS.items()
}

_NUMBER = struct.Struct("<cd")
_LENGTH = struct.Struct("<cQ")


class MismatchError(Exception):
    """What was read is not what was written. The message says which part."""


class PaceRow(NamedTuple):
    """When a round began, and how long each round takes from there until the next such row."""

    round: int = 0
    time: float = 0.0
    round_s: float = 0.0  # 0 if the rounds have no fixed length, or their time is not known

    def time_of(self, round: int) -> float:
        return self.time + (round - self.round) * self.round_s


def create_tables(connection: sqlite3.Connection) -> None:
    for statement in SCHEMA.values():
        connection.execute(statement)
    connection.execute("INSERT INTO seal VALUES (?, ?)", Seal().to_row())
    connection.execute(f"PRAGMA user_version = {FORMAT}")


def checksum(row: Row, previous: int = 0) -> int:
    return zlib.crc32(b"".join(map(_encode, row)), previous)


def _encode(value: float | str | bytes | None) -> bytes:
    if value is None:
        return b"0"
    if isinstance(value, str):
        data = value.encode()
        return _LENGTH.pack(b"t", len(data)) + data
    if isinstance(value, bytes):
        return _LENGTH.pack(b"b", len(value)) + value
    # SQLite may give 1 back as 1.0, and -0.0 as 0.0. Adding 0.0 makes each pair encode alike.
    return _NUMBER.pack(b"n", value + 0.0)


def check_chain(table: str, rows: Iterable[Row], previous: int) -> None:
    """Check consecutive rows of a log, given the checksum of the row before them."""
    for *row, stated in rows:
        previous = checksum(row, previous)
        if previous != stated:
            raise MismatchError(f"in {table}, row {row[0]!r:.20} was changed, or follows a gap")


@dataclass
class Seal:
    """What the tables must hold. Each row that is written goes through it to get its checksum."""

    ends: dict[str, Row] = field(default_factory=lambda: dict.fromkeys(LOGS, START))
    """The key and the checksum of each log's last row."""
    sums: dict[str, int] = field(default_factory=lambda: dict.fromkeys(MAPS, 0))
    """The sum of each map's checksums."""

    def append(self, table: str, row: Row) -> Row:
        """Make the row the log's last one, and return it with its checksum."""
        crc = checksum(row, self.ends[table][1])
        self.ends[table] = row[0], crc
        return *row, crc

    def replace(self, table: str, old: Row | None, new: Row) -> Row:
        """Count `new` in place of the stored row `old`, and return it with its checksum."""
        crc = checksum(new)
        self.sums[table] += crc - (old[-1] if old else 0)
        return *new, crc

    def check_map(self, table: str, rows: Sequence[Row]) -> None:
        for *row, stated in rows:
            if checksum(row) != stated:
                raise MismatchError(f"in {table}, row {row[0]!r:.20} was changed")
        if sum(row[-1] for row in rows) != self.sums[table]:
            raise MismatchError(f"in {table}, a row is missing or out of date")

    def to_row(self) -> Row:
        text = to_json(vars(self)).decode()
        return text, checksum([text])

    @classmethod
    def from_rows(cls, rows: Sequence[Row]) -> Self:
        if len(rows) != 1 or checksum(rows[0][:1]) != rows[0][1]:
            raise MismatchError("its seal is broken")
        return cls(**from_json(rows[0][0]))
