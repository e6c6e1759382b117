"""Follows the sound sensors through a log in which most of the others fail, one after another.

Against the median of all, the failed ones would outvote the rest as soon as they are the majority.
So this goes through the log in order, and keeps a sensor out of the median while it is far off.
"""

import numpy as np

from banditfleet.sensors.judging.comparison import Comparison
from banditfleet.sensors.judging.dating import Stretch
from banditfleet.sensors.judging.limits import CLIP, Limits, peers_of
from banditfleet.sensors.judging.means import brief_means
from banditfleet.sensors.judging.middle import chunks, middle_of, wrapped
from banditfleet.sensors.judging.scale import BRIEF, LASTING
from banditfleet.sensors.reading.quantities import MIN_SENSORS
from banditfleet_core.arrays import Flags

_FIRST_LOOK = 4 * LASTING  # steps; twice as many are looked at each time that nobody turns


def departures(comparison: Comparison, limits: Limits) -> list[Stretch]:
    """The long stretches in which a sensor was far from those that were left, to a window."""
    left: dict[int, int] = {}  # the sensors that are out, each with the step at which it left
    found = []
    at, length, longest = 0, _FIRST_LOOK, chunks(comparison.values)[0].stop
    while at < comparison.steps:
        turns = _turns(comparison, limits, slice(at, at + length), list(left))
        if not turns.any():
            at, length = at + length, min(2 * length, longest)
            continue
        first = int(turns.any(axis=0).argmax())
        at += first * BRIEF
        for sensor in np.flatnonzero(turns[:, first]).tolist():
            if sensor in left:
                found.append(Stretch(sensor, left.pop(sensor), at, "faulty"))
            else:
                left[sensor] = at
        at, length = at + BRIEF, _FIRST_LOOK
    found += [Stretch(sensor, start, comparison.steps, "faulty") for sensor, start in left.items()]
    return [each for each in found if each.stop - each.start >= LASTING]


def _turns(comparison: Comparison, limits: Limits, steps: slice, out: list[int]) -> Flags:
    """By sensor and window: whether a voter is far off, or one that is `out` is back."""
    scale, values = comparison.scale, comparison.values[:, steps]
    left_out = comparison.faulty[:, steps].copy()
    left_out[out] = True
    middle = middle_of(values, scale.period, left_out)
    deviations = wrapped(values - middle.median, scale.period) / scale.slack_at(middle.median)

    voting = np.where(left_out | (middle.voters < MIN_SENSORS), np.nan, deviations)
    typical = peers_of(np.abs(brief_means(voting))).typical
    limit = limits.faulty(np.maximum(typical, limits.typical), BRIEF)
    clip = CLIP * np.repeat(limit, BRIEF)[: voting.shape[1]]
    sizes = np.abs(brief_means(voting.clip(-clip, clip)))
    far = sizes - limits.coarseness > limit
    turns: Flags = far & (2 * far.sum(axis=0) < np.count_nonzero(~np.isnan(sizes), axis=0))

    # It takes two voters to let a sensor back in, and readings that are not frozen.
    unfit = comparison.faulty[out, steps] | (middle.voters < 2)
    turns[out] = brief_means(np.where(unfit, np.nan, np.abs(deviations[out]))) < limits.brief
    return turns
