"""Takes a log's table through the stages of judging, and keeps what they found, by step."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from banditfleet.sensors.judging import shared, totals
from banditfleet.sensors.judging.angles import about_their_direction
from banditfleet.sensors.judging.comparison import Comparison
from banditfleet.sensors.judging.dating import Grade, Stretch
from banditfleet.sensors.judging.episodes import Span, keeps_failing, spans_of
from banditfleet.sensors.judging.figures import Fit, fit_of, odd_gains
from banditfleet.sensors.judging.frozen import frozen_runs
from banditfleet.sensors.judging.middle import (
    Middle,
    mean_angle,
    middle_of,
    quantile,
    sample,
    wrapped,
)
from banditfleet.sensors.judging.scale import Tolerance, active_steps, changes_in, scale_of
from banditfleet.sensors.judging.table import Table, table_of
from banditfleet.sensors.judging.windows import Scan
from banditfleet.sensors.reading.log import SensorLog
from banditfleet.sensors.reading.quantities import MIN_SENSORS
from banditfleet_core.arrays import Flags, Floats, Ints


class Findings:
    """Steps are those of `table`, and a sensor is its place in the log."""

    def __init__(
        self, log: SensorLog, step: int | None, period: float | None, tolerance: Tolerance | None
    ) -> None:
        self.table, rising = _comparable(table_of(log, step, period), period, tolerance)
        middle, changed = middle_of(self.table.values, period), changes_in(self.table)
        wild = shared.wild_steps(self.table.values, _course(middle), changed)
        self.wild_places: Ints = self.table.places[wild]  # they are taken out of the table
        readings = list(log.values)
        if wild.any():
            for sensor, places in enumerate(map(self.table.grid.places, log.times)):
                readings[sensor] = readings[sensor][~np.isin(places, self.wild_places)]
            self.table = self.table.without(wild)
            middle, changed = middle.at(~wild), changes_in(self.table)

        course = _course(middle)
        self.present: Ints = middle.voters  # the sensors that have a value, by step
        self.scale = scale_of(
            readings, self.table, course, changed, period, tolerance, rising=rising
        )
        self.active: Flags = active_steps(changed) | self.scale.is_switch  # a switch mostly rests
        self.stalls = shared.stalls(changed, course, self.scale.span, rising=rising)

        self._scanned = np.flatnonzero(self.active)  # the comparison has only these steps
        values = (self.table if self.active.all() else self.table.without(~self.active)).values
        comparison = Comparison(values, middle.at(self._scanned), self.scale)
        frozen = self._mark_frozen(comparison, course)
        scan = Scan(comparison)
        self.least_limit = scan.least_limit * self.scale.slack
        self.spans: list[list[Span]] = [[] for _ in values]
        self.keep_failing: dict[int, Grade] = {}
        self._join(comparison, [*frozen, *scan.stretches], scan.limits.brief * self.scale.slack)
        self.splits = [*map(self._in_all_steps, shared.splits(comparison, scan.limits))]

        latest = np.cumsum(self.active) - 1  # in a rest, all is as it was in the last active step
        median = comparison.middle.median[latest]
        self.median: Floats = np.where(np.isnan(median + course), course, median)
        # A lone voter is its own median, which shows nothing of it.
        self.has_peers: Flags = (comparison.middle.voters[latest] >= 2) & (self.present >= 2)
        self._stray_limits: Floats = scan.limits.brief * comparison.slack[latest]
        self.fits = self._fits()
        for sensor in [] if tolerance else odd_gains(self.fits, self.scale):
            if not self.spans[sensor]:
                first = int(self.table.fresh[sensor].argmax())
                self.spans[sensor] = [Span(first, len(course), "suspect", frozen=False, lasts=True)]

    def _mark_frozen(self, comparison: Comparison, course: Floats) -> list[Stretch]:
        frozen = []
        for run in frozen_runs(self.table, course, self.scale):
            start, stop = np.searchsorted(self._scanned, [run.start, run.stop]).tolist()
            frozen.append(Stretch(run.sensor, start, stop, "faulty", frozen=True))
            comparison.set_faulty(run.sensor, slice(start, stop))
        # Fewer hardly move the median, so they can wait for the scan's own update.
        if 10 * len({each.sensor for each in frozen}) >= comparison.sensors:
            comparison.update()
        return frozen

    def _join(self, comparison: Comparison, stretches: list[Stretch], spike: float) -> None:
        """Makes episodes of the stretches. One that lasts stays out of the median to the end."""
        for sensor, own in groupby(sorted(stretches), key=lambda each: each.sensor):
            spans = spans_of(comparison, sensor, list(own), self.least_limit)
            if grade := keeps_failing(comparison, sensor, spans, spike):
                self.keep_failing[sensor] = grade
            self.spans[sensor] = [*map(self._in_all_steps, spans)]
            for span in spans:
                if span.grade == "faulty" and span.lasts:
                    comparison.set_faulty(sensor, span.steps)
        comparison.update()

    def offsets(self, sensor: int, steps: slice | Ints = slice(None)) -> Floats:
        return wrapped(self.table.values[sensor, steps] - self.median[steps], self.scale.period)

    def offsets_together(self, sensor: int, steps: Ints) -> Floats:
        """Angles are taken about their mean, so that half a turn does not count both ways."""
        offsets, period = self.offsets(sensor, steps), self.scale.period
        mean = mean_angle(offsets, period) if period else 0.0
        return mean + wrapped(offsets - mean, period) if period else offsets

    def _fits(self) -> list[Fit]:
        """Over the steps with three sensors, less those in which the median is at its extremes."""
        usable = self.active & (self.present >= MIN_SENSORS)
        low, high = quantile(self.median[usable], 0.01), quantile(self.median[usable], 0.99)
        usable &= (low <= self.median) & (self.median <= high)
        fits = []
        for sensor, values in enumerate(self.table.values):
            steps = np.flatnonzero(usable & ~np.isnan(values))
            steps = steps[sample(len(steps))]
            fits.append(
                fit_of(self.offsets_together(sensor, steps), self.median[steps], self.scale)
            )
        return fits

    def strays(self, sensor: int) -> Flags:
        """The readings that are far off, though in no episode."""
        coarseness = 0 if self.scale.tolerance else self.scale.digits[sensor] - self.scale.digit
        far = np.abs(self.offsets(sensor)) > self._stray_limits + coarseness
        for span in *self.spans[sensor], *self.splits:
            far[span.steps] = False
        strays: Flags = far & self.table.fresh[sensor]
        return strays

    def _in_all_steps(self, span: Span) -> Span:
        steps = self._scanned
        stop = len(self.active) if span.stop == len(steps) else int(steps[span.stop])
        return replace(span, start=int(steps[min(span.start, len(steps) - 1)]), stop=stop)


def _comparable(
    table: Table, period: float | None, tolerance: Tolerance | None
) -> tuple[Table, bool]:
    """The table with angles and totals made comparable, and whether its values keep rising."""
    if period:
        return about_their_direction(table, period), False
    rising = totals.mostly_rise(table)
    # A tolerance in the readings' unit is about the readings as they stand.
    if rising and (not tolerance or tolerance.relative) and totals.began_apart(table):
        return totals.as_rises(table), False
    return table, rising


def _course(middle: Middle) -> Floats:
    return np.where(middle.voters >= 2, middle.median, np.nan)
