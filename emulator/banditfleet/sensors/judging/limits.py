"""How far from the median a sensor's mean may be, in slacks. The peers set the scale."""

from typing import NamedTuple, TypeVar

import numpy as np

from banditfleet.sensors.judging.comparison import Comparison
from banditfleet.sensors.judging.means import Measure, brief_means
from banditfleet.sensors.judging.middle import Ranked, chunks, known, quantile
from banditfleet.sensors.judging.scale import BRIEF
from banditfleet.sensors.reading.quantities import MIN_SENSORS
from banditfleet_core.arrays import Floats

CLIP = 2.5  # times the limit of the shortest window, so that a lone spike opens nothing

_MANY = 8  # sensors, from which their upper quartile is not just the worst one or two
_SAMPLED_CHUNKS = 16
_MAX_SIZE = 1e25  # so that sums of them fit in single precision

_Size = TypeVar("_Size", float, Floats)


class Peers(NamedTuple):
    """The sizes of the sensors' means, by window. NaN where too few sensors have one."""

    typical: Floats  # their median
    pack: Floats  # their upper quartile, or the median again among few sensors


def peers_of(sizes: Floats) -> Peers:
    ranked = Ranked(sizes)
    typical = np.where(ranked.count >= MIN_SENSORS, ranked.median(), np.nan)
    return Peers(typical, np.where(ranked.count >= _MANY, ranked.upper_quartile(), typical))


class Limits:
    def __init__(self, comparison: Comparison) -> None:
        scale = self._scale = comparison.scale
        self._sensors = comparison.sensors
        self._for_clipping = 2 * scale.clipped_by / scale.slack
        first_quarter = known(comparison.middle.median[: comparison.steps // 4])
        self._starts_fully = len(first_quarter) and np.ptp(first_quarter) >= scale.span / 2

        parts = chunks(comparison.values)
        sample = (
            brief_means(np.abs(comparison.to_judge(slice(None), steps)), min_count=1)
            for steps in parts[:: len(parts) // _SAMPLED_CHUNKS + 1]
        )
        sizes = np.concatenate([peers_of(each).typical for each in sample])
        self.typical = self.usual(sizes)  # a sound sensor's size in the shortest windows
        self.brief = self.faulty(self.typical, BRIEF)
        self.clip = min(CLIP * self.faulty(quantile(sizes, 0.75), BRIEF), _MAX_SIZE)
        # What a sensor with a larger last digit than the others' may be off by, besides.
        coarseness = (scale.digits - scale.digit) / scale.slack * (not scale.tolerance)
        self.coarseness: Floats = coarseness.clip(max=_MAX_SIZE)[:, None]

    def usual(self, by_window: Floats) -> float:
        """Their upper quartile. So that lasting faults do not become usual, the first ones cap it.

        That takes a first quarter in which the quantity moved, since sensors agree better at rest.
        """
        usual = quantile(by_window, 0.75)
        early = known(by_window[: max(len(by_window) // 4, 1)])
        return min(usual, 2 * quantile(early, 0.75)) if self._starts_fully and len(early) else usual

    def faulty(self, typical: _Size, window: int) -> _Size:
        """4.5·(1 + √(8/w))·typical + 1, or just 1 if that is the user's tolerance."""
        if self._scale.tolerance:
            return 0 * typical + 1
        return 4.5 * (1 + float(np.sqrt(BRIEF / window))) * typical + 1 + self._for_clipping

    def suspect(self, pack: Floats, measure: Measure) -> Floats:
        """2.5·(1 + 3/N)·pack and a part of the slack. It is higher among few peers."""
        scale, few = self._scale, 3 / self._sensors
        digit = scale.digit / scale.slack
        limit: Floats = 2.5 * (1 + few) * pack + min(few**1.5, 0.3) * (1 - digit)
        if measure == "offset" and not scale.is_still:  # half of the span is much in any company
            limit = np.minimum(limit, np.maximum(5 * (1 - digit), 2 * pack))
        return limit + (digit if scale.digit_is_known else digit / 2) + self._for_clipping
