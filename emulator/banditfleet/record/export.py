"""A run's pulls as a CSV table, which `trace` reads back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import TextIO

from banditfleet.record.database import Database
from banditfleet.record.folder import Record, hosting_of
from banditfleet.record.times import round_times
from banditfleet.scenario.plans import TRACE_FILE
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.files import replacing

HEADER = "round,machine,arm,reward,pulled\n"

_TELEMETRY_HEADINGS = ",value,true_value,fault"
_BYTE_ORDER_MARK = "\ufeff"


def header(*, telemetry: bool, timed: bool) -> str:
    return f"{HEADER.rstrip()}{_TELEMETRY_HEADINGS * telemetry}{',time' * timed}\n"


def export(record: Record, out: Path) -> int:
    """Write one row for each pull, and return how many. Memory does not grow with the run."""
    plan = record.plan
    names = [*plan.all_ids, *plan.arm_names]
    pulls, clock = 0, _clock(record)
    try:
        _refuse_to_destroy(out, record.folder)
        with _writing(out) as file:
            # Without this mark Excel reads the file in a local encoding, which only ASCII survives.
            file.write("" if all(map(str.isascii, names)) else _BYTE_ORDER_MARK)
            file.write(header(telemetry=bool(plan.telemetry), timed=bool(clock)))
            for rows in hosting_of(plan).export_rows(record):
                if clock:
                    rows = [f"{row[:-1]},{clock(row.partition(',')[0])}\n" for row in rows]
                file.write("".join(rows))
                pulls += len(rows)
    except OSError as error:
        kind = InputError if isinstance(error, FileNotFoundError | NotADirectoryError) else RunError
        raise kind(f"Cannot write to {out}: {error.strerror}. Give another --out.") from None
    return pulls


def _clock(record: Record) -> Callable[[str], str] | None:
    """A function from a round to its time, if the run replays a trace in order or is paced."""
    time_of = record.plan.time_of if record.plan.time_of(1) else _paced_times(record.database)
    if time_of is None:
        return None

    @lru_cache(maxsize=1)  # a round's pulls come together
    def clock(round: str) -> str:
        time = time_of(int(round))
        return time.isoformat() if time else ""

    return clock


def _paced_times(database: Database) -> Callable[[int], datetime | None] | None:
    if (unix_time_of := round_times(database)) is None:
        return None

    def time_of(round: int) -> datetime | None:
        if (seconds := unix_time_of(round)) is None:
            return None
        return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=int(1000 * seconds))

    return time_of


def _refuse_to_destroy(out: Path, folder: Path) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file, such as {out / 'pulls.csv'}.")
    if out.resolve() == (folder / TRACE_FILE).resolve():
        raise InputError(f"{out} is the run's own copy of its trace. Give another --out.")
    if out.is_file():
        with out.open(encoding="utf-8-sig", errors="replace") as file:
            ours = [header(telemetry=a, timed=b) for a, b in product((True, False), repeat=2)]
            if file.readline(len(ours[0])) not in ("", *ours):
                raise InputError(f"{out} exists and is not an export. Give another --out.")


@contextmanager
def _writing(out: Path) -> Iterator[TextIO]:
    """A file appears whole or not at all. A pipe, such as /dev/stdout, is written as it goes."""
    is_pipe = out.exists() and not out.is_file()
    with (
        nullcontext(out) if is_pipe else replacing(out.resolve()) as path,
        path.open("w", encoding="utf-8", newline="") as file,
    ):
        yield file
