"""The rewards in a trace's file, by machine and arm."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from banditfleet.sensors.reading.cells import NO_TIME, Times
from banditfleet.sensors.reading.columns import Columns, Hints
from banditfleet.sensors.reading.log import Log, log_of
from banditfleet.sensors.reading.numbers import to_numbers
from banditfleet.sensors.reading.rows import by_group, names_in, strays
from banditfleet.sensors.reading.sheet import FileTable
from banditfleet_core.arrays import Flags, Floats, Ints
from banditfleet_core.protocol import MAX_ARMS, MAX_MACHINES, MAX_NAME_CHARS

_EXPORTED = ["round", "machine", "arm", "reward", "pulled"]
_SUMS = ("total", "totals", "sum", "mean", "average", "grand total")

Range = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Measurements:
    rewards: dict[str, dict[str, Floats]]  # by machine and then by arm, in [0, 1]; some are empty
    log: Log | None  # the same through time, with a sensor for each that is not empty, in turn
    notes: tuple[str, ...]
    exported: bool  # by banditfleet, so that nobody typed its names
    doubt: str | None  # why the rewards are most likely not what the file means


class _Names(NamedTuple):
    codes: Ints  # by cell; -1 for none
    names: list[str]


class _Roles(NamedTuple):
    """Headings. With no machine, each reward's column is a machine; with no arm, it is an arm."""

    time: list[str]
    machine: str | None
    arm: str | None
    rewards: list[str]


def read_measurements(
    path: Path,
    given: Mapping[str, str],
    reward_range: Range | None,
    omit: Collection[str],
    *,
    timed: bool,
) -> Measurements:
    """`given` is the scenario's `columns`. The machines in `omit` get no arms."""
    table = FileTable(path, [given.get(role, role) for role in ("machine", "arm", "reward")])
    hints = {"value" if role == "reward" else role: heading for role, heading in given.items()}
    columns = Columns(table, Hints(hints, _option))
    roles = _choose(table, columns, given, ranged=reward_range is not None, timed=timed)
    labels = [each for each in (roles.machine, roles.arm) if each]
    table.skip_rows_without([*labels, *roles.rewards] if roles.machine else roles.time)
    rows = table.read([*roles.time * timed, *labels, *roles.rewards])
    lines = np.tile(rows.index.to_numpy(), len(roles.rewards))
    values, garbled = _numbers(table, rows, roles.rewards, ranged=reward_range is not None)
    machines, arms = _names(table, rows, roles)

    named = (machines.codes >= 0) & (arms.codes >= 0)
    table.note_skipped(lines[garbled & named], "cell", "with no number")
    table.note_skipped(lines[~named & ~np.isnan(values)], "row", "with no machine or no arm")
    kept = named & ~garbled
    if np.isnan(values[kept]).all():
        problem = f"no row has a machine and a number under {table.choices(roles.rewards)}"
        raise columns.ask(f"{problem}; the headings are {table.choices()}", "value")
    present = [machines.names[code] for code in np.unique(machines.codes[kept])]
    kept &= ~np.isin(machines.codes, [n for n, name in enumerate(machines.names) if name in omit])
    if roles.machine and not (roles.arm and _is_complete(machines, arms, kept)):
        stray = kept & (strays(machines.codes) | strays(arms.codes))
        table.note_skipped(lines[stray], "row", "with a name that hardly any other has")
        kept &= ~stray
    times = columns.read_times(rows) if timed else None
    if times:
        times = times._replace(ns=np.tile(times.ns, len(roles.rewards)))
        timeless = times.ns == NO_TIME
        table.note_timeless(np.unique(lines[kept & timeless]))
        kept &= ~timeless
    values = _scaled(table, np.where(kept, values, np.nan), lines, reward_range, roles.rewards)

    pairs = machines.codes * len(arms.names) + arms.codes
    if times:  # a word such as "unavailable" begins a gap
        kept |= named & garbled & (times.ns != NO_TIME) & np.isin(pairs, pairs[kept])
    groups = list(by_group(np.where(kept, pairs, -1)))
    rewards: dict[str, dict[str, Floats]] = {name: {} for name in present if name in omit}
    for code, own in groups:
        machine, arm = divmod(code, len(arms.names))
        by_arm = rewards.setdefault(machines.names[machine], {})
        by_arm[arms.names[arm]] = values[own][~np.isnan(values[own])]
        if len(rewards) > MAX_MACHINES or len(by_arm) > MAX_ARMS:
            limits = f"{MAX_MACHINES:,} machines and {MAX_ARMS:,} arms"
            raise table.error(f"a trace has at most {limits}", lines[own[0]])
    return Measurements(
        rewards,
        _through_time(groups, times, values, roles) if times else None,
        tuple(table.notes),
        exported=[each.lower() for each in table.headings[:5]] == _EXPORTED,
        doubt=None if "reward" in given else _split_by_commas(table, roles.rewards[0]),
    )


def _option(role: str, heading: str) -> str:
    key = "reward" if role == "value" else role
    return f"columns = {{ {key} = {json.dumps(heading, ensure_ascii=False)} }}"


def _choose(
    table: FileTable, columns: Columns, given: Mapping[str, str], *, ranged: bool, timed: bool
) -> _Roles:
    ours = {role: given.get(role, role) for role in ("machine", "arm", "reward")}
    for heading in ours.values():
        if [each.lower() for each in table.header].count(heading.lower()) > 1:
            raise table.error(f'two columns are called "{heading}"; rename one')
    machine, arm, reward = (
        columns.named("value" if role == "reward" else role, heading)
        if role in given or columns.find(heading)
        else None
        for role, heading in ours.items()
    )
    time = columns.time()
    if timed and not time:
        raise columns.ask(f"in_order needs times, and finds none among {table.choices()}", "time")
    machine = machine or columns.machine()
    if not machine:
        if arm or reward or not (sensors := columns.numbers()):
            raise columns.ask(f"no column names the machines among {table.choices()}", "machine")
        return _Roles(time, None, None, sensors)
    arm = arm or columns.arm()
    rewards = [reward] if reward else columns.values()
    if not rewards or (len(rewards) > 1 and (arm or ranged)):
        problem = f"cannot tell which column holds the rewards among {table.choices()}"
        raise columns.ask(problem, "value", next(iter(rewards), "HEADING"))
    if not arm and "reward" not in given and (others := columns.others_than(machine)):
        raise columns.ask(
            f"{table.choices(others)} could name the arms, among {table.choices()} "
            f"({_option('value', rewards[0])} would make one arm of all rows)",
            "arm",
            others[0],
        )
    if len(rewards) > 1:
        table.notes.append(f"Each of the columns {table.choices(rewards)} is taken for an arm.")
    return _Roles(time, machine, arm, rewards)


def _numbers(
    table: FileTable, rows: pd.DataFrame, headings: Sequence[str], *, ranged: bool
) -> tuple[Floats, Flags]:
    """The columns end to end. No share reaches a thousand, so either mark is a decimal one."""
    mark = table.mark if ranged else "either"
    read = [to_numbers(rows[each], mark, percent_is_share=not ranged) for each in headings]
    return np.concatenate([values for values, _ in read]), np.concatenate([bad for _, bad in read])


def _names(table: FileTable, rows: pd.DataFrame, roles: _Roles) -> tuple[_Names, _Names]:
    """Each cell's machine and arm."""
    places = np.repeat(np.arange(len(roles.rewards)), len(rows))
    by_column = _Names(places, [each[:MAX_NAME_CHARS].strip() for each in roles.rewards])
    if not roles.machine:
        return by_column, _Names(np.zeros_like(places), ["reward"])
    codes, names = names_in(rows[roles.machine])
    if roles.arm:
        return _Names(codes, names), _Names(*names_in(rows[roles.arm]))
    if names and codes[-1] not in codes[:-1] and names[codes[-1]].lower() in _SUMS:
        codes[-1] = -1
    return _Names(np.tile(codes, len(roles.rewards)), names), by_column


def _is_complete(machines: _Names, arms: _Names, kept: Flags) -> bool:
    """Whether every machine has a row for every arm."""
    machine, arm = machines.codes[kept], arms.codes[kept]
    pairs = len(pd.unique(machine * len(arms.names) + arm))
    return pairs == len(pd.unique(machine)) * len(pd.unique(arm))


def _scaled(
    table: FileTable, values: Floats, lines: Ints, limits: Range | None, headings: Sequence[str]
) -> Floats:
    low, high = limits or (0.0, 1.0)
    outside = (values < low) | (values > high)
    if outside.any():
        first = int(outside.argmax())
        if not limits or 2 * outside.sum() > np.isfinite(values).sum():
            heading = headings[first * len(headings) // len(values)]
            span = f"[{np.floor(np.nanmin(values)):g}, {np.ceil(np.nanmax(values)):g}]"
            raise table.error(
                f'the reward {values[first]:g} under "{heading}" is outside [{low:g}, {high:g}]; '
                f"give reward_range = {span}, or name another of {table.choices()} in columns",
                lines[first],
            )
        table.notes.append(
            f"{outside.sum():,} of the rewards, first at line {lines[first]}, "
            "lie outside reward_range and count as its nearer end."
        )
    return np.clip((values - low) / (high - low), 0.0, 1.0) if limits else values


def _through_time(
    groups: Sequence[tuple[int, Ints]], times: Times, values: Floats, roles: _Roles
) -> Log:
    readings = {
        str(code): (times.ns[own], values[own])
        for code, own in groups
        if not np.isnan(values[own]).all()
    }
    columns = {"time": "+".join(roles.time)} | ({"machine": roles.machine} if roles.machine else {})
    return log_of(readings, times.zone, columns, ())


def _split_by_commas(table: FileTable, heading: str) -> str | None:
    """An unquoted 0,84 reads as 0, and shows only by the one cell too many in its row."""
    following = table.headings[table.headings.index(heading) + 1 :][:1]
    if table.separator != "," or not following:
        return None
    wider = table.widths[table.widths > table.header_width]
    whole = {*table.sample[heading]} <= {"0", "1", ""}
    digits = sum(map(str.isdecimal, table.sample[following[0]]))
    if not (
        whole and 2 * len(wider) > len(table.widths) and 2 * digits > len(table.sample[heading])
    ):
        return None
    return (
        f"{table.name}, line {wider.index[0]}: more cells than the header has, as if a decimal "
        'comma had split each reward in two; write 0.84 or "0,84". If the rewards are 0 and 1, '
        f"give {_option('value', heading)}"
    )
