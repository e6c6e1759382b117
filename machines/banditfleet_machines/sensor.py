"""A bandit whose rewards are a real sensor's readings."""

import logging
import math
import reprlib
import time
from collections.abc import Callable
from contextlib import suppress
from typing import SupportsFloat

from banditfleet_core.drops import printable
from banditfleet_core.messages import Hello, MessageError, Request
from banditfleet_machines.bandit import Pulls
from banditfleet_machines.policies import chooser
from banditfleet_machines.reader import ReadError

log = logging.getLogger("banditfleet.machine")

_READING_SHARE = 0.8  # of deadline_s. The rest is left for the network.


class SensorBandit:
    """A reading that cannot be had in time, or trusted, is a missed pull and never a reward."""

    def __init__(
        self, id: str, read: Callable[[int, float], object], reward_range: tuple[float, float]
    ) -> None:
        """`read` takes an arm and a timeout, and raises `ReadError`."""
        self._id = id
        self._read = read
        self._lo, self._hi = reward_range

    def join(self, hello: Hello) -> None:
        if hello.policy.name == "custom":
            raise MessageError(
                "the scenario's policy is a module:Class, and a device runs only the built-in "
                'ones. Set policy.name to "ct-ucb" or "kl-ucb".'
            )
        self._choose = chooser(hello.policy)
        self._slack_s, self._read_s = _READING_SHARE * hello.deadline_s, hello.read_s

    def play(self, request: Request) -> Pulls:
        counts, sums = list(request.counts), list(request.sums)
        reply_at = time.monotonic() + self._slack_s + self._read_s * len(request.rounds)
        pulls = Pulls([], [])
        unread = 0
        for round in request.rounds:
            arm, reward = self._choose(counts, sums), None
            if (left_s := reply_at - time.monotonic()) > 0:
                reward = self._pull(round, arm, min(left_s, self._slack_s + self._read_s))
            else:
                unread += 1
            if reward is not None:
                counts[arm] += 1
                sums[arm] += reward
            pulls.commands.append(arm)
            pulls.rewards.append(reward)
        if unread:
            log.warning(
                "%s: Missed the last %d of %d pulls for lack of time. If a reading takes more "
                "than %g s, raise read_s in the scenario.",
                *(self._id, unread, len(request.rounds), self._read_s),
            )
        return pulls

    def _pull(self, round: int, arm: int, timeout_s: float) -> float | None:
        try:
            return self._reward(self._read(arm, timeout_s))
        except ReadError as error:
            problem = printable(str(error))
            log.warning("%s: Missed round %d: read(%d) %s.", self._id, round, arm, problem)
            return None

    def _reward(self, reading: object) -> float:
        number = math.nan
        if isinstance(reading, SupportsFloat):
            with suppress(TypeError, ValueError, OverflowError):
                number = float(reading)
        if math.isnan(number):
            raise ReadError(f"returned {reprlib.repr(reading)}, which is not a number")
        if not self._lo <= number <= self._hi:
            raise ReadError(f"returned {number}, outside reward_range=({self._lo}, {self._hi})")
        return (number - self._lo) / (self._hi - self._lo)
