"""How fast a run goes: the clock of a paced run, slow machines, and a broker's rate limit.

A run is paced if it has a `round_s`. Otherwise each batch opens as soon as the last has closed.
"""

import math
from collections import Counter
from collections.abc import Mapping, Set
from heapq import nlargest
from statistics import median

from banditfleet_agent.dispatcher import Dispatcher
from banditfleet_agent.events import Dawdling, Slow
from banditfleet_agent.journal import Batch
from banditfleet_agent.settings import Timing

_CATCH_UP_S = 0.5  # a paced run makes up for a delay of this, or of a tenth of a round if longer

_NOTICEABLE_DELAY_S = 10.0  # no machine is reported for delaying the fleet by less than this
_DAWDLES_IN_A_ROW = 5
_LATE_IN_A_ROW = 5

_FIRST_RATE = 200.0  # messages a second, after the broker's first drop
_LEAST_RATE = 5.0
_BURST_S = 0.05  # after a pause, this many seconds' worth of messages may go at once


class RoundClock:
    """Says when batches open and close.

    After a short delay a paced run catches up with its schedule. After a long one the schedule
    moves instead, so that the devices get no burst of requests.
    """

    def __init__(self, round_s: float) -> None:
        self.opens_at = -math.inf  # when the next batch may open
        self.closes_at = math.inf  # when the open batch stops waiting for devices
        self.lasted_s = 0.0  # how long the last batch was open
        self.opened_at = 0.0
        self._round_s = round_s

    def open(self, rounds: int, now: float) -> None:
        self.opened_at = now
        if not self._round_s:
            return
        is_first_batch = self.opens_at == -math.inf
        catch_up_s = max(self._round_s / 10, _CATCH_UP_S)
        start = now if is_first_batch else max(self.opens_at, now - catch_up_s)
        length_s = self._round_s * rounds
        self.opens_at = start + length_s
        # Even while the run catches up, devices get half of the batch's length to reply.
        self.closes_at = max(self.opens_at, now + length_s / 2)

    def close(self, now: float) -> None:
        self.lasted_s = now - self.opened_at


class SlowMachines:
    """Watches reply times, for three kinds of slow machine.

    - A straggler keeps the whole fleet waiting, since a batch ends with its last reply.
    - A dawdler is a device that takes far longer than `read_s` allows, while the others do not.
    - A late device keeps replying after its batch has closed.

    A dawdler is set aside. The others are reported once, and stay. A paced run does not wait for
    devices, so there a device can only be late.
    """

    def __init__(self, dispatcher: Dispatcher, timing: Timing, devices: Set[int]) -> None:
        self._dispatcher, self._timing, self._devices = dispatcher, timing, devices
        self._took_s: dict[int, float] = {}  # how long each machine's latest reply took
        self._total_s = 0.0  # the length of all batches so far
        self._delay_s: dict[int, float] = {}  # how much of that was spent on this machine alone
        self._longest_delay_s: dict[int, float] = {}  # in any one batch
        self._reported_stragglers: set[int] = set()
        self._dawdles_in_a_row = Counter[int]()
        self._late_in_a_row = Counter[int]()

    def watch(self, batch: Batch, now: float) -> None:
        """Call this after each batch."""
        pulls = {e.machine: len(e.rounds) for e in batch.entries if e.commands is not None}
        if self._timing.round_s:
            self._report_late_devices(batch, punctual=pulls.keys() & self._devices)
            pulls = {m: count for m, count in pulls.items() if m not in self._devices}
        if not pulls:
            return
        contacts = self._dispatcher.contacts
        self._took_s.update({machine: contacts[machine].took_s for machine in pulls})
        paced_s = self._timing.round_s * (batch.header.last - batch.header.first + 1)
        self._report_straggler(pulls, paced_s)
        self._set_dawdlers_aside(pulls, now)

    def _report_late_devices(self, batch: Batch, punctual: Set[int]) -> None:
        for machine in punctual:
            if self._late_in_a_row[machine] < _LATE_IN_A_ROW:  # or it could be reported again
                self._late_in_a_row[machine] = 0
        for machine in (entry.machine for entry in batch.late if entry.commands is not None):
            self._late_in_a_row[machine] += 1
            if self._late_in_a_row[machine] == _LATE_IN_A_ROW:
                took_s = self._dispatcher.contacts[machine].took_s
                text = (
                    f"it takes {took_s:.3g} s to reply, which is longer than a round. "
                    "Its readings count, and it is selected less often"
                )
                self._dispatcher.add_event(Slow, machine, text)

    def _report_straggler(self, pulls: Mapping[int, int], paced_s: float) -> None:
        """Report the batch's slowest machine if waiting for it has taken over half of the run.

        `paced_s` is how long the batch would have lasted anyway.
        """
        took_s = self._took_s
        slowest, *runner_up = nlargest(2, pulls, key=took_s.__getitem__)
        without_it_s = max([paced_s, *(took_s[machine] for machine in runner_up)])
        delay_s = max(took_s[slowest] - without_it_s, 0)
        self._total_s += max(took_s[slowest], paced_s)
        self._delay_s[slowest] = self._delay_s.get(slowest, 0) + delay_s
        self._longest_delay_s[slowest] = max(self._longest_delay_s.get(slowest, 0), delay_s)
        if slowest in self._reported_stragglers or len(took_s) == 1:
            return
        # Its longest delay is left out, so that a single hiccup gets no machine reported.
        usual_delay_s = self._delay_s[slowest] - self._longest_delay_s[slowest]
        if usual_delay_s < max(_NOTICEABLE_DELAY_S, self._total_s / 2):
            return
        self._reported_stragglers.add(slowest)
        max_batch = self._dispatcher.contacts[slowest].max_batch
        limit = f", and accepts only {max_batch} in a request" if max_batch else ""
        text = (
            f"it sets the fleet's pace: it took {took_s[slowest]:.3g} s for a request of "
            f"{pulls[slowest]} of the rounds{limit}"
        )
        self._dispatcher.add_event(Slow, slowest, text)

    def _set_dawdlers_aside(self, pulls: Mapping[int, int], now: float) -> None:
        for machine in (self._devices & pulls.keys()) - self._dispatcher.aside.keys():
            limit_s = self._timing.deadline_s / 2 + 2 * self._timing.read_s * pulls[machine]
            if not self._has_dawdled(machine, limit_s):
                self._dawdles_in_a_row[machine] = 0
                continue
            self._dawdles_in_a_row[machine] += 1
            if self._dawdles_in_a_row[machine] >= _DAWDLES_IN_A_ROW:
                reason = (
                    f"{_DAWDLES_IN_A_ROW} replies in a row took over {limit_s:g} s, far more than "
                    "read_s allows for"
                )
                self._dispatcher.set_aside(machine, Dawdling, reason, now)

    def _has_dawdled(self, machine: int, limit_s: float) -> bool:
        """Whether its latest reply took over `limit_s`, while most others took under half that."""
        if self._took_s[machine] <= limit_s:
            return False
        others = [took_s for other, took_s in self._took_s.items() if other != machine]
        return bool(others) and median(others) < limit_s / 2


class Throttle:
    """Limits the agent's messages to the rate that the broker accepts.

    There is no limit until the broker drops a message. From then on the rate falls by 30% for each
    second with a drop, and rises by 10% for each second's worth of messages sent.
    """

    def __init__(self) -> None:
        self.rate = math.inf  # messages a second
        self._slowed_at = self._next_send_at = -math.inf

    def slow_down(self, now: float) -> None:
        """Call this when the broker has dropped a message."""
        if now >= self._slowed_at + 1:
            self._slowed_at = now
            self.rate = _FIRST_RATE if self.rate == math.inf else max(0.7 * self.rate, _LEAST_RATE)

    def wait_s(self, now: float) -> float:
        """How long until the next message may go."""
        return max(self._next_send_at - now, 0)

    def take(self, now: float) -> bool:
        """Whether one more message may go now. If so, it is counted as sent."""
        if now < self._next_send_at:
            return False
        self._next_send_at = max(self._next_send_at, now - _BURST_S) + 1 / self.rate
        self.rate += 0.1
        return True
