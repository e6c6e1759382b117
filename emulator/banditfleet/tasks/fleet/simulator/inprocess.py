"""The agent and its machines wired straight together: no sockets, and time that jumps.

The simulator turns to it for the line at which a user's file fails. Tests hold the kernel to it.
"""

import math
from collections import deque
from collections.abc import Sequence

from banditfleet.scenario.faults import Outages
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.summary import Scorekeeper, Summary
from banditfleet_agent.coordinator import Coordinator, RunUntil
from banditfleet_agent.events import Event
from banditfleet_agent.journal import Batch, BatchHeader
from banditfleet_core.protocol.messages import End, Hello, Question
from banditfleet_machines.machine import Machine


class _NoJournal:
    """A simulated run is never resumed, so it keeps nothing."""

    def memos(self) -> dict[int, str | None]:
        return {}

    def unfinished(self) -> BatchHeader | None:
        return None

    def write_header(self, header: BatchHeader) -> None: ...

    def write_batch(self, batch: Batch, memos: dict[int, str | None]) -> None: ...

    def write_events(self, events: Sequence[Event]) -> None: ...

    def commit(self) -> None: ...


def play(plan: FleetPlan) -> Summary:
    """The summary that `run` gives for this plan, from the same state machines."""
    scorekeeper = Scorekeeper(plan)
    coordinator = Coordinator(plan.agent, "simulated", _NoJournal(), scorekeeper.add)
    machines = {id: Machine(plan.player(id)(), 0) for id in plan.machine_ids}
    faults = deque(f for f in plan.faults if f.is_machine_outage)
    outages = Outages(started=machines)
    now = 0.0
    while not coordinator.finished:
        until = faults[0].at if faults else math.inf
        started, down = frozenset(outages.started), frozenset(outages.down)
        coordinator.run_until(RunUntil(until, started=started, down=down))
        up = [None if id in down else machine for id, machine in machines.items()]
        now = _play_until_held(coordinator, up, now)
        outages.started.clear()
        while faults and faults[0].at == until:
            fault = faults.popleft()
            if fault.verb.boots:
                machines[fault.target] = Machine(plan.player(fault.target)(), fault.at)
            outages.follow(fault)
    return scorekeeper.summarize(coordinator.agent, "failed")


def _play_until_held(coordinator: Coordinator, machines: list[Machine | None], now: float) -> float:
    dispatcher = coordinator.dispatcher
    while not (coordinator.finished or coordinator.holding):
        dispatcher.tick(now)
        wake_at = min(coordinator.step(now), dispatcher.wake_at)
        outbox, dispatcher.outbox = dispatcher.outbox, []
        for number, message in outbox:
            assert isinstance(message, Hello | Question | End)
            if (machine := machines[number]) and (response := machine.receive(message)):
                dispatcher.receive(number, response, now)
        if not outbox:
            now = max(now, wake_at)
    return now
