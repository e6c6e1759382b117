"""Reads the text of cells as numbers and as times.

Numbers come as people and programs write them: 21.5, "21,5", 1,234.5, 21.5 °C, 84%, true.

Times become whole nanoseconds since 1970. The spellings here are a closed list, and any other
goes to `--time-format`: each new spelling could change how a stored run's trace is read.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, date, timedelta, timezone, tzinfo
from functools import cache, lru_cache, reduce, wraps
from typing import Literal, NamedTuple, TypeAlias
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from banditfleet.sensors.reading.moments import moment
from banditfleet_core.arrays import Flags, Floats, Ints

Cells: TypeAlias = NDArray[np.object_]

# Numbers

DecimalMark = Literal[".", ",", "either"]
"""It settles what 1,234 and 1.234 mean. With "either", both are a little over one."""

_NO_VALUE = "na n/a nan -nan null none nil undefined unavailable unknown #n/a #div/0! #value! - --"
NO_VALUE = frozenset(
    spell(word) for word in _NO_VALUE.split() for spell in (str.lower, str.upper, str.title)
) | {"", "NaN"}

_BOOLEANS = {"true": 1.0, "false": 0.0, "on": 1.0, "off": 0.0, "yes": 1.0, "no": 0.0}
_UNIT_PREFIXES = {"µ": 1e-6, "m": 1e-3, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}
_NUMBER_AND_UNIT = re.compile(
    r"([-+]?(?:\d{1,3}(?:[ '’]\d{3})+|\d*)(?:[.,]?\d)+\.?(?:[eE][-+]?\d+)?+)"
    r" ?((?:[^\W\d_]|[%°℃℉])(?:[^\W\d_]|[%°/²³ ]){0,9})?"
)
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # such as 1,234
_TO_ASCII = {ord("−"): ord("-")} | {code + 0xFEE0: code for code in range(33, 127)}  # full width
_MAX_NUMBER_CHARS = 60
_CACHED_CELLS = 4_096
_CLEAR_VOTE = 1_000_000  # for a decimal mark, by a cell such as 21,5; an ambiguous cell has 1


class NameColumn(NamedTuple):
    codes: Ints  # by row: its place in `names`, or -1 if its cell is no name
    names: list[str]


class Numbers(NamedTuple):
    values: Floats  # NaN where a cell holds no number
    unreadable: Flags  # the cells that are not empty, yet hold no number
    units: NameColumn | None = None  # what each value is in, if any cell has a unit


def decimal_mark(cells: Iterable[str], separator: str) -> DecimalMark:
    """The mark that most cells show.

    If all are ambiguous, a comma is the decimal mark unless it also separates the cells.
    """
    votes = {".": 0, ",": 0}
    for mark, weight in filter(None, map(_vote, cells)):
        votes[mark] += weight
        if votes[mark] > 50 * _CLEAR_VOTE:
            break
    if max(votes.values()) < _CLEAR_VOTE and votes[","]:
        return "." if separator == "," else ","
    return "," if votes[","] > votes["."] else "."


@lru_cache(_CACHED_CELLS)
def _vote(cell: str) -> tuple[str, int] | None:
    """The decimal mark that a cell shows, and how clearly."""
    if ":" in cell or cell.isdigit():
        return None
    digits = _digits_and_unit(cell)[0]
    if (marks := re.findall("[.,]", digits)) and marks.count(marks[-1]) == 1:
        return marks[-1], 1 if _AMBIGUOUS.fullmatch(digits) else _CLEAR_VOTE
    return None


@lru_cache(_CACHED_CELLS)
def is_number(cell: str) -> bool:
    return ":" not in cell and not math.isnan(_number_and_unit(cell, "either")[0])


def to_numbers(
    column: pd.Series,
    mark: DecimalMark,
    *,
    percent_as_fraction: bool = False,
    as_written: bool = False,
) -> Numbers:
    """The numbers come in the column's usual unit, or with `as_written` each in its own."""
    if pd.api.types.is_numeric_dtype(column.dtype):
        values = column.to_numpy(np.float64, na_value=np.nan)
        infinite = np.isinf(values)
        if infinite.any():
            return Numbers(np.where(infinite, np.nan, values), infinite)
        return Numbers(values, np.broadcast_to(False, len(values)))  # which takes no memory
    codes, distinct = _factorize(column)
    cells = [*distinct.tolist(), ""]  # the code of a missing cell is -1

    def read(cell: object) -> tuple[float, str]:
        if isinstance(cell, float) and math.isfinite(cell):  # parsed by pandas already
            return cell, ""
        if not isinstance(cell, str):  # from a data frame
            return _number_and_unit(str(cell), ".")
        if percent_as_fraction and not math.isnan(fraction := _percent_as_fraction(cell)):
            return fraction, ""
        return _number_and_unit(cell, mark)

    pairs = [read(cell) for cell in cells]
    if not as_written:
        pairs = _in_one_unit(pairs, np.bincount(codes % len(cells), minlength=len(cells)).tolist())
    numbers = np.array([number for number, _ in pairs])
    filled = np.array([bool(str(cell).strip()) for cell in cells])
    places, units = pd.factorize(np.array([unit for _, unit in pairs], dtype=object))
    unit_column = NameColumn(places[codes], list(units)) if any(units) else None
    return Numbers(numbers[codes], (filled & np.isnan(numbers))[codes], unit_column)


def _factorize(column: pd.Series) -> tuple[Ints, Cells]:
    """Each row's code, and the distinct cells. It spares the index that `pd.factorize` makes."""
    codes, distinct = pd.factorize(column.to_numpy() if column.dtype == object else column.array)
    return codes, np.asarray(distinct.astype(object, copy=False))


def _percent_as_fraction(cell: str) -> float:
    """84% gives exactly the float that 0.84 does, which dividing by 100 would not promise."""
    text = cell.strip()
    return _float(f"{text[:-1].strip().replace(',', '.')}e-2") if text.endswith("%") else math.nan


def _number_and_unit(cell: str, mark: DecimalMark) -> tuple[float, str]:
    if mark != "," and not math.isnan(plain := _float(cell)):
        return plain, ""
    if mark == "either" and not math.isnan(plain := _float(cell.replace(",", "."))):
        return plain, ""
    return _number_with_more(cell, mark)


@lru_cache(_CACHED_CELLS)
def _number_with_more(cell: str, mark: DecimalMark) -> tuple[float, str]:
    """Reads what `float` does not: a unit, separators of thousands, or a word such as "on"."""
    digits, unit = _digits_and_unit(cell)
    if not digits:
        return _BOOLEANS.get(cell.strip().lower(), math.nan), ""
    # Every mark but the last separates thousands. So does the last in 1,234,567, and in 1,234 if
    # the file's decimal mark is the other one.
    *thousands, last = re.findall("[.,]", digits) or [""]
    if last in thousands or (_AMBIGUOUS.fullmatch(digits) and mark not in (last, "either")):
        thousands = [last]
    for separator in set(thousands):
        if re.search(rf"\{separator}(?!\d{{3}}(?!\d))", digits):  # not before three digits
            return math.nan, ""
        digits = digits.replace(separator, "")
    return _float(digits.replace(",", ".")), unit


def _digits_and_unit(cell: str) -> tuple[str, str]:
    """Both are empty if the cell holds no number."""
    text = " ".join(cell.translate(_TO_ASCII).removeprefix("'").split())
    if text[:1] + text[-1:] == "()" or text.endswith("-"):  # as accountants write a minus
        text = f"-{text[:-1].removeprefix('(')}"
    match = _NUMBER_AND_UNIT.fullmatch(text) if len(text) <= _MAX_NUMBER_CHARS else None
    return (re.sub("[ '’]", "", match[1]), match[2] or "") if match else ("", "")


def _float(text: str) -> float:
    """A finite number, or else NaN."""
    try:
        number = float(text.strip())
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def _in_one_unit(read: list[tuple[float, str]], counts: list[int]) -> list[tuple[float, str]]:
    """Converts a column to its usual unit, as when Grafana writes 900 W and then 1.2 kW.

    `counts` says how often each cell occurs. A cell in an unrelated unit gives NaN.
    """
    units = Counter[str]()
    for (number, unit), count in zip(read, counts, strict=True):
        units[unit] += 0 if math.isnan(number) else count
    usual = units.most_common(1)[0][0]
    base = usual[1:] if usual[:1] in _UNIT_PREFIXES and usual[1:] and units[usual[1:]] else usual
    scales = {prefix + base: scale for prefix, scale in _UNIT_PREFIXES.items() if base}
    scales |= dict.fromkeys([base, ""] if base else ["", "°C", "°F", "%"], 1.0)
    return [(number * scales.get(unit, math.nan), unit and (base or unit)) for number, unit in read]


# Times

DateOrder = Literal["day-first", "month-first"]

SECOND = 10**9
DAY = 86_400 * SECOND
NO_TIME = np.iinfo(np.int64).min  # pandas' NaT

_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*(Z|[-+]\d\d:?\d\d)?|\d{8}T\d{6}Z?")
_CLOCK = re.compile(  # hour, minute, second, its fraction, a or p for a.m. or p.m., and the zone
    r"T?(?<![\d:])(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?\s*(?:([AaPp])\.?\s?[Mm]\b\.?)?"
    r"\s*((?:UTC|GMT)?[-+]\d\d?(?::?\d\d)?|[A-Z]{1,5}\b)?(?: \(.*\)| [A-Z]{3,5}$)?"
)
_CLOCK_WITH_H = re.compile(r"(?:(.*)[ _T])?(\d\d?) ?h ?(\d\d)(?: ?m(?:in)?)?(?: ?(\d\d) ?s)?")
_CLOCKS_WITHOUT_COLONS = (  # with no date before them, 10.30 and 1030 are numbers
    re.compile(r"(.*\d\d)[ _T](\d\d?)[-.](\d\d)(?:[-.](\d\d))?"),
    re.compile(r"(\d+[-/.]\d+[-/.]\d+|\d{8})[ _T](\d\d)(\d\d)(\d\d)?"),
    _CLOCK_WITH_H,
)
_DATE_OF_EIGHT_DIGITS = re.compile(r"(19\d\d|20\d\d)(0[1-9]|1[0-2])([0-3]\d)")
_DATE_OF_THREE_NUMBERS = re.compile(
    r"(?:[^\W\d]+,? )?(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d?)\.?"
)
_SHORT_DATE = re.compile(r"\d\d([-/.])\d\d?\1\d\d?")
_DATE_WITH_MONTH_NAME = re.compile(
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
_MORE_SECONDS_IN = {r"\bns\b|nano": 1e-9, r"\b[uµμ]s(ec)?\b|micro": 1e-6, r"\bmsec": 1e-3}
_MORE_SECONDS_IN |= {r"\bhrs?\b": 3600.0}
_NO_UNIT = re.compile(r"[a-z]+(:[a-z]+)+|\b\d+ ?[a-z]+", re.I)  # as in h:m:s, or in 15 min
_FROM_THE_START = r"\bs\b|\bsec|elapsed|uptime|runtime"  # in seconds, unless another unit is named
_EXCEL_1970, _EXCEL_2100 = 25_569, 73_051  # Excel's numbers for 1 January of those years
_EXCEL_2010, _EXCEL_2040 = 40_179, 51_136
_UNIX_1985, _UNIX_2100 = 5e8, 4.1e9
_NS_IN = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
_MAX_TIME_CHARS = 80
_MANY_TIMES = 10_000
_TO_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_DATE_CODES, _YEAR_CODES = {*"dmbBjUWV"}, {*"YyGxc"}  # of strptime


class Times(NamedTuple):
    ns: Ints  # since 1970; NO_TIME where a cell holds none
    zone: tzinfo | None
    note: str | None = None  # what was assumed
    elapsed: bool = False  # they count from the logger's start
    dated: bool = True  # False if they are elapsed, or times of day alone
    abbreviation: str = ""  # of a zone that the cells name, but whose offset is not known


class TimeRules(NamedTuple):
    order: DateOrder | None = None
    time_format: str | None = None
    for_trace: bool = True  # keep to the guesses that stored runs were made with
    other_days: Sequence[str] = ()  # the dates in titles and other files, to settle the order
    day: str | None = None  # the date in the file's name, for times of day alone


class DateOrderError(ValueError):
    """The file does not tell whether the day or the month comes first. The message is a date."""


def forms_of(cells: Iterable[str]) -> set[str]:
    """The cells with a 0 for each digit, as in 0000-00-00 00:00.

    A column of times has only a few forms. They tell where each cell has its date, its time of day
    and its zone, since the patterns for those take any digit.
    """
    forms = {cell.encode("utf-8", "surrogatepass").translate(_TO_ZEROS) for cell in cells}
    return {form.decode("utf-8", "surrogatepass") for form in forms}


def _once_for_each_form(test: Callable[[str], bool]) -> Callable[[str], bool]:
    """Tests a cell's form in its place, unless that has eight digits which may be a date."""

    @lru_cache(_CACHED_CELLS)
    def test_form(encoded: bytes) -> bool | None:
        form = encoded.decode("utf-8", "surrogatepass")
        return None if re.fullmatch(r"\d{8}", _date_and_clock(form)[0]) else test(form)

    @lru_cache(_CACHED_CELLS)
    @wraps(test)
    def test_cell(cell: str) -> bool:
        answer = test_form(cell.encode("utf-8", "surrogatepass").translate(_TO_ZEROS))
        return test(cell) if answer is None else answer

    return test_cell


@_once_for_each_form
def has_date(cell: str) -> bool:
    day = _date_and_clock(cell)[0]
    numeric = _DATE_OF_THREE_NUMBERS.fullmatch(day) or _DATE_OF_EIGHT_DIGITS.fullmatch(day)
    return bool(numeric or _DATE_WITH_MONTH_NAME.match(day) or _ISO.fullmatch(cell))


@_once_for_each_form
def has_date_and_clock(cell: str) -> bool:
    return _date_and_clock(cell)[1] != "" and has_date(cell)


@_once_for_each_form
def is_time(cell: str) -> bool:
    """Whether the cell is a date, a time of day or both. A bare number does not count."""
    is_dated = len(cell) <= _MAX_TIME_CHARS and has_date(cell) and not cell.isdigit()
    return is_dated or bool(_CLOCK.fullmatch(cell))


def may_be_time(cell: str) -> bool:
    """As `is_time`, but also 20260504 and 10h30, which could be a serial number and a room."""
    uncertain = _DATE_OF_EIGHT_DIGITS.fullmatch(cell) or _CLOCK_WITH_H.fullmatch(cell)
    return is_time(cell) or bool(uncertain)


def is_unix_time(cell: str) -> bool:
    """Whether it is one from 2001 to 2033, in s, ms, µs or ns."""
    return bool(re.fullmatch(r"1\d{9}(\d{3}){0,3}([.,]\d+)?", cell))


def check_time_format(time_format: str) -> None:
    """Raises ValueError with what is wrong with these strptime codes."""
    codes = {*re.findall("%(.)", time_format)} - {"%"}
    if not codes:
        raise ValueError("it has no code such as %Y or %H")
    if codes & _DATE_CODES and not codes & _YEAR_CODES:
        raise ValueError("it has a date with no year, so add the year to the file's times")
    try:
        _strptime([""], time_format)
    except re.error:
        raise ValueError("it has one code twice") from None


def fits_format(cell: str, time_format: str) -> bool:
    return bool(_strptime([cell], time_format)[0] != NO_TIME)


def unsettled_days(cells: Iterable[str]) -> set[str]:
    """The dates among the cells in which the order of day, month and year is open."""
    days = {_date_and_clock(cell)[0] for cell in cells if not cell[:4].isdigit()}
    return {day for day in days if _DATE_OF_THREE_NUMBERS.fullmatch(day)}


def written_zone(cell: str) -> str:
    """The offset or the abbreviation after a cell's time of day, or else ""."""
    if cell.endswith("Z") and cell[-2:-1].isdigit():
        return "Z"
    return (match[6] or "") if (match := _CLOCK.search(cell)) else ""


def join_times(columns: Sequence[pd.Series], time_format: str | None) -> pd.Series:
    """Joins columns with spaces. With no format, three or more are a year, a month, a day, …"""
    if len(columns) == 1:
        return columns[0]
    first, *others = (each.astype(str).str.strip() for each in columns)
    if time_format or len(others) == 1:
        return reduce(lambda a, b: a + " " + b, others, first)
    if len(others) == 3:  # an hour with no minute
        others.append(pd.Series("00", first.index))
    for mark, part in zip("-- ::", others, strict=False):
        first = first + mark + (part.str.zfill(2) if mark == ":" else part)
    return first


def to_times(column: pd.Series, heading: str, mark: DecimalMark, rules: TimeRules) -> Times:
    """Reads each distinct cell once: by the time format, or else by how most of them look."""
    if pd.api.types.is_datetime64_any_dtype(column.dtype):
        index = pd.DatetimeIndex(column)
        return Times(_nanoseconds(index), index.tz)
    if pd.api.types.is_timedelta64_dtype(column.dtype):
        return Times(column.to_numpy("timedelta64[ns]").view(np.int64), None, dated=False)
    # A wide log's times all differ, and finding that out takes longer than reading them.
    if len(column) > _MANY_TIMES and not rules.for_trace and column.iloc[:_MANY_TIMES].is_unique:
        codes, cells = np.arange(len(column)), column.to_numpy(object)
    else:
        codes, cells = _factorize(column)
    some = stripped(cells[:: len(cells) // 100 + 1])
    dated = True
    if time_format := rules.time_format:
        dated = bool({*re.findall("%(.)", time_format)} & _YEAR_CODES)
        times = _from_format(cells, time_format, dated=dated)
    elif 2 * sum(map(is_number, some)) > len(some):
        numbers = to_numbers(pd.Series(cells, dtype=object).infer_objects(), mark).values
        times = (_from_numbers if rules.for_trace else _from_numbers_and_heading)(numbers, heading)
    elif any(map(_ISO.fullmatch, some)):
        times = _from_iso(cells, rules)
    else:
        dated = any(map(has_date, some))
        times = _from_text(cells, rules, dated=dated)
    ns = np.append(times.ns, NO_TIME)[codes]  # the code of a missing cell is -1
    if dated:
        return times._replace(ns=ns)
    ns = _continue_past_midnight(ns)
    if rules.day and (midnight := _midnight(rules.day, day_first=True)) != NO_TIME:
        note = "The times have no date, so it is taken from the file's name."
        return Times(np.where(ns == NO_TIME, NO_TIME, ns + midnight), times.zone, note)
    return Times(ns, times.zone, dated=False)


def stripped(cells: Cells) -> list[str]:
    return [str(cell).strip() for cell in cells.tolist()]


def _continue_past_midnight(ns: Ints) -> Ints:
    """With no dates, a clock that goes back by over half a day has begun the next day."""
    known = ns != NO_TIME
    ns[known] += DAY * np.cumsum(np.diff(ns[known], prepend=0) < -DAY // 2)
    return ns


def _nanoseconds(times: Iterable[object]) -> Ints:
    """A time that 64 bits of nanoseconds cannot hold gives NO_TIME."""
    index = pd.DatetimeIndex(times)
    ticks, tick_ns = index.asi8, _NS_IN[index.unit]
    most = (np.iinfo(np.int64).max - 1) // tick_ns
    return np.where((-most <= ticks) & (ticks <= most), ticks * tick_ns, NO_TIME)


def _strptime(cells: Iterable[object], time_format: str) -> Ints:
    # With no cache, since the cells are distinct, and as objects, or pandas converts them twice.
    index = pd.Index(cells, dtype=object)
    return _nanoseconds(
        pd.to_datetime(index, format=time_format, utc=True, errors="coerce", cache=False)
    )


def _from_format(cells: Cells, time_format: str, *, dated: bool) -> Times:
    texts = pd.Series(cells, dtype=object).astype(str).str.strip()
    if not dated:  # strptime would put them in 1900, and other times with no date are in 1970
        texts, time_format = "1970 " + texts, f"%Y {time_format}"
    ns = _strptime(texts, time_format)
    at, some = _some_known(texts.to_numpy(object), ns)
    offsets = (pd.to_datetime(cell, format=time_format).utcoffset() for cell in some)
    return Times(ns, _zone(at, offsets))


def _from_iso(cells: Cells, rules: TimeRules) -> Times:
    """pandas reads ISO 8601 quickly. The few cells that it cannot read go the slow way."""
    ns = _strptime(cells, "ISO8601")
    note = None
    if (others := ns == NO_TIME).any():
        rest = _from_text(cells[others], rules, dated=True)
        ns[others], note = rest.ns, rest.note
    return Times(ns, _written_zone_of(cells, ns), note)


def _from_numbers(numbers: Floats, heading: str) -> Times:
    """Their size tells what they are: a date's digits, Unix time, Excel's days or elapsed time."""
    known = numbers[~np.isnan(numbers)]
    low, middle = np.quantile(known, [0.02, 0.5], method="lower")
    for time_format in "%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S":
        one_year = 10 ** (len(time_format) - 2)
        if 1990 <= low / one_year <= middle / one_year < 2100:
            ns = _strptime([f"{number:.0f}" for number in numbers], time_format)
            if np.mean(ns != NO_TIME) > 0.9:
                return Times(ns, None)
    words = re.sub(r"[\W_]+", " ", heading.lower())
    unit = next((each for name, each in _SECONDS_IN.items() if re.search(name, words)), None)
    if low >= _UNIX_1985:
        return _from_unix(numbers, middle)
    if _EXCEL_1970 < low <= middle < _EXCEL_2100 and ("date" in words or (known % 1).any()):
        return Times(_from_seconds(np.round((numbers - _EXCEL_1970) * 86_400)), None)
    return _from_elapsed(numbers, heading, unit)


def _from_numbers_and_heading(numbers: Floats, heading: str) -> Times:
    """As `_from_numbers`, but a unit in the heading wins over what their size suggests."""
    known = numbers[~np.isnan(numbers)]
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", _NO_UNIT.sub("", heading)).lower()
    units = _MORE_SECONDS_IN | _SECONDS_IN | {_FROM_THE_START: 1.0}
    unit = next((each for name, each in units.items() if re.search(name, words)), None)
    low, middle = np.quantile(known, [0.02, 0.5], method="lower")
    # A clock that was reset gives small numbers, far below the Unix times of the other rows.
    large, small = known[known >= _UNIX_1985], known[known < _UNIX_1985]
    is_split = len(large) > 0.1 * len(known) and len(small) > 0 and 10 * small.max() < large.min()
    if is_split and large.min() * (unit or 1) >= _UNIX_1985:
        return _from_unix(numbers, float(np.median(large)))
    if unit and unit < 86_400 and middle * unit < _UNIX_2100:
        if low * unit >= _UNIX_1985 and not re.search("elapsed|uptime|runtime", words):
            return Times(_from_seconds(numbers * unit), UTC)
        return _from_elapsed(numbers, heading, unit)
    if _EXCEL_1970 < low <= middle < _EXCEL_2100 and not unit and "date" not in words:
        # Excel's days move by odd fractions, and a stopwatch by whole seconds or by tenths.
        in_tenths = np.allclose(known, known.round(1), rtol=0, atol=1e-6)
        step = round(np.median(np.abs(np.diff(known))), 4) if len(known) > 1 else 0
        is_daily = step in (0.5, 1, 7) and _EXCEL_2010 < middle < _EXCEL_2040  # or twice, or weekly
        if (in_tenths or step > 0.9) and not is_daily:
            return _from_elapsed(numbers, heading, None)
    times = _from_numbers(numbers, heading)
    if times.zone and np.median(times.ns[times.ns != NO_TIME]) < 1e9 * SECOND:
        return times._replace(
            note=f'"{heading}" is read as Unix time, before 2002. If it is the time since the '
            'start, put its unit in the heading, as in "millis". If it is the digits of a date, '
            "give --time-format."
        )
    return times


def _from_unix(numbers: Floats, usual: float) -> Times:
    """The size of a usual one tells whether they are in s, ms, µs or ns."""
    return Times(_from_seconds(numbers / 1000 ** int(np.log10(usual / 1e8) // 3)), UTC)


def _from_elapsed(numbers: Floats, heading: str, unit_s: float | None) -> Times:
    note = f'"{heading}" holds no dates, so times count from 1 January 1970'
    note += "." if unit_s else ", in seconds."
    return Times(_from_seconds(numbers * (unit_s or 1.0)), None, note, elapsed=True, dated=False)


def _from_seconds(seconds: Floats) -> Ints:
    in_range = np.abs(seconds) < 9e9
    microseconds = np.round(np.where(in_range, seconds, 0) * 1e6).astype(np.int64)
    return np.where(in_range, microseconds * 1000, NO_TIME)


def _from_text(cells: Cells, rules: TimeRules, *, dated: bool) -> Times:
    """A log has few distinct dates and few distinct times of day, so each is read once."""
    parts = [_date_and_clock(str(cell)[:_MAX_TIME_CHARS].strip()) for cell in cells]
    day_codes, days = pd.factorize(np.array([day for day, _ in parts], dtype=object))
    clock_codes, clocks = pd.factorize(np.array([clock for _, clock in parts], dtype=object))
    note = None
    if dated:
        midnights, note = _settled_midnights(list(days), rules, several_a_day=len(clocks) > 2)
    else:
        midnights = np.array([NO_TIME if day else 0 for day in days], np.int64)
    read = [_read_clock(clock)[0] if clock or dated else NO_TIME for clock in clocks]
    day, clock = midnights[day_codes], np.array(read, np.int64)[clock_codes]
    ns = np.where((day == NO_TIME) | (clock == NO_TIME), NO_TIME, day + clock)
    return Times(ns, _written_zone_of(cells, ns), note)


def _date_and_clock(cell: str) -> tuple[str, str]:
    """Splits a cell into its date and its time of day. Either may be empty."""
    if ":" not in cell:
        for spelling in _CLOCKS_WITHOUT_COLONS:
            if match := spelling.fullmatch(cell):
                return match[1] or "", ":".join(match.groups("00")[1:])
    if clock := _CLOCK.search(cell):
        return (cell[: clock.start()] + cell[clock.end() :]).strip(" ,-_'"), clock[0]
    return cell.strip(" '"), ""


@lru_cache(_CACHED_CELLS)
def _read_clock(text: str) -> tuple[int, int | None]:
    """The ns since midnight UTC, and the zone's offset in seconds."""
    if not (match := _CLOCK.match(text)):
        return 0, None
    hour, minute, second = (int(part or 0) for part in match.groups()[:3])
    if hour > 24 or minute > 59 or second > 60:
        return NO_TIME, None
    if match[5]:
        hour = hour % 12 + 12 * (match[5] in "Pp")
    offset_s = zone_offset_s(match[6] or "")
    seconds = 3600 * hour + 60 * minute + second - (offset_s or 0)
    return seconds * SECOND + int((match[4] or "")[:9].ljust(9, "0")), offset_s


@cache
def zone_offset_s(zone: str) -> int | None:
    if match := re.search(r"([-+])([01]?\d):?(\d\d)?$", zone):
        return int(f"{match[1]}1") * (3600 * int(match[2]) + 60 * int(match[3] or 0))
    return 3600 * _ZONE_HOURS[zone] if zone in _ZONE_HOURS else None


def _written_offset(cell: str) -> timedelta | None:
    offset_s = 0 if cell.endswith("Z") else _read_clock(_date_and_clock(cell)[1])[1]
    return None if offset_s is None else timedelta(seconds=offset_s)


def _written_zone_of(cells: Cells, ns: Ints) -> tzinfo | None:
    """The zone that a sample of the cells names."""
    at, some = _some_known(cells, ns)
    if all(_written_offset(form) is None for form in forms_of(some)):
        return None
    return _zone(at, map(_written_offset, some))


def _some_known(cells: Cells, ns: Ints) -> tuple[list[int], list[str]]:
    """A sample of the times that were read, and their cells."""
    places = sample_of_known(ns, 100)
    return ns[places].tolist(), stripped(cells[places])


def sample_of_known(ns: Ints, count: int) -> Ints:
    """The places of up to `count` times at even distances, and of the last."""
    known = np.flatnonzero(ns != NO_TIME)
    return np.concatenate([known[:: len(known) // count + 1], known[-1:]])


def _zone(times: Iterable[int], offsets: Iterable[timedelta | None]) -> tzinfo | None:
    return zone_of({at: each for at, each in zip(times, offsets, strict=True) if each is not None})


def zone_of(offsets: Mapping[int, timedelta | None]) -> tzinfo | None:
    """The zone that has these offsets at these times.

    If they change, as with summer time, it is the first named zone that changes likewise.
    """
    if len({*offsets.values()}) > 1:
        for zone in map(ZoneInfo, sorted(available_timezones())):
            if all(moment(at, zone).utcoffset() == offset for at, offset in offsets.items()):
                return zone
    return timezone(offsets[min(offsets)] or timedelta()) if offsets else None


def _settled_midnights(
    days: list[str], rules: TimeRules, *, several_a_day: bool
) -> tuple[Ints, str | None]:
    """As `_midnights`. For `judge`, the year may also come first, and other dates have a say."""
    if rules.for_trace or rules.order or not days:
        return _midnights(days, rules.order, several_a_day=several_a_day)
    marks = {*re.findall("[-/.]", days[0])}
    every = list(dict.fromkeys([*(day for day in rules.other_days if marks & {*day}), *days]))
    if _has_year_first(every) and _may_have_year_first(days):
        note = f"Dates such as {every[0]} are read year first, which keeps the days together."
        return np.array([_midnight(f"20{day}", day_first=True) for day in days], np.int64), note
    try:
        return _midnights(days, None, several_a_day=several_a_day)
    except DateOrderError as doubt:
        try:
            midnights, inferred = _midnights(every, None, several_a_day=several_a_day)
        except DateOrderError:
            raise doubt from None
        return midnights[pd.Index(every).get_indexer(days)], inferred


def _has_year_first(days: list[str]) -> bool:
    """Whether dates such as 26/05/14 lie much closer together if the first number is the year."""
    short = {day for day in days if _SHORT_DATE.fullmatch(day)}
    if 2 * len(short) <= len({*days}):
        return False

    def fit(century: str, day_first: bool) -> tuple[int, float]:
        read = {_midnight(century + day, day_first=day_first) for day in short} - {NO_TIME}
        return len(read), max(read, default=0) - min(read, default=0)

    count, span = fit("20", True)
    others = fit("", True), fit("", False)
    return all(count > n or (count == n and 2 * span < other) for n, other in others)


def _may_have_year_first(days: list[str]) -> bool:
    """Not if that puts a file's days out of order, as it does with the 15th of each month."""
    short = list(filter(_SHORT_DATE.fullmatch, days))

    def in_order(century: str, day_first: bool) -> bool:
        read = [_midnight(century + day, day_first=day_first) for day in short]
        return NO_TIME not in read and sorted(read) in (read, read[::-1])

    return bool(short) and (in_order("20", True) or not (in_order("", True) or in_order("", False)))


def _midnights(
    days: list[str], order: DateOrder | None, *, several_a_day: bool
) -> tuple[Ints, str | None]:
    """The start of each day, and a note if the order of day and month had to be inferred."""
    day_first, month_first = (
        np.array([_midnight(day, day_first=first) for day in days], np.int64)
        for first in (True, False)
    )
    if order or np.array_equal(day_first, month_first):
        return (month_first if order == "month-first" else day_first), None
    valid = [each[each != NO_TIME] for each in (day_first, month_first)]
    example = days[int(np.argmax(day_first != month_first))]
    if len(valid[0]) != len(valid[1]):
        return (day_first if len(valid[0]) > len(valid[1]) else month_first), None
    if "." in example:  # no country writes the month first with dots
        return day_first, None
    consecutive = [len(each) > 1 and np.diff(np.sort(each)).max() <= DAY for each in valid]
    if not several_a_day or consecutive[0] == consecutive[1]:
        raise DateOrderError(example)
    first = "day" if consecutive[0] else "month"
    note = f"Dates such as {example} are read {first} first, which makes the days consecutive."
    return (day_first if consecutive[0] else month_first), note


@lru_cache(_CACHED_CELLS)
def _midnight(text: str, *, day_first: bool) -> int:
    try:
        if match := _DATE_OF_THREE_NUMBERS.fullmatch(text):
            first, second, third = int(match[1]), int(match[3]), int(match[4])
            if len(match[1]) == 4:
                day = date(first, second, third)
            else:
                year = third if third > 99 else 1969 + (third - 69) % 100  # as strptime's %y
                day = date(year, second, first) if day_first else date(year, first, second)
        elif _DATE_WITH_MONTH_NAME.match(text) or _DATE_OF_EIGHT_DIGITS.fullmatch(text):
            day = pd.Timestamp(text).date()
        else:
            return NO_TIME
    except (ValueError, OverflowError):
        return NO_TIME
    return (day - date(1970, 1, 1)).days * DAY if 1700 < day.year < 2200 else NO_TIME
