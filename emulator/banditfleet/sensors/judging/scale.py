"""What a log shows of its quantity: how far it moves, how finely it is read, and when it rests."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from banditfleet.sensors.judging.middle import SAMPLE, Ranked, known, quantile, sample, wrapped
from banditfleet.sensors.judging.table import Table
from banditfleet.sensors.reading.series import correlation, runs
from banditfleet_core.arrays import Flags, Floats

BRIEF = 8  # the shortest window; fewer readings than this show nothing
LASTING = 32  # this many readings in a row are no accident

_PARTS = 8  # of a log, for figures that one wild hour must not set
_OFTEN = 4  # this many changes show a sensor's last digit
_ROUNDING = 1e-12  # of floats, as a share of the number


class Tolerance(NamedTuple):
    """How far the user lets a sensor read from the median."""

    size: float
    relative: bool  # `size` is a share of the median


@dataclass(frozen=True, eq=False)
class Scale:
    centre: float  # the course's own median
    span: float
    noise: float
    digit: float
    digit_is_known: bool  # or else it is just the least difference in a log that hardly changes
    digits: Floats  # by sensor; a coarse one has a larger digit than the others
    clipped_by: float  # how far sensors usually differ, if they stop at an end of their range
    is_switch: bool  # the sensors read one of two values
    period: float | None  # at which angles wrap
    tolerance: Tolerance | None

    @property
    def is_still(self) -> bool:
        """Whether the quantity moves too little for its span to say what matters."""
        return self.span < 5 * self.noise and not self.is_switch

    @cached_property
    def slack(self) -> float:
        return float(self.slack_at(np.array(self.centre)))

    def least_movement(self, digit: float = 0.0) -> float:
        """How far the quantity must move for a sensor with this digit to be sure to follow."""
        return self.digit / 2 if self.is_switch else 2 * max(self.slack, digit * (1 + 1e-6))

    def slack_at(self, median: Floats) -> Floats:
        """The deviation that is too small to matter, however well the other sensors agree.

        It grows where the quantity is far from its usual level, as in smoke or at noon.
        """
        if self.tolerance is None:
            reach = np.maximum(self.span, 0 * median if self.period else abs(median - self.centre))
            slack = np.maximum(reach / 10, 10 * self.noise * self.is_still) + self.digit
        elif self.tolerance.relative:  # a share of nearly nothing, as at night, would be noise
            slack = self.tolerance.size * np.maximum(abs(median), self.span / 4)
        else:
            slack = self.tolerance.size + 0 * median
        # Even at a tolerance of 0, two readings that differ only by rounding are equal.
        least: Floats = slack * (1 + 1e-6) + (_ROUNDING * abs(self.centre) or _ROUNDING**2)
        return least


def scale_of(
    readings: Sequence[Floats],
    table: Table,
    course: Floats,
    changed: Flags,
    period: float | None,
    tolerance: Tolerance | None,
    *,
    rising: bool,
) -> Scale:
    """`readings` are each sensor's own, before any mean was taken.

    `course` is the median of all sensors by step, and `changed` is False in their rests.
    """
    moving = known(course[active_steps(changed)])
    centre = quantile(moving)
    # An angle has a scale of its own, however far the wind turns.
    span = period / 4 if period else _span(moving, rising=rising)
    own = np.array([_digit(each) for each in readings]) / (BRIEF if table.has_rises else 1)
    digit_is_known = bool(np.count_nonzero(own) >= 2)
    digit = float(np.median(own[own > 0])) if digit_is_known else least_difference(readings)
    if is_switch := _is_switch(readings, known(course)):
        digit /= 2  # so that reading the other value is a fault
    digits = np.full(len(own), digit)
    for sensor in np.flatnonzero(own > 2 * digit):
        # A sensor that is stuck but for spikes also moves in large steps, though not with the rest.
        if correlation(table.values[sensor], course) > 0.25:
            digits[sensor] = own[sensor]
    noise = _noise(table.values, course, period)
    clipped_by = 0.0 if is_switch else _clipped_by(table.values, np.where(changed, course, np.nan))
    return Scale(
        centre, span, noise, digit, digit_is_known, digits, clipped_by, is_switch, period, tolerance
    )


def changes_in(table: Table) -> Flags:
    """The steps in which some sensor's reading differs from its last."""
    changed = np.zeros(len(table.places), bool)
    for values, fresh in zip(table.values, table.fresh, strict=True):
        if changed.all():
            break
        changed[fresh] |= np.diff(values[fresh], prepend=np.nan) != 0
    return changed


def active_steps(changed: Flags) -> Flags:
    """Nights and dry spells would dilute a fault, so only the start of a long rest is kept."""
    active, rests = changed.copy(), runs(~changed)
    for start in rests[rests[:, 1] - rests[:, 0] >= LASTING, 0]:
        active[start : start + BRIEF] = True
    return active


def _parts(numbers: Floats) -> list[Floats]:
    return np.array_split(numbers, np.clip(len(numbers) // LASTING, 1, _PARTS))


def _span(course: Floats, *, rising: bool) -> float:
    """The course's usual range within a part of the log, or in all of it if it never turns back."""
    parts = [course] if rising else _parts(course)
    return float(np.median([quantile(p, 0.98) - quantile(p, 0.02) for p in parts]))


def _digit(readings: Floats) -> float:
    """The sensor's least change, or 0 if it hardly ever changes."""
    changes = np.abs(np.diff(readings[sample(len(readings), 16 * SAMPLE)]))
    changes = changes[changes > 0]
    return float(changes.min()) if len(changes) >= _OFTEN else 0.0


def least_difference(readings: Sequence[Floats]) -> float:
    """Between any two of them, or 0 if all are equal."""
    values = np.unique(np.concatenate([np.unique(each) for each in readings]))
    return float(np.diff(values).min()) if len(values) > 1 else 0.0


def _clipped_by(values: Floats, course: Floats) -> float:
    """A typical sensor's offset, if the course often stays at an end of its range. Otherwise 0.

    There most read the same, as hygrometers do in fog, and seem to agree better than they do.
    """
    steps = np.flatnonzero(~np.isnan(course))[sample(len(course))]
    levels = course[steps]
    free = (levels.min(initial=np.inf) < levels) & (levels < levels.max(initial=-np.inf))
    if not LASTING <= free.sum() < 0.9 * len(steps):
        return 0.0
    offsets = values[:, steps[free]] - levels[free]
    return quantile(np.abs(Ranked(offsets.T).median()))


def _is_switch(readings: Sequence[Floats], course: Floats) -> bool:
    """Whether there are just two values: 0 and 1, or two that the course often stays at.

    Otherwise they are a last digit that flickers.
    """
    values: set[float] = set()
    for each in readings:
        values |= {*np.unique(each[sample(len(each))])[:3].tolist()}
        if len(values) > 2:
            return False
    if len(values) < 2 or values == {0, 1} or not len(course):
        return values == {0, 1}
    is_on = course == max(values)
    return bool(0.1 < is_on.mean() < 0.9 and 2 * BRIEF * len(runs(is_on)) < len(course))


def _noise(values: Floats, course: Floats, period: float | None) -> float:
    """The mean change of deviation between readings, of a usual sensor in a usual part."""
    means = []
    for readings in values[:: len(values) // 16 + 1]:
        changes = np.abs(np.diff(known(wrapped(readings - course, period))))
        if len(changes):
            means.append(np.median([part.mean() for part in _parts(changes)]))
    return quantile(np.array(means))
