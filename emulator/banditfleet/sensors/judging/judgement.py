"""`judge`, and its answer in the log's own times and units."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from banditfleet.display.text import counted, named
from banditfleet.sensors.judging import wording
from banditfleet.sensors.judging.detector import RECENT, Jury, Rule, Stretch, is_quorum
from banditfleet.sensors.judging.survey import LASTING, Survey, ranges_over, slack_of, survey
from banditfleet.sensors.reading.log import MIN_SENSORS, SensorLog, read_log
from banditfleet.sensors.reading.steps import Steps, on_steps, without_repeats
from banditfleet_core.arrays import Floats
from banditfleet_core.errors import InputError

Status = Literal["faulty", "silent", "undecided", "recovered", "ok"]

_MISSED = 8  # a slow sensor is silent only once it has missed so many readings
_BRIEF = 8  # readings, in which a sensor may agree by chance
_FOREIGN = "never read like the others and goes its own way, so it may measure something else"


@dataclass(frozen=True)
class Episode:
    """A time in which a sensor was wrong. `end` is None while it lasts."""

    start: datetime
    end: datetime | None
    rule: Rule
    offset: float | None  # how far it usually read above the others' median
    text: str  # what follows the sensor's name in a sentence


@dataclass(frozen=True)
class Sensor:
    status: Status
    episodes: list[Episode]
    readings: int
    strays: int  # steps outside its episodes in which it was beyond the margin
    last_reading: datetime
    remark: str  # why it is silent or undecided


@dataclass(frozen=True, repr=False)
class Judgement:
    """What `judge` found. Printing it gives the command's output."""

    name: str
    machines: dict[str, Sensor]
    tolerance: float
    step: timedelta
    start: datetime
    end: datetime
    columns: dict[str, str]
    notes: list[str]
    hearing: "Hearing" = field(compare=False)

    @property
    def faulty(self) -> list[str]:
        """The sensors that are faulty at the end of the log."""
        return [name for name, sensor in self.machines.items() if sensor.status == "faulty"]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        found = {key: value for key, value in vars(self).items() if key not in ("step", "hearing")}
        found = {"step_s": self.step.total_seconds(), **found}
        found["machines"] = found.pop("machines")
        text = json.dumps(
            found, default=lambda x: x.isoformat() if isinstance(x, datetime) else vars(x)
        )
        return dict(json.loads(text))

    def write_page(self, path: str | PathLike[str]) -> Path:
        """Write one self-contained HTML page, with the readings and the episodes."""
        from banditfleet.sensors.judging.page import write_page

        return write_page(self, Path(path))

    def __repr__(self) -> str:
        return "\n".join(line.plain for line in wording.lines(self))


def judge(
    source: str | PathLike[str] | pd.DataFrame,
    *,
    time: str | None = None,
    time_format: str | None = None,
    machine: str | None = None,
    value: str | None = None,
    only: str | Iterable[str] = (),
    step: str | float | timedelta | None = None,
    tolerance: float | None = None,
) -> Judgement:
    """Say which of several sensors that measure one thing are bad, and since when.

    `source` is a log's path, or its table. `time`, `machine` and `value` name its columns, and
    `time_format` spells out unusual times in strptime's codes. `only` keeps the sensors that match
    a glob. `step` is like "10min", or in seconds. `tolerance` is how far sound sensors may differ.
    Each is chosen from the log if it is left out.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance must be 0 or more, in the readings' unit, not {tolerance}.")
    step_ns = None if step is None else _nanoseconds(step)
    log = read_log(
        source, time=time, time_format=time_format, machine=machine, value=value, only=only
    )
    log = without_repeats(log)
    name = "the table" if isinstance(source, pd.DataFrame) else Path(source).name
    if len(log.machines) < MIN_SENSORS:
        raise InputError(
            f"{name} has readings of {counted(len(log.machines), 'sensor')}"
            f": {named(log.machines)}. Judging takes "
            "three or more that measure the same thing, since of two that disagree either could be "
            "wrong. If it has more, check --only, or name the column of sensors with --machine."
        )
    hearing = Hearing(log, on_steps(log, step_ns, min_sensors=MIN_SENSORS), tolerance)
    return Judgement(
        name=name,
        machines={id: hearing.sensor(column) for column, id in enumerate(log.machines)},
        tolerance=float(f"{hearing.survey.tolerance:.12g}"),
        step=timedelta(microseconds=hearing.steps.step / 1000),
        start=hearing.start,
        end=hearing.end,
        columns=log.columns,
        notes=[*log.notes, *hearing.notes()],
        hearing=hearing,
    )


def _nanoseconds(step: str | float | timedelta) -> int:
    try:
        bare = not isinstance(step, timedelta) and not str(step)[-1:].isalpha()
        length = int(pd.Timedelta(f"{step}s" if bare else step).as_unit("ns").value)
    except (ValueError, OverflowError):
        length = 0
    if length <= 0:
        raise InputError(
            f'--step must be a length of time, such as 30s, 10min or 1h, not "{step}".'
        )
    return length


class Hearing:
    """A log, and the jury's findings on it. A *row* is a step in which some sensor read."""

    def __init__(self, log: SensorLog, steps: Steps, tolerance: float | None) -> None:
        self.log, self.steps = log, steps
        self.start = log.moment(min(times[0] for times in log.times))
        self.end = log.moment(max(times[-1] for times in log.times))
        self.clock = wording.Clock(self.start, self.end, steps.step)
        # An outage of the whole log says nothing about any sensor, so it takes no time here.
        rows = np.flatnonzero(~np.isnan(steps.values).all(axis=1))
        kept = slice(None) if len(rows) == len(steps.values) else rows
        self.values, self._fresh = steps.values[kept], steps.fresh[kept]
        self.times = steps.start + steps.step * rows
        self.survey: Survey = survey(self.values, self._fresh, tolerance)
        self.jury = Jury(self.values, self.survey)
        # Where most sensors fail in turn, their median spans far more than the quantity does.
        course = self.jury.median[self.jury.quorate]
        inflated = 2 * len(course) > len(rows) and 2 * slack_of(course) < self.survey.slack
        if inflated and tolerance is None:
            self.survey = survey(self.values, self._fresh, None, course)
            self.jury = Jury(self.values, self.survey)
        columns = range(len(log.machines))
        self._foreign = np.array([self._is_foreign(column) for column in columns])
        for column in np.flatnonzero(self._foreign).tolist():
            self.jury.acquit(column)
        self._date_from_last_reports()
        self._silent = np.array([self._is_silent(column) for column in columns])
        self._deadlock = self._why_nobody_can_be_judged()

    def sensor(self, column: int) -> Sensor:
        times, stretches = self.log.times[column], self.jury.stretches[column]
        last = self.log.moment(times[-1])
        status: Status = "recovered" if stretches else "ok"
        remark = ""
        if self._silent[column]:
            status = "silent"
            remark = f"has had no reading since {self.clock(last)}"
        elif self._foreign[column]:
            status, remark = "undecided", _FOREIGN
        elif self.jury.faulty[column]:
            pass
        elif self.jury.compared[column] < LASTING:
            status, remark = "undecided", "has too few readings at the same time as the others"
        elif self._deadlock:
            status, remark = "undecided", self._deadlock
        beyond = self.jury.beyond[:, column].copy()
        for stretch in stretches:
            beyond[stretch.start : stretch.end] = False
        return Sensor(
            status="faulty" if self.jury.faulty[column] else status,
            episodes=[self._episode(column, stretch) for stretch in stretches],
            readings=len(times),
            strays=int(np.count_nonzero(beyond & self._fresh[:, column])),
            last_reading=last,
            remark=remark,
        )

    def notes(self) -> list[str]:
        notes, found = [], self.survey
        if len(self.times) < 2 * LASTING:
            notes.append(
                f"The log has readings in only {counted(len(self.times), 'step')}, and a fault "
                f"takes {LASTING} or more to show."
            )
        names = self.log.machines
        if never := [name for column, name in enumerate(names) if self._never_agreed(column)]:
            notes.append(
                f"{named(never, 'sensor')} never read like the others. --only can leave out a "
                "sensor that measures something else."
            )
        split = self.jury.split.mean() > 0.5
        if split or (not found.tolerance_given and found.spread > found.tolerance):
            notes.append(
                "The sensors disagree throughout. If they measure different things, pick some "
                "with --only. If not, say how far they may differ with --tolerance."
            )
        return notes

    def _never_agreed(self, column: int) -> bool:
        if not self.jury.faulty[column]:
            return False
        return bool(self._fresh[: self.jury.stretches[column][-1].start, column].sum() < _BRIEF)

    def _is_foreign(self, column: int) -> bool:
        """It never agreed, and has a smooth course of its own, unlike noise or a stuck value."""
        if not self._never_agreed(column):
            return False
        rows = np.flatnonzero(self._fresh[:, column] & ~np.isnan(self.jury.median))
        own, others = self.values[rows, column], self.jury.median[rows]
        changes = np.diff(own)
        if min(np.count_nonzero(changes > 0), np.count_nonzero(changes < 0)) < LASTING:
            return False
        if changes.std() > own.std() or others.std() < self.survey.tolerance:
            return False
        # A sensor that is off, or drifts, still rises and falls with the others.
        trend = np.polynomial.Polynomial.fit(rows, own, 1)(rows)
        return bool(np.corrcoef(pd.Series(own - trend).rank(), others)[0, 1] < 0.5)

    def _is_silent(self, column: int) -> bool:
        recent = slice(-min(RECENT, len(self.times) // 4 + 1), None)
        if self._fresh[recent, column].any():
            return False
        rows = np.flatnonzero(self._fresh[:, column])
        gaps = np.diff(rows) if len(rows) > 1 else np.zeros(1)
        last = rows[-1]
        if len(self.times) - last <= _MISSED * np.median(gaps):
            return False
        if np.isnan(self.values[-1, column]):
            return True
        # It reports only on change, so it is missed only if there was a change to report.
        moved = ranges_over(self.jury.median[last:], 2 * self.survey.tolerance)
        return moved and not self.jury.faulty[column] and bool(len(self.times) - last > gaps.max())

    def _why_nobody_can_be_judged(self) -> str:
        present = ~self._silent & ~self._foreign
        if not is_quorum((present & ~self.jury.faulty).sum(), present.sum()):
            return "has too few sound peers left"
        # Going back from the end, the most by which split steps outnumber the others.
        splits = self.jury.split[~np.isnan(self.jury.median)][::-1]
        lead = np.cumsum(2 * splits - 1)
        if lead.max(initial=0) >= LASTING:
            return "disagrees with half of the sound sensors, and no majority says who is right"
        return ""

    def _is_held(self, column: int, stretch: Stretch) -> bool:
        """It reports only on change, and reported none."""
        return not self._fresh[stretch.start : stretch.end, column][1:].any()

    def _date_from_last_reports(self) -> None:
        """A sensor whose value was held throughout an episode went wrong when it last reported."""
        for column, stretches in enumerate(self.jury.stretches):
            for stretch in stretches:
                if self._is_held(column, stretch):
                    stretch.start -= int(self._fresh[stretch.start :: -1, column].argmax())

    def _episode(self, column: int, stretch: Stretch) -> Episode:
        rows = slice(stretch.start, stretch.end)
        readings = self.values[rows, column]
        offsets: Floats = readings - self.jury.median[rows]
        readings, offsets = readings[~np.isnan(readings)], offsets[~np.isnan(offsets)]
        start = self._moment(column, stretch.start)
        held = self._is_held(column, stretch)
        end = None if stretch.end is None else self._moment(column, stretch.end)
        offset = float(f"{np.median(offsets):.6g}") if len(offsets) else None
        until = self.clock(end) if end else None
        text = wording.episode(readings, offsets, held, self.clock(start), until)
        return Episode(start, end, stretch.rule, offset, text)

    def _moment(self, column: int, row: int) -> datetime:
        """The time of the sensor's own reading in that row, if it has one."""
        times, begins = self.log.times[column], int(self.times[row])
        if not self._fresh[row, column]:
            return self.log.moment(begins)
        near = times[max(np.searchsorted(times, begins) - 1, 0) :][:2]
        return self.log.moment(near[np.abs(near - begins - self.steps.step // 2).argmin()])
