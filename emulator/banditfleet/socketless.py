"""The agent and its machines wired straight together: no sockets, and time that jumps."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

from banditfleet.scenario import FleetPlan
from banditfleet.scenario.faults import SERVICES, UNDO
from banditfleet.scoring import Scorekeeper
from banditfleet.summary import Summary
from banditfleet_agent.conductor import Conductor, Order
from banditfleet_agent.journal import Batch, Event, Opening
from banditfleet_core.errors import InputError
from banditfleet_core.messages import End, Hello, Question
from banditfleet_machines.machine import Machine
from banditfleet_machines.player import BanditPlayer


class _NoJournal:
    """A simulated run is never resumed, so it keeps nothing."""

    def batches(self) -> Iterator[Batch]:
        return iter(())

    def memos(self) -> dict[int, str | None]:
        return {}

    def unfinished(self) -> Opening | None:
        return None

    def write_opening(self, opening: Opening) -> None: ...

    def write_batch(self, batch: Batch, memos: dict[int, str | None]) -> None: ...

    def write_events(self, events: Sequence[Event]) -> None: ...

    def commit(self) -> None: ...


def play(plan: FleetPlan) -> Summary:
    """The summary that `run` gives for this plan, from the same state machines."""
    scorekeeper = Scorekeeper(plan)
    conductor = Conductor(plan.agent, "simulated", _NoJournal(), scorekeeper.add)
    machines = {id: _boot(plan, id, session=0) for id in plan.machine_ids}
    faults = deque(f for f in plan.faults if f.target not in SERVICES and f.do != "set-noise")
    started, down = set(machines), set[str]()
    now = 0.0
    while not conductor.finished:
        until = faults[0].at if faults else math.inf
        conductor.obey(Order(until, started=frozenset(started), down=frozenset(down)))
        up = [None if id in down else machine for id, machine in machines.items()]
        now = _play_until_held(conductor, up, now)
        started.clear()
        while faults and faults[0].at == until:
            fault = faults.popleft()
            if fault.do == "restart":
                machines[fault.target] = _boot(plan, fault.target, session=fault.at)
            gains, loses = (down, started) if fault.do in UNDO else (started, down)
            gains.add(fault.target)
            loses.discard(fault.target)
    return scorekeeper.summarize(conductor.agent, "failed")


def _boot(plan: FleetPlan, id: str, session: int) -> Machine:
    if (settings := plan.machines[id].bandit) is None:
        raise InputError(
            f'"{id}" is a real device, which cannot be simulated. Run the fleet, export the run, '
            "and simulate that file as a trace."
        )
    return Machine(BanditPlayer.emulated(settings), session)


def _play_until_held(conductor: Conductor, machines: list[Machine | None], now: float) -> float:
    dispatcher = conductor.dispatcher
    while not (conductor.finished or conductor.holding):
        dispatcher.tick(now)
        wake_at = min(conductor.step(now), dispatcher.wake_at)
        outbox, dispatcher.outbox = dispatcher.outbox, []
        for number, message in outbox:
            assert isinstance(message, Hello | Question | End)
            if (machine := machines[number]) and (response := machine.receive(message)):
                dispatcher.receive(number, response, now)
        if not outbox:
            now = max(now, wake_at)
    return now
