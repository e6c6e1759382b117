"""Turns the detector's episodes into each sensor's status, in the log's own times and units."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

import numpy as np
import pandas as pd

from banditfleet.display.text import counted, named
from banditfleet.sensors.judging.detector import RECENT, Detector, EpisodeSteps, Rule, is_quorum
from banditfleet.sensors.judging.survey import LASTING, base_margin_of, ranges_over, survey
from banditfleet.sensors.reading.log import SensorLog
from banditfleet.sensors.reading.steps import Steps
from banditfleet_core.arrays import Floats

Status = Literal["faulty", "silent", "undecided", "recovered", "ok"]

_MISSED_READINGS = 8  # a slow sensor is silent only once it has missed this many
_CHANCE_READINGS = 8  # a sensor may agree with the others for this many by chance
_MOSTLY = 0.8  # the share of offsets on one side that makes a sensor read high or low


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


class Assessment:
    """All that was found in a log, including what the page needs for its charts.

    A *row* is a step in which some sensor read, and a *column* is a sensor's place in the log.
    """

    def __init__(self, log: SensorLog, steps: Steps, tolerance: float | None) -> None:
        self.log, self.steps = log, steps
        self.start = log.moment(min(times[0] for times in log.times))
        self.end = log.moment(max(times[-1] for times in log.times))
        self.clock = Clock(self.start, self.end, steps.step)
        # An outage of the whole log says nothing about any sensor, so it takes no time here.
        rows = np.flatnonzero(~np.isnan(steps.values).all(axis=1))
        kept = slice(None) if len(rows) == len(steps.values) else rows
        self.values, self._fresh = steps.values[kept], steps.fresh[kept]
        self.times = steps.start + steps.step * rows
        self.survey = survey(self.values, self._fresh, tolerance)
        self.detector = Detector(self.values, self.survey)
        # If most sensors fail in turn, the median of all spans far more than the quantity does,
        # and the tolerance is too wide. Then a second pass takes the span from the sound ones.
        sound_median = self.detector.median[self.detector.has_quorum]
        inflated = (
            2 * len(sound_median) > len(rows)
            and 2 * base_margin_of(sound_median) < self.survey.base_margin
        )
        if inflated and tolerance is None:
            self.survey = survey(self.values, self._fresh, None, sound_median)
            self.detector = Detector(self.values, self.survey)
        columns = range(len(log.machines))
        self._other_quantity = np.array(
            [self._measures_something_else(column) for column in columns]
        )
        for column in np.flatnonzero(self._other_quantity).tolist():
            self.detector.clear(column)
        self._date_from_last_reports()
        self._silent = np.array([self._is_silent(column) for column in columns])
        self._why_all_undecided = self._why_nobody_can_be_judged()

        self.sensors = {name: self._sensor(column) for column, name in enumerate(log.machines)}
        self.tolerance = float(f"{self.survey.tolerance:.12g}")
        self.step = timedelta(microseconds=steps.step / 1000)
        self.notes = [*log.notes, *self._notes()]

    def _sensor(self, column: int) -> Sensor:
        times, episodes = self.log.times[column], self.detector.episodes[column]
        last = self.log.moment(times[-1])
        status: Status = "recovered" if episodes else "ok"
        remark = ""
        if self._silent[column]:
            status = "silent"
            remark = f"has had no reading since {self.clock(last)}"
        elif self._other_quantity[column]:
            status = "undecided"
            remark = (
                "never read like the others and goes its own way, so it may measure something else"
            )
        elif self.detector.faulty[column]:
            pass  # it is faulty, however little can be said of the others
        elif self.detector.compared[column] < LASTING:
            status, remark = "undecided", "has too few readings at the same time as the others"
        elif self._why_all_undecided:
            status, remark = "undecided", self._why_all_undecided
        beyond = self.detector.beyond[:, column].copy()
        for episode in episodes:
            beyond[episode.start : episode.end] = False
        return Sensor(
            status="faulty" if self.detector.faulty[column] else status,
            episodes=[self._episode(column, episode) for episode in episodes],
            readings=len(times),
            strays=int(np.count_nonzero(beyond & self._fresh[:, column])),
            last_reading=last,
            remark=remark,
        )

    def _notes(self) -> list[str]:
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
        split = self.detector.split.mean() > 0.5
        if split or (not found.tolerance_given and found.spread > found.tolerance):
            notes.append(
                "The sensors disagree throughout. If they measure different things, pick some "
                "with --only. If not, say how far they may differ with --tolerance."
            )
        return notes

    def _never_agreed(self, column: int) -> bool:
        if not self.detector.faulty[column]:
            return False
        return bool(
            self._fresh[: self.detector.episodes[column][-1].start, column].sum() < _CHANCE_READINGS
        )

    def _measures_something_else(self, column: int) -> bool:
        """It never agreed, and varies smoothly in its own way, unlike noise or a stuck value."""
        if not self._never_agreed(column):
            return False
        rows = np.flatnonzero(self._fresh[:, column] & ~np.isnan(self.detector.median))
        own, others = self.values[rows, column], self.detector.median[rows]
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
        if len(self.times) - last <= _MISSED_READINGS * np.median(gaps):
            return False
        if np.isnan(self.values[-1, column]):
            return True
        # It reports only on change, so it is missed only if there was a change to report.
        moved = ranges_over(self.detector.median[last:], 2 * self.survey.tolerance)
        return (
            moved and not self.detector.faulty[column] and bool(len(self.times) - last > gaps.max())
        )

    def _why_nobody_can_be_judged(self) -> str:
        present = ~self._silent & ~self._other_quantity
        if not is_quorum((present & ~self.detector.faulty).sum(), present.sum()):
            return "has too few sound peers left"
        # Is there a last part of the log in which split steps clearly outnumber the others?
        splits = self.detector.split[~np.isnan(self.detector.median)][::-1]
        lead = np.cumsum(2 * splits - 1)
        if lead.max(initial=0) >= LASTING:
            return "disagrees with half of the sound sensors, and no majority says who is right"
        return ""

    def _is_held(self, column: int, episode: EpisodeSteps) -> bool:
        """Whether the sensor reports only on change, and reported none in this episode."""
        return not self._fresh[episode.start : episode.end, column][1:].any()

    def _date_from_last_reports(self) -> None:
        """A sensor whose value was held throughout an episode went wrong when it last reported."""
        for column, episodes in enumerate(self.detector.episodes):
            for episode in episodes:
                if self._is_held(column, episode):
                    episode.start -= int(self._fresh[episode.start :: -1, column].argmax())

    def _episode(self, column: int, episode: EpisodeSteps) -> Episode:
        rows = slice(episode.start, episode.end)
        readings = self.values[rows, column]
        offsets: Floats = readings - self.detector.median[rows]
        readings, offsets = readings[~np.isnan(readings)], offsets[~np.isnan(offsets)]
        start = self._moment(column, episode.start)
        held = self._is_held(column, episode)
        end = None if episode.end is None else self._moment(column, episode.end)
        offset = float(f"{np.median(offsets):.6g}") if len(offsets) else None
        until = self.clock(end) if end else None
        text = _describe(readings, offsets, held, self.clock(start), until)
        return Episode(start, end, episode.rule, offset, text)

    def _moment(self, column: int, row: int) -> datetime:
        """The time of the sensor's own reading in that row, if it has one."""
        times, begins = self.log.times[column], int(self.times[row])
        if not self._fresh[row, column]:
            return self.log.moment(begins)
        near = times[max(np.searchsorted(times, begins) - 1, 0) :][:2]
        return self.log.moment(near[np.abs(near - begins - self.steps.step // 2).argmin()])


class Clock:
    """Formats times, with the year and the seconds only if this log needs them."""

    def __init__(self, start: datetime, end: datetime, step_ns: int) -> None:
        self._year = start.year != end.year
        self._time = "" if step_ns >= 86_400e9 else " %H:%M" if step_ns >= 60e9 else " %H:%M:%S"

    def __call__(self, moment: datetime, *, year: bool = False) -> str:
        return f"{moment.day} {moment:%b{' %Y' * (year or self._year)}{self._time}}"


def size(number: float) -> str:
    """The number without its sign: to three digits, or whole from 100 on."""
    return f"{abs(number):,.0f}" if abs(number) >= 100 else f"{abs(number):.3g}"


def _describe(readings: Floats, offsets: Floats, held: bool, start: str, end: str | None) -> str:
    """What a sensor did, from its readings in an episode and their offsets from the median."""
    when = f"from {start} to {end}" if end else f"since {start}"
    usual = np.sort(readings)[len(readings) // 2]
    if held:
        return f"{'reported' if end else 'has reported'} no change from {usual:z.10g} {when}"
    still = readings == usual
    # A steady offset from a steady quantity does not move either, but that is not being stuck.
    if not len(offsets) or (still.mean() >= 2 / 3 and np.ptp(offsets) > 0):
        stuck = f"{'' if still.mean() >= 0.95 else 'mostly '}stuck at {usual:z.10g}"
        if still.argmax() < LASTING or not len(offsets):
            return f"{'was' if end else 'has been'} {stuck} {when}"
        when += f", and got stuck at {usual:z.10g}"
    read, offset = "read" if end else "has read", float(np.median(offsets))
    if np.mean(offsets * offset > 0) < _MOSTLY:
        return f"{read} about {size(np.median(np.abs(offsets)))} off the others, both ways, {when}"
    side = "above" if offset > 0 else "below"
    parts = np.array_split(offsets * np.sign(offset), min(4, len(offsets)))
    trend = np.array([np.median(part) for part in parts])
    if (np.diff(trend) > trend[-1] / 20).all() and trend[-1] > 1.5 * trend[0] > 0:
        reached = size(np.median(parts[-1][-len(parts[-1]) // 8 :]))
        return f"{'drifted' if end else 'has drifted'} to {reached} {side} the others {when}"
    return f"{read} {size(offset)} {side} the others {when}"
