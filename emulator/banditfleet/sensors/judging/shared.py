"""What happens to all sensors at once, or to half of them, and so counts against none."""

import numpy as np

from banditfleet.sensors.judging.comparison import Comparison
from banditfleet.sensors.judging.episodes import Span
from banditfleet.sensors.judging.limits import Limits
from banditfleet.sensors.judging.middle import known, quantile, sample
from banditfleet.sensors.judging.scale import BRIEF, LASTING, least_difference
from banditfleet.sensors.reading.series import runs
from banditfleet_core.arrays import Flags, Floats

_FAR, _VERY_FAR = 3, 10  # times the course's usual range
_RESTS = 5  # this many show how long a log's rests usually are


def wild_steps(values: Floats, course: Floats, changed: Flags) -> Flags:
    """Where a logger or a bus gave the readings, and the quantity did not, as with -9999.

    A burst of smoke is far outside the usual range too, but it lasts, and sensors differ in it.
    """
    share = min(max(0.05, BRIEF / changed.sum()), 0.25)  # so that a few rows never set the range
    low, high = quantile(course[changed], share), quantile(course[changed], 1 - share)
    some = known(values[sample(len(values), 16), sample(values.shape[1])].ravel())
    digit = least_difference([some]) or np.inf
    usual = max(high - low, 8 * digit)  # a last digit that flickers is no jump
    beyond = np.maximum(low - course, course - high) / usual
    is_far, is_brief = beyond > _FAR, _between_jumps(course, usual / 4) <= BRIEF

    alike = np.zeros(len(course))  # the share of the sensors that read just the median
    doubtful = is_far | is_brief
    readings = values[:, doubtful]
    alike[doubtful] = (readings == course[doubtful]).sum(axis=0) / (~np.isnan(readings)).sum(axis=0)
    glitches = is_brief & (alike == 1)
    if glitches.sum() > max(BRIEF, changed.sum() / 100):  # the sensors just agree that well
        glitches[:] = False
    far_and_alike = is_far & ((alike == 1) | (is_brief & (alike > 0.5)))
    wild: Flags = glitches | far_and_alike
    for start, stop in runs(beyond > _VERY_FAR).tolist():
        wild[start:stop] |= stop - start <= 2
    return wild if 2 * wild[changed].sum() < changed.sum() else np.zeros_like(wild)


def _between_jumps(course: Floats, jump: float) -> Floats:
    """By step, the length of the stretch between two jumps that it is in."""
    steps, lengths = np.flatnonzero(~np.isnan(course)), np.full(len(course), np.inf)
    starts = np.flatnonzero(np.abs(np.diff(course[steps])) > jump) + 1
    if len(starts):
        counts = np.diff(np.r_[0, starts, len(steps)])
        lengths[steps] = np.repeat(counts, counts)
    return lengths


def stalls(changed: Flags, course: Floats, span: float, *, rising: bool) -> list[Span]:
    """The long rests that are unlike the log, as when a logger repeats old values."""
    rests = runs(~changed)
    lengths = rests[:, 1] - rests[:, 0]
    is_long = lengths >= LASTING
    if not is_long.any():
        return []
    unusual = np.zeros(len(rests), bool)
    if len(rests) > _RESTS:
        unusual = lengths > 3 * np.sort(lengths)[-2]
    if not rising and changed.sum() >= max(LASTING, 0.8 * (len(changed) - lengths[is_long].sum())):
        # Sensors that keep changing rest only at an end of their range, as they do every night.
        levels, before = course[rests[is_long, 0]], course[rests[is_long, 0] - 2]
        low, high = quantile(course[changed], 0.02), quantile(course[changed], 0.98)
        _, places, counts = np.unique(levels, return_inverse=True, return_counts=True)
        is_no_end = ((low < levels) & (levels < high)) | (abs(levels - before) > span / 2)
        unusual[is_long] |= is_no_end & (counts[places] <= 2)
    return [
        Span(start - 1, stop, "suspect", frozen=True, lasts=stop == len(changed))
        for start, stop in rests[unusual & is_long].tolist()
    ]


def splits(comparison: Comparison, limits: Limits) -> list[Span]:
    """Where the voters fall into two halves, so that no majority says which is right."""
    middle = comparison.middle
    if np.count_nonzero(middle.gap > comparison.slack) < LASTING:
        return []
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
