"""The agent's saved state, from which a resume goes on without replaying the whole record.

A run keeps only its latest snapshot. That is arrays and JSON in NumPy's own format, never a pickle,
and is written in the same commit as the last rows that it covers.
"""

import io
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from banditfleet.record.connections import DamagedError
from banditfleet.record.database import Database
from banditfleet.record.packing import compress
from banditfleet.record.tables import LOGS, Row
from banditfleet_agent.events import EVENT_TYPES
from banditfleet_agent.saving import Saved

LAYOUT = 3
"""Raise it when the saved state changes. A snapshot in another layout is ignored."""

_PIECE_BYTES = 1 << 20
_ACCUMULATING = {kind for kind, event_type in EVENT_TYPES.items() if event_type.accumulates}


class Snapshot(NamedTuple):
    ends: dict[str, Row]  # where each log ended when it was taken
    saved: Saved


def write_snapshot(database: Database, saved: Saved) -> None:
    values: dict[str, Any] = dict(flatten(saved))
    arrays: dict[str, Any] = {k: v for k, v in values.items() if isinstance(v, np.ndarray)}
    plain = json.dumps({key: value for key, value in values.items() if key not in arrays})
    file = io.BytesIO()
    np.savez(file, **arrays, plain=np.frombuffer(plain.encode(), np.uint8))
    database.clear("snapshot")
    data = file.getbuffer()
    for piece, start in enumerate(range(0, len(data), _PIECE_BYTES)):
        database.append("snapshot", piece, compress(data[start : start + _PIECE_BYTES]))
    ends = {table: database.end(table) for table in LOGS if table != "snapshot"}
    events = standing_events(database)
    database.set("snapshot", {"layout": LAYOUT, "ends": ends, "events": events})


def standing_events(database: Database) -> list[Row]:
    """The rows of the events that a resumed run needs, however old they are."""
    if not (ends := covered(database)):
        return _standing(database.log("events"))
    return _standing(
        chain(database.get("snapshot")["events"], database.log("events", ends["events"]))
    )


def has_true_events(database: Database) -> bool:
    """Whether the snapshot's events are those that the whole log leads to."""
    return not covered(database) or standing_events(database) == _standing(database.log("events"))


def _standing(rows: Iterable[Row]) -> list[Row]:
    """Each machine's last event of each kind, and all events of the kinds that accumulate."""
    kept: dict[object, Row] = {}
    for row in rows:
        number, _, kind, machine, *_ = row
        kept[number if kind in _ACCUMULATING else (kind, machine)] = tuple(row)
    return sorted(kept.values(), key=itemgetter(0))


def covered(database: Database) -> dict[str, Row]:
    """The last row of each log that the snapshot covers. Empty if there is no usable snapshot."""
    fact = database.get("snapshot")
    return fact["ends"] if fact and fact["layout"] == LAYOUT else {}


def read_snapshot(database: Database) -> Snapshot | None:
    """None if there is none, or if the run's agent has replaced it since `database` was opened."""
    if not (ends := covered(database)):
        return None
    try:
        data = b"".join(zlib.decompress(piece) for _, piece in database.log("snapshot"))
    except DamagedError:
        if not database.writable:
            with closing(Database(database.path, writable=False)) as now:
                if covered(now) != ends:
                    return None
        raise
    with np.load(io.BytesIO(data), allow_pickle=False) as file:
        values = dict(file)
    values |= json.loads(values.pop("plain").tobytes())
    saved: Saved = {}
    for key, value in values.items():
        *path, name = key.split(".")
        table = saved
        for step in path:
            table = table.setdefault(step, {})
        table[name] = value
    return Snapshot(ends, saved)


def size_of(saved: Saved) -> int:
    """The bytes in its arrays."""
    return sum(value.nbytes for _, value in flatten(saved) if isinstance(value, np.ndarray))


def flatten(saved: Saved, at: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of a nested state, under a dotted key such as "agent.round"."""
    for name, value in saved.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{at}{name}.")
        else:
            yield at + name, value
