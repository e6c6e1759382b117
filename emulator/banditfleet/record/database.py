"""A run's SQLite database: what the agent writes to it, and what is read back."""

import json
import sqlite3
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import from_json

from banditfleet.record import connections, legacy
from banditfleet.record.connections import FAILURES, DamagedError
from banditfleet.record.packing import compress, to_json
from banditfleet.record.tables import (
    FORMAT,
    LOGS,
    MAPS,
    PAGE_BYTES,
    SCHEMA,
    START,
    MismatchError,
    Row,
    Seal,
    check_chain,
    create_tables,
)
from banditfleet_agent.dispatcher import Health
from banditfleet_agent.events import Event, RunResumed, read_event
from banditfleet_agent.journal import Batch, BatchHeader, MachineBatch
from banditfleet_core.errors import InputError

T = TypeVar("T")

_ROWS_IN_A_PIECE = 64


class Database:
    """Writes join one transaction until `commit`. Whatever is read has passed its checksum.

    A reader sees the run as it was when it was opened, without keeping a transaction open: it reads
    the facts and the seal at once, and later reads each log only as far as that seal says.

    A file in an old format is converted as it is opened, in place only if it is `writable`.
    """

    def __init__(self, path: Path, *, writable: bool) -> None:
        self.path, self.writable = path, writable
        self.on_event: Callable[[Event], None] = lambda event: None  # called once it is committed
        self.is_empty = True  # it has no table at all
        self.has_run = False  # it has a run's tables, and is not another program's database
        self._seal = Seal()
        self._maps: dict[str, dict[Any, Row]] = {table: {} for table in MAPS}
        self._uncommitted: list[Event] = []
        with self._explaining_errors():
            connect = connections.connect if writable else connections.connect_to_read
            self._connection = connect(path)
            try:
                if self._read(partial(legacy.needs_converting, self._connection)):
                    if not writable:
                        self._connection = connections.into_scratch(self._connection)
                    legacy.convert(self._connection, path)
                self._read(self._read_state)
            except BaseException:
                self._connection.close()
                raise

    def create(self, facts: dict[str, Any]) -> None:
        self.execute(f"PRAGMA page_size = {PAGE_BYTES}")
        self.execute("BEGIN")
        with self._explaining_errors():
            create_tables(self._connection)
        self.is_empty, self.has_run = False, True
        for name, value in facts.items():
            self.set(name, value)
        self.commit()

    def begin_recording(self, *, durable: bool = False) -> None:
        """Every commit survives `kill -9`. A `durable` one survives a power cut too.

        Otherwise a power cut may undo the latest commits, and leaves the record sound.
        """
        with self._explaining_errors():
            connections.start_wal(self._connection, self.path, durable=durable)

    def checkpoint(self) -> int:
        """Move what is committed into run.db. Returns the bytes that a reader keeps in the log."""
        with self._explaining_errors():
            [(_, in_log, moved)] = self._connection.execute("PRAGMA wal_checkpoint")
            return int(in_log - moved) * connections.page_bytes(self._connection)

    def wal_warning(self) -> str | None:
        """A sentence for the user, if the latest commits were in a log that is lost or damaged."""
        if self.get("summary") is not None:  # which is a finished run's last commit
            return None
        with self._explaining_errors():
            return connections.wal_warning(
                self.path,
                connections.page_bytes(self._connection),
                lambda: self.query("PRAGMA page_count")[0][0],
            )

    def close(self) -> None:
        """Writes that were not committed are dropped."""
        with closing(self._connection):
            if self.writable:
                connections.end_wal(self._connection)

    def copy_to(self, path: Path) -> None:
        """Write the latest commit to a new file, which needs no side file, and check all of it."""
        try:
            with closing(connections.connect(path)) as copy:
                backup = partial(self._connection.backup, copy)
                connections.read_in_transaction(self._connection, backup)
                copy.execute("PRAGMA journal_mode = DELETE")
            with closing(Database(path, writable=False)) as copied:
                copied.check()
                copied.check_pages()
        except sqlite3.OperationalError as error:
            raise OSError(None, str(error)) from None
        except FAILURES as error:
            raise connections.explain(error, self.path, writing=False) from None
        except DamagedError as error:
            raise DamagedError(self.path, error.cause) from None

    def check(self, after: Mapping[str, Row] = {}) -> None:
        """Check every row of the logs now. A log named in `after` is checked from that row on."""
        for table in LOGS:
            for _ in self.log(table, after.get(table, START)):
                pass

    def check_pages(self) -> None:
        """Check the structure of the file itself."""
        if self.query("PRAGMA quick_check(1)") != [("ok",)]:
            raise DamagedError(self.path, "its pages do not fit together")

    def query(self, statement: str) -> list[Any]:
        """The rows of any query. They are not checked against their checksums."""
        return self._read(lambda: self._connection.execute(statement).fetchall())

    def execute(self, statement: str, *values: object) -> None:
        try:
            self._connection.execute(statement, values)
        except FAILURES as error:
            raise connections.explain(error, self.path, writing=True) from None

    def commit(self) -> None:
        if self._connection.in_transaction:
            self.execute("UPDATE seal SET value = ?, checksum = ?", *self._seal.to_row())
            with self._explaining_errors():
                self._connection.commit()
            events, self._uncommitted = self._uncommitted, []
            for event in events:
                self.on_event(event)

    def rollback(self) -> None:
        self._connection.rollback()
        self._uncommitted.clear()
        self._read(self._read_state)

    def log(self, table: str, after: Row = START) -> Iterator[Row]:
        """A log's rows in order. To begin in the middle, give what `end` returned at that time."""
        end = self.end(table)
        while after[0] < end[0]:
            rows = self._read(partial(self._read_piece, table, after, end))
            after = rows[-1][0], rows[-1][-1]
            yield from (row[:-1] for row in rows)

    def end(self, table: str) -> Row:
        """The key and the checksum of a log's last row."""
        return self._seal.ends[table]

    def last_row(self, table: str) -> Row | None:
        """A log's last row, without reading the rest of the log."""
        end = self.end(table)

        def read() -> Row:
            query = f"SELECT rowid, checksum FROM {table} WHERE rowid < ? ORDER BY 1 DESC LIMIT 1"
            before = self._connection.execute(query, end[:1]).fetchone() or START
            if not isinstance(before[1], int):
                raise MismatchError(f"in {table}, a checksum was changed")
            row = self._read_piece(table, before, end)[-1]
            if row[0] != end[0]:
                raise MismatchError(f"in {table}, the last row is missing")
            return row[:-1]

        return self._read(read) if end[0] > START[0] else None

    def last_round(self) -> int:
        return int(row[1]) if (row := self.last_row("batches")) else 0

    @property
    def earlier_rules_until(self) -> int | None:
        """The last round that was judged by the exclusion rules of an earlier release.

        It is None if the run began under today's rules.
        """
        round = self.get("earlier_rounds")
        if not isinstance(round, int | None):
            raise DamagedError(self.path, f"{round!r:.20} is not a round")
        return round

    @property
    def trials_after(self) -> int:
        """The last round that was played by a release without trials. It is 0 for a new run."""
        round = self.get("trials_after")
        if not isinstance(round, int | None):
            raise DamagedError(self.path, f"{round!r:.20} is not a round")
        return self.last_round() if round is None else round

    def clear(self, table: str) -> None:
        """Empty a log. A reader that is in the middle of it then finds it damaged."""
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
                batch = decode_batch(first, last, data)
            except ValueError:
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
        self.append("batches", first, last, compress(to_json(row)))

    def events(self, rows: Iterable[Row] | None = None) -> list[Event]:
        """All events, or those in these rows of their table, in the order of their rounds."""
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
        """By machine. Messages from senders that are no machine count under an empty name."""
        return {
            id: Health(**{**fields, "round_trips": Counter(dict(fields["round_trips"]))})
            for id, fields in (self.get("health") or {}).items()
        }

    def write_health(self, health: dict[str, Health]) -> None:
        self.set(
            "health",
            {id: {**vars(h), "round_trips": [*h.round_trips.items()]} for id, h in health.items()},
        )

    def _replace(self, table: str, key: object, value: str | None) -> None:
        rows = self._maps[table]
        rows[key] = self._seal.replace(table, rows.get(key), (key, value))
        self.execute(f"REPLACE INTO {table} VALUES (?, ?, ?)", *rows[key])

    def _parse(self, text: str, part: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, TypeError):
            raise DamagedError(self.path, f"{part} cannot be read") from None

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            raise connections.explain(error, self.path, writing=self.writable) from None
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _read(self, reading: Callable[[], T]) -> T:
        with self._explaining_errors():
            return connections.read_in_transaction(self._connection, reading)

    def _read_state(self) -> None:
        """Read and check all that a later commit can replace: the seal, the facts and the memos."""
        execute = self._connection.execute
        [(version,)] = execute("PRAGMA user_version")
        schema = dict(execute("SELECT name, sql FROM sqlite_master"))
        self.is_empty, self.has_run = not schema, bool(version or "seal" in schema)
        if not self.has_run:
            return
        if version > FORMAT:
            raise InputError(
                f"{self.path} is in format {version}, and this banditfleet reads up to format "
                f"{FORMAT}. Upgrade banditfleet to open it."
            )
        if version != FORMAT:
            raise MismatchError(f"its tables are not those of format {version}")
        for table, statement in SCHEMA.items():
            if schema.get(table) != statement:
                raise MismatchError(f"the table {table} is missing or was changed")
        self._seal = Seal.from_rows(execute("SELECT * FROM seal").fetchall())
        for table in MAPS:
            rows = execute(f"SELECT * FROM {table}").fetchall()
            self._seal.check_map(table, rows)
            self._maps[table] = {row[0]: row for row in rows}
        for table in LOGS:
            if execute(f"SELECT 1 FROM {table} WHERE rowid > ?", self.end(table)[:1]).fetchone():
                raise MismatchError(f"in {table}, there are rows that were never committed")

    def _read_piece(self, table: str, after: Row, end: Row) -> list[Row]:
        query = f"SELECT * FROM {table} WHERE rowid > ? AND rowid <= ? ORDER BY rowid LIMIT ?"
        rows = self._connection.execute(query, (after[0], end[0], _ROWS_IN_A_PIECE)).fetchall()
        if not rows or rows[-1][0] <= after[0]:
            raise MismatchError(f"in {table}, the last rows are missing")
        check_chain(table, rows, after[1])
        if rows[-1][0] >= end[0] and rows[-1][-1] != end[1]:
            raise MismatchError(f"in {table}, the last row is not the one that was committed")
        return rows


def decode_batch(first: int, last: int, data: bytes) -> Batch:
    """The batch that `write_batch` stored as this row. Raises `ValueError` if it is none."""
    try:
        absent, returned, entries, *more = from_json(zlib.decompress(data))
        *lists, excused, late = more or ((), ())
        return Batch(
            BatchHeader(first, last, *map(tuple, (absent, returned, *lists))),
            [MachineBatch(*entry) for entry in entries],
            tuple(excused),
            tuple(MachineBatch(*entry) for entry in late),
        )
    except (zlib.error, TypeError) as error:
        raise ValueError(error) from None
