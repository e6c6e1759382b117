"""Finds the rows of a damaged record that are still intact, for `export --skip-damaged`.

SQL cannot get past a broken page, and one broken page of a table's tree hides all the pages under
it. So this goes through the file page by page, as https://sqlite.org/fileformat.html describes it,
and keeps each row that passes its checksum.
"""

import json
import mmap
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from banditfleet.record.connections import (
    FAILURES,
    DamagedError,
    connect,
    copied_files,
    wal_warning,
)
from banditfleet.record.database import Database, decode_batch
from banditfleet.record.folder import DATABASE_FILE, Record, read, recorded_plan
from banditfleet.record.tables import (
    EARLIER_PAGE_BYTES,
    LOGS,
    PAGE_BYTES,
    START,
    MismatchError,
    PaceRow,
    Row,
    Seal,
    checksum,
)
from banditfleet.scenario.loading import load
from banditfleet.scenario.plans import SCENARIO_FILE, Plan
from banditfleet_agent.events import ScenarioChanged
from banditfleet_core.errors import InputError
from banditfleet_core.files import expanded

_PAGE_SIZES = EARLIER_PAGE_BYTES, PAGE_BYTES  # the first wins a tie
_TABLE_LEAF, _INDEX_LEAF, _INDEX_BRANCH = 13, 10, 2  # the kinds of page that hold rows
# A value's "serial type" is 1 to 6 for an integer, 12 or more for a blob or text, or one of these.
_FLOAT, _CONSTANTS = 7, {0: None, 8: 0, 9: 1}
_VALUE_BYTES = 0, 1, 2, 3, 4, 6, 8, 8, 0, 0  # by serial type


@contextmanager
def read_intact(folder: Path) -> Iterator[tuple[Record, list[str]]]:
    """A record of all the pulls that are intact, and a sentence for each part that it lacks."""
    with ExitStack() as stack:
        try:
            record = stack.enter_context(read(folder))
            record.database.check(after={"snapshot": record.database.end("snapshot")})
            losses = list(filter(None, [record.database.wal_warning()]))
        except DamagedError as error:
            stack.close()
            record, losses = stack.enter_context(_salvaged(expanded(folder)))
            found = f"{error.path} is damaged: {error.cause}."
            losses = [found, *(losses or ["Every pull is intact."])]
        yield record, losses


@contextmanager
def _salvaged(folder: Path) -> Iterator[tuple[Record, list[str]]]:
    with copied_files(folder / DATABASE_FILE) as path:
        with suppress(*FAILURES), closing(connect(path)) as connection:
            connection.execute("PRAGMA journal_mode = DELETE")  # moves any log into the file
        if path.stat().st_size < PAGE_BYTES:
            raise _nothing_intact(folder)
        with (
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            closing(Database(path.with_name("intact.db"), writable=True)) as database,
        ):
            # The header that states the size of a page may be lost, so both sizes are tried.
            tries = {size: _Salvage(_Pages(data, size), database) for size in _PAGE_SIZES}
            size = max(tries, key=lambda size: tries[size].count_intact())
            salvage = tries[size]
            plan = salvage.recover(folder)
            if warning := wal_warning(folder / DATABASE_FILE, size, lambda: len(data) // size):
                salvage.losses.append(warning)
            yield Record(folder, plan, database), salvage.losses


def _nothing_intact(folder: Path) -> InputError:
    return InputError(
        f"{folder / DATABASE_FILE} is damaged, and has no pull that a checksum shows to be intact. "
        "Put back a whole copy of its folder."
    )


class _Salvage:
    """Fills a new database with the intact rows that an export needs."""

    def __init__(self, pages: "_Pages", database: Database) -> None:
        self.losses: list[str] = []
        self._pages, self._database = pages, database
        self._seal: Seal | None = None
        for row in pages.rows("seal"):
            with suppress(MismatchError):
                self._seal = Seal.from_rows([row[1:]])

    def count_intact(self) -> int:
        return sum(row is not None for table in LOGS for row in self._log(table))

    def recover(self, folder: Path) -> Plan:
        self._database.create(facts := self._facts())
        plan, unnamed_until = self._plan(folder, facts)
        batches = self._log("batches")
        self._copy_pulls(
            "batches", "round", (row for row in batches if not row or row[0] > unnamed_until)
        )
        self._copy_pulls("pulls", "pull", self._log("pulls"))
        self._copy_pace()
        self._database.commit()
        if self._database.end("batches") == self._database.end("pulls") == START:
            raise _nothing_intact(folder)
        return plan

    def _facts(self) -> dict[str, Any]:
        """A freed page may hold an old value. Of `changes`, the longest value is the latest."""
        rows = (row for row in self._pages.rows("facts") if checksum(row[:-1]) == row[-1])
        return {name: json.loads(text) for name, text, _ in sorted(rows, key=lambda r: len(r[1]))}

    def _plan(self, folder: Path, facts: dict[str, Any]) -> tuple[Plan, int]:
        """The run's plan, and the round up to which the machines' names are lost, if they are.

        A batch numbers its machines by the scenario of its time. The facts hold every scenario,
        and the folder only the latest.
        """
        rows = list(self._log("events"))
        changes = self._database.events(r for r in rows if r and r[2] == ScenarioChanged.kind)
        has_all_events = None not in rows
        if {"scenario", "trace"} <= facts.keys() and len(facts.get("changes", ())) >= len(changes):
            try:
                return recorded_plan(folder, self._database), 0
            except InputError:  # scenario.toml was edited, or a change is lost with its event
                if has_all_events:
                    raise
        plan = load(folder / SCENARIO_FILE, recorded=True)
        self.losses.append(
            f"Not checked: that {SCENARIO_FILE}, which names the machines and arms, is the run's."
        )
        moves = (e for e in changes if isinstance(e, ScenarioChanged) and (e.added or e.removed))
        unnamed_until = max((event.round for event in moves), default=0)
        if not has_all_events:
            self.losses.append(
                "Not known: whether a device was added or removed during the run. If one was, "
                "earlier pulls may have another machine's name."
            )
        for row in filter(None, self._log("batches")):
            batch = decode_batch(*row)
            if any(entry.machine >= len(plan.machine_ids) for entry in batch.entries):
                unnamed_until = max(unnamed_until, batch.header.last)
        return plan, unnamed_until

    def _copy_pulls(self, table: str, unit: str, rows: Iterable[Row | None]) -> None:
        """A row of `batches` covers some rounds, and a row of `pulls` is one pull."""
        done, ends_early = 0, False
        for row in rows:
            ends_early = row is None
            if row is None:
                continue
            if row[0] > done + 1:
                self._leave_out(_span(unit, done + 1, row[0] - 1))
            self._database.append(table, *row)
            done = row[1] if table == "batches" else row[0]
        if self._seal and self._database.end(table)[0] < self._seal.ends[table][0]:
            self._leave_out(_span(unit, done + 1, None))
        elif ends_early and done:  # the seal is lost, or older than the rows
            self.losses.append(f"Not known: whether the run went on after {unit} {done}.")

    def _leave_out(self, span: str) -> None:
        """A lost batch may also have held a slow device's late replies for earlier rounds."""
        row = self._database.last_row("batches")
        if row and ((batch := decode_batch(*row)).excused or batch.header.busy):
            span += ", and any late replies that arrived during them"
        self.losses.append(f"Left out: {span}.")

    def _copy_pace(self) -> None:
        """Rounds whose times may have been in a lost row get none."""
        known_until, is_lost = 0, False

        def leave_out(last: int | None) -> None:
            self._database.append("pace", *PaceRow(known_until + 1))
            self.losses.append(f"Left out: the times of {_span('round', known_until + 1, last)}.")

        for row in self._log("pace"):
            if row is not None:
                if is_lost and row[0] > known_until + 1:
                    leave_out(row[0] - 1)
                self._database.append("pace", *row)
                known_until = row[0]
            is_lost = row is None
        if is_lost and (self._seal or known_until):
            leave_out(None)

    def _log(self, table: str) -> Iterator[Row | None]:
        """A log's intact rows in order, with None wherever some are or may be missing.

        A row's checksum starts from that of the row before, which may be damaged or lost.
        A batch can then be accepted on other grounds.
        """
        before: Row | None = None
        key, crc = START
        from_damaged: tuple[int, ...] = ()  # a damaged row's checksum, as stored and as computed
        for *row, stated in self._pages.rows(table):
            if row[0] <= key:  # a second copy, in a page that was freed
                continue
            if (computed := checksum(row, crc)) != stated:
                follows_damaged = any(checksum(row, each) == stated for each in from_damaged)
                if not (follows_damaged or (table == "batches" and _is_sound_batch(row, before))):
                    from_damaged = stated, computed
                    continue
                yield None
            yield row
            before, key, crc, from_damaged = row, row[0], stated, ()
        if not self._seal or key != self._seal.ends[table][0]:
            yield None


def _span(unit: str, first: int, last: int | None) -> str:
    if last is None:
        return f"{unit} {first} and all later ones"
    return f"{unit} {first}" if first == last else f"{unit}s {first} to {last}"


def _is_sound_batch(row: Row, before: Row | None) -> bool:
    """Whether a batch follows a gap, passes zlib's own checksum, and fits its rounds."""
    first, last, data = row
    if not (before[1] if before else 0) + 1 < first <= last:
        return False
    try:
        entries = decode_batch(first, last, data).entries
    except ValueError:
        return False
    return all(first <= round <= last for entry in entries for round in entry.rounds)


class _Pages:
    """Every row in a database file that can be decoded, whatever tree its page belongs to."""

    def __init__(self, data: mmap.mmap, page_bytes: int) -> None:
        self._data, self._page_bytes = data, page_bytes
        self._found: dict[str, list[tuple[Any, int, int]]] = defaultdict(list)
        for page in range(page_bytes, len(data), page_bytes):  # the first holds the schema
            for cell in self._cells(page):
                with suppress(ValueError, IndexError, struct.error):
                    row = self._row(data[page], cell)
                    self._found[_table_of(row)].append((row[0], data[page], cell))

    def rows(self, table: str) -> Iterator[Row]:
        """The rows that look like this table's, by key. Nothing has been checked yet."""
        return (self._row(kind, cell) for _, kind, cell in sorted(self._found[table]))

    def _cells(self, page: int) -> list[int]:
        """Where each row of a page begins."""
        kind, count = self._data[page], self._integer(page + 3, 2)
        if kind not in (_TABLE_LEAF, _INDEX_LEAF, _INDEX_BRANCH):
            return []
        pointers, skip = (page + 12, 4) if kind == _INDEX_BRANCH else (page + 8, 0)
        end = min(pointers + 2 * count, page + self._page_bytes)
        return [page + self._integer(at, 2) + skip for at in range(pointers, end, 2)]

    def _row(self, kind: int, at: int) -> Row:
        """A table's row gets its rowid as its first value. `facts` is stored as an index."""
        size, at = _varint(self._data, at)
        if kind != _TABLE_LEAF:
            return _values(self._payload(at, size, (self._page_bytes - 12) * 64 // 255 - 23))
        rowid, at = _varint(self._data, at)
        values = _values(self._payload(at, size, self._page_bytes - 35))
        has_key_column = values[0] is None  # it is stored as NULL, since the rowid holds it
        return [rowid, *(values[1:] if has_key_column else values)]

    def _payload(self, at: int, size: int, most_local: int) -> bytes:
        """A row that does not fit in its page goes on in a chain of overflow pages."""
        if size <= most_local:
            return self._data[at : at + size]
        if size > len(self._data):
            raise ValueError("longer than the file")
        least_local = (self._page_bytes - 12) * 32 // 255 - 23
        local = least_local + (size - least_local) % (self._page_bytes - 4)
        local = local if local <= most_local else least_local
        parts, link = [self._data[at : at + local]], at + local
        for done in range(local, size, self._page_bytes - 4):
            link = (self._integer(link, 4) - 1) * self._page_bytes
            if not 0 < link < len(self._data):
                raise ValueError("goes on in a page that the file does not have")
            parts.append(self._data[link + 4 : link + min(self._page_bytes, 4 + size - done)])
        return b"".join(parts)

    def _integer(self, at: int, length: int) -> int:
        return int.from_bytes(self._data[at : at + length])


def _varint(data: bytes | mmap.mmap, at: int) -> tuple[int, int]:
    """The number that begins there, and where it ends. No number of ours needs a ninth byte."""
    value = 0
    for place in range(at, at + 8):
        value = value << 7 | data[place] & 0x7F
        if data[place] < 0x80:
            return value, place + 1
    raise ValueError("too long for a key or a size")


def _values(payload: bytes) -> list[Any]:
    """A payload begins with the serial type of each value, and the values follow."""
    header_end, at = _varint(payload, 0)
    values: list[Any] = []
    start = header_end
    while at < header_end:
        serial, at = _varint(payload, at)
        length = (serial - 12) // 2 if serial >= 12 else _VALUE_BYTES[serial]
        raw, start = payload[start : start + length], start + length
        if serial in _CONSTANTS:
            values.append(_CONSTANTS[serial])
        elif serial == _FLOAT:
            values.append(struct.unpack(">d", raw)[0])
        elif serial < _FLOAT:
            values.append(int.from_bytes(raw, signed=True))
        else:
            values.append(raw.decode() if serial % 2 else raw)
    return values


def _table_of(row: Row) -> str:
    """A page does not say whose it is, but each table's rows have their own types."""
    match row:
        case [str(), str(), int()]:
            return "facts"
        case [int(), int(), bytes(), int()]:
            return "batches"
        case [int(), int(), str(), _, _, _, _, int()]:
            return "events"
        case [int(), int(), int(), _, _, _, _, int()]:
            return "pulls"
        case [int(), int() | float(), int() | float(), int()]:
            return "pace"
        case [int(), str(), int()]:
            return "seal"  # or a memo, which will fail the seal's checksum
    raise ValueError("of no table that an export needs")
