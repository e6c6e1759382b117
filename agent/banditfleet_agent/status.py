"""Builds the fleet's status message from the agent's state and its events.

No I/O. Times are Unix times.
"""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from banditfleet_agent import events, roster
from banditfleet_agent.agent import Agent
from banditfleet_agent.coordinator import Coordinator
from banditfleet_agent.events import Condition, Event, Readmitted, ScenarioChanged
from banditfleet_core.protocol import MAX_PAYLOAD_BYTES
from banditfleet_core.protocol.status import MachineState, MachineStatus, Status

# If not all machines fit in the message, those with the lowest rank are listed.
_RANK = {"excluded": 0, "suspect": 0, "unreachable": 1, "sleeping": 2, "active": 2}
_DEFAULT_REASON = {"unreachable": "it has not shown up yet"}  # if no event gave one
_MOST_REASON_CHARS = 500


def statuses(coordinator: Coordinator) -> list[events.Status]:
    """Each machine's status in the roster, except that a device yet to show up is unreachable."""
    agent = coordinator.agent
    found = [agent.roster.status(machine) for machine in range(len(agent.settings.machines))]
    for machine in coordinator.awaited_devices:
        if found[machine] == "active":
            found[machine] = "unreachable"
    return found


def statuses_with_sleep(coordinator: Coordinator) -> list[MachineState]:
    """Like `statuses`, but an active device that is asleep is "sleeping"."""
    found: list[MachineState] = [*statuses(coordinator)]
    for machine in coordinator.dispatcher.asleep:
        if found[machine] == "active":
            found[machine] = "sleeping"
    return found


class _StatusSince(NamedTuple):
    status: MachineState
    since: float
    reason: str | None


class RecentRewards:
    """The rewards of the last one to two checks.

    It copies the agent's totals once in each period, and keeps the last two copies. The recent
    rewards are the present totals less the older copy.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent, self._copied_at = agent, agent.round
        self._older = self._newer = agent.evidence.counts.copy(), agent.evidence.sums.copy()

    def advance(self) -> None:
        """Call this after each batch."""
        agent = self._agent
        if agent.round >= self._copied_at + agent.settings.period:
            totals = agent.evidence.counts.copy(), agent.evidence.sums.copy()
            self._older, self._newer, self._copied_at = self._newer, totals, agent.round

    def best(self) -> tuple[str, float] | tuple[None, None]:
        """The arm with the best recent rewards, and their mean S/T.

        Arms are ranked by S/T − 1/√T, so that a few lucky pulls cannot win. Convicted machines are
        left out. So are those on probation, whose recent rewards may be from before the repair.
        """
        agent, (older_counts, older_sums) = self._agent, self._older
        trusted = ~(agent.roster.excluded | agent.roster.suspect)
        for machine in roster.flagged(agent.roster.readmissions > 0):
            trusted[machine] &= agent.rules.probation(machine) == 0
        counts = (agent.evidence.counts - older_counts)[trusted].sum(axis=0)
        sums = (agent.evidence.sums - older_sums)[trusted].sum(axis=0)
        if not len(pulled := np.flatnonzero(counts)):
            return None, None
        means = sums[pulled] / counts[pulled]
        best = np.argmax(means - counts[pulled] ** -0.5)
        return agent.settings.arms[pulled[best]], round(float(means[best]), 6)


class StatusBoard:
    """Keeps each machine's status, with the time at which it began and the reason.

    Give every event to `note`, starting with those already recorded. Call `update` before each
    `describe`.
    """

    def __init__(self, agent: Agent, begun: float) -> None:
        self.recent = RecentRewards(agent)
        self._agent = agent
        self._current = [_StatusSince("active", begun, None)] * len(agent.settings.machines)
        self._conditions: dict[str, Condition] = {}
        self._from_events: dict[int, _StatusSince] = {}  # set by the events since the last update

    def note(self, event: Event, time: float) -> None:
        if isinstance(event, ScenarioChanged):
            for id in event.removed:
                self._conditions.pop(id, None)
        if event.machine is None or event.machine not in self._agent.numbers:
            return
        before = self._conditions.get(event.machine, Condition())
        after = self._conditions[event.machine] = before.after(event)
        # A convicted machine keeps its status and reason even if it goes silent or comes back.
        if after == before or (after.verdict and after.verdict == before.verdict):
            return
        cause = after.verdict or after.absence or event
        # A readmission's text mentions the probation, and would be out of date once that is over.
        reason = "it was readmitted" if isinstance(cause, Readmitted) else cause.text
        machine = self._agent.numbers[event.machine]
        self._from_events[machine] = _StatusSince(after.status, time, reason[:_MOST_REASON_CHARS])

    def reason(self, machine: int) -> str | None:
        return self._from_events.get(machine, self._current[machine]).reason

    def update(self, statuses: Sequence[MachineState], now: float) -> bool:
        """Take each machine's present status. Returns whether anything has changed."""
        before = self._current.copy()
        from_events, self._from_events = self._from_events, {}
        for machine, status in enumerate(statuses):
            if machine in from_events and from_events[machine].status == status:
                self._current[machine] = from_events[machine]
            elif self._current[machine].status != status:
                self._current[machine] = _StatusSince(status, now, _DEFAULT_REASON.get(status))
        return self._current != before

    def describe(self, heading: Status, heard: Sequence[float | None], now: float) -> Status:
        """`heading`, with the fleet's figures and as many machines as fit in one message.

        `heard` has the time at which each machine was last heard from.
        """
        settings, current = self._agent.settings, self._current
        counts = Counter[str](each.status for each in current)
        best_arm, recent_reward = self.recent.best()
        figures = {
            "time": _to_datetime(now),
            "round": self._agent.round,
            "best_arm": best_arm,
            "recent_reward": recent_reward,
            "counts": {status: counts[status] for status in _RANK},
            "unlisted": len(current),
        }
        status, rows = heading.model_copy(update=figures), []
        room = MAX_PAYLOAD_BYTES - len(status.encode())
        ranks = [
            (_RANK[each.status], id not in settings.devices)
            for id, each in zip(settings.machines, current, strict=True)
        ]
        for machine in sorted(range(len(current)), key=ranks.__getitem__):
            row = self._row(machine, heard[machine])
            room -= len(row.model_dump_json().encode()) + 1  # and a comma
            if room < 0:
                break
            rows.append(row)
        return status.model_copy(update={"machines": rows, "unlisted": len(current) - len(rows)})

    def _row(self, machine: int, heard: float | None) -> MachineStatus:
        status, since, reason = self._current[machine]
        return MachineStatus(
            id=self._agent.settings.machines[machine],
            status=status,
            since=_to_datetime(since),
            reason=reason,
            last_heard=None if heard is None else _to_datetime(heard),
            probation=self._agent.rules.probation(machine),
        )


def _to_datetime(time: float) -> datetime:
    return datetime.fromtimestamp(int(time), UTC)
