"""A fleet's status, from the agent's state and its events. No I/O. Times are Unix times."""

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

_URGENCY = {"excluded": 0, "suspect": 0, "unreachable": 1, "sleeping": 2, "active": 2}
_WITHOUT_AN_EVENT = {"unreachable": "it has not shown up yet"}
_MOST_REASON_CHARS = 500


def statuses(coordinator: Coordinator) -> list[events.Status]:
    """The roster's, but a device that has yet to show up is not active."""
    agent = coordinator.agent
    found = [agent.roster.status(machine) for machine in range(len(agent.settings.machines))]
    for machine in coordinator.awaited_devices:
        if found[machine] == "active":
            found[machine] = "unreachable"
    return found


def statuses_with_sleep(coordinator: Coordinator) -> list[MachineState]:
    found: list[MachineState] = [*statuses(coordinator)]
    for machine in coordinator.dispatcher.asleep:
        if found[machine] == "active":
            found[machine] = "sleeping"
    return found


class _Spell(NamedTuple):
    status: MachineState
    since: float
    reason: str | None


class RecentRewards:
    """The rewards of the last one to two checks, as the growth of the agent's totals."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._marked_at = agent, agent.round
        self._older = self._newer = agent.evidence.counts.copy(), agent.evidence.sums.copy()

    def advance(self) -> None:
        agent = self._agent
        if agent.round >= self._marked_at + agent.settings.period:
            totals = agent.evidence.counts.copy(), agent.evidence.sums.copy()
            self._older, self._newer, self._marked_at = self._newer, totals, agent.round

    def best(self) -> tuple[str, float] | tuple[None, None]:
        """The arm with the highest S/T − 1/√T, so that no few lucky pulls decide, and its S/T.

        A machine on probation has no say, since its rewards from before the repair may be here.
        """
        agent, (older_counts, older_sums) = self._agent, self._older
        trusted = ~(agent.roster.excluded | agent.roster.suspect)
        for machine in roster.listed(agent.roster.readmissions > 0):
            trusted[machine] &= agent.rules.probation(machine) == 0
        counts = (agent.evidence.counts - older_counts)[trusted].sum(axis=0)
        sums = (agent.evidence.sums - older_sums)[trusted].sum(axis=0)
        if not len(pulled := np.flatnonzero(counts)):
            return None, None
        means = sums[pulled] / counts[pulled]
        best = np.argmax(means - counts[pulled] ** -0.5)
        return agent.settings.arms[pulled[best]], round(float(means[best]), 6)


class StatusBoard:
    """Tell it each event, those on record first, and `update` it before each `describe`."""

    def __init__(self, agent: Agent, begun: float) -> None:
        self.recent = RecentRewards(agent)
        self._agent = agent
        self._spells = [_Spell("active", begun, None)] * len(agent.settings.machines)
        self._conditions: dict[str, Condition] = {}
        self._told: dict[int, _Spell] = {}  # by the events since the last update

    def note(self, event: Event, time: float) -> None:
        if isinstance(event, ScenarioChanged):
            for id in event.removed:
                self._conditions.pop(id, None)
        if event.machine is None or event.machine not in self._agent.numbers:
            return
        before = self._conditions.get(event.machine, Condition())
        after = self._conditions[event.machine] = before.after(event)
        # While a verdict stands, it hides the machine's comings and goings.
        if after == before or (after.verdict and after.verdict == before.verdict):
            return
        cause = after.verdict or after.absence or event
        # A readmission's own text speaks of a probation, which the status outlasts.
        reason = "it was readmitted" if isinstance(cause, Readmitted) else cause.text
        machine = self._agent.numbers[event.machine]
        self._told[machine] = _Spell(after.status, time, reason[:_MOST_REASON_CHARS])

    def reason(self, machine: int) -> str | None:
        return self._latest(machine).reason

    def update(self, statuses: Sequence[MachineState], now: float) -> bool:
        """Whether anything has changed."""
        before, told, self._told = self._spells.copy(), self._told, {}
        for machine, status in enumerate(statuses):
            if machine in told and told[machine].status == status:
                self._spells[machine] = told[machine]
            elif self._spells[machine].status != status:
                self._spells[machine] = _Spell(status, now, _WITHOUT_AN_EVENT.get(status))
        return self._spells != before

    def describe(self, heading: Status, heard: Sequence[float | None], now: float) -> Status:
        """`heading`, filled in with as many machines as fit in one message."""
        settings, spells = self._agent.settings, self._spells
        counts = Counter[str](spell.status for spell in spells)
        best_arm, recent_reward = self.recent.best()
        figures = {
            "time": _moment(now),
            "round": self._agent.round,
            "best_arm": best_arm,
            "recent_reward": recent_reward,
            "counts": {status: counts[status] for status in _URGENCY},
            "unlisted": len(spells),
        }
        status, rows = heading.model_copy(update=figures), []
        room = MAX_PAYLOAD_BYTES - len(status.encode())
        ranks = [
            (_URGENCY[spell.status], id not in settings.devices)
            for id, spell in zip(settings.machines, spells, strict=True)
        ]
        for machine in sorted(range(len(spells)), key=ranks.__getitem__):
            row = self._row(machine, heard[machine])
            if (room := room - len(row.model_dump_json().encode()) - 1) < 0:
                break
            rows.append(row)
        return status.model_copy(update={"machines": rows, "unlisted": len(spells) - len(rows)})

    def _latest(self, machine: int) -> _Spell:
        return self._told.get(machine, self._spells[machine])

    def _row(self, machine: int, heard: float | None) -> MachineStatus:
        status, since, reason = self._spells[machine]
        return MachineStatus(
            id=self._agent.settings.machines[machine],
            status=status,
            since=_moment(since),
            reason=reason,
            last_heard=None if heard is None else _moment(heard),
            probation=self._agent.rules.probation(machine),
        )


def _moment(time: float) -> datetime:
    return datetime.fromtimestamp(int(time), UTC)
