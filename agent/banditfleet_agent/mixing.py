"""Mixes sleeping devices, which would otherwise wake in the same groups for ever.

A sleeper is compared only with readings of the very same round, and a verdict needs more peers than
a group may hold. So a device that has met too few peers is *held back*: it is left awake for one
more batch before it is asked, which also shifts all its later wakes. That costs battery, so it is
done only to move towards a sleeper that it has not met.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Set

from banditfleet_agent.agent import Agent
from banditfleet_agent.dispatcher import Dispatcher
from banditfleet_agent.journal import Batch
from banditfleet_agent.selection import position_of
from banditfleet_core.streams import derive, uniform

_READINGS_IN_A_GROUP = 8  # a device must meet its quorum as if it changed groups this often


class Mixer:
    """None of its state is recorded. A header lists a device that is held back as asleep."""

    def __init__(self, agent: Agent, dispatcher: Dispatcher) -> None:
        self._agent, self._dispatcher = agent, dispatcher
        self._key = derive(agent.settings.seed, "mixing")
        self._readings = Counter[int]()  # by device
        self._met_at: dict[int, dict[int, int]] = defaultdict(dict)  # at which reading, by peer
        self._read_in: dict[int, int] = {}  # by device: the round of its last reading
        self._considered: set[int] = set()  # those that have had their chance since they woke

    def watch(self, batch: Batch) -> None:
        """Call this after each batch."""
        first = batch.header.first
        together = [entry.machine for entry in batch.entries if entry.rounds[0] == first]
        for device in filter(self._agent.roster.sleeps.item, together if self._is_needed else ()):
            self._readings[device] += 1
            self._read_in[device] = first
            self._met_at[device] |= dict.fromkeys(together, self._readings[device])
        self._considered.intersection_update(self._dispatcher.woken)

    def hold_back(self, ready: Set[int], now: float) -> list[int]:
        """The woken devices that must wait for the next batch. None waits twice."""
        woken = [m for m in self._dispatcher.woken if m in ready and m not in self._considered]
        if not (woken and self._is_needed):
            return []
        self._considered.update(woken)
        peers, needed = self._agent.rules.quorum()
        return [m for m in woken if self._should_wait(m, self._unmet(m, peers, needed), now)]

    @property
    def _is_needed(self) -> bool:
        settings = self._agent.settings
        return bool(settings.devices and settings.timing.round_s and settings.h > 1)

    def _unmet(self, device: int, peers: list[int], needed: int) -> list[int]:
        """The peers that it has not met lately, or none if it has met enough of the others."""
        groups = math.ceil(needed / (self._agent.settings.h - 1))
        since = self._readings[device] - _READINGS_IN_A_GROUP * groups
        others = [peer for peer in peers if peer != device]
        unmet = [peer for peer in others if self._met_at[device].get(peer, 0) <= since]
        return unmet if len(others) - len(unmet) < needed else []

    def _should_wait(self, device: int, unmet: list[int], now: float) -> bool:
        """Whether the nearest of those sleepers is yet to wake, and not just past.

        So of the two that are nearest to each other, only one moves. Where both would, or where a
        whole group would move as one, a coin decides.
        """
        settings, dispatcher, round = self._agent.settings, self._dispatcher, self._agent.round + 1
        batch_s = settings.timing.round_s * settings.batch
        ahead = behind = math.inf  # in batches
        for peer in unmet:
            if dispatcher.is_asleep(peer, now):
                wakes_in_s = dispatcher.contacts[peer].wakes_at - now
                ahead = min(ahead, math.ceil(max(wakes_in_s / batch_s, 1)))
                behind = min(behind, (round - self._read_in.get(peer, 0)) / settings.batch)
        if ahead == math.inf or ahead > behind:
            return False
        return 1 < ahead < behind or uniform(self._key, position_of(round, device)) < 0.5
