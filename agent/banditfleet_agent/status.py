"""Builds the fleet's status message from the agent's state and its events.

No I/O. Times are Unix times.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from banditfleet_agent import roster
from banditfleet_agent.agent import Agent
from banditfleet_agent.comparison.unjudged import DEVICE_REASONS, REASONS, Doubts
from banditfleet_agent.coordinator import Coordinator
from banditfleet_agent.dispatcher import Dispatcher
from banditfleet_agent.events import Condition, Event, Readmitted, ScenarioChanged
from banditfleet_core.protocol.status import (
    MAX_STATUS_BYTES,
    WELL,
    MachineState,
    MachineStatus,
    Status,
    Unjudged,
)
from banditfleet_core.service_log import printable

# If not all machines fit in the message, those with the lowest rank are listed.
_RANK = {"excluded": 0, "suspect": 0, "unreachable": 1, "failing": 1, "sleeping": 2, "active": 2}
_FAILING_AFTER = 5  # failed reads in a row
_DEFAULT_REASON = {  # if no event gave one
    "unreachable": "it has not shown up yet",
    "failing": f"its last {_FAILING_AFTER} reads have all failed",
}
_MOST_REASON_CHARS = 500


def statuses(coordinator: Coordinator) -> list[MachineState]:
    """Each machine's status in the roster, with two exceptions.

    A device yet to show up is unreachable. A machine that answers, with only failed reads, is
    failing, whether or not it sits out for that just now.
    """
    agent, machines = coordinator.agent, range(len(coordinator.agent.settings.machines))
    found: list[MachineState] = [*map(agent.roster.status, machines)]
    for machine in coordinator.awaited_devices:
        if found[machine] == "active":
            found[machine] = "unreachable"
    for machine in _failing(agent):
        sits_out = found[machine] == "unreachable" and machine in agent.sitting_out
        if found[machine] == "active" or sits_out:
            found[machine] = "failing"
    return found


def statuses_with_sleep(coordinator: Coordinator) -> list[MachineState]:
    """Like `statuses`, but an active device that is asleep is "sleeping"."""
    found = statuses(coordinator)
    for machine in coordinator.dispatcher.asleep:
        if found[machine] == "active":
            found[machine] = "sleeping"
    return found


def doubts_of_devices(coordinator: Coordinator) -> dict[str, Unjudged]:
    """By id: why a device cannot be judged, where the rules do not know it."""
    settings, doubts = coordinator.agent.settings, coordinator.dispatcher.doubts
    doubts.update(dict.fromkeys(_failing(coordinator.agent), "reads-fail"))
    by_id = {settings.machines[machine]: why for machine, why in doubts.items()}
    return {id: why for id, why in by_id.items() if id in settings.devices}


def _failing(agent: Agent) -> list[int]:
    return roster.flagged(agent.evidence.failures_in_a_row >= _FAILING_AFTER)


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

    def best(self, doubted: Iterable[int] = ()) -> tuple[str, float] | tuple[None, None]:
        """Of the arms pulled lately, the one that has earned most, and its recent mean S/T.

        The arm with the best mean will not do, since a trial's few pulls can be lucky. Convicted
        and `doubted` machines are left out. So are those on probation, whose recent rewards may be
        from before the repair.
        """
        agent, (older_counts, older_sums) = self._agent, self._older
        trusted = ~(agent.roster.excluded | agent.roster.suspect)
        trusted[list(doubted)] = False
        for machine in roster.flagged(agent.roster.readmissions > 0):
            trusted[machine] &= agent.rules.probation(machine) == 0
        counts = (agent.evidence.counts - older_counts)[trusted].sum(axis=0)
        sums = (agent.evidence.sums - older_sums)[trusted].sum(axis=0)
        if not len(pulled := np.flatnonzero(counts)):
            return None, None
        best = pulled[agent.evidence.recent_sums()[trusted].sum(axis=0)[pulled].argmax()]
        return agent.settings.arms[best], round(float(sums[best] / counts[best]), 6)


class StatusBoard:
    """Keeps each machine's status, with the time at which it began and the reason.

    Give every event to `note`, starting with those already recorded. Call `update` before each
    `describe`. `dated` puts times into a sentence that names rounds.
    """

    def __init__(
        self, agent: Agent, dispatcher: Dispatcher, begun: float, dated: Callable[[str], str] = str
    ) -> None:
        self.recent = RecentRewards(agent)
        self._agent, self._dispatcher, self._dated = agent, dispatcher, dated
        self._doubts = Doubts()
        self._unjudged: dict[int, Unjudged] = {}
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
        before = self._current.copy(), self._unjudged
        from_events, self._from_events = self._from_events, {}
        for machine, status in enumerate(statuses):
            if machine in from_events and from_events[machine].status == status:
                self._current[machine] = from_events[machine]
            elif self._current[machine].status != status:
                self._current[machine] = _StatusSince(status, now, _DEFAULT_REASON.get(status))
        self._doubts = self._agent.rules.doubts(self._agent.round)
        self._unjudged = {
            machine: why
            for machine, why in (self._doubts.unjudged | self._dispatcher.doubts).items()
            if statuses[machine] in WELL or why == "duplicate-id"
        }
        return (self._current, self._unjudged) != before

    def describe(self, heading: Status, heard: Sequence[float | None], now: float) -> Status:
        """`heading`, with the fleet's figures and as many machines as fit in one message.

        `heard` has the time at which each machine was last heard from.
        """
        settings, current = self._agent.settings, self._current
        counts = Counter[str](each.status for each in current)
        doubted = [*self._doubts.disputed, *self._doubts.frozen, *self._dispatcher.out_of_range]
        best_arm, recent_reward = self.recent.best(doubted)
        figures = {
            "time": _to_datetime(now),
            "round": self._agent.round,
            "best_arm": best_arm,
            "recent_reward": recent_reward,
            "counts": {status: counts[status] for status in _RANK},
            "unjudged": len(self._unjudged),
            "unlisted": len(current),
        }
        if scale := settings.scale:
            reading = (
                None if recent_reward is None else float(f"{scale.reading(recent_reward):.7g}")
            )
            figures |= {"recent_reading": reading, "unit": scale.unit or None}
        status, rows = heading.model_copy(update=figures), []
        room = MAX_STATUS_BYTES - len(status.encode())
        ranks = [
            (
                _RANK[each.status],
                m not in self._doubts.disputed,
                m not in self._unjudged,
                id not in settings.devices,
            )
            for m, (id, each) in enumerate(zip(settings.machines, current, strict=True))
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
        if status == "failing" and (error := self._dispatcher.contacts[machine].last_read_error):
            reason = f"{reason}: {printable(error)}"
        if machine in self._unjudged:
            others = None if status in WELL else reason
            reason = "; ".join(filter(None, [others, *self._why_unjudged(machine)]))
        return MachineStatus(
            id=self._agent.settings.machines[machine],
            status=status,
            since=_to_datetime(since),
            reason=reason and reason[:_MOST_REASON_CHARS],
            last_heard=None if heard is None else _to_datetime(heard),
            probation=self._agent.rules.probation(machine),
            unjudged=self._unjudged.get(machine),
        )

    def _why_unjudged(self, machine: int) -> Iterator[str]:
        doubts, why = self._doubts, self._unjudged[machine]
        if why in DEVICE_REASONS:
            yield REASONS[why]
            return
        if seats := doubts.disputed.get(machine):
            yield self._dated(self._agent.rules.explain_dispute(self._agent.round, machine, seats))
        if machine in doubts.frozen:
            yield "its readings have stopped varying"
        shortfall = doubts.shortfalls.get(machine)
        figures = " (it has {} of the {} peers needed)".format(*shortfall) if shortfall else ""
        yield f"it cannot be judged, since {REASONS[why]}{figures}"


def _to_datetime(time: float) -> datetime:
    return datetime.fromtimestamp(int(time), UTC)
