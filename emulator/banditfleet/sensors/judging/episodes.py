"""Joins a sensor's wrong stretches into episodes, and tells whether the last one is over."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from banditfleet.sensors.judging.comparison import Comparison
from banditfleet.sensors.judging.dating import Grade, Stretch
from banditfleet.sensors.judging.means import MIN_READINGS
from banditfleet.sensors.judging.middle import SAMPLE, Line, known, line_through, quantile, sample
from banditfleet.sensors.judging.scale import BRIEF, LASTING
from banditfleet.sensors.reading.series import runs
from banditfleet_core.arrays import Flags

_FAILING_EPISODES, _FAILING_SHARE = 3, 0.01  # of its readings since the first


@dataclass
class Span:
    """An episode, in steps."""

    start: int
    stop: int
    grade: Grade
    frozen: bool
    lasts: bool = False

    @property
    def steps(self) -> slice:
        return slice(self.start, None if self.lasts else self.stop)


def spans_of(
    comparison: Comparison, sensor: int, stretches: list[Stretch], limit: float
) -> list[Span]:
    """In the order in which they ended. `limit` is a deviation that is surely seen.

    A sensor is back only once it has read right where its fault would have shown. An inverter that
    died at noon is not back at night, when all read 0.
    """
    evidence = _Evidence(comparison, sensor, limit)
    faulty = [each for each in stretches if each.grade == "faulty"]
    suspect: list[Stretch] = []
    for each in stretches:
        if each.grade == "suspect":
            (faulty if _is_fringe(comparison, each) else suspect).append(each)
    spans = [*evidence.joined(suspect, "suspect"), *evidence.joined(faulty, "faulty")]
    return sorted(spans, key=lambda span: comparison.steps + 1 if span.lasts else span.stop)


def _is_fringe(comparison: Comparison, suspect: Stretch) -> bool:
    """Whether it is only a few readings at the edge of a faulty stretch."""
    faulty = comparison.faulty[suspect.sensor, max(suspect.start - BRIEF, 0) : suspect.stop + BRIEF]
    return bool(faulty.any() and np.count_nonzero(~faulty) < LASTING)


def keeps_failing(
    comparison: Comparison, sensor: int, spans: list[Span], spike: float
) -> Grade | None:
    """The sensor's grade, if it has had many episodes and nothing shows that they have stopped.

    A reading that is further off than `spike` is no part of how it usually reads.
    """
    faulty = comparison.faulty[sensor]
    spans = [span for span in spans if span.grade == "faulty" or not faulty[span.steps].any()]
    if len(spans) < _FAILING_EPISODES:
        return None
    sizes, within = np.abs(comparison.offsets(sensor)), np.zeros(comparison.steps, bool)
    for span in spans:
        within[span.steps] = True
    spans, readings = sorted(spans, key=lambda span: span.start), np.r_[0, np.cumsum(sizes >= 0)]
    longest = max(readings[b.start] - readings[a.stop] for a, b in pairwise(spans))
    since_first, since_last = readings[-1] - readings[[spans[0].start, spans[-1].stop]]
    if len(known(sizes[within])) < _FAILING_SHARE * since_first or since_last >= 2 * longest:
        return None
    # Episodes that are only the peaks of a lasting difference, as of afternoon sun, prove no fault.
    size = max(quantile(sizes[within], 0.75), known(sizes[within]).sum() / within.sum())
    stand_out = size > 3 * quantile(sizes[~within & (sizes < spike)], 0.95)
    stand_out |= comparison.scale.tolerance is not None
    return "faulty" if stand_out and any(span.grade == "faulty" for span in spans) else "suspect"


class _Evidence:
    """Which of a sensor's readings show that a fault is over."""

    def __init__(self, comparison: Comparison, sensor: int, limit: float) -> None:
        has_peer = comparison.middle.voters + comparison.faulty[sensor] >= 2
        self._offsets = np.where(has_peer, comparison.offsets(sensor), np.nan)
        self._median, self._limit = comparison.middle.median, limit

    def joined(self, stretches: list[Stretch], grade: Grade) -> list[Span]:
        spans: list[Span] = []
        for _, start, stop, _, frozen in sorted(stretches):
            if spans and self._goes_on(spans[-1], start):
                spans[-1].stop = max(spans[-1].stop, stop)
                spans[-1].frozen |= frozen
            else:
                spans.append(Span(start, stop, grade, frozen))
        for last in spans[-1:]:
            last.lasts = self._lasts(last)
        return spans

    def _goes_on(self, span: Span, until: int) -> bool:
        """Whether too few readings from the span up to a step show that it is over."""
        if until - span.stop < LASTING:
            return True
        fit, right = self._fit(span), 0
        for start in range(span.stop, until, SAMPLE):
            right += int((~self._are_wrong(slice(start, min(start + SAMPLE, until)), *fit)).sum())
            if right >= LASTING:
                return False
        return True

    def _lasts(self, span: Span) -> bool:
        """A fault that comes and goes is over only after more than one of its usual lulls."""
        fit = self._fit(span)
        during = self._are_wrong(span.steps, *fit)
        after = self._are_wrong(slice(span.stop, None), *fit)
        longest_lull = np.diff(runs(~during)).max(initial=0)
        if np.count_nonzero(~after) < max(BRIEF, 2 * longest_lull):
            return True
        return bool(after.sum() >= MIN_READINGS and 3 * after.mean() * len(during) > during.sum())

    def _are_wrong(self, steps: slice, line: Line, visible: float) -> Flags:
        """For each reading in these steps at which the fault would have shown."""
        sizes = np.abs(self._offsets[steps])
        would_show = (np.abs(line(self._median[steps])) >= visible) & ~np.isnan(sizes)
        return sizes[would_show] >= visible

    def _fit(self, span: Span) -> tuple[Line, float]:
        """The span's offset as a straight line in the median, and the size at which it shows.

        A line fits an offset, a gain and a stuck value alike.
        """
        steps = np.arange(span.start, span.stop)[sample(span.stop - span.start)]
        steps = steps[~np.isnan(self._offsets[steps])]
        if not len(steps):
            return Line(0.0, self._limit, 0.0), self._limit
        median, offsets = self._median[steps], self._offsets[steps]
        line, size = line_through(median, offsets), float(np.abs(offsets).mean())
        if np.abs(line(median)).mean() < 0.7 * size:  # it errs both ways, as noise does
            line = line_through(median, np.abs(offsets))
        return line, min(size / 2, self._limit)
