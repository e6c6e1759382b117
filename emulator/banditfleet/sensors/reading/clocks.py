"""Reads a sheet's times, and deals with the clock that wrote them: its zone, and its resets.

A trace gets none of the repairs, since they would alter the steps of stored runs.
"""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, timedelta, timezone, tzinfo
from typing import get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import numpy as np
import pandas as pd

from banditfleet.sensors.reading.cells import (
    DAY,
    NO_TIME,
    SECOND,
    DateOrder,
    DateOrderError,
    NameColumn,
    Times,
    forms_of,
    join_times,
    sample_of_known,
    stripped,
    to_times,
    written_zone,
    zone_offset_s,
)
from banditfleet.sensors.reading.columns import EXAMPLE_TIME_FORMAT, Roles
from banditfleet.sensors.reading.moments import moment
from banditfleet.sensors.reading.series import distinct, runs
from banditfleet.sensors.reading.sheet import Sheet
from banditfleet_core.arrays import Flags, Floats, Ints
from banditfleet_core.errors import InputError
from banditfleet_core.names import listing, nearest

EXAMPLE_ZONE = "America/Chicago"

_OFFSET = re.compile(r"(?:(?:UTC|GMT) ?)?([-+])(0?\d|1[0-4])(?::?([0-5]\d))?")
_ZONE_IN_HEADING = re.compile(rf"(?<![A-Z])(?:UTC|GMT)(?: ?{_OFFSET.pattern})?(?![A-Z])")
# Each of these is used in several parts of the world, but in only one beside its partner.
_PARTNERS = {"EST": "EDT", "MST": "MDT", "PST": "PDT", "BST": "GMT"}

_MAX_SPANS_AWAY = 20  # a time further than this many of the log's spans from it is far
_MAX_STRAYS = 10  # more far times than this, close together, are a stretch of the log
_MAX_STRAYS_IN_A_ROW = 2  # of a clock that was reset
_ERA = 5 * 365 * DAY  # a clock that jumps back by more than this was reset
_FIRST_YEARS = 1900, 1904, 1970, 1971, 1980, 2000, 2001  # of a clock that nobody has set
_HOUR = 3_600 * SECOND


def parse_zone(text: str) -> tzinfo:
    if match := _OFFSET.fullmatch(text := text.strip()):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    try:
        return ZoneInfo(text)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        example = nearest(text, sorted(available_timezones())) if len(text) > 4 else None
        raise InputError(
            f"--zone {text!r:.80} is no time zone; give a name such as {example or EXAMPLE_ZONE}, "
            "or an offset such as +08:00"
        ) from None


def read_times(
    sheet: Sheet,
    roles: Roles,
    cells: pd.DataFrame | Mapping[str, pd.Series],
    machines: NameColumn | None,
) -> Times:
    """The times in the columns of `cells`. A stray one, far from all others, counts as none."""
    column = join_times([cells[each] for each in cells], roles.hints.time_format)
    heading = "+".join(cells)
    times = _parse(sheet, roles, column, heading)
    if times.note:
        sheet.note(times.note)
    if roles.rules.for_trace:
        times.ns[_are_far(times.ns)] = NO_TIME
        return times
    sensors = machines.codes if machines else np.zeros(len(column), np.int64)
    if times.dated:
        times = _in_zone(sheet, roles, column, heading, times, sensors)
        _count_on_past_resets(sheet, times, sensors, column.index.to_numpy())
    elif times.elapsed and roles.may_restart:
        _count_on_past_restarts(sheet, times.ns, sensors)
    times.ns[_are_strays(times.ns)] = NO_TIME
    return times


def was_never_set(start: int, end: int, next_start: int) -> bool:
    """Whether the times from `start` to `end` are an unset clock's, in a log that goes on later."""
    return _is_first_year(start) and end < next_start - _ERA


def check_jumps_back(sheet: Sheet, lines: Ints, ns: Ints, values: Floats) -> None:
    """Notes where a sensor's times, in the order of the file, go back by over an hour.

    Sorting is right for exports that were joined in any order. But if the last rows land on other
    readings, the clock was set back, and sorting would bury how the log ends.
    """
    steps = np.diff(ns)
    if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0):  # the newest row comes first
        lines, ns, values, steps = lines[::-1], ns[::-1], values[::-1], -steps[::-1]
    # The third row after a jump is still early, and the third before it late, unlike at a stray.
    jumps = np.flatnonzero((steps[2:-2] < -_HOUR) & (ns[5:] < ns[2:-3]) & (ns[3:-2] < ns[:-5])) + 3
    if not len(jumps) or np.mean(steps < 0) > 0.05:
        return
    at = jumps[-1]
    earlier = np.argsort(ns[:at], kind="stable")
    reach = int(0.6 * np.quantile(steps[steps > 0], 0.1))  # two readings are never this close
    nearest = earlier[np.searchsorted(ns[earlier], ns[at:] - reach).clip(max=at - 1)]
    clashes = (np.abs(ns[nearest] - ns[at:]) < reach) & (np.abs(values[nearest] - values[at:]) > 0)
    if ns[-1] < ns[at - 1] and clashes.sum() > _MAX_STRAYS and clashes.mean() > 0.25:
        raise sheet.error(
            "the clock goes back to times that already have other readings; correct the times "
            "from here on, or sort the rows by time to have them judged as they stand",
            lines[at],
        )
    if not any(note.startswith("The times go back") for note in sheet.notes()):
        sheet.note(
            f"The times go back at {sheet.place(lines[at])}, and the rows are sorted by them. "
            "If the clock was set back there, correct them."
        )


def _parse(sheet: Sheet, roles: Roles, column: pd.Series, heading: str) -> Times:
    try:
        times = to_times(column, heading, sheet.decimal_mark, roles.rules)
    except DateOrderError as error:
        day, month = (roles.hints.option("time", order) for order in get_args(DateOrder))
        raise sheet.error(
            f"the file does not settle whether the day or the month comes first in {error}; "
            f"give {day} or {month}"
        ) from None
    if not len(column) or (times.ns == NO_TIME).any():
        _check_most_are_read(sheet, roles, column, heading, times.ns)
    return times._replace(ns=times.ns.copy())  # they may be a view of the user's data frame


def _check_most_are_read(
    sheet: Sheet, roles: Roles, column: pd.Series, heading: str, ns: Ints
) -> None:
    time_format, option = roles.hints.time_format, roles.hints.option
    unread = column[ns == NO_TIME].dropna().astype(str)
    unread = unread[unread.str.strip() != ""]
    if np.count_nonzero(ns != NO_TIME) < max(len(unread), 1):
        problem = f'"{heading}" holds {next(iter(unread), "")[:40]!r}, which '
        if time_format:
            problem += f"does not fit {option('time_format', time_format)}; correct its codes"
        else:
            example = option("time_format", EXAMPLE_TIME_FORMAT)
            problem += f"is not a time such as 2024-03-11 10:00; spell it out as in {example}"
        line = next(iter(unread.index), None)
        raise sheet.error(f"{problem}, or give {option('time', 'HEADING')}", line)


def _in_order(ns: Ints, sensors: Ints, among: Flags) -> Iterator[Ints]:
    """For each sensor, its rows among these, from the file's older end to its newer."""
    rows = np.flatnonzero(among)
    known = ns[ns != NO_TIME]
    if np.count_nonzero(known[1:] < known[:-1]) > np.count_nonzero(known[1:] > known[:-1]):
        rows = rows[::-1]
    return (rows[at] for at in pd.Series(rows).groupby(sensors[rows]).indices.values())


# Zones


def _in_zone(
    sheet: Sheet, roles: Roles, column: pd.Series, heading: str, times: Times, sensors: Ints
) -> Times:
    """Puts the times that have no sure offset in the user's zone, or else leaves them local."""
    ns, zone, known = times.ns, roles.hints.zone, times.ns != NO_TIME
    codes, labels = _zone_labels(column, times, has_format=bool(roles.hints.time_format))
    present = {labels[code] for code in np.unique(codes[known])} if labels[1:] else {*labels}
    unsure = {
        label
        for label in present
        if zone_offset_s(label) is None or _PARTNERS.get(label, label) not in present
    }
    in_heading = _ZONE_IN_HEADING.search(heading) if present == {""} else None
    if not unsure or (present == {""} and not zone and not in_heading):
        return times._replace(zone=zone or times.zone)
    local = known & np.array([label in unsure for label in labels])[codes]
    assumed_s = np.array([zone_offset_s(label) or 0 for label in labels])
    ns[local] += assumed_s[codes[local]] * SECOND

    named = sorted(present - {""})
    if in_heading:
        own_zone = parse_zone(in_heading[0]) if in_heading[1] else UTC
    elif zone:
        own_zone = zone
    elif unsure == {""}:
        sheet.note("Some times have no zone, and are taken to be in that of the others.")
        own_zone = times.zone or UTC
    elif len(named) > 1:
        example = _zone_that_writes(ns[local], [labels[code] for code in codes[local]])
        raise sheet.error(
            f"the times change between {listing(named)}, which does not tell their offsets; "
            f"name the zone, as in {roles.hints.option('zone', example)}"
        )
    else:
        sheet.note(
            f"{named[0]} does not tell the times' offset, so they are taken as they stand. "
            "--zone names their zone."
        )
        return times._replace(zone=None, abbreviation=named[0])
    _to_utc(ns, local, own_zone, sensors, NameColumn(codes, labels))
    if (ns[local] == NO_TIME).any():
        sheet.note(
            f"Some times do not exist in {own_zone}, where summer time skips them. "
            "If the logger's clock has no summer time, give --zone its offset."
        )
    return times._replace(zone=zone or own_zone)


def _zone_labels(column: pd.Series, times: Times, *, has_format: bool) -> NameColumn:
    """The zone that each cell names. Most files have one throughout, as a sample shows."""
    sample = np.asarray(column.array[sample_of_known(times.ns, 200)].astype(object))
    labels = {*map(written_zone, forms_of(stripped(sample)))}
    if has_format or labels == {""} or all(re.search(r"^Z$|^UTC$|\d", each) for each in labels):
        return NameColumn(np.zeros(len(column), np.int64), ["UTC" if times.zone else ""])
    codes, cells = pd.factorize(column, use_na_sentinel=False)
    places, names = pd.factorize(pd.Series([written_zone(str(cell).strip()) for cell in cells]))
    return NameColumn(places[codes], list(names))


def _to_utc(ns: Ints, local: Flags, zone: tzinfo, sensors: Ints, labels: NameColumn) -> None:
    """Converts the local times in place.

    A time in the hour that repeats in autumn belongs to the pass that its abbreviation names, or
    else to the second once the sensor's clock has gone back.
    """
    local &= np.abs(ns.astype(float)) < 9e18  # pandas cannot shift a time at the end of its range
    index = pd.DatetimeIndex(np.where(local, ns, NO_TIME).view("datetime64[ns]"))
    either = [
        index.tz_localize(zone, ambiguous=np.full(len(ns), summer), nonexistent="NaT").asi8
        for summer in (True, False)
    ]
    first, second = np.minimum(*either), np.maximum(*either)
    is_second = np.zeros(len(ns), bool)
    for rows in _in_order(ns, sensors, first != second):
        for night in np.split(rows, np.flatnonzero(np.abs(np.diff(ns[rows])) > DAY) + 1):
            steps = np.diff(ns[night])
            is_second[night[1:]] = (steps == 0) | np.logical_or.accumulate(steps < 0)
        for row in rows:
            names = [moment(each[row], zone).tzname() for each in (first, second)]
            if (label := labels.names[labels.codes[row]]) in names:
                is_second[row] = label == names[1]
    ns[local] = np.where(is_second, second, first)[local]


def _zone_that_writes(local_ns: Ints, labels: list[str]) -> str:
    """A zone that has these abbreviations at these local times, to offer as an example."""
    some = [*zip(local_ns, labels, strict=True)][:: len(labels) // 20 + 1]

    def fits(name: str) -> bool:
        zone = ZoneInfo(name)
        return all(
            label in ("", *(moment(ns, None).replace(tzinfo=zone, fold=n).tzname() for n in (0, 1)))
            for ns, label in some
        )

    names = (name for name in sorted(available_timezones()) if not name.startswith("Antarctica"))
    return next(filter(fits, names), EXAMPLE_ZONE)


# Times far from the others


def _are_far(ns: Ints) -> Flags:
    known = ns[ns != NO_TIME]
    some = np.sort(known[:: len(known) // 10_000 + 1])
    # The middle half spans no more than the quantiles do, which take far longer to work out.
    if len(known) >= 20 and _span(known) > _MAX_SPANS_AWAY / 2 * _span(_middle_half(some)):
        low, high = np.quantile(some, [0.05, 0.95])
        if reach := _MAX_SPANS_AWAY * (high - low):
            return np.asarray((ns != NO_TIME) & ((ns < low - reach) | (ns > high + reach)))
    return np.zeros(len(ns), bool)


def _middle_half(ns: Ints) -> Ints:
    return ns[len(ns) // 4 : -len(ns) // 4]


def _span(ns: Ints) -> int:
    return int(ns.max()) - int(ns.min())


def _stretches(ns: Ints, gap: float) -> list[Ints]:
    """The distinct times in order, parted wherever two are more than `gap` apart."""
    times = distinct(ns)
    return np.split(times, np.flatnonzero(np.diff(times.astype(float)) > gap) + 1)


def _are_strays(ns: Ints) -> Flags:
    """The far times, except those that make a stretch of their own."""
    if (far := _are_far(ns)).any():
        near = ns[~far & (ns != NO_TIME)]
        for stretch in _stretches(ns[far], max(np.ptp(near.astype(float)), 2 * DAY)):
            if len(stretch) > _MAX_STRAYS:
                far &= (ns < stretch[0]) | (ns > stretch[-1])
    return far


def _count_on_past_restarts(sheet: Sheet, ns: Ints, sensors: Ints) -> None:
    """Makes elapsed time go on rising where the logger restarted.

    A restart is where the time falls to under half of what it was, and the next is low too.
    Sensors whose rows take turns may share a clock, so they are first taken together.
    """
    known = np.flatnonzero(ns != NO_TIME)
    take_turns = 2 * np.count_nonzero(np.diff(sensors)) > len(sensors)
    each_sensor = (known[at] for at in pd.Series(known).groupby(sensors[known]).indices.values())
    for rows in [known, *each_sensor] if take_turns else each_sensor:
        own = ns[rows]
        steps = np.diff(own)
        restarts = (steps < 0) & (own[1:] < own[:-1] / 2)
        restarts[:-1] &= own[2:] < own[:-2]
        if restarts.any() and np.mean(steps < 0) <= 0.05 and np.sum(steps > 0) > np.sum(steps < 0):
            usual = int(np.median(steps[steps > 0]))
            ns[rows] = own + np.cumsum(np.r_[0, (usual - steps) * restarts])
            sheet.note("Where the times start again, as after a reboot, they are counted on.")


def _count_on_past_resets(sheet: Sheet, times: Times, sensors: Ints, lines: Ints) -> None:
    """Gives the rows of a clock that was reset new times, which follow the order of the file."""
    ns = times.ns
    if not (reset := _were_reset(ns, sensors)).any():
        return
    first = int(reset.argmax())
    cause = f"the clock says {moment(ns[first], times.zone):%Y-%m-%d}, as after a reset"
    moved = 0
    for rows in _in_order(ns, sensors, ns != NO_TIME):
        steps = np.diff(ns[rows[~reset[rows]]])
        if not reset[rows].any():
            continue
        if not (steps > 0).any() or np.mean(steps < 0) > 0.05:
            if reset[rows].sum() > _MAX_STRAYS:
                problem = f"{cause}, and the rows around it do not tell the true time"
                line = lines[rows[reset[rows]].min()]
                raise sheet.error(f"{problem}; correct those times, or remove their rows", line)
            ns[rows[reset[rows]]] = NO_TIME
            continue
        usual = int(np.median(steps[steps > 0]))
        for start, end in runs(reset[rows]):
            block = rows[start:end]
            if len(block) <= _MAX_STRAYS_IN_A_ROW:
                ns[block] = NO_TIME
                continue
            before = int(ns[rows[start - 1]]) if start else None
            after = int(ns[rows[end]]) if end < len(rows) else None
            ns[block] = _between(before, after, ns[block], usual)
            moved += len(block)
    if moved:
        sheet.note(
            f"In {moved:,} rows, first at {sheet.place(lines[first])}, {cause}. "
            "Their times are counted on from the rows around them, so they are estimates."
        )


def _were_reset(ns: Ints, sensors: Ints) -> Flags:
    """The times that lie years before the log's, where clocks start or after later rows."""
    known = ns != NO_TIME
    if not known.any() or int(ns.max()) - int(ns[known].min()) < _ERA:
        return np.zeros(len(ns), bool)
    eras = _stretches(ns[known], _ERA)
    unset = [era for era in eras if _is_first_year(era[0])]
    true = max(eras, key=lambda e: (not _is_first_year(e[0]) and len(e) > _MAX_STRAYS, len(e)))
    suspect = np.isin(ns, np.concatenate([ns[:0], *unset]))
    for rows in _in_order(ns, sensors, known):
        suspect[rows] |= np.logical_or.accumulate((ns[rows] >= true[0]) & (ns[rows] <= true[-1]))
    return np.asarray(suspect & (ns < true[0]))


def _is_first_year(ns: int) -> bool:
    return moment(int(ns) + DAY, None).year in _FIRST_YEARS  # a zone may put it in the year before


def _between(before: int | None, after: int | None, wrong: Ints, usual: int) -> Ints:
    """Times for a block of rows, at the pace of its wrong ones, and between its neighbours."""
    steps = np.diff(wrong)
    elapsed = np.cumsum(np.r_[0, np.where((steps > 0) & (steps < _ERA), steps, usual)])
    if after is None:
        return np.asarray((before or 0) + usual + elapsed)
    # A clock runs on until it is set, while nobody knows how long the power was off before.
    times = after - usual - elapsed[-1] + elapsed
    if before is None or times[0] > before:
        return np.asarray(times)
    return before + (after - before) // (len(wrong) + 1) * np.arange(1, len(wrong) + 1)
