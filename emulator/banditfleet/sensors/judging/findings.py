"""Takes a log's table through the stages of judging, and keeps what they found, by step."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from banditfleet.sensors.judging import zeros
from banditfleet.sensors.judging.comparison import Comparison
from banditfleet.sensors.judging.dating import Grade, Stretch
from banditfleet.sensors.judging.episodes import Span, keeps_failing, spans_of
from banditfleet.sensors.judging.frozen import frozen_runs
from banditfleet.sensors.judging.gains import odd_gains
from banditfleet.sensors.judging.limits import Limits
from banditfleet.sensors.judging.middle import Middle, middle_of, quantile, runs, wrapped
from banditfleet.sensors.judging.scale import (
    BRIEF,
    LASTING,
    Tolerance,
    active_steps,
    changes_in,
    scale_of,
    wild_steps,
)
from banditfleet.sensors.judging.table import table_of
from banditfleet.sensors.judging.windows import Scan
from banditfleet.sensors.reading.log import SensorLog
from banditfleet_core.arrays import Flags, Floats, Ints


class Findings:
    """Steps are those of `table`, and a sensor is its place in the log."""

    def __init__(
        self, log: SensorLog, step: int | None, period: float | None, tolerance: Tolerance | None
    ) -> None:
        self.table = table_of(log, step, period)
        self.are_totals = not period and zeros.are_totals(self.table)
        if period:
            self.table = zeros.about_their_direction(self.table, period)
        elif self.are_totals:
            self.table = zeros.from_their_starts(self.table) or self.table

        middle, changed = middle_of(self.table.values, period), changes_in(self.table)
        wild = wild_steps(_course(middle), active_steps(changed))
        self.wild_places: Ints = self.table.places[wild]  # they are taken out of the table
        if wild.any():
            self.table = self.table.without(wild)
            middle, changed = middle.at(~wild), changes_in(self.table)
        course, self.active = _course(middle), active_steps(changed)
        self.paired: Flags = middle.voters >= 2  # the steps in which readings can be compared
        self.scale = scale_of(log, self.table, course, changed, period, tolerance)
        self.stalls = [] if self.are_totals else _stalls(changed, course, self.scale.span)

        # The scan sees only the active steps.
        steps = np.flatnonzero(self.active)
        values = (self.table if self.active.all() else self.table.without(~self.active)).values
        comparison = Comparison(values, middle.at(steps), self.scale)
        stretches = defaultdict[int, list[Stretch]](list)
        for run in frozen_runs(self.table, course, self.scale):
            start, stop = np.searchsorted(steps, [run.start, run.stop]).tolist()
            stretches[run.sensor].append(Stretch(run.sensor, start, stop, "faulty", frozen=True))
            comparison.set_faulty(run.sensor, slice(start, stop))
        comparison.update()
        scan = Scan(comparison)
        for stretch in *scan.stretches, *odd_gains(comparison, scan.stretches):
            stretches[stretch.sensor].append(stretch)

        self.least_limit = scan.least_limit * self.scale.slack
        self.spans: list[list[Span]] = [[] for _ in values]
        self.keep_failing: dict[int, Grade] = {}
        for sensor, own in stretches.items():
            spans = spans_of(comparison, sensor, own, self.least_limit)
            if grade := keeps_failing(
                comparison, sensor, spans, scan.limits.brief * self.scale.slack
            ):
                self.keep_failing[sensor] = grade
            self.spans[sensor] = [self._in_all_steps(span, steps) for span in spans]
            for span in spans:
                if span.grade == "faulty" and span.lasts:
                    comparison.set_faulty(sensor, span.steps)
        comparison.update()

        latest = np.cumsum(self.active) - 1  # in a rest, all is as it was in the last active step
        median = comparison.middle.median[latest]
        self.median: Floats = np.where(self.paired & ~np.isnan(median), median, course)
        # A lone voter is its own median, which shows nothing of it.
        self.has_peers: Flags = comparison.middle.voters[latest] >= 2
        self.limits: Floats = scan.limits.brief * comparison.slack[latest]  # for one reading
        self.splits = [self._in_all_steps(span, steps) for span in _splits(comparison, scan.limits)]

    def offsets(self, sensor: int, steps: slice | Ints = slice(None)) -> Floats:
        return wrapped(self.table.values[sensor, steps] - self.median[steps], self.scale.period)

    def strays(self, sensor: int) -> Flags:
        """The readings that are far off, though in no episode."""
        coarseness = 0 if self.scale.tolerance else self.scale.digits[sensor] - self.scale.digit
        far = np.abs(self.offsets(sensor)) > self.limits + coarseness
        for span in *self.spans[sensor], *self.splits:
            far[span.steps] = False
        strays: Flags = far & self.table.fresh[sensor]
        return strays

    def _in_all_steps(self, span: Span, steps: Ints) -> Span:
        stop = len(self.active) if span.stop == len(steps) else int(steps[span.stop])
        return replace(span, start=int(steps[min(span.start, len(steps) - 1)]), stop=stop)


def _course(middle: Middle) -> Floats:
    return np.where(middle.voters >= 2, middle.median, np.nan)


def _stalls(changed: Flags, course: Floats, span: float) -> list[Span]:
    """The long rests of sensors that otherwise keep changing, as when a logger repeats old values.

    A rest at the end of the course's range is a night or a dry spell, unless it is the only one
    there and the course jumped to it.
    """
    rests = runs(~changed)
    rests = rests[rests[:, 1] - rests[:, 0] >= LASTING]
    if changed.sum() < max(LASTING, 0.8 * (len(changed) - np.diff(rests).sum())) or not len(rests):
        return []
    levels, before = course[rests[:, 0]], course[rests[:, 0] - 2]
    low, high = quantile(course[changed], 0.02), quantile(course[changed], 0.98)
    _, places, counts = np.unique(levels, return_inverse=True, return_counts=True)
    is_rare = counts[places] <= 2
    unusual = is_rare & (((low < levels) & (levels < high)) | (abs(levels - before) > span / 2))
    return [
        Span(start - 1, stop, "suspect", frozen=True, lasts=stop == len(changed))
        for start, stop in rests[unusual].tolist()
    ]


def _splits(comparison: Comparison, limits: Limits) -> list[Span]:
    """Where the voters fall into two halves, so that no majority says which is right."""
    middle = comparison.middle
    scatter = np.where(middle.voters > 2, middle.scatter / comparison.slack, limits.typical)
    is_split = middle.gap > limits.faulty(scatter, LASTING) * comparison.slack
    votes = np.where(is_split, 1, -1) * (middle.voters >= 2)
    # The lead of split steps over the others, which starts anew whenever it is used up.
    total = np.cumsum(votes)
    lead = total - np.minimum(np.minimum.accumulate(total), 0)
    stretches, spans = runs(lead > 0), []
    for start, stop in stretches[stretches[:, 1] - stretches[:, 0] >= LASTING].tolist():
        peak = start + int(lead[start:stop].argmax())
        if lead[peak] >= LASTING:
            lull = np.diff(runs(votes[start:peak] < 0)).max(initial=0)
            lasts = bool(lead[peak] - lead[-1] < max(BRIEF, 2 * lull)) and stop == len(lead)
            spans.append(Span(start, peak + 1, "suspect", frozen=False, lasts=lasts))
    return spans
