"""Finds where a sensor is much further from the median than its peers usually are.

A short window finds a gross fault, and a long one a slight fault. docs/internals/judging.md has the
rules and their reasons.
"""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from banditfleet.sensors.judging.comparison import Comparison
from banditfleet.sensors.judging.dating import Grade, Stretch, dated, faults_in
from banditfleet.sensors.judging.in_turn import departures
from banditfleet.sensors.judging.limits import Limits, peers_of
from banditfleet.sensors.judging.means import MEASURES, Means, Measure
from banditfleet.sensors.judging.middle import Ranked, quantile
from banditfleet.sensors.judging.scale import BRIEF, LASTING
from banditfleet.sensors.judging.spikes import spiking
from banditfleet_core.arrays import Flags, Floats

_GROWTH = 4  # from one length of window to the next
_LONG = 512  # steps


class Scan:
    """Goes through the log when it is made, and sets the comparison's faulty readings."""

    def __init__(self, comparison: Comparison) -> None:
        self.stretches: list[Stretch] = []
        self.limits = Limits(comparison)
        self.least_limit = self.limits.brief  # for `faulty`, at any length of window
        self._comparison = comparison
        self._means = Means(comparison, min(self.limits.brief, self.limits.clip), self.limits.clip)

        # Switches that are polled a moment apart often differ for a few readings.
        window = LASTING if comparison.scale.is_switch else BRIEF
        found = self._over(window, "faulty")
        # With many sensors far off for long, it may be the median that is wrong.
        far_off = {each.sensor for each in found if each.stop - each.start >= LASTING}
        if 4 * len(far_off) >= comparison.sensors:
            self._accept(self._dated(departures(comparison, self.limits)))
            found = self._over(window, "faulty")
        while True:
            self._accept(found)
            if not comparison.scale.tolerance:
                self._look_closer(window)
            if window >= comparison.steps:
                break
            window *= _GROWTH
            found = self._over(window, "faulty")

    def _look_closer(self, window: int) -> None:
        """Slight faults count only in the longest windows, since shorter ones give many chances.

        But a long history must not hide how a sensor reads now, so the last long one counts too.
        """
        if 4 * window >= self._comparison.steps:
            self._accept(list(spiking(self._comparison, self._means, self.limits, window)))
            self._accept([*self._over(window, "suspect"), *self._moved_away(window)])
        elif window >= _LONG:
            self._accept(self._over(window, "suspect", only_last=True))

    def _accept(self, stretches: list[Stretch]) -> None:
        """Leaves the faulty ones' readings out of the median and the means from now on."""
        self.stretches += stretches
        for each in stretches:
            if each.grade == "faulty":
                self._comparison.set_faulty(each.sensor, slice(each.start, each.stop))
        self._means.update(self._comparison.update())

    def _over(self, window: int, grade: Grade, *, only_last: bool = False) -> list[Stretch]:
        """The stretches at which windows of this length are over the limit for this grade."""
        found: list[Stretch] = []
        scale = self._comparison.scale
        has_roughness = window > BRIEF and not (scale.tolerance or scale.is_switch)
        for measure in MEASURES if has_roughness else MEASURES[:2]:
            means = self._means.over(window, measure)
            sizes = np.abs(means)
            limits = self._limits_by_window(sizes, window, measure, grade)
            sizes -= self.limits.coarseness
            over = sizes > limits
            over[:, :-1] &= not only_last
            if measure == "size":
                as_size = over.copy()
                as_size[:, 1:] |= over[:, :-1]
                as_size[:, :-1] |= over[:, 1:]
            elif measure == "offset":  # a large one is a size too, and needs no second dating
                over &= ~as_size
            found += self._stretches(over, means, limits, window, measure, grade)
        return found

    def _limits_by_window(
        self, sizes: Floats, window: int, measure: Measure, grade: Grade
    ) -> Floats:
        limits, (typical, pack) = self.limits, peers_of(sizes)
        if grade == "suspect":
            return limits.suspect(np.maximum(pack, limits.usual(pack)), measure)
        usual = limits.usual(typical)
        if measure != "roughness" and not np.isnan(typical).all():
            self.least_limit = min(self.least_limit, limits.faulty(usual, window))
        return limits.faulty(np.maximum(typical, usual), window)

    def _moved_away(self, window: int) -> Iterator[Stretch]:
        """Suspect stretches in which a sensor's offset has grown far more than its peers' did.

        Sensors that always differed hide such a fault from the limit on the offset itself.
        """
        offsets = self._means.over(window, "offset")
        changes, sizes = offsets - offsets[:, :1], np.abs(offsets)
        changes -= Ranked(changes).median()  # the median itself shifts when a sensor crosses it
        pack = peers_of(np.abs(changes)).pack
        limits = self.limits.suspect(np.maximum(pack, quantile(pack, 0.75)), "size")
        over = np.abs(changes) - self.limits.coarseness > limits
        over &= sizes > 2 * np.maximum(peers_of(sizes).pack, sizes[:, :1])
        return self._stretches(over, changes, limits, window, "offset", "suspect", offsets[:, 0])

    def _stretches(
        self,
        over: Flags,
        means: Floats,
        limits: Floats,
        window: int,
        measure: Measure,
        grade: Grade,
        zeros: Floats | None = None,
    ) -> Iterator[Stretch]:
        """Dates the windows that are `over`. `zeros` is what each sensor's `means` count from."""
        for sensor in np.flatnonzero(over.any(axis=1)).tolist():
            series = self._means.series(sensor, measure) - (0 if zeros is None else zeros[sensor])
            for sign in 1, -1:
                on_this_side = over[sensor] & (sign * means[sensor] > 0)
                for start, stop in faults_in(sign * series, on_this_side, limits, window):
                    yield Stretch(sensor, start, stop, grade)

    def _dated(self, rough: list[Stretch]) -> list[Stretch]:
        """Dates these stretches to a step, against the median without them."""
        comparison, stretches = self._comparison, []
        before = {each.sensor: comparison.faulty[each.sensor].copy() for each in rough}
        for each in rough:
            comparison.set_faulty(each.sensor, slice(each.start, each.stop))
        self._means.update(comparison.update())
        for sensor, own in groupby(sorted(rough), key=lambda each: each.sensor):
            sizes = np.abs(self._means.clipped(comparison.deviations(sensor)))
            for each in own:
                start, stop = dated(sizes, each.start, each.stop, self.limits.brief, BRIEF)
                never_back = each.stop == comparison.steps
                stretches.append(each._replace(start=start, stop=each.stop if never_back else stop))
            comparison.set_faulty(sensor, slice(None), faulty=before[sensor])
        return stretches
