"""One run over real processes or containers, from the first round to the result."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from banditfleet.record.folder import claim, new_folder
from banditfleet.result import Result, load
from banditfleet.runtime import brokers
from banditfleet.runtime.children import allow_open_files
from banditfleet.runtime.children.containers import check_docker
from banditfleet.runtime.container_supervisor import ContainerSupervisor, check_for_containers
from banditfleet.runtime.programs import check_command
from banditfleet.runtime.supervisor import RunOverError, Supervisor
from banditfleet.scenario.faults import Fault, Outages, fault_event
from banditfleet.scenario.loading import check_classes
from banditfleet.scenario.plans import Plan
from banditfleet.updates import Observer, ignore
from banditfleet_agent.coordinator import RunUntil
from banditfleet_broker import serving
from banditfleet_core.errors import BanditfleetError, InputError, RunError
from banditfleet_core.files import expanded

_AGENT_STOP_S = 10.0


class Launch:
    """An async context manager. Inside it, rounds are played only by `advance` and `finish`.

    Every fault is a barrier: the agent holds while one is applied, and the next round waits for
    each machine that was brought back. `by_hand` says that `apply` may be called.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        broker: str = "embedded",
        out: Path | None = None,
        processes: int | None = None,
        listen: str | None = None,
        no_tls: bool = False,
        watch: Observer = ignore,
        by_hand: bool = False,
        compose: bool = False,
    ) -> None:
        if processes is not None and processes < 1:
            raise InputError(f"processes is {processes}. Give 1 or more.")
        check_classes(plan)
        for id, program in plan.programs.items():
            if program.is_container and not compose:
                raise InputError(
                    f'"{id}" is a container. Add --compose, or in Python compose=True.'
                )
            check_command(f"machines.{id}.{'build' if program.build else 'command'}", program)
        self.plan = plan
        # Called before any process starts.
        self.on_supervisor: Callable[[Supervisor], None] = lambda supervisor: None
        self.outages = Outages(started=plan.machine_ids)
        self._broker, self._out, self._processes, self._watch = broker, out, processes, watch
        self.own_broker = brokers.own_broker(plan, broker, listen, no_tls=no_tls)
        self.fleet = brokers.fleet_name(plan, shared_broker=self.own_broker is None)
        self._compose = compose
        if compose:
            check_for_containers(plan, self.own_broker)
        self._schedule = deque(fault for fault in plan.faults if fault.needs_launcher)
        degraded = {fault.target for fault in plan.faults if fault.verb.acts_on == "link"}
        self._relayed = {id for id in plan.programs if by_hand or id in degraded or plan.link(id)}

    async def __aenter__(self) -> Self:
        allow_open_files(len(self.plan.machine_ids))
        # A run that cannot have its broker leaves no folder behind.
        if self.own_broker and self._compose:
            check_docker()
            serving.check(replace(self.own_broker, kind="embedded"))  # the image has Mosquitto
        elif self.own_broker:
            serving.check(self.own_broker)
        else:
            await brokers.check_reachable(self._broker, self.fleet)
        self.folder = expanded(self._out) if self._out else new_folder()
        with claim(self.folder, self.plan) as record:
            self.plan = record.plan
        kind = ContainerSupervisor if self._compose else Supervisor
        self.supervisor = kind(self.plan, self.folder, self.fleet, self._watch)
        self.supervisor.relayed = self._relayed
        self.on_supervisor(self.supervisor)
        async with AsyncExitStack() as stack:
            with suppress(RunOverError):
                await self.supervisor.open(stack)
                await self._start()
            if self.supervisor.problem and not self.supervisor.agent:
                raise RunError(self.supervisor.problem)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    @property
    def round(self) -> int:
        """The last round played."""
        return self.supervisor.held_at or 0

    async def advance(self, until: float = math.inf, until_excluded: str | None = None) -> None:
        """Play up to a round or an exclusion, and the scenario's faults on the way.

        Raises `RunOverError` if the run ends first.
        """
        while True:
            barrier = self._schedule[0].at if self._schedule else math.inf
            await self._run_until(min(until, barrier), until_excluded)
            if self.round < barrier:
                return
            while self._schedule and self._schedule[0].at == barrier:
                await self._apply(self._schedule.popleft())

    async def apply(self, fault: Fault) -> None:
        """A fault that is not in the scenario. It returns once a machine brought back is heard."""
        await self._apply(fault)
        assert self.supervisor.agent
        self.supervisor.agent.send(fault_event(fault))
        await self._run_until(self.round)

    async def finish(self) -> Result:
        """Play to the end, or until `supervisor.stop`. The result says so if the run failed."""
        with suppress(RunOverError):
            await self.advance()
        await self.supervisor.stop_agent(_AGENT_STOP_S)
        await self._stack.aclose()
        if self.supervisor.watch_error:
            raise self.supervisor.watch_error
        if ending := self.supervisor.ending:
            return Result(self.folder, self.plan, ending.summary, ending.problem)
        result = load(self.folder)  # the agent was not there to give one
        if self.supervisor.problem and result.summary.outcome == "interrupted":
            failed = result.summary.model_copy(update={"outcome": "failed"})
            result = Result(self.folder, result.plan, failed, self.supervisor.problem)
        with suppress(BanditfleetError), claim(self.folder, self.plan) as record:
            record.write_summary(result.summary, final=result.finished)
        return result

    async def _start(self) -> None:
        if self.own_broker:
            await self.supervisor.start_broker(self.own_broker)
        else:
            self.supervisor.url = self._broker
        await self.supervisor.start_agent()
        for ids in self._groups():
            if self.supervisor.stopping:
                raise RunOverError
            await self.supervisor.start_machines(ids)
        await self.supervisor.until(lambda: self.supervisor.held_at is not None)
        # A resumed run has had its earlier faults. Only those that still last are redone.
        latest = {}
        while self.round and self._schedule and self._schedule[0].at <= self.round:
            fault = self._schedule.popleft()
            if not fault.verb.reconnects:
                latest[fault.target, fault.is_machine_outage] = fault
        for fault in latest.values():
            if (fault.verb.undone_by or fault.link) and not fault.on_service:
                await self._apply(fault)

    def _groups(self) -> list[list[str]]:
        """The machines of each process. A program, or one that gets a signal, is alone in it."""
        ids = self.plan.emulated_ids
        marked = {fault.target for fault in self._schedule if fault.verb.acts_on == "process"}
        shared = [id for id in ids if id not in marked]
        count = min(self._processes or len(shared), len(shared))
        alone = [*self.plan.programs, *(id for id in ids if id in marked)]
        return [[id] for id in alone] + [shared[i::count] for i in range(count)]

    async def _run_until(self, until: float, until_excluded: str | None = None) -> None:
        await self.supervisor.until(
            lambda: self.supervisor.held_at is not None and not self.supervisor.stopping
        )
        assert self.supervisor.agent
        down = frozenset({*self.outages.down, *self.supervisor.exited})
        started = frozenset(self.outages.started - down)
        self.outages.started.clear()
        self.supervisor.held_at = None
        self.supervisor.agent.send(RunUntil(until, until_excluded, started, down))
        await self.supervisor.until(lambda: self.supervisor.held_at is not None)

    async def _apply(self, fault: Fault) -> None:
        if fault.verb.acts_on == "link":
            await self.supervisor.apply_to_link(fault)
        else:
            await self.supervisor.apply(fault.do, fault.target)
        self.outages.follow(fault)
        if fault.for_s is not None and fault.verb.undone_by:
            await self.supervisor.pause(fault.for_s)
            await self.supervisor.apply(fault.verb.undone_by, fault.target)
            # The machines may have to reconnect, and none may miss a deadline for that.
            self.outages.started = set(self.supervisor.hosts) - set(self.outages.down)
