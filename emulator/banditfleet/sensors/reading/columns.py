"""Chooses the columns of a sheet that hold the time, the machine, the arm and the values.

A *long* table has a column that names each row's machine. A *wide* one has a column of values for
each machine. What the user did not name is found by its heading and by a sample of its cells.
"""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import tzinfo
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import cast, get_args

import numpy as np
import pandas as pd

from banditfleet.sensors.reading.cells import (
    NO_VALUE,
    DateOrder,
    DateOrderError,
    TimeRules,
    check_time_format,
    fits_format,
    has_date,
    has_date_and_clock,
    is_number,
    is_time,
    is_unix_time,
    join_times,
    may_be_time,
    to_times,
)
from banditfleet.sensors.reading.quantities import (
    DEVICE_HEALTH,
    MIN_SENSORS,
    is_identifier,
    likeliest,
    quantity_of,
)
from banditfleet.sensors.reading.sheet import Sheet
from banditfleet.sensors.reading.units import conversion, is_temperature, usual_spelling
from banditfleet_core.arrays import Flags
from banditfleet_core.errors import InputError
from banditfleet_core.names import listing, nearest

EXAMPLE_TIME_FORMAT = "%d.%m.%Y %H:%M"
TRACE_HEADINGS = {"machine": "machine", "arm": "arm", "value": "reward"}  # by role

# Known headings, in lower case and without punctuation. In each list the earlier ones win.
_TIME = "time timestamp datetime lastchanged createdat lastupdated ts epoch unixtime t date"
_DATE_OR_CLOCK = "date day datum data fecha time heure hora"
_CALENDAR = "year month day hour minute second"
_COUNTER = "round step sample"
_SENSOR = "machine entity sensor"  # these name one sensor, while a device may have several
_MACHINE = f"{_SENSOR} mote device node station series probe logger host feed id name topic"
_PART_OF_DEVICE = "probe channel ch port input location room"
_NAME_SUFFIXES = "", "id", "name", "no"  # as in sensor_id
_VALUE = "reward value state reading val mean"
_ARM = "arm command channel"
_QUANTITY = "field quantity parameter variable metric type measurement unitofmeasurement unit"
_BOOKKEEPING = (
    "entryid record index no nr row result table start stop latitude longitude lat lon elevation "
    "status round pulled seq sequence unnamed0 epoch serial serialnumber"
)
_EXPORTS = (  # the headings that show a program's export, and the others that it adds
    ({"created_at", "entry_id"}, {"latitude", "longitude", "elevation", "status"}),  # ThingSpeak
    ({"result", "table", "_time"}, {"_start", "_stop"}),  # InfluxDB
)
_PART_OF_TIME_HEADING = re.compile(r"time|date|millis|elapsed|seconds|minutes|hours|zeit|unix")

_ROWS_TO_REPEAT = 200  # in a sample of this many rows, some machine's name must come twice


def option(name: str, text: str) -> str:
    """An option of `judge`, as it is typed in a shell."""
    return f"--{name.replace('_', '-')} {shlex.quote(text)}"


@dataclass(frozen=True)
class Hints:
    """What the user said about the columns."""

    headings: Mapping[str, str | None]  # by role: "time", "machine", "arm" or "value"
    time_format: str | None
    option: Callable[[str, str], str]
    """Spells an option as this user would type it: ("time", "Date") may give `--time Date`."""
    zone: tzinfo | None = None


@dataclass(frozen=True)
class Roles:
    """The chosen columns, by their headings."""

    hints: Hints
    time: tuple[str, ...]  # several are joined, such as a date and a time of day
    rules: TimeRules
    machine: tuple[str, ...]  # several are joined; with none, each column of values is a machine
    values: tuple[str, ...]
    arm: str | None = None
    quantity: str | None = None  # says what each row measures; only one quantity is read
    wanted_quantity: str | None = None
    unit: str | None = None  # says what unit each row's value is in
    may_restart: bool = False  # where elapsed time starts again, it is counted on
    side_by_side: Mapping[str, Sequence[str]] | None = None
    """For logs pasted side by side: the columns of values, by the column of their own times."""

    @property
    def names(self) -> list[str]:
        """The columns that hold names."""
        return [*self.machine, *filter(None, [self.arm, self.quantity, self.unit])]


class Columns:
    """Gives a sheet's columns their roles, one after another. A column can have only one.

    A trace's columns must be chosen as they always were, so later rules are for `judge` only.
    """

    def __init__(self, sheet: Sheet, hints: Hints) -> None:
        self._sheet, self._hints = sheet, hints
        self._filled = {  # the sample, without the cells that hold no value
            heading: [cell for cell in cells if cell not in NO_VALUE]
            for heading, cells in sheet.sample.items()
        }
        self._free = list(sheet.headings)  # those with no role yet
        self._time: tuple[str, ...] = ()
        self._date_order: DateOrder | None = None
        self._for_trace, self._among_files = True, False
        if (time_format := hints.time_format) is not None:
            try:
                check_time_format(time_format)
            except ValueError as error:
                example = hints.option("time_format", EXAMPLE_TIME_FORMAT)
                raise InputError(
                    f"{hints.option('time_format', time_format)}: {error}; "
                    f"give strptime codes, as in {example}"
                ) from None

    def for_judging(
        self, choose_sensors: Callable[[list[str]], list[str]], *, among_files: bool = False
    ) -> Roles:
        """One quantity through time. `choose_sensors` picks among a wide table's columns.

        `among_files` says that the log has other files, so this one may be a single sensor's.
        """
        self._for_trace, self._among_files = False, among_files
        self._choose_time(required_by="judge")
        wanted = self._hints.headings.get("value")
        if not (machine := self._sensor()):
            if wanted and not among_files:
                raise self._no_machine()
            sensors = self._values() if wanted else choose_sensors(self._wide_sensors())
            unit = self._temperature_units() if len(sensors) == 1 else None
            roles = self._roles((), sensors)
            return replace(roles, unit=unit, side_by_side=self._side_by_side(sensors))
        quantity = _known(self.labels(), _QUANTITY) or _known(self._free, "arm field")
        quantity = quantity and self._take(quantity)
        if wanted and quantity and not self._find(wanted):  # it names a quantity, not a column
            value = self._reading(machine)
        else:
            value, wanted = self._named("value") or self._reading(machine), None
        roles = self._roles(machine, [value])
        if quantity and not wanted and self._holds_units(quantity):
            return replace(roles, unit=quantity)
        unit = self._temperature_units()
        return replace(roles, quantity=quantity, wanted_quantity=wanted, unit=unit)

    def for_trace(self, *, in_order: bool, has_range: bool) -> Roles:
        """Rewards by machine and arm. The headings machine, arm and reward mean what they say."""
        sheet, given = self._sheet, self._hints.headings
        machine, arm, reward = (
            self._named(role) or (self._find(usual) and self._named(role, usual))
            for role, usual in TRACE_HEADINGS.items()
        )
        self._choose_time(required_by="in_order" if in_order else None)
        if not (machine := machine or self._machine()):
            if arm or reward or not (sensors := self._numbers()):
                raise self._no_machine()
            return self._roles((), sensors)
        if arm := arm or _known(self._unclaimed(), _ARM):
            self._take(arm)
        rewards = [reward] if reward else self._values()
        if not rewards or (len(rewards) > 1 and (arm or has_range)):
            problem = f"cannot tell which column holds the rewards among {sheet.quoted()}"
            raise self._ask(problem, "value", *rewards[:1])
        # One odd row, such as a row of totals, is no sign of a column of arms.
        arms = [each for each in self.labels() if self._splits(each, machine, ignore=1)]
        if arms and not arm and "value" not in given:
            problem = (
                f"{sheet.quoted(arms)} could name the arms, among {sheet.quoted()} "
                f"({self._hints.option('value', rewards[0])} would make one arm of all rows)"
            )
            raise self._ask(problem, "arm", arms[0])
        if len(rewards) > 1:
            sheet.note(f"Each of the columns {sheet.quoted(rewards)} is taken for an arm.")
        return replace(self._roles([machine], rewards), arm=arm)

    def labels(self, *, constant: bool = False) -> list[str]:
        """The free columns with text in most rows. With `constant`, also if it never varies."""
        return [
            each
            for each in self._unclaimed()
            if (constant or self._distinct_cells(each) > 1)
            and len(self._filled[each]) > 0.6 * len(self._sheet.sample[each])
            and not (self._mostly(each, is_number) or self._mostly(each, is_time))
            and not (_is_bookkeeping(each) or self._fits_time_format(each))
        ]

    def _roles(self, machine: Sequence[str], values: Sequence[str]) -> Roles:
        rules = TimeRules(self._date_order, self._hints.time_format, self._for_trace)
        roles = Roles(self._hints, self._time, rules, tuple(machine), tuple(values))
        return replace(roles, may_restart=not self._for_trace)

    # The time

    def _choose_time(self, required_by: str | None) -> None:
        """The user may give a heading, a date order, or both, as in `Date:day-first`."""
        given = self._hints.headings.get("time") or ""
        if not self._find(given) and given.rpartition(":")[2] in get_args(DateOrder):
            given, _, order = given.rpartition(":")
            self._date_order = cast(DateOrder, order)
        chosen = self._joined("time", given) if given else map(self._take, self._likely_time())
        self._time = tuple(chosen)
        if self._time or not required_by:
            return
        headings, option = self._sheet.quoted(), self._hints.option
        if time_format := self._hints.time_format:
            problem = f"no column among {headings} fits {option('time_format', time_format)}"
            fix = "correct its codes"
        else:
            problem = f"{required_by} needs times, and finds none among {headings}"
            fix = f"spell out unusual times as in {option('time_format', EXAMPLE_TIME_FORMAT)}"
        raise self._sheet.no_log(f"{problem}; {fix}, or give {option('time', 'HEADING')}")

    def _likely_time(self) -> list[str]:
        """One column; a date and a time of day; a year, a month, a day and so on; or none."""
        free = self._unclaimed()
        if fitting := [each for each in free if self._fits_time_format(each)]:
            return [_known(fitting, _TIME) or fitting[0]]
        written = [
            each
            for each in free
            if self._mostly(each, may_be_time if _known([each], _DATE_OR_CLOCK) else is_time)
        ]
        dates = [each for each in written if self._mostly(each, has_date)]
        if full := [each for each in dates if self._mostly(each, has_date_and_clock)]:
            return [_known(full, _TIME) or max(full, key=self._distinct_cells)]
        if clocks := [each for each in written if each not in dates]:
            return [*dates[:1], clocks[0]]
        numbers = [each for each in free if self._mostly(each, is_number)]
        calendar = list(takewhile(bool, (_known(numbers, w) or "" for w in _CALENDAR.split())))
        if len(calendar) >= 3:
            return calendar
        unix = [each for each in numbers if self._mostly(each, is_unix_time)]
        by_preference = [
            _known(unix, _TIME),
            *unix,
            *dates,
            _known(numbers, _TIME),
            *(each for each in numbers if _PART_OF_TIME_HEADING.search(each.lower())),
            _known(numbers, _COUNTER),
        ]
        return [each for each in by_preference if each][:1]

    def _side_by_side(self, sensors: list[str]) -> dict[str, list[str]] | None:
        """Each sensor under the column of times on its left, if there are several such columns."""
        if self._hints.headings.get("time"):
            return None
        groups: dict[str, list[str]] = {}
        time = None
        for heading in self._sheet.headings:
            if heading not in sensors:
                if self._fits_time_format(heading) or self._mostly(heading, has_date_and_clock):
                    time = heading
            elif time is None:
                return None
            else:
                groups.setdefault(time, []).append(heading)
        return groups if len(groups) > 1 else None

    def _fits_time_format(self, heading: str) -> bool:
        if not (time_format := self._hints.time_format):
            return False
        return self._mostly(heading, lambda cell: fits_format(cell, time_format))

    def _times_repeat(self) -> bool:
        times = list(zip(*(self._sheet.sample[each] for each in self._time), strict=True))
        return len(set(times)) < 0.9 * len(times)

    # The machine

    def _sensor(self) -> list[str]:
        """The columns that name single sensors, where one machine may have several."""
        if given := self._hints.headings.get("machine"):
            return self._joined("machine", given)
        if not (machine := self._machine()):
            return []
        if _known([machine], _SENSOR, _NAME_SUFFIXES):
            return [machine]
        others = [each for each in self.labels() if self._splits(each, machine)]
        others = [each for each in others if not _known([each], f"{_QUANTITY} arm")]
        others = [each for each in others if not self._is_state(each)]
        finer = [each for each in others if self._determines(each, machine)]
        if len({self._grouping(each) for each in finer}) == 1:
            return [self._take(finer[0])]
        others += [each for each in self._ids() if self._splits(each, machine)]
        if part := _known(others, _PART_OF_DEVICE, _NAME_SUFFIXES):
            return [machine, self._take(part)]
        return [machine]

    def _machine(self) -> str | None:
        """None for a wide table."""
        found = self._named("machine") or _known(self._unclaimed(), "machine")
        if found and not (found in self._free and self._is_sensor(found)):
            return self._take(found)
        numbers, labels, ids = self._numbers(), self.labels(), self._ids()
        if len(self._sheet.sample[self._sheet.headings[0]]) >= _ROWS_TO_REPEAT:
            labels = [n for n in labels if self._distinct_cells(n) < len(self._filled[n])]
        known = _known([*labels, *ids], _MACHINE, _NAME_SUFFIXES)
        has_names = known and (len(numbers) <= 3 or self._distinct_cells(known) > 2)
        if known and has_names and not self._is_sensor(known):
            return self._take(known)
        has_one_value = len(numbers) < 3 or self._hints.headings.get("value")
        if not (has_one_value and not self._among_files) and not self._times_repeat():
            labels = [] if self._for_trace else self._labels_of_sensors(labels, numbers)
            if not labels:
                return self._single_machine(numbers) if has_one_value else None
        # No heading tells, so it is the column whose names group the rows most finely.
        candidates = [each for each in labels if not _known([each], _QUANTITY)] or labels
        has_values_beside_ids = len(ids) < len(numbers) or self._times_repeat()
        if not candidates and len(numbers) > 1 and has_values_beside_ids:
            candidates = ids
        finest = max(candidates, key=self._distinct_cells, default="")
        is_finest = all(self._determines(finest, each) for each in candidates)
        if finest and is_finest and self._repeats(finest):
            candidates = [finest]
        if len({self._grouping(each) for each in candidates}) > 1:
            problem = f"any of {self._sheet.quoted(candidates)} could name the machines"
            raise self._ask(problem, "machine", candidates[0])
        return self._take(candidates[0]) if candidates else self._single_machine(numbers)

    def _single_machine(self, numbers: list[str]) -> str | None:
        """A long table of a single machine has one name throughout, and one column of numbers."""
        single = _known(self._free, _MACHINE, ("", "id"))
        if single and not self._for_trace and self._mostly(single, is_number):
            single = single if self._distinct_cells(single) == 1 and len(numbers) > 1 else None
        has_value = self._among_files and (
            self._hints.headings.get("value") or _known(numbers, "value")
        )
        return self._take(single) if single and (len(numbers) == 1 or has_value) else None

    def _is_sensor(self, heading: str) -> bool:
        """Whether a column with a heading such as "feed" holds readings, and not names."""
        others = [each for each in self._numbers() if each != heading][:20]
        if self._for_trace or len(others) < 2 or self._times_repeat():
            return False
        is_dead = self._mostly(
            heading, lambda cell: bool(re.fullmatch(r"-\d.*|0([.,]0+)?", cell)), 0.9
        )
        if is_dead or self._has_fractions(heading):
            return True
        sample = pd.DataFrame({each: self._sheet.sample[each] for each in [heading, *others]})
        likeness = sample.apply(pd.to_numeric, errors="coerce").corr().iloc[0, 1:]
        return bool((likeness > 0.8).sum() >= 2)

    def _labels_of_sensors(self, labels: list[str], numbers: list[str]) -> list[str]:
        """The labels that name sensors, in a table that could be wide by its other columns.

        Such names come in blocks, each of which starts the time anew. Or they take turns, and the
        table has too few columns of one quantity to be wide.
        """
        could_be_wide = max(Counter(map(quantity_of, numbers)).values(), default=0) >= MIN_SENSORS
        found = []
        for label in (each for each in labels if self._repeats(each) and not self._is_state(each)):
            names = np.array(self._sheet.sample[label], dtype=object)
            changes = names[1:] != names[:-1]
            if changes.sum() < 2 * self._distinct_cells(label):
                if self._time_turns_back(changes):
                    found.append(label)
            elif changes.mean() > 0.3 and not could_be_wide:
                found.append(label)
        return found

    def _is_state(self, label: str) -> bool:
        """Whether its words are readings in one station's file, as a wind's NNW is.

        The names of the station's sensors would share times, take turns, or come in blocks.
        """
        station = _known(self._sheet.headings, _MACHINE, _NAME_SUFFIXES)
        if not (self._among_files and station) or self._distinct_cells(station) > 1:
            return False
        if self._times_repeat() or _known([label], _PART_OF_DEVICE, _NAME_SUFFIXES):
            return False
        words = self._sheet.sample[label]
        changes = [a != b for a, b in pairwise(words[: len(words) // 3 + 2])]  # adjacent rows
        return bool(0 < np.mean(changes) < 0.9)

    def _time_turns_back(self, changes: Flags) -> bool:
        """Whether it runs against the file's direction at most of these steps of the sample."""
        cells = [pd.Series(self._sheet.sample[each]) for each in self._time]
        rules = TimeRules(self._date_order, self._hints.time_format, for_trace=False)
        column, mark = join_times(cells, rules.time_format), self._sheet.decimal_mark
        try:
            times = to_times(column, self._time[0], mark, rules)
        except DateOrderError:
            times = to_times(column, self._time[0], mark, rules._replace(order="day-first"))
        directions = np.sign(np.diff(times.ns.astype(float)))
        return bool(np.mean(directions[changes] * directions.sum() < 0) >= 0.5)

    def _ids(self) -> list[str]:
        """The columns of whole numbers that could be names."""
        return [n for n in self._numbers() if self._repeats(n) and self._mostly(n, str.isdigit)]

    def _no_machine(self) -> InputError:
        return self._ask(f"no column names the machines among {self._sheet.quoted()}", "machine")

    # The values

    def _values(self) -> list[str]:
        """The columns that could hold a long table's values."""
        return [named] if (named := self._named("value")) else self._likely_values()

    def _reading(self, machine: Sequence[str]) -> str:
        """The column of a long log's readings. The other columns of numbers are noted."""
        every = [each for each in self._free if self._filled[each] and self._holds_numbers(each)]
        is_telemetry = {"reward", "value", "true_value"} <= {*every}  # an export, with units
        values = ["value"] if is_telemetry else self._likely_values() or every
        values = [each for each in values if self._filled[each]] or values
        values = [each for each in values if not self._identifies(each, machine)] or values
        values = [each for each in values if quantity_of(each) not in DEVICE_HEALTH] or values
        if not values:
            raise self._ask(f"no column of numbers among {self._sheet.quoted()}", "value")
        if len(values) > 1:
            problem = f"any of {self._sheet.quoted(values)} could hold the readings"
            raise self._ask(problem, "value", likeliest(values))
        if others := [each for each in every if each != values[0]]:
            self._sheet.note(f'The readings are those under "{values[0]}", not {listing(others)}.')
        return self._take(values[0])

    def _identifies(self, heading: str, machine: Sequence[str]) -> bool:
        """Whether it holds whole numbers that label a sensor, such as its channel."""
        if not self._mostly(heading, str.isdigit, share=0.9) or quantity_of(heading):
            return False
        return is_identifier(heading) or self._determines(machine[-1], heading)

    def _holds_units(self, heading: str) -> bool:
        """Whether it gives each row's unit, and is no way to tell quantities apart."""
        units = [*map(usual_spelling, {*self._filled[heading]})]
        are_related = all(conversion(unit, units[0]) for unit in units)
        return _key(heading) == "unitofmeasurement" or (_key(heading) == "unit" and are_related)

    def _temperature_units(self) -> str | None:
        """Takes the column that says whether each row is in °C or in °F, as an iButton's does."""
        heading = _known(self._unclaimed(), "unit units uom unitofmeasurement")
        return self._take(heading) if heading and self._mostly(heading, is_temperature) else None

    def _wide_sensors(self) -> list[str]:
        """Every free column of numbers, except those that a known program adds to its exports."""
        headings = {*self._sheet.headings}
        own = {each for marks, more in _EXPORTS if marks <= headings for each in marks | more}
        numbers = list(filter(self._holds_numbers, self._unclaimed()))
        for switch in (each for each in numbers if self._mostly(each, _is_switch)):
            self._sheet.captions[switch] = "on or off"
        if added := [each for each in numbers if each in own and self._filled[each]]:
            self._sheet.note(f"Left out, since they count or label the rows: {listing(added)}.")
        return [each for each in numbers if each not in own]

    def _likely_values(self) -> list[str]:
        with_a_number = (each for each in self._free if self._mostly(each, is_number, share=0))
        return [known] if (known := _known(with_a_number, _VALUE)) else self._numbers()

    def _numbers(self) -> list[str]:
        """The free columns that seem to hold readings."""
        return [
            each
            for each in self._unclaimed()
            if self._holds_numbers(each)
            and not (self._keeps_books(each) or self._is_row_number(each))
            and not self._mostly(each, is_unix_time)
        ]

    def _holds_numbers(self, heading: str) -> bool:
        """A column that is empty in the sample may just be sparse."""
        return self._mostly(heading, is_number, share=0.1) or not self._filled[heading]

    def _keeps_books(self, heading: str) -> bool:
        if self._for_trace or quantity_of(heading) == "position":
            return _is_bookkeeping(heading)
        return _is_bookkeeping(heading) and not self._has_fractions(heading)

    def _has_fractions(self, heading: str) -> bool:
        return self._mostly(heading, lambda cell: bool(re.match(r"-?\d+[.,]0*[1-9]", cell)), 0.3)

    def _is_row_number(self, heading: str) -> bool:
        first = self._sheet.sample[heading][:12]
        if len(first) < 4 or not all(cell.isdecimal() and len(cell) < 18 for cell in first):
            return False
        counts_up = all(int(b) == int(a) + 1 for a, b in pairwise(first))
        return counts_up and self._distinct_cells(heading) == len(self._filled[heading])

    # Headings that the user gave

    def _named(self, role: str, heading: str | None = None) -> str | None:
        """Takes the column with this heading, or else the one that the user gave for the role."""
        if (heading := heading or self._hints.headings.get(role)) is None:
            return None
        if found := self._find(heading):
            return self._take(found)
        problem = f'no column "{heading:.100}" among {self._sheet.quoted()}'
        fix = self._hints.option(role, nearest(heading, self._sheet.headings) or "HEADING")
        raise self._sheet.no_log(f"{problem}; give {fix}")

    def _joined(self, role: str, given: str) -> list[str]:
        """Takes the columns of a name such as `Date+Time`."""
        parts = [given] if self._find(given) else given.split("+")
        return [cast(str, self._named(role, part or given)) for part in parts]

    def _find(self, heading: str) -> str | None:
        """The free column with this heading, or else with it in another case."""
        alike = [each for each in self._free if each.lower() == heading.strip().lower()]
        return heading if heading in alike else next(iter(alike), None)

    def _take(self, heading: str) -> str:
        self._free = [each for each in self._free if each != heading]
        return heading

    def _unclaimed(self) -> list[str]:
        """The free columns, less those that the user gave for a role still to be chosen."""
        claimed = {each.lower() for each in self._hints.headings.values() if each}
        return [each for each in self._free if each.lower() not in claimed]

    def _ask(self, problem: str, role: str, example: str = "HEADING") -> InputError:
        return self._sheet.error(f"{problem}; give {self._hints.option(role, example)}")

    # What the sample shows

    def _mostly(self, heading: str, test: Callable[[str], bool], share: float = 0.5) -> bool:
        cells = self._filled[heading]
        some = cells[:: len(cells) // 20 + 1]
        needed = int(share * len(some)) + 1
        for left, cell in zip(range(len(some), 0, -1), some, strict=True):
            if not 0 < needed <= left:  # the rest cannot change the answer
                break
            needed -= test(cell)
        return needed <= 0

    def _distinct_cells(self, heading: str) -> int:
        return len(set(self._filled[heading]))

    def _distinct_pairs(self, heading: str, other: str) -> int:
        return len({*zip(self._sheet.sample[heading], self._sheet.sample[other], strict=True)})

    def _repeats(self, heading: str) -> bool:
        """Whether it has several names, which on average come twice or more."""
        return 1 < self._distinct_cells(heading) <= len(self._filled[heading]) / 2

    def _splits(self, heading: str, other: str, ignore: int = 0) -> bool:
        """Whether it divides the other's groups of rows further, into over `ignore` more."""
        extra_groups = self._distinct_pairs(heading, other) - self._distinct_cells(other)
        return self._repeats(heading) and extra_groups > ignore

    def _determines(self, heading: str, other: str) -> bool:
        """Whether each of its names goes with one of the other's, as a room does with a floor."""
        return self._distinct_pairs(heading, other) == len({*self._sheet.sample[heading]})

    def _grouping(self, heading: str) -> tuple[int, ...]:
        """Equal for two columns that group the rows alike, such as an id and a name."""
        return tuple(pd.factorize(np.array(self._sheet.sample[heading], dtype=object))[0])


def _known(headings: Iterable[str], words: str, suffixes: Iterable[str] = ("",)) -> str | None:
    """The heading that is the earliest of these words, with one of the suffixes."""
    by_key = {_key(heading): heading for heading in reversed(list(headings))}
    keys = (word + suffix for word in words.split() for suffix in suffixes)
    return next((by_key[key] for key in keys if key in by_key), None)


def _is_switch(cell: str) -> bool:
    return cell.isalpha() and is_number(cell)


def _is_bookkeeping(heading: str) -> bool:
    return _key(heading) in ("", *_BOOKKEEPING.split())


@lru_cache(4_096)
def _key(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.lower())
