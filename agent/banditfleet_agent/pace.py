"""The clock of a paced run, and what holds a fleet back: a slow machine, or a broker's limit."""

import math
from collections import Counter
from collections.abc import Mapping, Set
from heapq import nlargest
from statistics import median

from banditfleet_agent.dispatcher import Dispatcher
from banditfleet_agent.events import Dawdling, Slow
from banditfleet_agent.journal import Batch
from banditfleet_agent.settings import Timing

_CATCH_UP_S = 0.5
_NOTICEABLE_S = 10.0
DAWDLES_IN_A_ROW = 5
_LATE_IN_A_ROW = 5

_FIRST_RATE = 200.0  # messages a second
_LEAST_RATE = 5.0
_BURST_S = 0.05


class RoundClock:
    """When batches open and close. Small delays are made up for, but a long stall is not."""

    def __init__(self, round_s: float) -> None:
        self.opens_at = -math.inf  # the next batch
        self.closes_at = math.inf  # the open one, whichever devices have yet to reply
        self.opened_at = self.lasted_s = 0.0  # the latest
        self._round_s = round_s

    def open(self, rounds: int, now: float) -> None:
        self.opened_at = now
        if self._round_s:
            start = max(self.opens_at, now - max(self._round_s / 10, _CATCH_UP_S))
            length_s = self._round_s * rounds
            self.opens_at = (start if self.opens_at > -math.inf else now) + length_s
            self.closes_at = max(self.opens_at, now + length_s / 2)

    def close(self, now: float) -> None:
        self.lasted_s = now - self.opened_at


class SlowMachines:
    """Names the slow, and sets aside a device that dawdles. In a paced run none can."""

    def __init__(self, dispatcher: Dispatcher, timing: Timing, devices: Set[int]) -> None:
        self._dispatcher, self._timing, self._devices = dispatcher, timing, devices
        self._stragglers = Stragglers()
        self._late: Counter[int] = Counter()  # replies in a row; it stays there once it is named

    def watch(self, batch: Batch, now: float) -> None:
        timing, peers = self._timing, self._dispatcher.peers
        pulls = {e.machine: len(e.rounds) for e in batch.entries if e.commands is not None}
        if timing.round_s:
            self._name_late(batch, pulls.keys() & self._devices)
            pulls = {m: count for m, count in pulls.items() if m not in self._devices}
        least_s = timing.round_s * (batch.header.last - batch.header.first + 1)
        slowest = self._stragglers.add({m: peers[m].took_s for m in pulls}, least_s)
        if slowest is not None:
            peer = peers[slowest]
            limit = f", and accepts only {peer.max_batch} in a request" if peer.max_batch else ""
            text = (
                f"it sets the fleet's pace: it took {peer.took_s:.3g} s for a request of "
                f"{pulls[slowest]} of the rounds{limit}"
            )
            self._dispatcher.notices.append((slowest, Slow, text))
        for machine in (self._devices & pulls.keys()) - self._dispatcher.aside.keys():
            limit_s = timing.deadline_s / 2 + 2 * timing.read_s * pulls[machine]
            if self._stragglers.dawdles(machine, limit_s):
                reason = (
                    f"{DAWDLES_IN_A_ROW} replies in a row took over {limit_s:g} s, far more than "
                    "read_s allows for"
                )
                self._dispatcher.set_aside(machine, Dawdling, reason, now)

    def _name_late(self, batch: Batch, punctual: Set[int]) -> None:
        for machine in punctual:
            if self._late[machine] < _LATE_IN_A_ROW:
                self._late[machine] = 0
        for machine in (entry.machine for entry in batch.late if entry.commands is not None):
            self._late[machine] += 1
            if self._late[machine] == _LATE_IN_A_ROW:
                text = (
                    f"it takes {self._dispatcher.peers[machine].took_s:.3g} s to reply, which is "
                    "longer than a round. Its readings count, and it is selected less often"
                )
                self._dispatcher.notices.append((machine, Slow, text))


class Stragglers:
    """A batch ends with its last reply, so the slowest machine sets the pace of all."""

    def __init__(self) -> None:
        self._took_s: dict[int, float] = {}  # each machine's latest reply
        self._total_s = 0.0
        self._waited_s: dict[int, float] = {}  # for this machine alone
        self._longest_s: dict[int, float] = {}
        self._dawdles: Counter[int] = Counter()
        self._named: set[int] = set()

    def add(self, took_s: Mapping[int, float], least_s: float) -> int | None:
        """Take one batch's reply times. Names a machine, once, that costs over half of all time.

        The batch would have lasted `least_s` anyway. One long wait alone names nobody.
        """
        if not took_s:
            return None
        self._took_s.update(took_s)
        last, *others = nlargest(2, took_s, key=took_s.__getitem__)
        wait_s = max(took_s[last] - max([least_s, *(took_s[other] for other in others)]), 0)
        self._total_s += max(took_s[last], least_s)
        self._waited_s[last] = self._waited_s.get(last, 0) + wait_s
        self._longest_s[last] = max(self._longest_s.get(last, 0), wait_s)
        cost_s = self._waited_s[last] - self._longest_s[last]
        if last in self._named or len(self._took_s) == 1:
            return None
        if cost_s < max(_NOTICEABLE_S, self._total_s / 2):
            return None
        self._named.add(last)
        return last

    def dawdles(self, machine: int, limit_s: float) -> bool:
        """Whether its replies keep taking over `limit_s`, while most others' take under half."""
        late = self._took_s[machine] > limit_s
        if late:
            others = [took_s for other, took_s in self._took_s.items() if other != machine]
            late = bool(others) and median(others) < limit_s / 2
        self._dawdles[machine] = self._dawdles[machine] + 1 if late else 0
        return self._dawdles[machine] >= DAWDLES_IN_A_ROW


class Throttle:
    """Finds the rate that a broker takes. There is no limit until the broker drops a message.

    Then the rate falls by 30% for each second with a drop, and rises by 10% for each second's
    worth of messages.
    """

    def __init__(self) -> None:
        self.rate = math.inf
        self._slowed_at = self._free_at = -math.inf

    def slow_down(self, now: float) -> None:
        if now >= self._slowed_at + 1:
            self.rate, self._slowed_at = max(0.7 * self.rate, _LEAST_RATE), now
            if self.rate == math.inf:
                self.rate = _FIRST_RATE

    def wait_s(self, now: float) -> float:
        return max(self._free_at - now, 0)

    def take(self, now: float) -> bool:
        """Whether one more message may go now."""
        if now < self._free_at:
            return False
        self._free_at = max(self._free_at, now - _BURST_S) + 1 / self.rate
        self.rate += 0.1
        return True
