"""Plays a fleet in plain Python, with the agent and its machines wired straight together.

There are no sockets, and the clock jumps over each wait. The simulator uses it for a sweep too
short to compile for, and for a run that a user's compiled code cannot finish. Tests compare the
compiled kernel with it.
"""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from banditfleet.scenario.faults import Outages
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.summary import Scorekeeper, Summary
from banditfleet_agent.coordinator import Coordinator, RunUntil
from banditfleet_agent.events import Event, SecondChance
from banditfleet_agent.journal import Batch, BatchHeader
from banditfleet_core.arrays import Ints
from banditfleet_core.protocol.messages import End, Hello, Question
from banditfleet_machines.machine import Machine


class _CountingJournal:
    """A simulated run is never resumed, so this keeps nothing but a count."""

    second_chances = 0

    def memos(self) -> dict[int, str | None]:
        return {}

    def unfinished(self) -> BatchHeader | None:
        return None

    def write_header(self, header: BatchHeader) -> None: ...

    def write_batch(self, batch: Batch, memos: dict[int, str | None]) -> None: ...

    def write_events(self, events: Sequence[Event]) -> None:
        self.second_chances += sum(isinstance(event, SecondChance) for event in events)

    def commit(self) -> None: ...


def play(plan: FleetPlan) -> Summary:
    """The summary that `run` gives for this plan, from the same state machines."""
    run = InProcessRun(plan)
    run.play_through(math.inf)
    return run.summary()


class InProcessRun:
    """One run, which can be played a stretch at a time."""

    def __init__(self, plan: FleetPlan) -> None:
        self._plan, self._scorekeeper, self._journal = plan, Scorekeeper(plan), _CountingJournal()
        self._coordinator = Coordinator(
            plan.agent, "simulated", self._journal, self._scorekeeper.add
        )
        self._machines = {id: Machine(plan.player(id)(), 0) for id in plan.machine_ids}
        self._faults = deque(
            f for f in plan.fleet_faults if f.starts_or_ends_outage or f.verb.boots
        )
        self._outages = Outages(started=self._machines)
        self._now = 0.0

    @property
    def second_chances(self) -> int:
        return self._journal.second_chances

    def pulled(self) -> Ints:
        """The pulls so far, laid out as in `RunState.pulled`."""
        return np.asarray(self._scorekeeper.save()["rows"])

    def commands(self) -> Ints:
        """The commands so far, by machine and arm."""
        return self._coordinator.agent.evidence.counts.copy()

    def excluded_at(self, id: str) -> int:
        """0 while the machine is not excluded."""
        agent = self._coordinator.agent
        machine = agent.numbers[id]
        return agent.verdicts[machine][0] if agent.roster.excluded[machine] else 0

    def summary(self) -> Summary:
        """Of the rounds so far. Until the run has ended, its outcome is `failed`."""
        return self._scorekeeper.summarize(self._coordinator.agent, "failed")

    def play_through(self, last_round: float) -> None:
        coordinator, faults, outages = self._coordinator, self._faults, self._outages
        while not coordinator.finished and coordinator.agent.round < last_round:
            until = min(faults[0].at, last_round) if faults else last_round
            started, down = frozenset(outages.started), frozenset(outages.down)
            coordinator.run_until(RunUntil(until, started=started, down=down))
            up = [None if id in down else machine for id, machine in self._machines.items()]
            self._now = _play_until_held(coordinator, up, self._now)
            outages.started.clear()
            while faults and faults[0].at == until:
                fault = faults.popleft()
                if fault.verb.boots:
                    rebooted = Machine(self._plan.player(fault.target)(), fault.at)
                    self._machines[fault.target] = rebooted
                outages.follow(fault)


def _play_until_held(coordinator: Coordinator, machines: list[Machine | None], now: float) -> float:
    """Pass messages to and fro until the agent reaches its goal. Returns the time by then."""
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
