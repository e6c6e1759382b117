"""How a record proves itself whole. See docs/runs.md.

Each row ends in its CRC-32. In a log, which only grows, that goes on from the CRC of the row
before, so any stretch of rows can be checked alone. The seal says where each log ends, and what
the checksums of each other table add up to. It is rewritten in every commit.
"""

import json
import struct
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

Row = Sequence[Any]

EARLIER_LOGS = "batches", "events", "pulls"  # those that formats 1 and 2 have too
LOGS = *EARLIER_LOGS, "pace", "snapshot"
MAPS = "facts", "memos"  # a row of these is replaced by the next with its key
START = -1, 0  # the key and the checksum that precede a log's first row

_NUMBER = struct.Struct("<cd")
_LENGTH = struct.Struct("<cQ")


class MismatchError(Exception):
    """What was read is not what was written. The message says which part."""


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
    return _NUMBER.pack(b"n", value + 0.0)  # SQLite keeps neither -0.0 nor 1 apart from 1.0


def check_chain(table: str, rows: Iterable[Row], previous: int) -> None:
    for *row, stated in rows:
        previous = checksum(row, previous)
        if previous != stated:
            raise MismatchError(f"in {table}, row {row[0]!r:.20} was changed, or follows a gap")


@dataclass
class Seal:
    ends: dict[str, Row] = field(default_factory=lambda: dict.fromkeys(LOGS, START))
    """The key and the checksum of each log's last row."""
    sums: dict[str, int] = field(default_factory=lambda: dict.fromkeys(MAPS, 0))

    def append(self, table: str, row: Row) -> Row:
        """The row with its checksum, as the log's new end."""
        self.ends[table] = _, crc = row[0], checksum(row, self.ends[table][1])
        return *row, crc

    def replace(self, table: str, old: Row | None, new: Row) -> Row:
        """The new row with its checksum, in place of the old one, which has its own."""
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
        text = json.dumps(vars(self))
        return text, checksum([text])

    @classmethod
    def from_rows(cls, rows: Sequence[Row]) -> Self:
        if len(rows) != 1 or checksum(rows[0][:1]) != rows[0][1]:
            raise MismatchError("its seal is broken")
        return cls(**json.loads(rows[0][0]))
