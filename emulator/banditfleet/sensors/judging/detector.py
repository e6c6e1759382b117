"""Going through a log in order, to open and end each sensor's episodes.

Sensors are compared as the agent compares machines under drift: each step is a slot, and a score is
its precise stake alone. Between two verdicts the jury is fixed, so many steps are worked out at
once, and what lies past the first verdict among them is worked out again.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from banditfleet.sensors.judging.survey import BLOCK_CELLS, LASTING, Survey, middle_of, usual
from banditfleet.sensors.reading.log import MIN_SENSORS
from banditfleet_agent.comparison.pairs import margin_of
from banditfleet_agent.comparison.scores import nth_deposit, precise_factor, stake_cap
from banditfleet_core.arrays import Flags, Floats, Ints

Rule = Literal["outvoted", "frozen"]

RECENT = 64  # a juror has been heard within so many steps

_CHECK = 8  # steps
_DELTA = 0.01
_AT_REST = 128  # so many agreeing readings end an episode even if they hardly change


@dataclass
class Stretch:
    """An episode, in steps. `end` is the first sound step after it."""

    rule: Rule
    start: int
    end: int | None = None


class _Tally(NamedTuple):
    """What is kept about each sensor. For a block of steps, each has a row a step."""

    heard: Ints  # the step of its last reading
    doubt: Ints  # up by 1 for a reading beyond the margin, and down by 1, to 0, for one within
    doubted_from: Ints  # the step at which that last left 0
    changes: Ints  # in an episode: changed readings since it last disagreed
    agreed: Ints  # the readings since the first of those
    agreed_from: Ints  # and that one's step


class Jury:
    """Hears a whole log when it is made. Its public attributes are the findings."""

    def __init__(self, values: Floats, survey: Survey) -> None:
        steps, sensors = values.shape
        self.stretches: list[list[Stretch]] = [[] for _ in range(sensors)]
        self.faulty = np.zeros(sensors, bool)  # has an open episode
        self.median = np.full(steps, np.nan)  # of the sensors with no open episode
        self.margin = np.full(steps, np.nan)
        self.split = np.zeros(steps, bool)  # they fell into two equal halves that disagreed
        self.quorate = np.zeros(steps, bool)  # they were enough to vouch for one another
        self.beyond = np.zeros(values.shape, bool)  # a majority of them disagreed with it
        self.compared = np.zeros(sensors, int)  # its readings in steps that have a median

        self._values, self._survey = values, survey
        self._threshold = sensors * (sensors - 1) / _DELTA  # Θ
        self._tally = _Tally(*np.zeros((len(_Tally._fields), sensors), int))
        self._tally.heard[:] = -RECENT
        self._stakes: dict[int, Floats] = {}  # by sensor, then below or above, and peer
        self._bias = np.zeros(sensors)  # its usual offset before its first episode

        start, checks = 0, 1
        while start < steps:
            stop = min(start + checks * _CHECK, steps)
            start = self._hear(start, stop)
            most = max(BLOCK_CELLS // (sensors * _CHECK), 1)
            checks = min(2 * checks if start == stop else 4, most)

    def acquit(self, sensor: int) -> None:
        self.stretches[sensor], self.faulty[sensor], self.beyond[:, sensor] = [], False, False

    def _hear(self, start: int, stop: int) -> int:
        """Go on to `stop`, or to the first check that has a verdict. Returns where that is."""
        block = slice(start, stop)
        readings, steps = self._values[block], np.arange(start, stop)[:, None]
        checks = np.minimum(np.arange(_CHECK, stop - start + _CHECK, _CHECK), stop - start) - 1
        read = ~np.isnan(readings)
        self._compare(block)
        judged = read & ~np.isnan(self.median[block, None])
        heard = _latest(read, steps, self._tally.heard)[checks]
        present = heard > steps[checks] - RECENT
        jurors = present & ~self.faulty
        size = jurors.sum(axis=1, keepdims=True)

        doubted = np.flatnonzero(
            ~self.faulty & (self.beyond[block].any(0) | (self._tally.doubt > 0))
        )
        doubt, doubted_from = self._doubt(block, doubted, judged[:, doubted])
        # Only a sensor that keeps straying from the median can lose to a majority. Leaving the
        # others' stakes at 0 saves nearly all of the N² pairs, and can only lower a score.
        watched = doubted[(doubt.max(axis=0) >= _CHECK) | (doubt[-1] > 0)]
        stakes = {sensor: self._bet(block, sensor) for sensor in watched.tolist()}
        outvoted = np.zeros_like(jurors)
        for sensor, stake in stakes.items():
            against = (stake >= self._threshold).any(axis=1) & jurors
            outvoted[:, sensor] = 2 * against.sum(axis=1) > size[:, 0]
        frozen = np.logical_or.reduceat(self._survey.frozen[block], np.r_[0, checks[:-1] + 1])
        opened = jurors & (size >= MIN_SENSORS) & (outvoted | frozen)

        faulty = np.flatnonzero(self.faulty)
        changes, agreed, agreed_from = self._agreement(block, faulty, judged[:, faulty])
        # Sensors that have all failed alike agree too, so rest counts only beside a sound jury.
        sound = np.repeat(is_quorum(size, present.sum(1, keepdims=True)), _CHECK, 0)[: len(steps)]
        self.quorate[block] = sound[:, 0]
        ended = (changes >= LASTING) | ((agreed >= _AT_REST) & sound)

        verdicts = np.flatnonzero(opened.any(axis=1) | ended[checks].any(axis=1))
        check = verdicts[0] if len(verdicts) else len(checks) - 1
        row, tally = int(checks[check]), self._tally
        tally.heard[:] = heard[check]
        tally.doubt[doubted], tally.doubted_from[doubted] = doubt[row], doubted_from[row]
        tally.changes[faulty], tally.agreed[faulty] = changes[row], agreed[row]
        tally.agreed_from[faulty] = agreed_from[row]
        self.compared += judged[: row + 1].sum(axis=0)
        self._stakes = {sensor: stake[check] for sensor, stake in stakes.items()}
        for sensor in faulty[ended[row]].tolist():
            self._end(sensor)
        for sensor in np.flatnonzero(opened[check]).tolist():
            self._open(sensor, start + check * _CHECK, start + row + 1)
        return start + row + 1

    def _compare(self, block: slice) -> None:
        readings, survey = self._values[block], self._survey
        middle = middle_of(readings[:, ~self.faulty] if self.faulty.any() else readings)
        margin = self._margin_at(middle.spread)
        margin = np.maximum(margin, self._clipped_margin * survey.clipping.is_at_an_end(middle))
        self.median[block], self.margin[block] = middle.median, margin
        gap = middle.upper - middle.lower
        self.split[block] = gap > np.maximum(margin, self._usual_difference)
        self.beyond[block] = readings < (middle.lower - margin)[:, None]
        self.beyond[block] |= readings > (middle.upper + margin)[:, None]

    def _margin_at(self, spread: Floats) -> Floats:
        survey = self._survey
        spread = 0 * spread if survey.tolerance_given else spread
        # The agent's rewards lie in [0, 1]. A log's unit is anything, so ε serves as the unit.
        unit = survey.tolerance or 1.0
        margin = margin_of(spread / unit, survey.slack / unit)
        floored: Floats = np.maximum(margin, margin_of(0.0, survey.tolerance / unit))
        return unit * floored

    @cached_property
    def _clipped_margin(self) -> float:
        """Clipping hides the spread. So this covers each offset that the usual margin does."""
        survey, offsets = self._survey, self._survey.clipping.offsets
        if survey.tolerance_given:
            return 0.0
        sound = np.abs(offsets) <= self._margin_at(middle_of(offsets[None]).spread)
        return survey.tolerance + float(np.abs(offsets[sound]).max(initial=0))

    @property
    def _usual_difference(self) -> float:
        """What sound sensors differ by anyway, which exceeds ε if the quantity hardly moves."""
        survey = self._survey
        return 0.0 if survey.tolerance_given else max(5 * survey.spread, 4 * survey.noise)

    def _doubt(self, block: slice, sensors: Ints, judged: Flags) -> tuple[Ints, Ints]:
        before = self._tally.doubt[sensors]
        walk = before + np.cumsum(2 * self.beyond[block, sensors] - judged, axis=0)
        doubt = walk - np.minimum(np.minimum.accumulate(walk, axis=0), 0)
        left_zero = (doubt > 0) & (np.vstack([before, doubt[:-1]]) == 0)
        steps = np.arange(block.start, block.stop)[:, None]
        return doubt, _latest(left_zero, steps, self._tally.doubted_from[sensors])

    def _bet(self, block: slice, sensor: int) -> Floats:
        """After each check, the stakes that it is below each peer, and that it is above."""
        readings, margin = self._values[block], self.margin[block, None]
        excess = readings - readings[:, sensor, None]
        paired = ~np.isnan(excess + margin) & ~self.faulty
        factors = np.ones((len(excess) + -len(excess) % _CHECK, 2, excess.shape[1]))
        for side, won in enumerate([excess > margin, -excess > margin]):
            np.copyto(factors[: len(excess), side], precise_factor(won), where=paired)
        stakes: Floats = factors.reshape(-1, _CHECK, *factors.shape[1:]).prod(axis=1)
        stake, cap = self._stakes.get(sensor, 0.0), stake_cap(self._threshold)
        for u, gain in enumerate(stakes, block.start // _CHECK + 1):
            stake = np.minimum((stake + nth_deposit(u)) * gain, cap, out=gain)
        return stakes

    def _agreement(self, block: slice, sensors: Ints, judged: Flags) -> tuple[Ints, Ints, Ints]:
        survey, tally = self._survey, self._tally
        near = np.minimum(self.margin[block], 2 * survey.tolerance)
        near = np.maximum(near, min(self._usual_difference, 4 * survey.noise + 2 * survey.spread))
        offsets = self._values[block, sensors] - self.median[block, None]
        # A sensor that always read at the edge of the margin has recovered if it does so again.
        distance = np.minimum(np.abs(offsets), 2 * np.abs(offsets - self._bias[sensors]))
        wrong = (distance > near[:, None]) | survey.frozen[block, sensors]
        changed = judged & survey.changed[block, sensors] & ~wrong
        changes = _count_since(changed, wrong, tally.changes[sensors])
        agreed = _count_since(judged, changes == 0, tally.agreed[sensors])
        steps = np.arange(block.start, block.stop)[:, None]
        return changes, agreed, _latest(changed & (changes == 1), steps, tally.agreed_from[sensors])

    def _open(self, sensor: int, start: int, stop: int) -> None:
        """The verdict came in the check from `start` to `stop`."""
        tally, stretches = self._tally, self.stretches[sensor]
        stretch = Stretch("outvoted", int(tally.doubted_from[sensor]))
        if (frozen := self._survey.frozen[start:stop, sensor]).any():
            froze = int(start + frozen.argmax())
            strayed_first = tally.doubt[sensor] >= 2 * _CHECK
            stretch = Stretch("frozen", min(stretch.start, froze) if strayed_first else froze)
        if not stretches:
            before = slice(stretch.start)
            self._bias[sensor] = usual(self._values[before, sensor] - self.median[before])
        if stretches and stretch.start - (stretches[-1].end or 0) < 2 * LASTING:
            stretches[-1].end = None  # it had hardly recovered
        else:
            stretches.append(stretch)
        self.faulty[sensor] = True
        tally.doubt[sensor] = tally.changes[sensor] = tally.agreed[sensor] = 0
        self._stakes.pop(sensor, None)

    def _end(self, sensor: int) -> None:
        self.stretches[sensor][-1].end = int(self._tally.agreed_from[sensor])
        self.faulty[sensor] = False
        for stake in self._stakes.values():
            stake[:, sensor] = 0.0


def is_quorum(jurors: Ints, present: Ints) -> Flags:
    """Whether so many can vouch for one another: three, or two that are not outnumbered."""
    enough: Flags = (jurors >= MIN_SENSORS) | ((jurors == 2) & (present <= 4))
    return enough


def _latest(happened: Flags, steps: Ints, before: Ints) -> Ints:
    """At each step, the latest one at which it happened."""
    return np.maximum.accumulate(np.where(happened, steps, before), axis=0)


def _count_since(counted: Flags, resets: Flags, before: Ints) -> Ints:
    total: Ints = before + np.cumsum(counted, axis=0)
    return total - np.maximum.accumulate(np.where(resets, total, 0), axis=0)
