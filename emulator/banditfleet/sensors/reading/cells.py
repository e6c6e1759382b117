"""Times as logs write them: ISO 8601, Unix time, Excel's days, or day or month first."""

import re
from collections.abc import Iterable
from datetime import UTC, date, timedelta, timezone, tzinfo
from functools import cache
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from banditfleet.sensors.reading.moments import DAY, SECOND, moment
from banditfleet.sensors.reading.numbers import Mark, is_number, to_numbers
from banditfleet_core.arrays import Floats, Ints

Order = Literal["day-first", "month-first"]

NO_TIME = np.iinfo(np.int64).min  # pandas' NaT

_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*(Z|[-+]\d\d:?\d\d)?|\d{8}T\d{6}Z?")
_CLOCK = re.compile(
    r"T?(?<![\d:])(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?\s*(?:([AaPp])\.?\s?[Mm]\b\.?)?"
    r"\s*((?:UTC|GMT)?[-+]\d\d?(?::?\d\d)?|[A-Z]{1,5}\b)?(?: \(.*\)| [A-Z]{3,5}$)?"
)
_CLOCK_WITH_H = re.compile(r"(?:(.*)[ _T])?(\d\d?) ?h ?(\d\d)(?: ?m(?:in)?)?(?: ?(\d\d) ?s)?")
_CLOCKS_WITHOUT_COLONS = (  # with no date before them, 10.30 and 1030 are numbers
    re.compile(r"(.*\d\d)[ _T](\d\d?)[-.](\d\d)(?:[-.](\d\d))?"),
    re.compile(r"(\d+[-/.]\d+[-/.]\d+|\d{8})[ _T](\d\d)(\d\d)(\d\d)?"),
    _CLOCK_WITH_H,
)
_DATE_IN_DIGITS = re.compile(r"(19\d\d|20\d\d)(0[1-9]|1[0-2])([0-3]\d)")
_THREE_NUMBERS = re.compile(r"(?:[^\W\d]+,? )?(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d?)\.?")
_MONTH = re.compile(
    r"(?=.*\d\D+\d).*(?<![a-z])(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)", re.I
)
_ZONE_HOURS = {
    "Z": 0,
    "UTC": 0,
    "GMT": 0,
    "WET": 0,
    "WEST": 1,
    "BST": 1,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "EST": -5,
    "EDT": -4,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
}
_SECONDS_IN = {r"\bms\b|milli": 1e-3, r"\bmin": 60.0, r"\bh\b|hour": 3600.0, r"\bdays?\b": 86400.0}
_EXCEL_1970, _EXCEL_2100 = 25_569, 73_051
_LONGEST = 80


class Times(NamedTuple):
    ns: Ints  # since 1970; NO_TIME where a cell holds none
    zone: tzinfo | None
    note: str | None = None
    elapsed: bool = False  # they count from the logger's start


class OrderError(ValueError):
    """The file does not tell whether the day or the month comes first. It holds an example."""


def has_clock(cell: str) -> bool:
    return _parts(cell)[1] != ""


def has_date(cell: str) -> bool:
    day = _parts(cell)[0]
    numeric = _THREE_NUMBERS.fullmatch(day) or _DATE_IN_DIGITS.fullmatch(day)
    return bool(numeric or _MONTH.match(day) or _ISO.fullmatch(cell))


def is_time(cell: str) -> bool:
    """Whether the cell is a time in words. A number may be one too."""
    is_dated = len(cell) <= _LONGEST and has_date(cell) and not cell.isdigit()
    return is_dated or bool(_CLOCK.fullmatch(cell))


def may_be_time(cell: str) -> bool:
    """Also 20260504 and 10h30, which could as well be a serial number and a room."""
    return is_time(cell) or bool(_DATE_IN_DIGITS.fullmatch(cell) or _CLOCK_WITH_H.fullmatch(cell))


def to_times(column: pd.Series, heading: str, mark: Mark, order: Order | None) -> Times:
    if pd.api.types.is_datetime64_any_dtype(column):
        index = pd.DatetimeIndex(column)
        return Times(_nanoseconds(index), index.tz)
    if pd.api.types.is_timedelta64_dtype(column):
        return Times(column.to_numpy("timedelta64[ns]").view(np.int64), None)
    codes, distinct = pd.factorize(column)
    cells = pd.Series(distinct, dtype=object)
    some = [str(cell).strip() for cell in cells.iloc[:: len(cells) // 100 + 1]]
    if 2 * sum(map(is_number, some)) > len(some):
        times = _from_numbers(to_numbers(cells.infer_objects(), mark)[0], heading)
    elif any(map(_ISO.fullmatch, some)):
        ns = _nanoseconds(pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce"))
        others = ns == NO_TIME
        rest = _from_words(cells[others], order, dated=True)
        ns[others] = rest.ns
        times = Times(ns, _zone(cells, ns), rest.note)
    else:
        dated = any(map(has_date, some))
        times = _from_words(cells, order, dated=dated)
        if not dated:
            return times._replace(ns=_past_midnight(np.append(times.ns, NO_TIME)[codes]))
    return times._replace(ns=np.append(times.ns, NO_TIME)[codes])


def _nanoseconds(times: Iterable[object]) -> Ints:
    index = pd.DatetimeIndex(times)
    index = index.tz_convert(None) if index.tz else index
    held = index.where((index > pd.Timestamp.min) & (index < pd.Timestamp.max))
    return np.array(held.as_unit("ns").asi8)


def _from_numbers(numbers: Floats, heading: str) -> Times:
    """Their size tells Unix time and its unit. Smaller ones count from the start of the log."""
    known = numbers[~np.isnan(numbers)]
    low, middle = np.quantile(known, [0.02, 0.5], method="lower")
    for layout in "%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S":
        if 1990 <= low / 10 ** (len(layout) - 2) <= middle / 10 ** (len(layout) - 2) < 2100:
            digits = [f"{number:.0f}" for number in numbers]
            ns = _nanoseconds(pd.to_datetime(digits, format=layout, errors="coerce"))
            if np.mean(ns != NO_TIME) > 0.9:
                return Times(ns, None)
    words = re.sub(r"[\W_]+", " ", heading.lower())
    unit = next((each for name, each in _SECONDS_IN.items() if re.search(name, words)), None)
    zone, note = None, None
    if low >= 5e8:
        seconds, zone = numbers / 1000 ** int(np.log10(middle / 1e8) // 3), UTC
    elif _EXCEL_1970 < low <= middle < _EXCEL_2100 and ("date" in words or (known % 1).any()):
        seconds = np.round((numbers - _EXCEL_1970) * 86_400)
    else:
        seconds = numbers * (unit or 1.0)
        note = f'"{heading}" holds no dates, so times count from 1 January 1970'
        note += "." if unit else ", in seconds."
    held = np.abs(seconds) < 9e9
    microseconds = np.round(np.where(held, seconds, 0) * 1e6).astype(np.int64)
    return Times(np.where(held, microseconds * 1000, NO_TIME), zone, note, bool(note))


def _parts(cell: str) -> tuple[str, str]:
    """The date, and the time of day."""
    if ":" not in cell:
        for spelling in _CLOCKS_WITHOUT_COLONS:
            if match := spelling.fullmatch(cell):
                return match[1] or "", ":".join(match.groups("00")[1:])
    if clock := _CLOCK.search(cell):
        return (cell[: clock.start()] + cell[clock.end() :]).strip(" ,-_'"), clock[0]
    return cell.strip(" '"), ""


def _from_words(cells: pd.Series, order: Order | None, *, dated: bool) -> Times:
    """A log has few distinct dates and times of day, so each of them is read once."""
    parts = [_parts(str(cell)[:_LONGEST].strip()) for cell in cells]
    day_codes, days = pd.factorize(np.array([day for day, _ in parts], dtype=object))
    clock_codes, clocks = pd.factorize(np.array([clock for _, clock in parts], dtype=object))
    note = None
    if dated:
        midnights, note = _midnights(list(days), order, several_a_day=len(clocks) > 2)
    else:
        midnights = np.array([NO_TIME if day else 0 for day in days], np.int64)
    read = [_clock(clock)[0] if clock or dated else NO_TIME for clock in clocks]
    day, clock = midnights[day_codes], np.array(read, np.int64)[clock_codes]
    ns = np.where((day == NO_TIME) | (clock == NO_TIME), NO_TIME, day + clock)
    return Times(ns, _zone(cells, ns), note)


def _clock(text: str) -> tuple[int, int | None]:
    """The ns since midnight UTC, and the zone's offset in seconds."""
    if not (match := _CLOCK.match(text)):
        return 0, None
    hour, minute, second = (int(part or 0) for part in match.groups()[:3])
    if hour > 24 or minute > 59 or second > 60:
        return NO_TIME, None
    if match[5]:
        hour = hour % 12 + 12 * (match[5] in "Pp")
    offset = _offset(match[6] or "")
    seconds = 3600 * hour + 60 * minute + second - (offset or 0)
    return seconds * SECOND + int((match[4] or "")[:9].ljust(9, "0")), offset


@cache
def _offset(zone: str) -> int | None:
    if match := re.search(r"([-+])([01]?\d):?(\d\d)?$", zone):
        return int(f"{match[1]}1") * (3600 * int(match[2]) + 60 * int(match[3] or 0))
    return 3600 * _ZONE_HOURS[zone] if zone in _ZONE_HOURS else None


def _zone(cells: pd.Series, ns: Ints) -> tzinfo | None:
    """Where the offset changes, as with summer time, it is any zone that changes likewise."""
    known = np.flatnonzero(ns != NO_TIME)
    offsets = {}
    for place in [*known[:: len(known) // 100 + 1], *known[-1:]]:
        cell = str(cells.iloc[place]).strip()
        offset = 0 if cell.endswith("Z") else _clock(_parts(cell)[1])[1]
        if offset is not None:
            offsets[int(ns[place])] = timedelta(seconds=offset)
    if len({*offsets.values()}) > 1:
        for zone in map(ZoneInfo, sorted(available_timezones())):
            if all(moment(at, zone).utcoffset() == offset for at, offset in offsets.items()):
                return zone
    return timezone(offsets[min(offsets)]) if offsets else None


def _midnights(
    days: list[str], order: Order | None, *, several_a_day: bool
) -> tuple[Ints, str | None]:
    """The start of each day, and how their order was settled if that took more than a look."""
    by_day, by_month = (
        np.array([_midnight(day, day_first=first) for day in days], np.int64)
        for first in (True, False)
    )
    if order or np.array_equal(by_day, by_month):
        return (by_month if order == "month-first" else by_day), None
    valid = [each[each != NO_TIME] for each in (by_day, by_month)]
    example = days[int(np.argmax(by_day != by_month))]
    if len(valid[0]) != len(valid[1]):
        return (by_day if len(valid[0]) > len(valid[1]) else by_month), None
    if "." in example:  # no country writes the month first with dots
        return by_day, None
    unbroken = [len(each) > 1 and np.diff(np.sort(each)).max() <= DAY for each in valid]
    if not several_a_day or unbroken[0] == unbroken[1]:
        raise OrderError(example)
    first = "day" if unbroken[0] else "month"
    note = f"Dates such as {example} are read {first} first, which makes the days consecutive."
    return (by_day if unbroken[0] else by_month), note


def _midnight(text: str, *, day_first: bool) -> int:
    try:
        if match := _THREE_NUMBERS.fullmatch(text):
            first, second, third = int(match[1]), int(match[3]), int(match[4])
            if len(match[1]) == 4:
                day = date(first, second, third)
            else:
                year = third if third > 99 else 1969 + (third - 69) % 100
                day = date(year, second, first) if day_first else date(year, first, second)
        elif _MONTH.match(text) or _DATE_IN_DIGITS.fullmatch(text):
            day = pd.Timestamp(text).date()
        else:
            return NO_TIME
    except (ValueError, OverflowError):
        return NO_TIME
    return (day - date(1970, 1, 1)).days * DAY if 1700 < day.year < 2200 else NO_TIME


def past_restarts(times: Times) -> Times:
    """Elapsed time that falls back to near its start and goes on from there was a restart."""
    known = times.ns != NO_TIME
    ns = times.ns[known]
    steps = np.diff(ns)
    usual = int(np.median(steps)) if len(steps) else 0
    restarts = (steps < 0) & (ns[1:] < ns[:-1] / 2)
    restarts[:-1] &= ns[2:] < ns[:-2]
    if usual <= 0 or not restarts.any() or np.mean(steps < 0) > 0.05:
        return times
    times.ns[known] = ns + np.cumsum(np.r_[0, (usual - steps) * restarts])
    return times._replace(note=f"{times.note} Where they start again, they are counted on.")


def _past_midnight(ns: Ints) -> Ints:
    """With no dates, a clock that goes back by over half a day has begun the next."""
    known = ns != NO_TIME
    ns[known] += DAY * np.cumsum(np.diff(ns[known], prepend=0) < -DAY // 2)
    return ns
