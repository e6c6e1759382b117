"""Turns what was found by step into each sensor's status, in the log's own times and units."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

import numpy as np

from banditfleet.sensors.judging.dating import Grade
from banditfleet.sensors.judging.episodes import Span
from banditfleet.sensors.judging.figures import uptime_and_gaps
from banditfleet.sensors.judging.findings import Findings
from banditfleet.sensors.judging.frozen import ranges_over
from banditfleet.sensors.judging.kinds import Fault, Kind, fault_of
from banditfleet.sensors.judging.middle import SAMPLE, known, line_through, quantile
from banditfleet.sensors.judging.scale import BRIEF, LASTING
from banditfleet.sensors.judging.units import Clock, rounded
from banditfleet.sensors.reading.cells import DAY
from banditfleet.sensors.reading.log import SensorLog
from banditfleet.sensors.reading.quantities import MIN_SENSORS
from banditfleet.sensors.reading.series import correlation

Status = Literal["faulty", "silent", "suspect", "undecided", "recovered", "ok"]

_RECENT = 64  # a sensor is present if it has read within this many steps, and a day's worth
_OWN_WAY = "never read like the others and goes its own way, so it may measure something else"


@dataclass(frozen=True)
class Episode:
    """A time in which a sensor was wrong. `end` is None while it lasts."""

    start: datetime
    end: datetime | None
    grade: Grade
    kind: Kind
    rule: Literal["outvoted", "frozen"]
    offset: float | None  # how far it usually read above the others' median
    text: str  # what follows the sensor's name in a sentence


@dataclass(frozen=True)
class Gap:
    """A long time in which a sensor did not read while others did."""

    start: datetime
    end: datetime


@dataclass(frozen=True)
class Sensor:
    status: Status
    episodes: list[Episode]
    offset: float | None  # its mean distance above the median
    gain: float | None  # how much it moves when the median moves by 1
    scatter: float | None  # the standard deviation of what those two leave unexplained
    uptime: float
    gaps: list[Gap]
    readings: int
    compared: int  # steps in which it and another sensor read
    strays: int  # steps outside its episodes in which it was far off
    last_reading: datetime
    remark: str  # why it has its status, where no episode says so


class Assessment:
    """All that was found in a log. A sensor is known by its place in the log."""

    def __init__(self, log: SensorLog, found: Findings) -> None:
        self.log, self.found, self._table = log, found, found.table
        self.start = log.moment(min(times[0] for times in log.times))
        self.end = log.moment(max(times[-1] for times in log.times))
        self.step = timedelta(microseconds=found.table.grid.step / 1000)
        self.clock = Clock(self.start, self.end, found.table.grid.step)

        self.steps = len(found.table.places)  # so an outage of the whole log takes none
        self._recent = min(_RECENT, self.steps // 4 + 1, DAY // found.table.grid.step + 1)
        with_others = found.present >= 2, found.present >= MIN_SENSORS
        self._compared = [  # by sensor: its steps beside at least one other, and beside two
            [int(np.count_nonzero(has_value & each)) for each in with_others]
            for has_value in ~np.isnan(found.table.values)
        ]
        self._faults: dict[tuple[int, int, int], Fault] = {}
        median = known(found.median)
        self._range = median.min(initial=np.inf), median.max(initial=-np.inf)
        sensors = range(len(log.machines))
        self.other_quantity = {each for each in sensors if self._measures_something_else(each)}
        self.spans = [[] if each in self.other_quantity else self._spans(each) for each in sensors]
        self._grades = [self._grade(each) for each in sensors]
        self._silent = {each for each in sensors if self._is_silent(each)}
        self._why_all_undecided = self._why_nobody_can_be_judged()
        self.sensors = {name: self._sensor(each) for each, name in enumerate(log.machines)}

    @property
    def silent(self) -> set[str]:
        """Some of them have the status `faulty`, which comes first."""
        return {self.log.machines[sensor] for sensor in self._silent}

    def _sensor(self, sensor: int) -> Sensor:
        times = self.log.times[sensor]
        has_value = ~np.isnan(self._table.values[sensor])
        status, remark = self._status(sensor)
        uptime, gaps = uptime_and_gaps(has_value, times, self._table.grid.step)
        return Sensor(
            status=status,
            episodes=[self._episode(sensor, span) for span in self.spans[sensor]],
            **self.found.fits[sensor]._asdict(),
            uptime=uptime,
            gaps=[self._gap(sensor, start, stop) for start, stop in gaps.tolist()],
            readings=len(times),
            compared=self._compared[sensor][0],
            strays=int(np.count_nonzero(self.found.strays(sensor))),
            last_reading=self.log.moment(times[-1]),
            remark=remark,
        )

    # The status

    def _status(self, sensor: int) -> tuple[Status, str]:
        """The status, and a remark on it."""
        grade, spans = self._grades[sensor], self.spans[sensor]
        if sensor in self._silent:
            last = self.clock(self.log.moment(self.log.times[sensor][-1]))
            return grade if grade == "faulty" else "silent", f"has had no reading since {last}"
        if sensor in self.other_quantity:
            return "undecided", _OWN_WAY
        if grade == "faulty" or (grade and not self._why_all_undecided):
            lasts = any(span.lasts and span.grade == grade for span in spans)
            return grade, "" if lasts else "keeps failing"
        if self.has_too_few(sensor):
            return "undecided", "has too few readings at the same time as the others"
        if self._why_all_undecided:
            return "undecided", self._why_all_undecided
        return "recovered" if spans else "ok", ""

    def has_too_few(self, sensor: int) -> bool:
        """Two sensors can show that they agree, but only three can show who is right."""
        beside_one, beside_two = self._compared[sensor]
        return beside_one < LASTING or beside_two < BRIEF

    def _grade(self, sensor: int) -> Grade | None:
        """The worst grade that still holds for the sensor."""
        grades = {span.grade for span in self.spans[sensor] if span.lasts}
        if self.spans[sensor] and sensor in self.found.keep_failing:
            grades.add(self.found.keep_failing[sensor])
        return "faulty" if "faulty" in grades else "suspect" if grades else None

    def _is_silent(self, sensor: int) -> bool:
        fresh = self._table.fresh[sensor]
        if fresh[-self._recent :].any() or not fresh.any():
            return False
        steps = np.flatnonzero(fresh)
        waits = np.diff(steps) if len(steps) > 1 else np.zeros(1)
        waited = len(fresh) - steps[-1]
        if waited <= BRIEF * np.median(waits):
            return False
        if np.isnan(self._table.values[sensor, -1]) and sensor not in self._table.cut_off:
            return True
        # It reports only on change, so it is missed only if there was a change to report.
        moved = ranges_over(self.found.median[steps[-1] :], self.found.scale.least_movement())
        return moved and self._grades[sensor] != "faulty" and bool(waited > waits.max())

    def _why_nobody_can_be_judged(self) -> str:
        present = {*range(len(self.spans))} - self._silent - self.other_quantity
        sound = sum(self._grades[sensor] != "faulty" for sensor in present)
        # Two that agree will do, unless they are outnumbered.
        if sound < MIN_SENSORS and not (sound == 2 and len(present) <= 4):
            return "has too few sound peers left"
        if any(span.lasts for span in self.found.splits):
            return "disagrees with half of the sound sensors, and no majority says who is right"
        if np.count_nonzero(self.found.wild_places > self._table.places[-1]) > BRIEF:
            return "has ended on wild readings, as all have"
        for span in self.found.stalls:
            if span.lasts:
                return f"has not changed since {self.clock(self.moment(span.start))}, nor has any"
        return ""

    def never_agreed(self, sensor: int) -> bool:
        """Whether it was faulty from its first readings on, and in most of them."""
        found = self.found
        starts = [s.start for s in found.spans[sensor] if s.lasts and s.grade == "faulty"]
        if not starts or self._table.fresh[sensor, : starts[0]].sum() >= BRIEF:
            return False
        return quantile(np.abs(found.offsets(sensor)), 0.25) > found.least_limit / 2

    def _measures_something_else(self, sensor: int) -> bool:
        """It never came near the others, and varies smoothly in its own way.

        Noise and a stuck value do not, and a sensor that is off or drifts still follows the others.
        """
        if not self.never_agreed(sensor) or self.found.scale.is_still:
            return False
        steps = np.flatnonzero(self._table.fresh[sensor] & ~np.isnan(self.found.median))
        own, others = self._table.values[sensor, steps], self.found.median[steps]
        changes = np.diff(own)
        if min(np.count_nonzero(changes > 0), np.count_nonzero(changes < 0)) < LASTING:
            return False
        if changes.std() > own.std() or (own.min() < others.max() and others.min() < own.max()):
            return False
        trend = line_through(steps.astype(float), own)(steps.astype(float))
        return max(correlation(own, others), correlation(own - trend, others)) < 0.5

    # Episodes and gaps

    def _spans(self, sensor: int) -> list[Span]:
        spans: list[Span] = []
        for span in self.found.spans[sensor]:
            fresh = self._table.fresh[sensor]
            if not fresh[span.start + 1 : span.stop].any():  # it went wrong when it last reported
                span = replace(span, start=span.start - int(fresh[span.start :: -1].argmax()))
            if spans and self._drifted_into(sensor, spans[-1], span):
                span = replace(span, start=spans.pop().start)
            spans.append(span)
        if sensor in self.found.keep_failing or self.found.scale.tolerance:
            return spans
        return [replace(s, grade="suspect") if self._may_be_real(sensor, s) else s for s in spans]

    def _may_be_real(self, sensor: int, span: Span) -> bool:
        """Whether it was brief and within the quantity's range, as smoke or sun at one place is."""
        readings = known(self._table.values[sensor, span.steps][self.found.active[span.steps]])
        if span.lasts or not 0 < len(readings) < LASTING:
            return False
        low, high = self._range
        is_in_range = low <= quantile(readings) <= high
        return is_in_range and self._fault(sensor, span).kind not in ("stuck", "dropouts")

    def _drifted_into(self, sensor: int, earlier: Span, span: Span) -> bool:
        """Whether a suspect stretch was only the start of a drift into a faulty one."""
        return (
            (earlier.grade, span.grade) == ("suspect", "faulty")
            and earlier.start < span.start < earlier.stop + LASTING
            and "drift" in (self._fault(sensor, each).kind for each in (earlier, span))
        )

    def _fault(self, sensor: int, span: Span) -> Fault:
        if (key := (sensor, span.start, span.stop)) not in self._faults:
            self._faults[key] = fault_of(self.found, sensor, span)
        return self._faults[key]

    def _episode(self, sensor: int, span: Span) -> Episode:
        start = self.moment(span.start, sensor)
        end = None
        if not span.lasts:  # it ended with the sensor's next reading
            missed = int(np.isnan(self._table.values[sensor, span.stop :][:SAMPLE]).argmin())
            end = self.moment(span.stop + missed, sensor)
        steps = span.start + np.flatnonzero(self.found.active[span.start : span.stop])
        offsets = known(self.found.offsets_together(sensor, steps))
        fault = self._fault(sensor, span)
        return Episode(
            start=start,
            end=end,
            grade=span.grade,
            kind=fault.kind,
            rule="frozen" if span.frozen else "outvoted",
            offset=rounded(quantile(offsets)) if len(offsets) else None,
            text=fault.sentence(self.clock(start), self.clock(end) if end else None),
        )

    def _gap(self, sensor: int, start: int, stop: int) -> Gap:
        """From the first step that it missed to its next reading, or to the end of the log."""
        is_over = stop < len(self._table.places)
        return Gap(self.moment(start), self.moment(stop, sensor) if is_over else self.end)

    def steps_since(self, moment: datetime) -> int:
        """How many of the log's steps come after the one of this time, which has a zone."""
        place = self._table.grid.places(np.array(round(moment.timestamp() * 1e6) * 1_000))
        return self.steps - int(np.searchsorted(self._table.places, place, "right"))

    def moment(self, step: int, sensor: int | None = None) -> datetime:
        """The time of the sensor's first reading in that step, or else of another's."""
        table = self._table
        if sensor is None or not table.fresh[sensor, step]:
            sensor = int(table.fresh[:, step].argmax())
        times = self.log.times[sensor]
        return self.log.moment(times[np.searchsorted(times, table.grid.begins(table.places[step]))])
