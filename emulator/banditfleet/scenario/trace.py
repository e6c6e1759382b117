"""Measured rewards, from a CSV file with the columns machine, arm and reward."""

import csv
import hashlib
import json
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from banditfleet.cells import from_cell
from banditfleet.scenario.documents import unreadable
from banditfleet.scenario.mistakes import ScenarioError
from banditfleet.scenario.names import check_name, listing, lookalikes, suggest
from banditfleet_core.errors import InputError
from banditfleet_core.limits import MAX_ARMS, MAX_MACHINES
from banditfleet_machines.rewards import Replay

MAX_TRACE_BYTES = 2_000_000_000
MAX_LINE_CHARS = 100_000
MAX_TITLE_LINES = 50

_COLUMNS = ("machine", "arm", "reward")
_EXPORTED = ["round", *_COLUMNS, "pulled"]
_SEPARATORS = ",;\t|"

_Rows = dict[str, dict[str, "array[float]"]]  # by machine, then by arm


@dataclass(frozen=True, eq=False)
class Trace:
    """Machines, arms and rewards are sorted, so the order of the file's rows changes nothing."""

    path: Path
    omitted: tuple[str, ...]
    arms: tuple[str, ...]
    rewards: dict[str, Replay]
    digest: str  # equal for files that hold the same measurements


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]


def read_trace(path: Path, omit: Iterable[str] = ()) -> Trace:
    """Read `path` a row at a time, keeping eight bytes of each."""
    try:
        if path.stat().st_size > MAX_TRACE_BYTES:
            raise InputError(f"{path}: larger than {MAX_TRACE_BYTES:,} bytes; use a sample of it")
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = _lines(file, path)
            header = _find_header(lines, path)
            rows = _read_rows(lines, header, path)
    except UnicodeDecodeError:
        raise InputError(f'{path}: not UTF-8 text; save it again as "CSV UTF-8"') from None
    except OSError as error:
        raise unreadable(path, error) from None
    omitted = tuple(omit)
    for machine in omitted:
        if machine not in rows:
            raise ScenarioError("omit", f'the trace has no "{machine}"; {suggest(machine, rows)}')
    for machine in set(omitted):
        del rows[machine]
    if not rows:
        raise ScenarioError("omit", "leaves no machine of the trace; omit fewer")
    if header.cells != _EXPORTED:  # nobody typed those names
        _refuse_lookalikes(rows, path)
    return _assemble(rows, path, omitted)


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(MAX_LINE_CHARS + 1):
        if len(line) > MAX_LINE_CHARS:
            raise InputError(f"{path}: a line is longer than {MAX_LINE_CHARS:,} characters")
        yield line


def _find_header(lines: Iterator[str], path: Path) -> _Header:
    """The first line that names the three columns. It also tells what separates the cells."""
    closest = _Header(0, "", [])
    missing = list(_COLUMNS)
    for number, line in enumerate(islice(lines, MAX_TITLE_LINES + 1), 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            header = _Header(number, separator, _headings(cells))
            absent = [column for column in _COLUMNS if column not in header.cells]
            if len(absent) < len(missing):
                closest, missing = header, absent
        if not missing:
            break
    if not closest.line:
        raise InputError(f"{path}: no header; start the file with the line machine,arm,reward")
    place = f"{path}, line {closest.line}"
    if missing:
        raise InputError(
            f'{place}: no column "{missing[0]}" among {listing(closest.cells):.200}; rename one'
        )
    for column in _COLUMNS:
        if closest.cells.count(column) > 1:
            raise InputError(f'{place}: two columns are called "{column}"; rename one')
    return closest


def _headings(cells: Iterable[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff").lower() for cell in cells]


def _read_rows(lines: Iterator[str], header: _Header, path: Path) -> _Rows:
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    positions = [header.cells.index(column) for column in _COLUMNS]
    pick, least = itemgetter(*positions), max(positions) + 1
    # A value under no heading may be the second half of an unquoted 0,84.
    width = max(position for position, heading in enumerate(header.cells, 1) if heading)
    rows: _Rows = {}
    by_cells: dict[tuple[str, str], array[float]] = {}  # saves checking the names on every row
    done = 0
    try:
        for cells in reader:
            if not least <= len(cells) <= width:
                cells = _fit(cells, least, width)
            machine, arm, reward = pick(cells)
            rewards = by_cells.get((machine, arm))
            if rewards is None and _is_data(machine, arm, reward):
                rewards = by_cells[machine, arm] = _rewards_of(rows, machine, arm)
            if rewards is not None and reward.strip():  # an empty reward is a missed pull
                rewards.append(_reward(reward, machine))
            done = reader.line_num
    except UnicodeDecodeError:
        raise
    except (ValueError, csv.Error) as error:
        fix = "; check its quotation marks" if isinstance(error, csv.Error) else ""
        raise InputError(f"{path}, line {header.line + done + 1}: {error}{fix}") from None
    if not rows:
        raise InputError(f"{path}: no rows below the header; add one for each measurement")
    return rows


def _fit(cells: list[str], least: int, width: int) -> list[str]:
    """A row that is shorter or longer than the header, if that is harmless."""
    if not "".join(cells).strip():
        return [""] * least
    if len(cells) < least:
        raise ValueError("too few cells to hold a machine, an arm and a reward; mend or delete it")
    if "".join(cells[width:]).strip():
        raise ValueError(
            "more cells than the header has; put quotes around a value that holds the separator"
        )
    return cells


def _is_data(*cells: str) -> bool:
    """Empty rows are not, nor is the header again where two files were joined."""
    return _headings(cells) not in (["", "", ""], list(_COLUMNS))


def _rewards_of(rows: _Rows, machine: str, arm: str) -> "array[float]":
    for column, cell in (("machine", machine), ("arm", arm)):
        if not cell.strip():
            raise ValueError(f"the {column} is empty; fill it in, or delete the row")
    arms = rows.setdefault(check_name(from_cell(machine.strip())), {})
    rewards = arms.setdefault(check_name(from_cell(arm.strip())), array("d"))
    if len(rows) > MAX_MACHINES or len(arms) > MAX_ARMS:
        raise ValueError(f"a trace has at most {MAX_MACHINES:,} machines and {MAX_ARMS:,} arms")
    return rewards


def _reward(cell: str, machine: str) -> float:
    # No reward reaches a thousand, so a comma can only be the decimal mark.
    text = cell.replace(",", ".").strip()
    try:
        # Moving the point gives exactly the float that 0.84 is; dividing by 100 may not.
        reward = float(f"{text[:-1].strip()}e-2" if text[-1] == "%" else text)
    except ValueError:
        reward = math.nan
    if 0 <= reward <= 1:
        return reward
    if math.isfinite(reward):
        raise ValueError(
            f"the reward {text:.40} of {machine} is outside [0, 1]; "
            "scale the column, or write percentages like 84%"
        )
    raise ValueError(
        f"the reward {cell[:40]!r} of {machine} is not a number; "
        "write it like 0.84 or 84%, or leave it empty"
    )


def _refuse_lookalikes(rows: _Rows, path: Path) -> None:
    arms = dict.fromkeys(arm for by_arm in rows.values() for arm in by_arm)
    for column, names in (("machines", rows), ("arms", arms)):
        if pair := lookalikes(names):
            raise InputError(
                f"{path}: the {column} {pair[0]!r} and {pair[1]!r} may be one and the same; "
                "spell them alike, or give them names that clearly differ"
            )


def _assemble(rows: _Rows, path: Path, omitted: tuple[str, ...]) -> Trace:
    arms = sorted({arm for by_arm in rows.values() for arm in by_arm}, key=_natural)
    lacking = [id for id, by_arm in rows.items() if not all(map(by_arm.get, arms))]
    if lacking:
        absent = listing(arm for arm in arms if not rows[lacking[0]].get(arm))
        omit = json.dumps([*omitted, *lacking[:20]], ensure_ascii=False)
        raise InputError(
            f'{path}: machine "{lacking[0]}" has no reward for arm {absent}; add rows, or leave '
            f"out the machines that lack some: omit = {omit}"
        )
    machines = sorted(rows, key=_natural)
    digest = hashlib.sha256(json.dumps([machines, arms]).encode())
    rewards = {}
    for machine in machines:
        by_arm = rows.pop(machine)
        for arm in arms:
            np.frombuffer(by_arm[arm]).sort()
            digest.update(len(by_arm[arm]).to_bytes(8))
            digest.update(by_arm[arm])
        rewards[machine] = Replay.of([by_arm[arm] for arm in arms])
    return Trace(path.resolve(), omitted, tuple(arms), rewards, digest.hexdigest())


def _natural(name: str) -> tuple[list[int | str], str]:
    """Sorts n2 before n10."""
    parts = re.split(r"(\d+)", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name
