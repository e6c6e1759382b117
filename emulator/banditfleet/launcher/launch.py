"""One run over real processes, from the first round to the result."""

import math
import signal
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Self

from banditfleet.files import expanded
from banditfleet.hosting.fleet_task import fault_event
from banditfleet.hosting.machines import emulated_ids
from banditfleet.hosting.open_files import allow_open_files
from banditfleet.launcher import brokers
from banditfleet.launcher.crew import Crew, RunOverError
from banditfleet.launcher.nursery import Child
from banditfleet.news import Watch, ignore
from banditfleet.record.folder import claim, new_folder
from banditfleet.result import Result, stopped_result
from banditfleet.scenario import Fault, FleetPlan, Plan, check_classes
from banditfleet.scenario.faults import SERVICES, UNDO
from banditfleet_agent.conductor import Order
from banditfleet_broker import serving
from banditfleet_core.errors import BanditfleetError, InputError, RunError

_LAST_WORDS_S = 10.0


class Launch:
    """An async context manager. Inside it, rounds are played only by `advance` and `finish`.

    Every fault is a barrier: the agent holds while one is applied, and the next round waits for
    each machine that was brought back.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        broker: str = "embedded",
        out: Path | None = None,
        processes: int | None = None,
        listen: str | None = None,
        watch: Watch = ignore,
    ) -> None:
        if processes is not None and processes < 1:
            raise InputError(f"processes is {processes}. Give 1 or more.")
        check_classes(plan)
        self.plan = plan
        self.on_crew: Callable[[Crew], None] = lambda crew: None  # before any process starts
        self.down: dict[str, str] = {}  # the verb that took each machine down
        self._broker, self._out, self._processes, self._watch = broker, out, processes, watch
        self._own_broker = brokers.own_broker(plan, broker, listen)
        self.listening_on = self._own_broker.host if self._own_broker else None
        self.fleet = brokers.fleet_name(plan, shared_broker=self._own_broker is None)
        faults = plan.faults if isinstance(plan, FleetPlan) else ()
        self._schedule = deque(fault for fault in faults if fault.do != "set-noise")
        self._started = set(plan.machine_ids)  # those that the next round must wait for

    async def __aenter__(self) -> Self:
        allow_open_files(len(self.plan.machine_ids))
        # A run that cannot have its broker leaves no folder behind.
        if self._own_broker:
            serving.check(self._own_broker)
        else:
            await brokers.knock(self._broker, self.fleet)
        self.folder = expanded(self._out) if self._out else new_folder()
        with claim(self.folder, self.plan) as record:
            self.plan = record.plan
        self.crew = Crew(self.plan, self.folder, self.fleet, self._watch)
        self.on_crew(self.crew)
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.crew.nursery)
            with suppress(RunOverError):
                await self._start()
            if self.crew.problem and not self.crew.agent:
                raise RunError(self.crew.problem)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    @property
    def round(self) -> int:
        """The last round played."""
        return self.crew.held_at or 0

    async def advance(self, until: float = math.inf, until_excluded: str | None = None) -> None:
        """Play up to a round or an exclusion, and the scenario's faults on the way.

        Raises `RunOverError` if the run ends first.
        """
        while True:
            barrier = self._schedule[0].at if self._schedule else math.inf
            await self._order(min(until, barrier), until_excluded)
            if self.round < barrier:
                return
            while self._schedule and self._schedule[0].at == barrier:
                await self._apply(self._schedule.popleft())

    async def apply(self, fault: Fault) -> None:
        """A fault that is not in the scenario. It returns once a machine brought back is heard."""
        await self._apply(fault)
        assert self.crew.agent
        self.crew.agent.send(fault_event(fault))
        await self._order(self.round)

    async def finish(self) -> Result:
        """Play to the end, or until `crew.stop`. The result says so if the run failed."""
        with suppress(RunOverError):
            await self.advance()
        await self.crew.stop_agent(_LAST_WORDS_S)
        await self._stack.aclose()
        if self.crew.watch_error:
            raise self.crew.watch_error
        if ending := self.crew.ending:
            return Result(self.folder, self.plan, ending.summary, ending.problem)
        result = stopped_result(self.folder, self.crew.problem)
        with suppress(BanditfleetError), claim(self.folder, self.plan) as record:
            record.write_summary(result.summary, final=result.finished)
        return result

    async def _start(self) -> None:
        if self._own_broker:
            self._own_broker = await self.crew.start_broker(self._own_broker)
        else:
            self.crew.url = self._broker
        await self.crew.start_agent()
        for ids in self._groups():
            if self.crew.stopping:
                raise RunOverError
            await self.crew.start_machines(ids)
        await self.crew.until(lambda: self.crew.held_at is not None)
        # A resumed run has had its earlier faults. Only the outages that still last are redone.
        outages = {}
        while self._schedule and self._schedule[0].at <= self.round:
            fault = self._schedule.popleft()
            outages[fault.target] = fault
        for fault in outages.values():
            if fault.do in UNDO and fault.target not in SERVICES:
                await self._apply(fault)

    def _groups(self) -> list[list[str]]:
        """The machines of each process. One that will be sent a signal has one to itself."""
        ids = emulated_ids(self.plan)
        marked = {fault.target for fault in self._schedule if fault.do in ("kill", "freeze")}
        shared = [id for id in ids if id not in marked]
        count = min(self._processes or len(shared), len(shared))
        return [[id] for id in ids if id in marked] + [shared[i::count] for i in range(count)]

    async def _order(self, until: float, until_excluded: str | None = None) -> None:
        await self.crew.until(lambda: self.crew.held_at is not None and not self.crew.stopping)
        assert self.crew.agent
        order = Order(until, until_excluded, frozenset(self._started), frozenset(self.down))
        self._started.clear()
        self.crew.held_at = None
        self.crew.agent.send(order)
        await self.crew.until(lambda: self.crew.held_at is not None)

    async def _apply(self, fault: Fault) -> None:
        if fault.for_s is not None:
            await self._take_down_service(fault, fault.for_s)
            return
        crew, id = self.crew, fault.target
        match fault.do:
            case "kill":
                await crew.kill(crew.hosts[id])
            case "restart":
                await crew.start_machines([id])
            case "freeze" | "thaw":
                number = signal.SIGSTOP if fault.do == "freeze" else signal.SIGCONT
                await crew.signal(crew.hosts[id], number)
            case "partition" | "heal":
                await crew.partition(id, cut=fault.do == "partition")
        if fault.do in UNDO:
            self.down[id] = fault.do
            self._started.discard(id)
        else:
            del self.down[id]
            self._started.add(id)

    async def _take_down_service(self, fault: Fault, for_s: float) -> None:
        crew = self.crew
        child: Child | None = crew.agent if fault.target == "agent" else crew.broker
        assert child
        if fault.do == "freeze":
            await crew.signal(child, signal.SIGSTOP)
            await crew.pause(for_s)
            await crew.signal(child, signal.SIGCONT)
        else:
            await crew.kill(child)
            await crew.pause(for_s)
            if fault.target == "agent":
                await crew.start_agent()
                await crew.until(lambda: crew.held_at is not None)
            elif self._own_broker:
                await crew.start_broker(self._own_broker)
        # The machines may have to reconnect, and none may miss a deadline for that.
        self._started = set(crew.hosts) - set(self.down)
