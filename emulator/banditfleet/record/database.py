"""A run's SQLite database: its tables, and how they are read and written."""

import json
import sqlite3
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from banditfleet.record.checksums import (
    EARLIER_LOGS,
    LOGS,
    MAPS,
    START,
    MismatchError,
    Row,
    Seal,
    check_chain,
)
from banditfleet.record.connections import DamagedError, Reader, Writer
from banditfleet.record.legacy import FORMAT, check_earlier_format, earlier_rounds
from banditfleet_agent.dispatcher import Health
from banditfleet_agent.events import Event, RunResumed, read_event
from banditfleet_agent.journal import Batch, BatchHeader, MachineBatch
from banditfleet_core.errors import InputError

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
_SCHEMA = {
    table: f"CREATE TABLE {table} ({columns}, checksum INTEGER NOT NULL)"
    + " WITHOUT ROWID" * (table == "facts")
    for table, columns in _COLUMNS.items()
}
_ROWS_IN_A_PIECE = 64


class Database:
    """Writes join one transaction until `commit`. A reader sees one moment of the run throughout.

    Whatever is read has been checked: see `checksums`. `on_event` hears of each event once it is
    safely recorded.
    """

    def __init__(self, path: Path, *, writable: bool) -> None:
        self.path = path
        self.on_event: Callable[[Event], None] = lambda event: None
        self.format, self.is_empty = 0, True
        self._seal = Seal()
        self._maps: dict[str, dict[Any, Row]] = {table: {} for table in MAPS}
        self._uncommitted: list[Event] = []
        self.writable = writable
        self._file = Writer(path) if writable else Reader(path)
        try:
            self._file.read(self._read_state)
            if 0 < self.format < FORMAT:
                check_earlier_format(self)
        except BaseException:
            self.close()
            raise

    def create(self, facts: dict[str, Any]) -> None:
        self.execute("BEGIN")
        self._create_tables()
        for name, value in facts.items():
            self.set(name, value)
        self.commit()

    def begin_recording(self, *, durable: bool = False) -> None:
        """A commit survives `kill -9`. A `durable` one waits for the disk, and so a power cut.

        Otherwise a power cut may set the run back to its last backup.
        """
        if self.format < FORMAT:
            self._upgrade()
        self._writer.begin_recording(durable=durable)

    def close(self) -> None:
        self._file.close()

    def check(self, after: Mapping[str, Row] = {}) -> None:
        """Check the logs now, and not only as they are read: all rows, or those after these."""
        for table in LOGS:
            for _ in self.log(table, after.get(table, START)):
                pass

    def check_pages(self) -> None:
        """Check the file's own structure, which takes an agent that is not writing to it."""
        if self.query("PRAGMA quick_check(1)") != [("ok",)]:
            raise DamagedError(self.path, "its pages do not fit together")

    def query(self, statement: str) -> list[Any]:
        """Rows that no checksum vouches for."""
        return self._file.read(lambda connection: connection.execute(statement).fetchall())

    def execute(self, statement: str, *values: object) -> None:
        self._writer.execute(statement, *values)

    def commit(self) -> None:
        if self._writer.connection.in_transaction:
            self.execute("UPDATE seal SET value = ?, checksum = ?", *self._seal.to_row())
            self._writer.commit()
            events, self._uncommitted = self._uncommitted, []
            for event in events:
                self.on_event(event)

    def rollback(self) -> None:
        self._writer.connection.rollback()
        self._uncommitted.clear()
        self._file.read(self._read_state)

    def log(self, table: str, after: Row = START) -> Iterator[Row]:
        """A log's rows in order. To begin in the middle, give what `end` said at that time."""
        end = self.end(table)
        while after[0] < end[0]:
            rows = self._file.read(partial(self._read_piece, table, after, end))
            after = rows[-1][0], rows[-1][-1]
            yield from (row[:-1] if self.format == FORMAT else row for row in rows)

    def end(self, table: str) -> Row:
        """The key and the checksum of a log's last row."""
        return self._seal.ends[table]

    def last_row(self, table: str) -> Row | None:
        """Without reading the rest of the log."""
        end = self.end(table)

        def read(connection: sqlite3.Connection) -> Row:
            before: Row = end[0] - 1, None
            if self.format == FORMAT:
                query = f"SELECT rowid, checksum FROM {table} WHERE rowid < ? ORDER BY 1 DESC"
                before = connection.execute(f"{query} LIMIT 1", end[:1]).fetchone() or START
                if not isinstance(before[1], int):
                    raise MismatchError(f"in {table}, a checksum was changed")
            row = self._read_piece(table, before, end, connection)[-1]
            if row[0] != end[0]:
                raise MismatchError(f"in {table}, the last row is missing")
            return row[:-1] if self.format == FORMAT else row

        return self._file.read(read) if end[0] > START[0] else None

    def last_round(self) -> int:
        return int(row[1]) if (row := self.last_row("batches")) else 0

    def clear(self, table: str) -> None:
        """Begin a log anew. Anyone who is reading it then finds it damaged."""
        self.execute(f"DELETE FROM {table}")
        self._seal.ends[table] = START

    def append(self, table: str, *row: object) -> None:
        values = self._seal.append(table, row)
        self.execute(f"INSERT INTO {table} VALUES (?{', ?' * len(row)})", *values)

    def get(self, name: str) -> Any:
        """A fact about the run, or None."""
        row = self._maps["facts"].get(name)
        return self._parse(row[1], f"the fact {name}") if row else None

    def set(self, name: str, value: object) -> None:
        self._replace("facts", name, json.dumps(value))

    def memos(self) -> dict[int, str | None]:
        return {machine: row[1] for machine, row in self._maps["memos"].items()}

    def write_memo(self, machine: int, memo: str | None) -> None:
        self._replace("memos", machine, memo)

    def batches(self, after: Row = START) -> Iterator[Batch]:
        for first, last, data in self.log("batches", after):
            try:
                absent, returned, entries, *more = from_json(zlib.decompress(data))
                *more, excused, late = more or ((), ())
                header = BatchHeader(first, last, *map(tuple, (absent, returned, *more)))
                late = tuple(MachineBatch(*entry) for entry in late)
                batch = Batch(header, [MachineBatch(*e) for e in entries], tuple(excused), late)
            except (zlib.error, ValueError, TypeError):
                raise DamagedError(self.path, f"rounds {first} to {last} cannot be read") from None
            yield batch

    def unfinished(self) -> BatchHeader | None:
        """The batch that was opened and not recorded, if there is one."""
        if (header := self.get("opening")) is None or header[0] <= self.end("batches")[0]:
            return None
        first, last, *machines = header
        return BatchHeader(first, last, *map(tuple, machines))

    def write_batch(self, batch: Batch) -> None:
        """A batch is one row of compressed JSON: `[absent, returned, entries]`.

        The header's other lists follow, and then `excused` and `late`, unless all are empty.
        """
        first, last, absent, returned, *lists = batch.header
        more = [*lists, batch.excused, list(map(list, batch.late))]
        row = [absent, returned, list(map(list, batch.entries)), *(more if any(more) else ())]
        self.append("batches", first, last, zlib.compress(to_json(row), level=1))

    def events(self, rows: Iterable[Row] | None = None) -> list[Event]:
        """All of them, or those in these rows of their table, by round."""
        events = []
        for number, round, kind, machine, text, detail, _ in (
            self.log("events") if rows is None else rows
        ):
            what = f"event {number}"
            try:
                events.append(read_event(round, kind, machine, text, self._parse(detail, what)))
            except ValueError as error:
                raise DamagedError(self.path, f"{what} cannot be read: {error}") from None
        return sorted(events, key=lambda event: event.round)

    def write_events(self, events: Sequence[Event]) -> None:
        for event in events:
            self.append(
                "events",
                max(self.end("events")[0], 0) + 1,
                *(event.round, event.kind, event.machine, event.text),
                *(json.dumps(event.detail), time.time()),
            )
        self._uncommitted += events

    def resumed_at(self) -> list[int]:
        return [event.round for event in self.events() if isinstance(event, RunResumed)]

    def health(self) -> dict[str, Health]:
        """By machine. What came from none of them is under the empty name."""
        return {
            id: Health(**{**fields, "round_trips": Counter(dict(fields["round_trips"]))})
            for id, fields in (self.get("health") or {}).items()
        }

    def write_health(self, health: dict[str, Health]) -> None:
        self.set(
            "health",
            {id: {**vars(h), "round_trips": [*h.round_trips.items()]} for id, h in health.items()},
        )

    @property
    def _writer(self) -> Writer:
        assert isinstance(self._file, Writer)
        return self._file

    def _replace(self, table: str, key: object, value: str | None) -> None:
        rows = self._maps[table]
        rows[key] = self._seal.replace(table, rows.get(key), (key, value))
        self.execute(f"REPLACE INTO {table} VALUES (?, ?, ?)", *rows[key])

    def _parse(self, text: str, part: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, TypeError):
            raise DamagedError(self.path, f"{part} cannot be read") from None

    def _read_state(self, connection: sqlite3.Connection) -> None:
        """Read all that a commit can change. The logs, up to their ends, stay as they are."""
        [(self.format,)] = connection.execute("PRAGMA user_version")
        schema = dict(connection.execute("SELECT name, sql FROM sqlite_master"))
        self.is_empty = not schema
        if self.format > FORMAT:
            raise InputError(
                f"{self.path} is in format {self.format}, and this banditfleet reads up to format "
                f"{FORMAT}. Upgrade banditfleet to open it."
            )
        if self.format < 0 or ("seal" in schema) != (self.format == FORMAT):
            raise MismatchError(f"its tables are not those of format {self.format}")
        if not self.format:
            return
        if self.format == FORMAT:
            for table, statement in _SCHEMA.items():
                if schema.get(table) != statement:
                    raise MismatchError(f"the table {table} is missing or was changed")
        maps = {table: connection.execute(f"SELECT * FROM {table}").fetchall() for table in MAPS}
        if self.format == FORMAT:
            self._seal = Seal.from_rows(connection.execute("SELECT * FROM seal").fetchall())
            for table, rows in maps.items():
                self._seal.check_map(table, rows)
            for table in LOGS if self.writable else ():  # a reader may be behind a live agent
                query = f"SELECT 1 FROM {table} WHERE rowid > ?"
                if connection.execute(query, self.end(table)[:1]).fetchone():
                    raise MismatchError(f"in {table}, there are rows that were never committed")
        else:
            for table in EARLIER_LOGS:
                [(last,)] = connection.execute(f"SELECT max(rowid) FROM {table}")
                self._seal.ends[table] = START if last is None else (last, None)
        self._maps = {table: {row[0]: row for row in rows} for table, rows in maps.items()}

    def _read_piece(
        self, table: str, after: Row, end: Row, connection: sqlite3.Connection
    ) -> list[Row]:
        query = f"SELECT * FROM {table} WHERE rowid > ? AND rowid <= ? ORDER BY rowid LIMIT ?"
        rows = connection.execute(query, (after[0], end[0], _ROWS_IN_A_PIECE)).fetchall()
        if not rows or rows[-1][0] <= after[0]:
            raise MismatchError(f"in {table}, the last rows are missing")
        if self.format == FORMAT:
            check_chain(table, rows, after[1])
            if rows[-1][0] >= end[0] and rows[-1][-1] != end[1]:
                raise MismatchError(f"in {table}, the last row is not the one that was committed")
        return rows

    def _create_tables(self) -> None:
        for statement in *_SCHEMA.values(), f"PRAGMA user_version = {FORMAT}":
            self.execute(statement)
        self.execute("INSERT INTO seal VALUES ('', 0)")
        self.format, self.is_empty = FORMAT, False
        self._seal, self._maps = Seal(), {table: {} for table in MAPS}

    def _upgrade(self) -> None:
        """Copy an earlier format's rows into tables with checksums, in one transaction."""
        last, maps = earlier_rounds(self), self._maps
        self.execute("PRAGMA journal_mode = DELETE")
        self.execute("BEGIN")
        for table in *EARLIER_LOGS, *MAPS:
            self.execute(f"ALTER TABLE {table} RENAME TO earlier_{table}")
        self._create_tables()
        for table in MAPS:
            for key, value in maps[table].values():
                self._replace(table, key, value)
        for table in EARLIER_LOGS:
            self._file.read(partial(self._copy_earlier_log, table))
        for table in *EARLIER_LOGS, *MAPS:
            self.execute(f"DROP TABLE earlier_{table}")
        self.set("earlier_rounds", last)
        self.commit()

    def _copy_earlier_log(self, table: str, connection: sqlite3.Connection) -> None:
        for row in connection.execute(f"SELECT * FROM earlier_{table} ORDER BY rowid"):
            self.append(table, *row)
