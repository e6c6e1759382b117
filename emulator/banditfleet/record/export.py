"""A run's pulls as a CSV table, which `trace` reads back."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

import numpy as np

from banditfleet.cells import to_cell
from banditfleet.files import replacing
from banditfleet.record import covert_journal
from banditfleet.record.folder import Record
from banditfleet.record.pulls import UNKNOWN, read_pulls
from banditfleet.scenario import FleetPlan
from banditfleet.scenario.plans import TRACE_FILE
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.messages import NO_ARM

HEADER = "round,machine,arm,reward,pulled\n"

_BYTE_ORDER_MARK = "\ufeff"


def export(record: Record, out: Path) -> int:
    """Write one row for each pull, and say how many. Memory does not grow with the run."""
    plan = record.plan
    names = [*plan.machine_ids, *(plan.agent.arms if isinstance(plan, FleetPlan) else ())]
    pieces = _fleet_rows(record, plan) if isinstance(plan, FleetPlan) else _covert_rows(record)
    pulls = 0
    try:
        _refuse_to_destroy(out, record.folder)
        with _writing(out) as file:
            # Excel takes a file with no mark for its own code page. ASCII reads the same in any.
            file.write(HEADER if all(map(str.isascii, names)) else _BYTE_ORDER_MARK + HEADER)
            for rows in pieces:
                file.write("".join(rows))
                pulls += len(rows)
    except OSError as error:
        kind = InputError if isinstance(error, FileNotFoundError | NotADirectoryError) else RunError
        raise kind(f"Cannot write to {out}: {error.strerror}. Give another --out.") from None
    return pulls


def _fleet_rows(record: Record, plan: FleetPlan) -> Iterator[list[str]]:
    # Each name is quoted once, which is several times as fast as a csv.writer.
    machines = [_cell(id) for id in plan.machine_ids]
    arms = dict(enumerate(map(_cell, plan.agent.arms))) | {NO_ARM: "", UNKNOWN: ""}
    for pulls in read_pulls(record):
        made = ~np.isnan(pulls.reward)
        columns = (column[made].tolist() for column in pulls)
        yield [
            f"{round},{machines[machine]},{arms[arm]},{reward!r},{arms[pulled]}\n"
            for round, machine, arm, reward, pulled in zip(*columns, strict=True)
        ]


def _covert_rows(record: Record) -> Iterator[list[str]]:
    (machine,) = record.plan.machine_ids
    for pull in covert_journal.read_pulls(record.database):
        yield [f"{pull.step},{machine},{pull.arm},{pull.reward!r},{pull.arm}\n"]


def _cell(name: str) -> str:
    cell = to_cell(name)
    return '"{}"'.format(cell.replace('"', '""')) if set(cell) & set('",;') else cell


def _refuse_to_destroy(out: Path, folder: Path) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file, such as {out / 'pulls.csv'}.")
    if out.resolve() == (folder / TRACE_FILE).resolve():
        raise InputError(f"{out} is the run's own copy of its trace. Give another --out.")
    if out.is_file():
        with out.open(encoding="utf-8-sig", errors="replace") as file:
            if file.read(len(HEADER)) not in ("", HEADER):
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
