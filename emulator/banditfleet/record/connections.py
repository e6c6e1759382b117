"""How one agent and any number of readers share run.db.

The agent writes through a rollback journal, so a commit lands in the file itself. Readers take no
lock and share no memory: locks would let them hold up the agent, and neither crosses a virtual
machine's mount. A reader may therefore see half a commit. The checksums tell, and it reads again.

Waiting for the disk at each commit would be most of an emulated run's time. Without that wait, a
power cut can tear the file. So such a run keeps a backup, which is on the disk before it counts.
"""

import math
import shutil
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from banditfleet.record.checksums import MismatchError
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.files import replacing

T = TypeVar("T")

# SQLite's own message may quote damaged text, and a damaged length may ask for any memory.
_UNREADABLE = (sqlite3.DatabaseError, MismatchError, UnicodeDecodeError, MemoryError)
_FULL_OR_FAILING = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
_FILES = "", "-journal", "-wal"  # formats 1 and 2 were written through a write-ahead log
_TICK_S = 0.02  # longer than a step of the clock that dates files
_PATIENCE_S = 30.0
_BACKUP_EVERY_S = 10.0
_BACKUP_SHARE = 0.02  # of the run's time, at most


class DamagedError(InputError):
    """The record is not as it was written."""

    def __init__(self, path: Path, cause: object) -> None:
        self.parts = path, str(cause)
        fix = "Put back a whole copy of its folder, or start the run again with another --out."
        if backup_of(path).exists():
            fix = "Resume the run with the same --out, and it goes on from its backup."
        super().__init__(f"{path} is damaged: {cause}. {fix}")

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return type(self), self.parts


def backup_of(path: Path) -> Path:
    """It exists for as long as some of the database may not be on the disk."""
    return Path(f"{path}-backup")


class Writer:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._recording = self._durable = False
        self._back_up_at = math.inf
        try:
            self.connection = _connect(path, "mode=rwc")
        except sqlite3.DatabaseError as error:
            raise self.explain(error) from None

    def begin_recording(self, *, durable: bool) -> None:
        for pragma in (
            "journal_mode = PERSIST",  # making the journal anew would be most of a commit's cost
            "locking_mode = EXCLUSIVE",  # no other program gets a lock that a commit must wait for
            f"synchronous = {'FULL' if durable else 'OFF'}",
            "fullfsync = ON",  # on macOS, a plain fsync stops at the disk's cache
        ):
            self.execute(f"PRAGMA {pragma}")
        self.execute("BEGIN EXCLUSIVE")
        self.execute("COMMIT")
        self._recording, self._durable = True, durable
        if not durable:
            self._back_up()

    def commit(self) -> None:
        self.execute("COMMIT")
        if self._durable:
            backup_of(self._path).unlink(missing_ok=True)
        elif time.monotonic() >= self._back_up_at:
            self._back_up()

    def _back_up(self) -> None:
        began = time.monotonic()
        with (
            suppress(sqlite3.DatabaseError, OSError),  # on a full disk the last one stays
            replacing(backup_of(self._path)) as draft,
            closing(sqlite3.connect(draft)) as copy,
        ):
            copy.executescript("PRAGMA journal_mode = OFF; PRAGMA fullfsync = ON")
            self.connection.backup(copy)
        took_s = time.monotonic() - began
        self._back_up_at = began + max(_BACKUP_EVERY_S, took_s / _BACKUP_SHARE)

    def execute(self, statement: str, *values: object) -> None:
        try:
            self.connection.execute(statement, values)
        except sqlite3.DatabaseError as error:
            raise self.explain(error) from None

    def read(self, reading: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return reading(self.connection)
        except _UNREADABLE as error:
            raise self.explain(error) from None

    def close(self) -> None:
        """Uncommitted writes are dropped. What is left is one file, and it is on the disk."""
        # On a full disk the journal and the backup stay, and are valid.
        with suppress(sqlite3.DatabaseError, OSError):
            self.connection.rollback()
            if self._recording:
                [(version,)] = self.connection.execute("PRAGMA user_version")
                for pragma in (
                    "synchronous = FULL",
                    "locking_mode = NORMAL",
                    "journal_mode = DELETE",
                    f"user_version = {version}",  # a commit, which flushes the whole file
                ):
                    self.connection.execute(f"PRAGMA {pragma}")
                backup_of(self._path).unlink(missing_ok=True)
        self.connection.close()

    def explain(self, error: Exception) -> Exception:
        code = _code(error)
        if code == sqlite3.SQLITE_BUSY:
            return RunError(f"Another program has locked {self._path}. Close it, and try again.")
        if code in _FULL_OR_FAILING:
            return RunError(
                f"Cannot write to {self._path} ({error}). The disk may be full. What was recorded "
                "is safe: make room, and resume with the same --out."
            )
        return _unreadable(self._path, error)


class Reader:
    """It changes nothing in the run's folder, not even to undo a commit that was cut short."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._copy: TemporaryDirectory[str] | None = None
        self._has_read = False  # the first reading fixes the moment that all others keep to

    def read(self, reading: Callable[[sqlite3.Connection], T]) -> T:
        """`reading` must check what it reads. It is repeated if a commit got in its way."""
        give_up_at = time.monotonic() + _PATIENCE_S
        recover, calm = False, None
        while time.monotonic() < give_up_at:
            before, has_cached_pages = self._stamps(), bool(self._connection)
            try:
                self._connection = self._connection or self._open(before, recover)
                result = reading(self._connection)
                if not (self._has_read or recover) and self._is_stuck_in_a_commit():
                    raise MismatchError("a commit was cut short")  # whole as this part of it is
                self._has_read = True
                return result
            except _UNREADABLE as error:
                problem = error
            except OSError as error:
                raise InputError(f"Cannot read {self._path}: {error.strerror}.") from None
            self.close()
            if has_cached_pages or self._stamps() != before:
                recover = False
            elif "-journal" not in before or (recover and calm == before):
                raise _unreadable(self._path, problem)
            else:  # if nothing moves, the agent was killed or frozen in the middle of a commit
                time.sleep(_TICK_S)
                recover, calm = self._stamps() == before, before
        raise RunError(f"{self._path} changes too fast to be read. Try again once its run stops.")

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        if self._copy:
            self._copy.cleanup()
        self._connection = self._copy = None

    def _open(self, stamps: dict[str, tuple[int, int]], recover: bool) -> sqlite3.Connection:
        if not (recover or "-wal" in stamps):
            return _connect(self._path, "immutable=1")
        self._copy = TemporaryDirectory(prefix="banditfleet-")
        copy = Path(self._copy.name, self._path.name)
        for suffix in stamps:
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{self._path}{suffix}", f"{copy}{suffix}")
        if self._stamps() != stamps:
            raise MismatchError("it changed while it was copied")
        return _connect(copy, "mode=rw")  # SQLite applies the journal or the log to the copy

    def _is_stuck_in_a_commit(self) -> bool:
        before = self._stamps()
        with suppress(FileNotFoundError), Path(f"{self._path}-journal").open("rb") as journal:
            if any(journal.read(8)):  # a commit ends by zeroing the journal's header
                time.sleep(_TICK_S)
                return self._stamps() == before
        return False

    def _stamps(self) -> dict[str, tuple[int, int]]:
        """The size and the time of each of the database's files that exists."""
        stamps = {}
        for suffix in _FILES:
            with suppress(FileNotFoundError):
                status = Path(f"{self._path}{suffix}").stat()
                stamps[suffix] = status.st_size, status.st_mtime_ns
        return stamps


def _connect(path: Path, options: str) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True)
    connection.text_factory = bytes.decode  # the default quotes damaged text in its error
    return connection


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _unreadable(path: Path, error: Exception) -> InputError:
    if _code(error) in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY):
        return InputError(f"{path} cannot be used as a run's database: {error}.")
    if isinstance(error, UnicodeDecodeError | MemoryError):
        return DamagedError(path, "a row cannot be read")
    return DamagedError(path, error)
