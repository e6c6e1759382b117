"""How one agent and any number of readers share run.db. See docs/internals/record.md.

While a run goes on, the database is in SQLite's write-ahead log (WAL) mode, in which readers and
the writer never wait for each other. When the run stops it goes back to being one plain file, which
opens anywhere, even in a read-only folder.
"""

import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from banditfleet.record.tables import MismatchError
from banditfleet_core.errors import InputError, RunError

T = TypeVar("T")

# Damaged text may not be UTF-8, and a damaged length may ask for any amount of memory.
FAILURES = sqlite3.DatabaseError, MismatchError, UnicodeDecodeError, MemoryError

# From https://sqlite.org/fileformat.html. A log is a header, and then frames of one page each.
_WAL_VERSION_AT = 18  # this byte of the database is 2 in WAL mode
_WAL_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24

_CHECKPOINT_BYTES = 4_000_000
_WAL_LIMIT_BYTES = 8_000_000  # once no reader needs it, a longer log is cut back to this
_RETRY_FOR_S = 1.0


class DamagedError(InputError):
    """The record is not as it was written."""

    def __init__(self, path: Path, cause: str) -> None:
        self.path, self.cause = path, cause
        fix = "Put back a whole copy of its folder, or start the run again with another --out."
        if side_file(path, "backup").exists():
            fix = "Resume the run with the same --out, and it goes on from its backup."
        super().__init__(
            f"{path} is damaged: {cause}. {fix} "
            "`banditfleet export --skip-damaged` writes the pulls that are still intact."
        )

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return type(self), (self.path, self.cause)


def side_file(path: Path, kind: str) -> Path:
    """A file that belongs to the database and lies beside it, such as run.db-wal."""
    return Path(f"{path}-{kind}")


def connect(path: Path, options: str = "mode=rwc") -> sqlite3.Connection:
    return _decoding(sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True))


def _decoding(connection: sqlite3.Connection) -> sqlite3.Connection:
    connection.text_factory = bytes.decode  # the default would quote damaged text in its error
    return connection


def page_bytes(connection: sqlite3.Connection) -> int:
    [(size,)] = connection.execute("PRAGMA page_size")
    return int(size)


def start_wal(connection: sqlite3.Connection, path: Path, *, durable: bool) -> None:
    """A `durable` commit waits for the disk, and then goes from the log into run.db at once."""
    # If a reader on another account made these first, the agent might not be allowed to write them.
    for kind in "wal", "shm":
        with suppress(OSError):  # SQLite then says what is wrong
            side_file(path, kind).touch(exist_ok=False)
    for pragma in (
        "fullfsync = ON",  # on macOS, a plain fsync stops at the disk's cache
        "journal_mode = WAL",
        f"synchronous = {'FULL' if durable else 'NORMAL'}",
        f"wal_autocheckpoint = {1 if durable else _CHECKPOINT_BYTES // page_bytes(connection)}",
        f"journal_size_limit = {_WAL_LIMIT_BYTES}",
    ):
        connection.execute(f"PRAGMA {pragma}")


def end_wal(connection: sqlite3.Connection) -> None:
    """Move the log into run.db, and remove the side files.

    If the disk is full, or a reader keeps the database open, they stay and are valid.
    """
    with suppress(*FAILURES):
        connection.rollback()
        connection.execute("PRAGMA wal_checkpoint")
        _retrying(lambda: connection.execute("PRAGMA journal_mode = DELETE"), sqlite3.SQLITE_BUSY)


def connect_to_read(path: Path) -> sqlite3.Connection:
    """A connection that creates and changes no file in the run's folder.

    Sometimes SQLite must write before it can read, as when it undoes a commit that was cut short.
    The connection is then to a temporary copy.
    """
    # Even a read-only connection creates a missing log, and deletes the log of an empty database.
    if not (lacks_its_wal(path) or (side_file(path, "wal").exists() and not path.stat().st_size)):
        # Where locks do not reach the agent, as from outside a virtual machine, SQLite would take
        # the agent for dead and reset its run.db-shm. `readonly_shm` keeps it from doing that.
        connection = connect(path, "mode=ro&readonly_shm=1")
        try:
            read_in_transaction(connection, lambda: None)
        except sqlite3.DatabaseError as error:
            connection.close()
            needs_to_write = (
                sqlite3.SQLITE_READONLY,
                sqlite3.SQLITE_CANTOPEN,
                sqlite3.SQLITE_PROTOCOL,
            )
            if _primary_code(error) not in needs_to_write:
                raise
        else:
            return connection
    with copied_files(path) as copy:
        return into_scratch(connect(copy))


def lacks_its_wal(path: Path) -> bool:
    """Whether the file is in WAL mode with no log beside it."""
    if side_file(path, "wal").exists():
        return False
    with path.open("rb") as file:
        file.seek(_WAL_VERSION_AT)
        return file.read(1) == b"\2"


def wal_warning(path: Path, page_bytes: int, count_pages: Callable[[], int]) -> str | None:
    """A sentence for the user, if the latest commits were in a log that is lost or damaged.

    SQLite stops at a log's first bad frame without a word, and what it has read by then is a sound
    record of fewer rounds. But each commit in the log says how many pages the database then had.
    `count_pages` says how many can be read, and is called last since a live database grows.
    """
    wal, sizes = side_file(path, "wal"), []
    if lacks_its_wal(path):
        return (
            f"{path} had a {wal.name} beside it, which is gone. If the folder was copied without "
            "that file, the latest rounds may be missing."
        )
    with suppress(FileNotFoundError), wal.open("rb", buffering=0) as file:
        for frame in range(_WAL_HEADER_BYTES, wal.stat().st_size, _FRAME_HEADER_BYTES + page_bytes):
            file.seek(frame + 4)
            sizes.append(int.from_bytes(file.read(4)))  # 0 unless the frame ends a commit
    pages = count_pages()
    if sum(size > pages for size in sizes) > 1:  # one commit may be under way, or was cut short
        return f"{wal} is damaged, as by a power cut, so the latest rounds are missing."
    return None


@contextmanager
def copied_files(path: Path) -> Iterator[Path]:
    """A temporary copy of a database that is not being written, with its journal or its log."""
    with TemporaryDirectory(prefix="banditfleet-") as folder:
        copy = shutil.copyfile(path, Path(folder, path.name))
        for kind in "journal", "wal":
            with suppress(FileNotFoundError):
                shutil.copyfile(side_file(path, kind), side_file(copy, kind))
        yield copy


def into_scratch(connection: sqlite3.Connection) -> sqlite3.Connection:
    """Close the connection, and return one to a copy that SQLite deletes when that is closed."""
    with closing(connection):
        scratch = _decoding(sqlite3.connect(""))
        read_in_transaction(connection, lambda: connection.backup(scratch))
    return scratch


def read_in_transaction(connection: sqlite3.Connection, reading: Callable[[], T]) -> T:
    """Call `reading` so that all its queries see the same commit."""
    if connection.in_transaction:
        return reading()
    connection.execute("BEGIN")
    try:
        # A reader that may not write to run.db-shm is turned away while the agent is updating it.
        _retrying(
            lambda: connection.execute("PRAGMA schema_version").fetchall(),
            sqlite3.SQLITE_READONLY_RECOVERY,
            sqlite3.SQLITE_READONLY_CANTINIT,
        )
        return reading()
    finally:
        connection.rollback()


def _retrying(action: Callable[[], object], *codes: int) -> None:
    """Repeat an action while it fails with one of these codes, for which SQLite does not wait."""
    give_up_at = time.monotonic() + _RETRY_FOR_S
    while True:
        try:
            action()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode not in codes or time.monotonic() >= give_up_at:
                raise
            time.sleep(0.002)
        else:
            return


def explain(error: Exception, path: Path, *, writing: bool) -> Exception:
    """One of `FAILURES`, as an error for the user."""
    code = _primary_code(error)
    if code == sqlite3.SQLITE_BUSY:
        return RunError(f"Another program has locked {path}. Close it, and try again.")
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
        if not writing:
            return InputError(f"Cannot read {path}: {error}.")
        return RunError(
            f"Cannot write to {path} ({error}). The disk may be full. What was recorded "
            "is safe: make room, and resume with the same --out."
        )
    if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PROTOCOL):
        return InputError(f"{path} cannot be used as a run's database: {error}.")
    if code == sqlite3.SQLITE_NOTADB:
        return DamagedError(
            path, "it cannot be used as a run's database, since its header is wrong"
        )
    if isinstance(error, UnicodeDecodeError | MemoryError):
        return DamagedError(path, "a row cannot be read")
    return DamagedError(path, str(error))


def _primary_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
