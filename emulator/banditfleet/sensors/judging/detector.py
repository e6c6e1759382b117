"""Goes through a log in order, and opens and ends each sensor's episodes.

Sensors are compared in pairs, as the agent compares machines under drift. For each pair there is a
stake that grows while their readings differ by more than the margin, and shrinks while they do not.
The *voters* are the sensors that read recently and are in no episode. A sensor's episode opens when
most voters' stakes against it have reached a threshold, or when it is frozen.

Episodes open and end only at a *check*, every 8 steps. Until that happens the voters stay the same,
so a block of many steps is computed at once. What lies past the block's first change is computed
again.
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

RECENT = 64  # a sensor is present if it has read within this many steps

_CHECK = 8  # steps from one check to the next
_DELTA = 0.01  # δ, in the threshold N(N − 1)/δ
_AT_REST = 128  # this many agreeing readings end an episode even if they hardly change


@dataclass
class EpisodeSteps:
    """An episode, in steps. `end` is the first sound step after it."""

    rule: Rule
    start: int
    end: int | None = None


class _Counters(NamedTuple):
    """What is carried from one block of steps to the next. Each has an entry for each sensor."""

    last_read: Ints  # the step of its last reading
    doubt: Ints  # up by 1 for a reading beyond the margin, and down by 1, to 0, for one within
    doubted_from: Ints  # the step at which the doubt last rose from 0
    changes: Ints  # in an episode: how often its reading has changed since it last disagreed
    agreed: Ints  # the readings since the first of those changes
    agreed_from: Ints  # the step of that first change


class Detector:
    """Goes through the whole log when it is made. Its public attributes hold what it found."""

    def __init__(self, values: Floats, survey: Survey) -> None:
        steps, sensors = values.shape
        self.episodes: list[list[EpisodeSteps]] = [[] for _ in range(sensors)]
        self.faulty = np.zeros(sensors, bool)  # has an open episode
        self.median = np.full(steps, np.nan)  # of the sensors with no open episode
        self.margin = np.full(steps, np.nan)
        self.split = np.zeros(steps, bool)  # those fell into two equal halves that disagreed
        self.has_quorum = np.zeros(steps, bool)  # there were enough voters to trust the median
        self.beyond = np.zeros(values.shape, bool)  # it was beyond the margin from most of those
        self.compared = np.zeros(sensors, int)  # its readings in steps that have a median

        self._values, self._survey = values, survey
        self._threshold = sensors * (sensors - 1) / _DELTA  # Θ
        self._counters = _Counters(*np.zeros((len(_Counters._fields), sensors), int))
        self._counters.last_read[:] = -RECENT
        self._stakes: dict[int, Floats] = {}  # by sensor: (it reads below, above) × peers
        self._bias = np.zeros(sensors)  # its usual offset before its first episode

        start, checks = 0, 1
        while start < steps:
            stop = min(start + checks * _CHECK, steps)
            start = self._advance(start, stop)
            most = max(BLOCK_CELLS // (sensors * _CHECK), 1)
            checks = min(2 * checks if start == stop else 4, most)

    def clear(self, sensor: int) -> None:
        """Forgets all that was found against a sensor."""
        self.episodes[sensor], self.faulty[sensor], self.beyond[:, sensor] = [], False, False

    def _advance(self, start: int, stop: int) -> int:
        """Goes on to `stop`, or until an episode opens or ends. Returns the next step to do."""
        block = slice(start, stop)
        readings, steps = self._values[block], np.arange(start, stop)[:, None]
        checks = np.minimum(np.arange(_CHECK, stop - start + _CHECK, _CHECK), stop - start) - 1
        read = ~np.isnan(readings)
        self._compare(block)
        judged = read & ~np.isnan(self.median[block, None])
        last_read = _latest(read, steps, self._counters.last_read)[checks]
        present = last_read > steps[checks] - RECENT
        voters = present & ~self.faulty
        size = voters.sum(axis=1, keepdims=True)

        doubted = np.flatnonzero(
            ~self.faulty & (self.beyond[block].any(0) | (self._counters.doubt > 0))
        )
        doubt, doubted_from = self._doubt(block, doubted, judged[:, doubted])
        # Only a sensor that keeps straying from the median can be outvoted. Leaving the
        # others' stakes at 0 saves nearly all of the N² pairs, and can only lower a stake.
        firsts = np.r_[0, checks[:-1] + 1]  # the first step that each check covers
        watched = (np.maximum.reduceat(doubt, firsts) >= _CHECK) | (doubt[checks] > 0)
        stakes = {
            sensor: self._stakes_against(block, sensor, at_checks)
            for sensor, at_checks in zip(doubted.tolist(), watched.T, strict=True)
            if at_checks.any()
        }
        outvoted = np.zeros_like(voters)
        for sensor, stake in stakes.items():
            against = (stake >= self._threshold).any(axis=1) & voters
            outvoted[:, sensor] = 2 * against.sum(axis=1) > size[:, 0]
        frozen = np.logical_or.reduceat(self._survey.frozen[block], firsts)
        opened = voters & (size >= MIN_SENSORS) & (outvoted | frozen)

        faulty = np.flatnonzero(self.faulty)
        changes, agreed, agreed_from = self._agreement(block, faulty, judged[:, faulty])
        # Sensors that are all stuck agree too, so unchanging readings count only with a quorum.
        sound = np.repeat(is_quorum(size, present.sum(1, keepdims=True)), _CHECK, 0)[: len(steps)]
        self.has_quorum[block] = sound[:, 0]
        ended = (changes >= LASTING) | ((agreed >= _AT_REST) & sound)

        decisive = np.flatnonzero(opened.any(axis=1) | ended[checks].any(axis=1))
        check = decisive[0] if len(decisive) else len(checks) - 1
        row, counters = int(checks[check]), self._counters
        counters.last_read[:] = last_read[check]
        counters.doubt[doubted], counters.doubted_from[doubted] = doubt[row], doubted_from[row]
        counters.changes[faulty], counters.agreed[faulty] = changes[row], agreed[row]
        counters.agreed_from[faulty] = agreed_from[row]
        self.compared += judged[: row + 1].sum(axis=0)
        self._stakes = {sensor: stake[check] for sensor, stake in stakes.items()}
        for sensor in faulty[ended[row]].tolist():
            self._end(sensor)
        for sensor in np.flatnonzero(opened[check]).tolist():
            self._open(sensor, start + check * _CHECK, start + row + 1)
        return start + row + 1

    def _compare(self, block: slice) -> None:
        """Fills in the median, the margin and who is beyond it, for these steps."""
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
        margin = margin_of(spread / unit, survey.base_margin / unit)
        floored: Floats = np.maximum(margin, margin_of(0.0, survey.tolerance / unit))
        return unit * floored

    @cached_property
    def _clipped_margin(self) -> float:
        """The margin where sensors are at the end of their range.

        There most read the same, so the spread says too little. This margin allows for every
        sensor's usual offset that is within the margin elsewhere.
        """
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
        """These sensors' `doubt` and `doubted_from` after each step."""
        before = self._counters.doubt[sensors]
        walk = before + np.cumsum(2 * self.beyond[block, sensors] - judged, axis=0)
        doubt = walk - np.minimum(np.minimum.accumulate(walk, axis=0), 0)
        left_zero = (doubt > 0) & (np.vstack([before, doubt[:-1]]) == 0)
        steps = np.arange(block.start, block.stop)[:, None]
        return doubt, _latest(left_zero, steps, self._counters.doubted_from[sensors])

    def _stakes_against(self, block: slice, sensor: int, watched: Flags) -> Floats:
        """After each check, the stakes that it is below each peer, and that it is above.

        They fall to 0 at each check at which it is not `watched`.
        """
        readings, margin = self._values[block], self.margin[block, None]
        excess = readings - readings[:, sensor, None]
        paired = ~np.isnan(excess + margin) & ~self.faulty
        factors = np.ones((len(excess) + -len(excess) % _CHECK, 2, excess.shape[1]))
        for side, won in enumerate([excess > margin, -excess > margin]):
            np.copyto(factors[: len(excess), side], precise_factor(won), where=paired)
        stakes: Floats = factors.reshape(-1, _CHECK, *factors.shape[1:]).prod(axis=1)
        stakes[~watched] = 0.0
        stake, cap = self._stakes.get(sensor, 0.0), stake_cap(self._threshold)
        for u, gain in enumerate(stakes, block.start // _CHECK + 1):
            stake = np.minimum((stake + nth_deposit(u)) * gain, cap, out=gain)
        return stakes

    def _agreement(self, block: slice, sensors: Ints, judged: Flags) -> tuple[Ints, Ints, Ints]:
        """These sensors' `changes`, `agreed` and `agreed_from` after each step."""
        survey, counters = self._survey, self._counters
        near = np.minimum(self.margin[block], 2 * survey.tolerance)
        near = np.maximum(near, min(self._usual_difference, 4 * survey.noise + 2 * survey.spread))
        offsets = self._values[block, sensors] - self.median[block, None]
        # A sensor that always read at the edge of the margin has recovered if it does so again.
        distance = np.minimum(np.abs(offsets), 2 * np.abs(offsets - self._bias[sensors]))
        wrong = (distance > near[:, None]) | survey.frozen[block, sensors]
        changed = judged & survey.changed[block, sensors] & ~wrong
        changes = _count_since(changed, wrong, counters.changes[sensors])
        agreed = _count_since(judged, changes == 0, counters.agreed[sensors])
        steps = np.arange(block.start, block.stop)[:, None]
        agreed_from = _latest(changed & (changes == 1), steps, counters.agreed_from[sensors])
        return changes, agreed, agreed_from

    def _open(self, sensor: int, start: int, stop: int) -> None:
        """Opens an episode that was found in the steps from `start` to `stop`, and dates it."""
        counters, episodes = self._counters, self.episodes[sensor]
        episode = EpisodeSteps("outvoted", int(counters.doubted_from[sensor]))
        if (frozen := self._survey.frozen[start:stop, sensor]).any():
            froze = int(start + frozen.argmax())
            strayed_first = counters.doubt[sensor] >= 2 * _CHECK
            episode = EpisodeSteps("frozen", min(episode.start, froze) if strayed_first else froze)
        if not episodes:
            before = slice(episode.start)
            self._bias[sensor] = usual(self._values[before, sensor] - self.median[before])
        if episodes and episode.start - (episodes[-1].end or 0) < 2 * LASTING:
            episodes[-1].end = None  # it had only just recovered, so that episode goes on
        else:
            episodes.append(episode)
        self.faulty[sensor] = True
        counters.doubt[sensor] = counters.changes[sensor] = counters.agreed[sensor] = 0
        self._stakes.pop(sensor, None)

    def _end(self, sensor: int) -> None:
        self.episodes[sensor][-1].end = int(self._counters.agreed_from[sensor])
        self.faulty[sensor] = False
        for stake in self._stakes.values():
            stake[:, sensor] = 0.0


def is_quorum(voters: Ints, present: Ints) -> Flags:
    """Whether the voters' median can be trusted: they are three, or two and not outnumbered."""
    enough: Flags = (voters >= MIN_SENSORS) | ((voters == 2) & (present <= 4))
    return enough


def _latest(happened: Flags, steps: Ints, before: Ints) -> Ints:
    """At each step, the latest one at which it happened."""
    return np.maximum.accumulate(np.where(happened, steps, before), axis=0)


def _count_since(counted: Flags, resets: Flags, before: Ints) -> Ints:
    """At each step, the count since the latest reset."""
    total: Ints = before + np.cumsum(counted, axis=0)
    return total - np.maximum.accumulate(np.where(resets, total, 0), axis=0)
