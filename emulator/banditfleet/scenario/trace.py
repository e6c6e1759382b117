"""Measured rewards from a file, to be drawn at random or replayed in the order of time.

A stored run keeps its trace's file and digest, and opens only if they still match. So no change
here or in `sensors.reading` may alter the rewards of a file that an earlier release accepted.

Most of `sensors.reading` is imported late, since it loads pandas and most scenarios have no trace.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, tzinfo
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from banditfleet.scenario.errors import ScenarioError
from banditfleet.sensors.reading.moments import moment
from banditfleet_core.arrays import Flags, Floats, Ints
from banditfleet_core.errors import InputError
from banditfleet_core.names import listing, lookalikes, suggest
from banditfleet_core.protocol import MAX_ARMS, MAX_MACHINES, MAX_NAME_CHARS
from banditfleet_machines.rewards import Replay

if TYPE_CHECKING:
    from banditfleet.sensors.reading.cells import NameColumn
    from banditfleet.sensors.reading.columns import Roles
    from banditfleet.sensors.reading.log import SensorLog
    from banditfleet.sensors.reading.rows import Rows, Series
    from banditfleet.sensors.reading.sheet import FileSheet

_SECOND = 10**9
_EXPORT_HEADINGS = ["round", "machine", "arm", "reward", "pulled"]
_TOTALS = ("total", "totals", "sum", "mean", "average", "grand total")

_ByMachineAndArm = dict[str, dict[str, "Series"]]


@dataclass(frozen=True)
class Options:
    """The scenario's keys that say how to read its trace."""

    omit: tuple[str, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    reward_range: tuple[float, float] | None = None
    in_order: bool = False


@dataclass(frozen=True, eq=False)
class Course:
    """A trace's rewards over the course of time, in equal steps."""

    start: int  # in ns since 1970
    step: int  # in ns
    steps: int
    rewards: dict[str, Floats]  # for each machine, steps × arms; NaN in a gap
    log: "SensorLog"  # the readings that the steps were made from
    sensors: tuple[tuple[str, str], ...]  # the machine and the arm of each of the log's sensors

    def clock(self, rounds: int) -> Callable[[int], datetime]:
        """When each round begins, if `rounds` are spread over the steps. It pickles small."""
        return partial(_time_of, self.start, self.steps * self.step, self.log.zone, rounds)


def _time_of(start: int, length: int, zone: tzinfo | None, rounds: int, round: int) -> datetime:
    elapsed = max(round - 1, 0) * length // rounds
    if length >= rounds * _SECOND:  # whole seconds tell the rounds apart
        elapsed -= elapsed % _SECOND
    return moment(start + elapsed, zone)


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
    doubt: str | None  # why it was probably misread; a new run is refused, but a stored one opens


def read_trace(path: Path, options: Options | None = None) -> Trace:
    options = options or Options()
    sheet, roles, rows = _read_rows(path, options)
    _skip_rows(rows, options.omit)
    _scale(rows, options.reward_range)
    series = _by_machine_and_arm(rows)
    if not series:
        raise ScenarioError("omit", "leaves no machine of the trace; omit fewer")
    arms = list(dict.fromkeys(arm for by_arm in series.values() for arm in by_arm))
    if [each.lower() for each in sheet.headings[:5]] != _EXPORT_HEADINGS:  # nobody typed an export
        _refuse_lookalikes(series, arms, path)
    machines, arms = sorted(series, key=_natural), sorted(arms, key=_natural)
    _refuse_missing_arms(series, arms, sheet, options.omit)
    course = _course(series, arms, rows, roles) if options.in_order else None

    digest = hashlib.sha256(json.dumps([machines, arms]).encode())
    rewards = {}
    for machine in machines:
        with_gaps = (series[machine][arm].values for arm in arms)
        by_arm = [np.sort(values[~np.isnan(values)]) for values in with_gaps]
        for values in by_arm:
            digest.update(len(values).to_bytes(8) + values.tobytes())
        if course:
            digest.update(f"{course.start} {course.step}".encode())
            digest.update(np.nan_to_num(course.rewards[machine], nan=-1.0).tobytes())
        rewards[machine] = Replay.of(by_arm)
    notes = tuple(f"{path.name}: {note}" for note in sheet.notes())
    doubt = _names_cut_alike(rows) or _mixed_units(rows)
    if not doubt and course:
        doubt = _misread_times(rows, roles)
    if not doubt and "reward" not in options.columns:
        doubt = _split_by_decimal_commas(sheet, roles)
    return Trace(
        path.resolve(), options, tuple(arms), rewards, course, digest.hexdigest(), notes, doubt
    )


def _read_rows(path: Path, options: Options) -> tuple["FileSheet", "Roles", "Rows"]:
    from banditfleet.sensors.reading.columns import TRACE_HEADINGS, Columns, Hints
    from banditfleet.sensors.reading.rows import read_rows
    from banditfleet.sensors.reading.sheet import FileSheet, as_utf8, read_file

    given = {"value" if key == "reward" else key: text for key, text in options.columns.items()}
    time_format = given.pop("time_format", None)
    hints, has_range = Hints(given, time_format, _option), options.reward_range is not None
    expected = [given.get(role, usual) for role, usual in TRACE_HEADINGS.items()]
    sheet = FileSheet(str(path), as_utf8(str(path), read_file(path)), expected)
    for heading in expected:
        if [each.lower() for each in sheet.header].count(heading.lower()) > 1:
            raise sheet.error(f'two columns are called "{heading}"; rename one')
    roles = Columns(sheet, hints).for_trace(in_order=options.in_order, has_range=has_range)
    sheet.skip_rows_without([*roles.names, *roles.values] if roles.machine else roles.time)
    (rows,) = read_rows(sheet, roles, timed=options.in_order, exact=True, fractions=not has_range)
    if all(np.isnan(values[rows.kept]).all() for values in rows.values.values()):
        raise sheet.error(
            f"no row has a machine and a number under {sheet.quoted(roles.values)}; "
            f"the headings are {sheet.quoted()}; give {_option('value', 'HEADING')}"
        )
    return sheet, roles, rows


def _option(name: str, text: str) -> str:
    key = "reward" if name == "value" else name
    return f"columns = {{ {key} = {json.dumps(text, ensure_ascii=False)} }}"


def _skip_rows(rows: "Rows", omit: Collection[str]) -> None:
    """Leaves out the omitted machines, garbled names, and a last row of totals."""
    machines, arms = rows.machines, rows.arms
    known = machines.names if machines else [*map(_as_name, rows.values)]
    for machine in omit:
        if machine not in known:
            raise ScenarioError("omit", f'the trace has no "{machine}"; {suggest(machine, known)}')
    if not machines:
        rows.values = {h: values for h, values in rows.values.items() if _as_name(h) not in omit}
        return
    omitted = np.isin(machines.codes, [known.index(machine) for machine in omit])
    rows.kept &= ~omitted
    if not arms:
        _skip_totals(rows, machines)
        rows.skip_rare_names(machines.codes)
        return
    (unreadable,) = rows.unreadable.values()
    if not _has_every_pair(machines, arms, ~omitted & ~unreadable):
        rows.skip_rare_names(machines.codes)
        rows.skip_rare_names(arms.codes)
    # With a single arm, a row "Total,11,0.5" is all that a machine called Total needs.
    if _count_names(arms.codes[rows.kept & ~unreadable]) > 1:
        _skip_totals(rows, machines)


def _skip_totals(rows: "Rows", machines: "NameColumn") -> None:
    codes, names = machines
    if codes[-1] not in codes[:-1] and names[codes[-1]].lower() in _TOTALS:
        rows.skip(codes == codes[-1], "of totals")
        codes[-1] = -1


def _has_every_pair(machines: "NameColumn", arms: "NameColumn", among: Flags) -> bool:
    """Whether, among these rows, every machine has one for every arm."""
    among = among & (machines.codes >= 0) & (arms.codes >= 0)
    machine, arm = machines.codes[among], arms.codes[among]
    pairs = len(np.unique(machine * len(arms.names) + arm))
    return pairs == _count_names(machine) * _count_names(arm)


def _count_names(codes: Ints) -> int:
    return int(np.count_nonzero(np.bincount(codes)))


def _scale(rows: "Rows", reward_range: tuple[float, float] | None) -> None:
    """Maps the range onto [0, 1]. If most rewards lie outside it, it is the wrong range."""
    low, high = reward_range or (0.0, 1.0)
    values = np.array([np.where(rows.kept, each, np.nan) for each in rows.values.values()])
    if len(outside := np.argwhere((values < low) | (values > high))):
        column, row = outside[0]
        if not reward_range or 2 * len(outside) > np.isfinite(values).sum():
            span = f"[{np.floor(np.nanmin(values)):g}, {np.ceil(np.nanmax(values)):g}]"
            raise rows.sheet.error(
                f'the reward {values[column, row]:g} under "{[*rows.values][column]}" is outside '
                f"[{low:g}, {high:g}]; give reward_range = {span}, "
                f"or name another of {rows.sheet.quoted()} in columns",
                rows.lines[row],
            )
        rows.sheet.note(
            f"{len(outside):,} of the rewards, first at line {rows.lines[row]}, "
            "lie outside reward_range and count as its nearer end."
        )
    if reward_range:
        scaled = np.clip((values - low) / (high - low), 0.0, 1.0)
        rows.values = dict(zip(rows.values, scaled, strict=True))


def _by_machine_and_arm(rows: "Rows") -> _ByMachineAndArm:
    """A column's heading names the machine in a wide table, and the arm if no column does."""
    found: _ByMachineAndArm = {}
    for series in rows.series():
        if rows.unreadable[series.heading][series.rows].all():
            continue
        heading = _as_name(series.heading)
        by_arm = found.setdefault(series.machine or heading, {})
        by_arm[series.arm or (heading if series.machine else "reward")] = series
        if len(found) > MAX_MACHINES or len(by_arm) > MAX_ARMS:
            limits = f"{MAX_MACHINES:,} machines and {MAX_ARMS:,} arms"
            raise rows.sheet.error(f"a trace has at most {limits}", rows.lines[series.rows.min()])
    return found


def _as_name(heading: str) -> str:
    return heading[:MAX_NAME_CHARS].strip()


def _refuse_lookalikes(machines: Iterable[str], arms: Iterable[str], path: Path) -> None:
    for column, names in (("machines", machines), ("arms", arms)):
        if pair := lookalikes(names):
            raise InputError(
                f"{path}: the {column} {pair[0]!r} and {pair[1]!r} may be one and the same; "
                "spell them alike, or give them names that clearly differ"
            )


def _refuse_missing_arms(
    series: _ByMachineAndArm, arms: list[str], sheet: "FileSheet", omitted: Iterable[str]
) -> None:
    def missing(machine: str) -> Iterable[str]:
        own = series[machine]
        return (arm for arm in arms if arm not in own or np.isnan(own[arm].values).all())

    if lacking := [machine for machine in series if any(missing(machine))]:
        omit = json.dumps([*omitted, *lacking[:20]], ensure_ascii=False)
        raise sheet.error(
            f'machine "{lacking[0]}" has no reward for arm {listing(missing(lacking[0]))}; '
            f"add rows, or leave out the machines that lack some: omit = {omit}"
            + "".join(f"\n{note}" for note in sheet.notes())
        )


def _course(series: _ByMachineAndArm, arms: list[str], rows: "Rows", roles: "Roles") -> Course:
    from banditfleet.sensors.reading.log import log_of
    from banditfleet.sensors.reading.steps import on_steps

    with_rewards = (each for each in rows.series() if not np.isnan(each.values).all())
    readings = {str(place): (each.times, each.values) for place, each in enumerate(with_rewards)}
    columns = {"time": "+".join(roles.time)}
    if roles.machine:
        columns["machine"] = roles.machine[0]
    log = log_of(readings, rows.times.zone, columns, ())
    steps = on_steps(log)
    sensors = tuple((id, arm) for id, by_arm in series.items() for arm in by_arm)
    on_grid = dict(zip(sensors, steps.values.T, strict=False))  # see `_names_cut_alike`
    rewards = {id: np.column_stack([on_grid[id, arm] for arm in arms]) for id in series}
    return Course(steps.start, steps.step, len(steps.values), rewards, log, sensors)


def _names_cut_alike(rows: "Rows") -> str | None:
    """The error for two long headings that give one name, so that a column is lost; or None."""
    names = Counter(map(_as_name, rows.values))
    if len(names) == len(rows.values):
        return None
    return (
        f'{rows.sheet.name}: several headings begin with "{names.most_common(1)[0][0]}", '
        f"and a name has at most {MAX_NAME_CHARS} characters; shorten them"
    )


def _mixed_units(rows: "Rows") -> str | None:
    """The error for rewards in related units, such as W and kW, which a trace does not convert."""
    from banditfleet.sensors.reading.units import conversion, usual_spelling

    columns: dict[str, str] = {}  # by unit
    for heading, values in rows.values.items():
        units = [""]
        if column := rows.units.get(heading):
            units = [
                column.names[n] for n in np.unique(column.codes[rows.kept & ~np.isnan(values)])
            ]
        columns |= dict.fromkeys(map(usual_spelling, units), heading)
    for one, other in combinations(columns, 2):
        if conversion(one, other) not in (None, (1.0, 0.0)):
            return (
                f'{rows.sheet.name}: "{columns[one]}" has {one or "plain numbers"} and '
                f'"{columns[other]}" has {other or "plain numbers"}; write all in one unit'
            )
    return None


def _misread_times(rows: "Rows", roles: "Roles") -> str | None:
    """The error for times whose intervals `judge`, which guesses less, reads otherwise; or None."""
    from banditfleet.sensors.reading.cells import NO_TIME
    from banditfleet.sensors.reading.clocks import read_times

    sheet, own = rows.sheet, rows.times
    try:
        careful = replace(roles, rules=roles.rules._replace(for_trace=False))
        others = read_times(sheet, careful, sheet.read(roles.time), rows.machines).ns
        both = rows.kept & (others != NO_TIME)
        if np.all(np.abs(np.diff(others[both] - own.ns[both])) < _SECOND // 1000):
            return None
    except InputError:
        pass
    example = _option("time_format", "%y/%m/%d %H:%M")
    return (
        f"{sheet.name}: the times under {sheet.quoted(roles.time)} would be misread, for their "
        "unit, the order of their dates, their zone or a clock's reset; write them as in "
        f"2026-05-14T10:30+02:00, or give their format, as in {example}"
    )


def _split_by_decimal_commas(sheet: "FileSheet", roles: "Roles") -> str | None:
    """The error for rewards such as an unquoted 0,84, or None.

    That reads as a reward of 0, and 84 in the next column. If the last column is empty, the only
    sign is one cell too many in the row.
    """
    heading = roles.values[0]
    following = sheet.headings[sheet.headings.index(heading) + 1 :]
    if sheet.separator != "," or not following:
        return None
    too_wide = sheet.row_widths[sheet.row_widths > sheet.header_width]
    rewards, next_cells = sheet.sample[heading], sheet.sample[following[0]]
    if not (
        {*rewards} <= {"0", "1", ""}
        and 2 * len(too_wide) > len(sheet.row_widths)
        and 2 * sum(map(str.isdecimal, next_cells)) > len(next_cells)
    ):
        return None
    return (
        f"{sheet.name}, line {too_wide.index[0]}: more cells than the header has, as if a decimal "
        'comma had split each reward in two; write 0.84 or "0,84". If the rewards are 0 and 1, '
        f"give {_option('value', heading)}"
    )


def _natural(name: str) -> tuple[list[int | str], str]:
    """Sorts n2 before n10."""
    parts = re.split(r"(\d+)", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name
