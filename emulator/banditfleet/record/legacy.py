"""Brings what earlier releases left in a run's folder up to date. See docs/internals/record.md.

No other module knows formats 1 and 2. One thing cannot be converted: their rounds were judged by
earlier exclusion rules. A converted record says up to which round, in `earlier_rules_until`.
"""

import json
import os
import shutil
import sqlite3
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from pydantic_core import from_json

from banditfleet.record.connections import lacks_its_wal, side_file
from banditfleet.record.tables import MAPS, MismatchError, Seal, create_tables
from banditfleet.scenario.loading import load
from banditfleet.scenario.plans import Plan
from banditfleet_core.files import replacing

_OLD_TABLES = "facts", "memos", "batches", "events", "pulls"  # today's, less their checksums


def needs_converting(connection: sqlite3.Connection) -> bool:
    [(version,)] = connection.execute("PRAGMA user_version")
    return version in (1, 2)


def convert(connection: sqlite3.Connection, path: Path) -> None:
    """Rewrite a database of format 1 or 2 in today's format, in one transaction.

    `path` is the run's own file, of which the connection may hold a copy. Its rows have no
    checksums, so this first looks for the damage that shows without them.
    """
    if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'seal'").fetchall():
        raise MismatchError("its tables are not those of the format that it states")
    if connection.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
        raise MismatchError("its pages do not fit together")
    with connection:
        connection.execute("BEGIN")
        try:
            _update_facts(connection, path)
        except (ValueError, TypeError, LookupError):
            raise MismatchError("its facts cannot be read") from None
        _add_checksums(connection)


def _update_facts(connection: sqlite3.Connection, path: Path) -> None:
    facts = {name: json.loads(value) for name, value in connection.execute("SELECT * FROM facts")}
    played, failed_reads = _scan_batches(connection)
    if (opening := facts.get("opening")) and opening[0] > played + 1:
        raise MismatchError(f"rounds {played + 1} to {opening[0] - 1} are missing")
    # An agent switched to WAL mode just before it wrote `begun`, so that went into the log.
    if not played and not facts.get("begun") and lacks_its_wal(path):
        raise MismatchError(f"its pulls are in {path.name}-wal, which is not beside it")
    updates: dict[str, object] = {"earlier_rounds": played}
    if (summary := facts.get("summary")) and "machines" in summary:
        for number, machine in enumerate(summary["machines"].values()):
            machine["failed"] = failed_reads[number]  # which those summaries did not count
        updates["summary"] = summary
    for name, value in updates.items():
        connection.execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))


def _scan_batches(connection: sqlite3.Connection) -> tuple[int, Counter[int]]:
    """The last round, and the number of failed reads for each machine."""
    played, failed_reads = 0, Counter[int]()
    for first, last, data in connection.execute("SELECT * FROM batches ORDER BY first"):
        if first != played + 1:
            raise MismatchError(f"rounds {played + 1} to {first - 1} are missing")
        try:
            _, _, entries = from_json(zlib.decompress(data))
            for machine, _, _, rewards, _ in entries:
                failed_reads[machine] += (rewards or []).count(None)
        except (zlib.error, ValueError, TypeError):
            raise MismatchError(f"rounds {first} to {last} cannot be read") from None
        played = last
    return played, failed_reads


def _add_checksums(connection: sqlite3.Connection) -> None:
    for table in _OLD_TABLES:
        connection.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    create_tables(connection)
    seal = Seal()
    for table in _OLD_TABLES:
        for old in connection.execute(f"SELECT * FROM old_{table} ORDER BY 1"):
            row = seal.replace(table, None, old) if table in MAPS else seal.append(table, old)
            connection.execute(f"INSERT INTO {table} VALUES (?{', ?' * len(old)})", row)
        connection.execute(f"DROP TABLE old_{table}")
    connection.execute("UPDATE seal SET value = ?, checksum = ?", seal.to_row())


def with_earlier_defaults(plan: Plan, recorded: Plan) -> Plan:
    """The plan that resumes a run begun under earlier rules, which had other defaults.

    Where the user's scenario leaves such a key out, it keeps the value that the run began with.
    """
    then, given = recorded.written.get("exclusion", {}), plan.written.get("exclusion", {})
    left_out = {"tolerance", "allow_drift"} & (then.keys() - given.keys())
    return load(plan, overrides={f"exclusion.{key}": then[key] for key in left_out})


def restore_backup(path: Path, is_whole: Callable[[Path], bool]) -> None:
    """If a power cut tore run.db, go back to the run.db-backup that release 0.3.0 kept.

    The torn file is kept as run.db-damaged.
    """
    backup = side_file(path, "backup")
    if not is_whole(path) and is_whole(backup):
        with replacing(side_file(path, "damaged")) as draft:
            shutil.copyfile(path, draft)
        side_file(path, "journal").unlink(missing_ok=True)
        backup.replace(path)


def drop_backup(path: Path) -> None:
    """Release 0.3.0 did not wait for the disk, so its backup goes only once run.db is there."""
    if (backup := side_file(path, "backup")).exists():
        with path.open("rb") as file:
            os.fsync(file.fileno())
        backup.unlink()
