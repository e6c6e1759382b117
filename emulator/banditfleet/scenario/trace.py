"""Measured rewards from a file, to be drawn at random or replayed in the order of time."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from banditfleet.scenario.errors import ScenarioError
from banditfleet.sensors.reading.moments import SECOND, moment
from banditfleet_core.arrays import Floats
from banditfleet_core.errors import InputError
from banditfleet_core.names import listing, lookalikes, suggest
from banditfleet_machines.rewards import Replay

if TYPE_CHECKING:
    from banditfleet.sensors.reading.log import Log

_Rewards = dict[str, dict[str, Floats]]  # by machine, then by arm


@dataclass(frozen=True)
class Options:
    """The scenario's keys that say how to read its trace."""

    omit: tuple[str, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    reward_range: tuple[float, float] | None = None
    in_order: bool = False


@dataclass(frozen=True, eq=False)
class Course:
    """A trace through time."""

    start: int  # in ns since 1970
    step: int  # in ns
    steps: int
    zone: tzinfo | None
    rewards: dict[str, Floats]  # for each machine, steps × arms; NaN in a gap
    log: "Log"  # the readings that the steps were made from
    sensors: tuple[tuple[str, str], ...]  # the machine and the arm of each of the log's sensors

    def time_of(self, round: int, rounds: int) -> datetime:
        """When a round begins, if `rounds` are spread over the steps."""
        since = max(round - 1, 0) * self.steps * self.step // rounds
        whole = self.steps * self.step >= rounds * SECOND
        return moment(self.start + since - since % SECOND * whole, self.zone)


@dataclass(frozen=True, eq=False)
class Trace:
    """Machines, arms and rewards are sorted, so the order of the file's rows changes nothing."""

    path: Path
    options: Options
    arms: tuple[str, ...]
    rewards: dict[str, Replay]
    course: Course | None  # with in_order
    digest: str  # equal for files that hold the same measurements
    notes: tuple[str, ...]  # what was skipped or assumed, a sentence each
    doubt: str | None  # why no new run should be based on it


def read_trace(path: Path, options: Options | None = None) -> Trace:
    from banditfleet.sensors.reading.measurements import read_measurements  # it loads pandas

    options = options or Options()
    read = read_measurements(
        path, options.columns, options.reward_range, options.omit, timed=options.in_order
    )
    for machine in options.omit:
        if machine not in read.rewards:
            fix = suggest(machine, read.rewards)
            raise ScenarioError("omit", f'the trace has no "{machine}"; {fix}')
    rows = {id: by_arm for id, by_arm in read.rewards.items() if id not in options.omit}
    if not rows:
        raise ScenarioError("omit", "leaves no machine of the trace; omit fewer")
    arms = list(dict.fromkeys(arm for by_arm in rows.values() for arm in by_arm))
    if not read.exported:
        _refuse_lookalikes(rows, arms, path)
    machines, arms = sorted(rows, key=_natural), sorted(arms, key=_natural)
    _refuse_missing_arms(rows, arms, path, options.omit, read.notes)
    course = _course(read.log, rows, arms, path) if read.log else None
    digest = hashlib.sha256(json.dumps([machines, arms]).encode())
    rewards = {}
    for machine in machines:
        by_arm = [np.sort(rows[machine][arm]) for arm in arms]
        for values in by_arm:
            digest.update(len(values).to_bytes(8) + values.tobytes())
        if course:
            digest.update(f"{course.start} {course.step}".encode())
            digest.update(np.nan_to_num(course.rewards[machine], nan=-1.0).tobytes())
        rewards[machine] = Replay.of(by_arm)
    notes = tuple(f"{path.name}: {note}" for note in read.notes)
    return Trace(
        path.resolve(), options, tuple(arms), rewards, course, digest.hexdigest(), notes, read.doubt
    )


def _refuse_lookalikes(machines: Iterable[str], arms: Iterable[str], path: Path) -> None:
    for column, names in (("machines", machines), ("arms", arms)):
        if pair := lookalikes(names):
            raise InputError(
                f"{path}: the {column} {pair[0]!r} and {pair[1]!r} may be one and the same; "
                "spell them alike, or give them names that clearly differ"
            )


def _refuse_missing_arms(
    rows: _Rewards, arms: list[str], path: Path, omitted: Iterable[str], notes: Iterable[str]
) -> None:
    def absent(id: str) -> Iterable[str]:
        return (arm for arm in arms if not len(rows[id].get(arm, ())))

    if lacking := [id for id in rows if any(absent(id))]:
        omit = json.dumps([*omitted, *lacking[:20]], ensure_ascii=False)
        raise InputError(
            f'{path}: machine "{lacking[0]}" has no reward for arm {listing(absent(lacking[0]))}; '
            f"add rows, or leave out the machines that lack some: omit = {omit}"
            + "".join(f"\n{note}" for note in notes)
        )


def _course(log: "Log", rows: _Rewards, arms: list[str], path: Path) -> Course:
    from banditfleet.sensors.reading.steps import TooManyStepsError, on_steps

    try:
        steps = on_steps(log, bridge=True)
    except TooManyStepsError as error:
        raise InputError(f"{path}: {error.problem}; use a part of it") from None
    sensors = iter(steps.values.T)
    by_name = {id: {arm: next(sensors) for arm in by_arm} for id, by_arm in rows.items()}
    rewards = {id: np.column_stack([own[arm] for arm in arms]) for id, own in by_name.items()}
    names = tuple((id, arm) for id, by_arm in rows.items() for arm in by_arm)
    return Course(steps.start, steps.step, len(steps.values), log.zone, rewards, log, names)


def _natural(name: str) -> tuple[list[int | str], str]:
    """Sorts n2 before n10."""
    parts = re.split(r"(\d+)", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name
