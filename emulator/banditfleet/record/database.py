"""A run's SQLite database: its format, and what every task keeps in it."""

import json
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from banditfleet_agent.health import Health
from banditfleet_agent.journal import Event
from banditfleet_core.errors import InputError, RunError

FORMAT = 2

_SCHEMA = (
    "CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID",
    "CREATE TABLE batches (first INTEGER PRIMARY KEY, last INTEGER NOT NULL, data BLOB NOT NULL)",
    "CREATE TABLE memos (machine INTEGER PRIMARY KEY, memo TEXT)",
    "CREATE TABLE pulls (number INTEGER PRIMARY KEY, step INTEGER NOT NULL, arm INTEGER NOT NULL,"
    " reward REAL NOT NULL, evidence REAL NOT NULL, threshold REAL NOT NULL, spent REAL NOT NULL)",
    "CREATE TABLE events (number INTEGER PRIMARY KEY, round INTEGER NOT NULL, kind TEXT NOT NULL,"
    " machine TEXT, text TEXT NOT NULL, detail TEXT NOT NULL, time REAL NOT NULL)",
)
_FULL_OR_FAILING = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)


class Database:
    """Writes join one transaction until `commit`. A reader sees one moment of the run throughout.

    `on_event` hears of each event once it is safely recorded.
    """

    def __init__(self, path: Path, *, writable: bool) -> None:
        self.path = path
        self.on_event: Callable[[Event], None] = lambda event: None
        self._writable = writable
        self._uncommitted: list[Event] = []
        with self._explained():
            mode = "rwc" if writable else "ro"
            self._connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", uri=True)
            if not writable:
                self._connection.execute("BEGIN")
            self.format: int = self._connection.execute("PRAGMA user_version").fetchone()[0]
        if self.format > FORMAT:
            self._connection.close()
            raise InputError(
                f"{path} is in format {self.format}, and this banditfleet reads up to format "
                f"{FORMAT}. Upgrade banditfleet to open it."
            )

    @property
    def is_empty(self) -> bool:
        return not list(self.rows("SELECT 1 FROM sqlite_master"))

    def create(self, facts: dict[str, Any]) -> None:
        self.execute("BEGIN")
        for statement in (*_SCHEMA, f"PRAGMA user_version = {FORMAT}"):
            self.execute(statement)
        for name, value in facts.items():
            self.set(name, value)
        self.commit()
        self.format = FORMAT

    def begin_recording(self, *, durable: bool = False) -> None:
        """A commit survives `kill -9`. A `durable` one waits for the disk, and so a power cut."""
        # A reader on another account could otherwise make these first, and lock the writer out.
        for suffix in "-wal", "-shm":
            with suppress(OSError):  # SQLite says what is wrong
                Path(f"{self.path}{suffix}").touch()
        self.execute("PRAGMA journal_mode = WAL")
        self.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")

    def close(self) -> None:
        """Uncommitted writes are dropped. What is left is one file, which opens read-only too."""
        try:
            self._connection.rollback()
            if self._writable:
                self._connection.execute("PRAGMA busy_timeout = 0")
                self._connection.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError:
            pass  # a reader has it open, or the disk is full; the log beside it stays valid
        finally:
            self._connection.close()

    def execute(self, statement: str, *values: object) -> None:
        try:
            self._connection.execute(statement, values)
        except sqlite3.DatabaseError as error:
            raise self._explain(error) from None

    def rows(self, query: str, *values: object) -> Iterator[Any]:
        with self._explained():
            # `yield from` would close the cursor of a reader that gave up, which fails if the
            # database has been closed first.
            for row in self._connection.execute(query, values):  # noqa: UP028
                yield row

    def commit(self) -> None:
        if self._connection.in_transaction:
            self.execute("COMMIT")
            events, self._uncommitted = self._uncommitted, []
            for event in events:
                self.on_event(event)

    def rollback(self) -> None:
        self._connection.rollback()
        self._uncommitted.clear()

    def get(self, name: str) -> Any:
        """A fact about the run, or None."""
        found = list(self.rows("SELECT value FROM facts WHERE name = ?", name))
        return json.loads(found[0][0]) if found else None

    def set(self, name: str, value: object) -> None:
        self.execute("REPLACE INTO facts VALUES (?, ?)", name, json.dumps(value))

    def events(self) -> list[Event]:
        query = "SELECT round, kind, machine, text, detail FROM events ORDER BY round, number"
        return [
            Event(round, kind, machine, text, json.loads(detail))
            for round, kind, machine, text, detail in self.rows(query)
        ]

    def write_events(self, events: Sequence[Event]) -> None:
        for event in events:
            self.execute(
                "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?)",
                *(event.round, event.kind, event.machine, event.text),
                *(json.dumps(event.detail), time.time()),
            )
        self._uncommitted += events

    def resumed_at(self) -> list[int]:
        query = "SELECT round FROM events WHERE kind = 'resumed' ORDER BY number"
        return [round for (round,) in self.rows(query)]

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

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise self._explain(error) from None

    def _explain(self, error: sqlite3.DatabaseError) -> Exception:
        code = error.sqlite_errorcode & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            return RunError(f"Another program has locked {self.path}. Close it, and try again.")
        if self._writable and code in _FULL_OR_FAILING:
            return RunError(
                f"Cannot write to {self.path} ({error}). The disk may be full. What was recorded "
                "is safe: make room, and resume with the same --out."
            )
        return InputError(f"{self.path} cannot be used as a run's database: {error}.")
