"""Which columns of a table hold the time, the machine and the value."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import cast, get_args

import numpy as np
import pandas as pd

from banditfleet.sensors.reading.cells import (
    NO_TIME,
    Order,
    OrderError,
    Times,
    has_clock,
    has_date,
    is_time,
    may_be_time,
    past_restarts,
    to_times,
)
from banditfleet.sensors.reading.numbers import NO_VALUE, is_number
from banditfleet.sensors.reading.sheet import Table
from banditfleet_core.names import nearest

# Headings, in lower case and without punctuation, the most telling first.
_TIME = "time timestamp datetime lastchanged createdat lastupdated ts epoch unixtime t date"
_DATE_OR_CLOCK = "date day datum data fecha time heure hora"
_ONE_SENSOR = "machine entity sensor"
_MACHINE = f"{_ONE_SENSOR} mote device node station series probe logger host feed id name topic"
_VALUE = "reward value state reading val mean"
_ARM = "arm command channel"
_QUANTITY = "field quantity parameter variable metric type measurement unitofmeasurement unit"
_KINDS = f"{_QUANTITY} arm"
_PARTS = "probe channel ch port input location room"  # of a device that has several sensors
_SUFFIXES = "", "id", "name", "no"
_BOOKKEEPING = (
    "entryid record index no nr row result table start stop latitude longitude lat lon elevation "
    "status round pulled seq sequence unnamed0 epoch serial serialnumber"
)
_TIME_WORDS = re.compile(r"time|date|millis|elapsed|seconds|minutes|hours|zeit|unix")
_CALENDAR = ("year", "month", "day", "hour", "minute", "second")
_STRAY_SPANS = 20
_ENOUGH_TO_REPEAT = 200  # rows, in which some machine's name must come twice


@dataclass(frozen=True)
class Hints:
    """What the user said of each column, and how to tell them to say it."""

    given: Mapping[str, str | None]  # by role: time, machine, arm or value
    option: Callable[[str, str], str]  # from a role and a heading, such as `--time "Date"`


class Columns:
    """The table's columns by what they hold. A column that gets a role is taken out of them."""

    def __init__(self, table: Table, hints: Hints) -> None:
        self._table, self._hints = table, hints
        self._filled = {
            heading: [cell for cell in cells if cell not in NO_VALUE]
            for heading, cells in table.sample.items()
        }
        self._free = list(table.headings)
        self._order: Order | None = None
        self._time: list[str] = []

    def named(self, role: str, heading: str | None = None) -> str | None:
        """The column that the user gave this role."""
        if (heading := heading or self._hints.given.get(role)) is None:
            return None
        if found := self.find(heading):
            return self._take(found)
        near = nearest(heading, self._table.headings)
        problem = f'no column "{heading:.100}" among {self._table.choices()}'
        raise self.ask(problem, role, near or "HEADING")

    def find(self, heading: str) -> str | None:
        alike = [each for each in self._free if each.lower() == heading.strip().lower()]
        return heading if heading in alike else next(iter(alike), None)

    def ask(self, problem: str, role: str, example: str = "HEADING") -> Exception:
        return self._table.error(f"{problem}; give {self._hints.option(role, example)}")

    def time(self) -> list[str]:
        """One column; a date and a time of day; a year, a month, a day and so on; or none."""
        given = self._hints.given.get("time") or ""
        if not self.find(given) and given.rpartition(":")[2] in get_args(Order):
            given, _, order = given.rpartition(":")
            self._order = cast(Order, order)
        if given:
            self._time = self._joined("time", given)
        else:
            self._time = [self._take(heading) for heading in self._find_time()]
        return self._time

    def _joined(self, role: str, given: str) -> list[str]:
        parts = [given] if self.find(given) else given.split("+")
        return [cast(str, self.named(role, part or given)) for part in parts]

    def clocks(self, sensors: list[str]) -> dict[tuple[str, ...], list[str]]:
        """A wide table's sensors by their times. Logs pasted side by side each bring their own."""
        kinds = "".join(
            "s" * (each in sensors) or "t" * self._mostly(each, _is_moment) or "-"
            for each in self._table.headings
        )
        blocks = list(re.finditer("t[^t]*s", kinds))
        if len(blocks) < 2 or "s" in kinds[: blocks[0].start()] or self._hints.given.get("time"):
            return {tuple(self._time): sensors}
        headings = (self._table.headings[slice(*block.span())] for block in blocks)
        return {(time,): [each for each in own if each in sensors] for time, *own in headings}

    def _find_time(self) -> list[str]:
        spoken = [
            each
            for each in self._unclaimed()
            if self._mostly(each, may_be_time if _known([each], _DATE_OR_CLOCK) else is_time)
        ]
        dates = [each for each in spoken if self._mostly(each, has_date)]
        if whole := [each for each in dates if self._mostly(each, _is_moment)]:
            return [_known(whole, _TIME) or max(whole, key=self._variety)]
        if clocks := [each for each in spoken if each not in dates]:
            return [*dates[:1], clocks[0]]
        numbers = [each for each in self._unclaimed() if self._mostly(each, is_number)]
        calendar = list(takewhile(bool, (_known(numbers, part) or "" for part in _CALENDAR)))
        if len(calendar) >= 3:
            return calendar
        worded = [each for each in numbers if _TIME_WORDS.search(each.lower())]
        unix = [each for each in numbers if self._mostly(each, _is_unix_time)]
        found = [_known(unix, _TIME), *unix, *dates, _known(numbers, _TIME), *worded]
        found.append(_known(numbers, "round step sample"))
        return [each for each in found if each][:1]

    def read_times(self, rows: pd.DataFrame, clock: Sequence[str] = ()) -> Times:
        """A time far from all others, as after a clock's reset, counts as none.

        `clock` is one of `clocks`, for a wide table.
        """
        headings = clock or self._time
        column, heading = rows[headings[0]], "+".join(headings)
        if len(headings) > 1:
            parts = [rows[each].astype(str).str.strip() for each in headings]
            parts += [pd.Series("00", rows.index)] * (len(parts) == 4)  # an hour with no minute
            column = parts[0]
            for mark, part in zip(" " if len(parts) == 2 else "-- ::", parts[1:], strict=False):
                column = column + mark + (part.str.zfill(2) if mark == ":" else part)
        try:
            times = to_times(column, heading, self._table.mark, self._order)
        except OrderError as error:
            day, month = (self._hints.option("time", order) for order in get_args(Order))
            raise self._table.error(
                f"the file does not settle whether the day or the month comes first in {error}; "
                f"give {day} or {month}"
            ) from None
        if clock and times.elapsed:
            times = past_restarts(times)
        known = times.ns[times.ns != NO_TIME]
        unread = column[times.ns == NO_TIME].dropna().astype(str)
        unread = unread[unread.str.strip() != ""]
        if len(known) < max(len(unread), 1):
            example = next(iter(unread), "")
            problem = f'"{heading}" holds {example[:40]!r}, which is not a time'
            raise self.ask(f"{problem} such as 2024-03-11 10:00", "time")
        low, high = np.quantile(known[:: len(known) // 10_000 + 1], [0.05, 0.95])
        if len(known) >= 20 and high > low:
            reach = _STRAY_SPANS * (high - low)
            times.ns[(times.ns < low - reach) | (times.ns > high + reach)] = NO_TIME
        self._table.notes += filter(None, [times.note])
        return times

    def sensor(self) -> list[str]:
        """The columns that together name a long log's sensors, such as a host and a room."""
        if given := self._hints.given.get("machine"):
            return self._joined("machine", given)
        if not (machine := self.machine()):
            return []
        if _known([machine], _ONE_SENSOR, _SUFFIXES):
            return [machine]
        others = [each for each in self.labels() if self._splits(each, machine)]
        others = [each for each in others if not _known([each], _KINDS)]
        finer = [each for each in others if self._settles(each, machine)]
        if len({self._pattern(each) for each in finer}) == 1:
            return [self._take(finer[0])]
        others += [each for each in self._ids() if self._splits(each, machine)]
        if parts := _known(others, _PARTS, _SUFFIXES):
            return [machine, self._take(parts)]
        return [machine]

    def machine(self) -> str | None:
        """None for a wide table, which has a column for each machine."""
        if named := self.named("machine"):
            return named
        if "machine" in map(_key, self._unclaimed()):
            return self._take(cast(str, _known(self._unclaimed(), "machine")))
        numbers, labels, ids = self.numbers(), self.labels(), self._ids()
        if len(self._table.sample[self._table.headings[0]]) >= _ENOUGH_TO_REPEAT:
            labels = [each for each in labels if self._variety(each) < len(self._filled[each])]
        known = _known([*labels, *ids], _MACHINE, _SUFFIXES)
        if known and (len(numbers) <= 3 or self._variety(known) > 2):
            return self._take(known)
        is_long = len(numbers) < 3 or self._hints.given.get("value") or self._times_repeat()
        if not is_long:
            return None
        sources = [each for each in labels if not _known([each], _QUANTITY)] or labels
        if not sources and len(numbers) > 1 and (len(ids) < len(numbers) or self._times_repeat()):
            sources = ids
        finest = max(sources, key=self._variety, default="")
        if finest and self._repeats(finest) and all(self._settles(finest, s) for s in sources):
            sources = [finest]
        if len({self._pattern(each) for each in sources}) > 1:
            problem = f"any of {self._table.choices(sources)} could name the machines"
            raise self.ask(problem, "machine", sources[0])
        if not sources and len(numbers) == 1:  # a long table of one machine
            sources = [each for each in [_known(self._free, _MACHINE, ("", "id"))] if each]
        return self._take(sources[0]) if sources else None

    def arm(self) -> str | None:
        arm = self.named("arm") or _known(self._unclaimed(), _ARM)
        return arm and self._take(arm)

    def others_than(self, machine: str) -> list[str]:
        """Columns of a few names that split a machine's rows further, and not by one odd row."""
        return [each for each in self.labels() if self._splits(each, machine, spare=1)]

    def quantity(self) -> str | None:
        """A column that says what each row measures, as InfluxDB's `_field` does."""
        found = _known(self.labels(), _QUANTITY) or _known(self._free, "arm field")
        return found and self._take(found)

    def values(self) -> list[str]:
        """The columns that could hold a long table's values. One is all that is wanted."""
        return [named] if (named := self.named("value")) else self.unnamed_values()

    def unnamed_values(self) -> list[str]:
        known = _known((each for each in self._free if self._mostly(each, is_number, 0)), _VALUE)
        return [known] if known else self.numbers()

    def numbers(self) -> list[str]:
        """Columns of readings. A sparse one may show none in the sample."""
        return [
            each
            for each in self._unclaimed()
            if (self._mostly(each, is_number, 0.1) or not self._filled[each])
            and not (_is_bookkeeping(each) or self._counts(each))
            and not self._mostly(each, _is_unix_time)
        ]

    def labels(self, *, constant: bool = False) -> list[str]:
        """Columns of text that most rows have. It varies, unless it may be `constant`."""
        return [
            each
            for each in self._unclaimed()
            if (constant or self._variety(each) > 1)
            and len(self._filled[each]) > 0.6 * len(self._table.sample[each])
            and not (self._mostly(each, is_number) or self._mostly(each, is_time))
            and not _is_bookkeeping(each)
        ]

    def _unclaimed(self) -> list[str]:
        claimed = {each.lower() for each in self._hints.given.values() if each}
        return [each for each in self._free if each.lower() not in claimed]

    def _take(self, heading: str) -> str:
        self._free = [each for each in self._free if each != heading]
        return heading

    def _mostly(self, heading: str, test: Callable[[str], bool], share: float = 0.5) -> bool:
        cells = self._filled[heading]
        some = cells[:: len(cells) // 20 + 1]
        return sum(map(test, some)) > share * len(some)

    def _variety(self, heading: str) -> int:
        return len(set(self._filled[heading]))

    def _repeats(self, heading: str) -> bool:
        return 1 < self._variety(heading) <= len(self._filled[heading]) / 2

    def _ids(self) -> list[str]:
        """Columns of whole numbers that could be names."""
        return [n for n in self.numbers() if self._repeats(n) and self._mostly(n, str.isdigit)]

    def _pairs(self, heading: str, other: str) -> int:
        return len({*zip(self._table.sample[heading], self._table.sample[other], strict=True)})

    def _splits(self, heading: str, other: str, spare: int = 0) -> bool:
        return self._repeats(heading) and self._pairs(heading, other) > self._variety(other) + spare

    def _settles(self, heading: str, other: str) -> bool:
        """Whether each of its names goes with one of the other's, as a room does with a floor."""
        return self._pairs(heading, other) == len({*self._table.sample[heading]})

    def _pattern(self, heading: str) -> tuple[int, ...]:
        """Equal for two columns that group the rows alike, such as an id and a name."""
        return tuple(pd.factorize(np.array(self._table.sample[heading], dtype=object))[0])

    def _times_repeat(self) -> bool:
        times = list(zip(*(self._table.sample[each] for each in self._time), strict=True))
        return len(set(times)) < 0.9 * len(times)

    def _counts(self, heading: str) -> bool:
        """Whether it numbers the rows."""
        first = self._table.sample[heading][:12]
        if len(first) < 4 or not all(cell.isdecimal() and len(cell) < 18 for cell in first):
            return False
        rising = all(int(b) == int(a) + 1 for a, b in pairwise(first))
        return rising and self._variety(heading) == len(self._filled[heading])


def _key(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.lower())


def _known(headings: Iterable[str], words: str, suffixes: Iterable[str] = ("",)) -> str | None:
    by_key = {_key(heading): heading for heading in reversed(list(headings))}
    keys = (word + suffix for word in words.split() for suffix in suffixes)
    return next((by_key[key] for key in keys if key in by_key), None)


def _is_bookkeeping(heading: str) -> bool:
    return _key(heading) in ("", *_BOOKKEEPING.split())


def _is_moment(cell: str) -> bool:
    return has_clock(cell) and has_date(cell)


def _is_unix_time(cell: str) -> bool:
    """From 2001 to 2033, in seconds or in thousandths of them, down to ns."""
    return bool(re.fullmatch(r"1\d{9}(\d{3}){0,3}([.,]\d+)?", cell))
