"""A run's processes: starts them, handles their messages and applies faults to them."""

import asyncio
import signal
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from banditfleet.record.folder import LOGS
from banditfleet.runtime.agent import Ending, Held, Lose, Stop, agent_job
from banditfleet.runtime.brokers import Listening, broker_job, local_url
from banditfleet.runtime.children import Child, Done, Job, ProcessGroup, Work
from banditfleet.runtime.machines import machine_spec, machines_job
from banditfleet.runtime.programs import Exited, log_name, program_job, program_spec
from banditfleet.scenario.faults import Fault
from banditfleet.scenario.plans import Plan
from banditfleet.updates import Notice, Observer, Update
from banditfleet_broker.access import BrokerSettings
from banditfleet_core.errors import BanditfleetError
from banditfleet_core.mqtt.endpoint import endpoint
from banditfleet_core.mqtt.impairment import Wire
from banditfleet_core.protocol.topics import AGENT_USER
from banditfleet_core.streams import machine_seed

_BROKER_START_S = 60.0


class RunOverError(Exception):
    """What was being waited for will not come, since the run has ended or is being stopped."""


class Supervisor:
    def __init__(self, plan: Plan, folder: Path, fleet: str, watch: Observer) -> None:
        self.process_group = ProcessGroup(self._on_message)
        self.url = ""
        self.secret: str | None = None  # that of a broker which this supervisor started
        self.broker: Child | None = None
        self.agent: Child | None = None
        self.hosts: dict[str, Child] = {}  # each machine's process
        self.relayed: set[str] = set()  # the programs whose links may get a fault
        self.held_at: int | None = None
        self.ending: Ending | None = None
        self.stopping = False
        self.problem: str | None = None
        self.watch_error: Exception | None = None
        self._plan, self._folder, self._fleet, self._watch = plan, folder, fleet, watch
        self._broker_settings: BrokerSettings | None = None
        self._expected_exits: set[Child] = set()
        self._dead: set[Child] = set()  # those that exited unexpectedly
        self._frozen: set[str] = set()
        self._broker_is_down = False  # by a fault
        self._links: dict[str, Fault] = {}  # each machine's last set-link
        self._replies: list[object] = []
        self._changed = asyncio.Event()

    @property
    def exited(self) -> set[str]:
        """The programs that are down, though no fault took them down."""
        return {id for id in self._plan.programs if self.hosts.get(id) in self._dead}

    @property
    def inner_url(self) -> str:
        """Where the agent and the emulated machines find the broker."""
        return self.url

    async def open(self, stack: AsyncExitStack) -> None:
        """Nothing that it starts outlives `stack`."""
        await stack.enter_async_context(self.process_group)

    def stop(self, problem: str | None = None) -> None:
        if not self.stopping:
            self.stopping, self.problem = True, problem
            self._changed.set()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self.stopping or self.ending:
                raise RunOverError
            self._changed.clear()
            await self._changed.wait()

    async def pause(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.until(lambda: False)

    async def start_broker(self, settings: BrokerSettings) -> None:
        self.broker = await self._fork("the broker", "broker.log", partial(broker_job, settings))
        listening = await self._reply(self.broker, _BROKER_START_S)
        self._broker_settings = replace(settings, port=listening.port)  # a restart keeps the port
        self.url, self.secret = local_url(self._broker_settings), settings.secret

    async def start_agent(self) -> None:
        outage_s = sum(fault.for_s or 0 for fault in self._plan.faults)
        as_agent = endpoint(self.inner_url, AGENT_USER, self.secret)
        work = partial(
            agent_job,
            *(self._plan, self._folder, as_agent, self._fleet),
            max(self._plan.timing.start_timeout_s, 10) + outage_s,
        )
        self.held_at = None
        self.agent = await self._start_agent(work)

    async def start_machines(self, ids: Sequence[str]) -> None:
        """Emulated machines in one process, or a program."""
        if ids[0] in self._plan.programs:
            await self._start_program(*ids)
            return
        specs = [machine_spec(self._plan, id, self.inner_url, self.secret) for id in ids]
        name = ids[0] if len(ids) == 1 else f"{ids[0]} and {len(ids) - 1} more"
        # Our own broker refuses only while it restarts. A user's broker means it.
        work = partial(machines_job, specs, self._fleet, retry_refusals=self.secret is not None)
        self.hosts.update(dict.fromkeys(ids, await self._start_host(name, work)))

    async def _start_program(self, id: str) -> None:
        plan, log = self._plan, log_name(id)
        wire = self._wire(id) if id in self.relayed else None
        spec = program_spec(id, plan.programs[id], self._fleet, self.url, self.secret, wire)
        if spec.note and id not in self.hosts:
            self._notify(Notice(spec.note))
        work = partial(program_job, spec, self._folder / LOGS / log)
        self.hosts[id] = await self._fork(id, log, work)

    def _wire(self, id: str) -> Wire:
        return Wire(self._plan.link(id), machine_seed(self._plan.seed, id))

    async def apply(self, do: str, target: str) -> None:
        """Carry out a verb on the process of a machine, the broker or the agent."""
        child = self.hosts.get(target) or {"agent": self.agent, "broker": self.broker}[target]
        assert child
        program = self._plan.programs.get(target)
        match do:
            case "kill" | "freeze" | "thaw" if program and not program.is_container:
                await self._hand_over(Fault(0, do, target))
            case "kill":
                self._expected_exits.add(child)
                await self.signal(child, signal.SIGKILL)
                await self.until(lambda: child.gone)
            case "restart" if child is self.agent:
                await self.start_agent()
                await self.until(lambda: self.held_at is not None)
            case "restart" if child is self.broker and self._broker_settings:
                await self.start_broker(self._broker_settings)
            case "restart":
                await self.start_machines([target])
            case "freeze":
                await self.signal(child, signal.SIGSTOP)
            case "thaw":
                await self.signal(child, signal.SIGCONT)
            case _:
                raise NotImplementedError(do)
        if target == "broker" and target not in self.hosts:
            self._broker_is_down = do in ("kill", "freeze")
        if do == "freeze":
            self._frozen.add(target)
        elif do in ("thaw", "restart"):
            self._frozen.discard(target)
            if target in self._links:
                await self._hand_over(self._links[target])

    async def apply_to_link(self, fault: Fault) -> None:
        """A machine that is killed or frozen gets its new link when it is back."""
        if fault.do == "set-link":
            self._links[fault.target] = fault
        if fault.target not in self._frozen:
            await self._hand_over(fault)

    async def _hand_over(self, fault: Fault) -> None:
        """Have the machine's process apply it, and wait until it has, or is gone."""
        self.hosts[fault.target].send(fault)
        await self._reply(self.hosts[fault.target], self._plan.timing.start_timeout_s)

    async def signal(self, child: Child, number: signal.Signals) -> None:
        await self.until(lambda: child.pid or child.gone)
        child.signal(number)

    async def stop_agent(self, within_s: float) -> None:
        """Have the agent write the summary so far, if it is still running."""
        if self.agent and not self.agent.gone and not self.ending:
            self.agent.signal(signal.SIGCONT)
            self.agent.send(Stop(self.problem))
            await asyncio.wait([self.agent.listening], timeout=within_s)

    async def _start_agent(self, work: Work) -> Child:
        return await self._fork("the agent", "agent.log", work)

    async def _start_host(self, name: str, work: Work) -> Child:
        return await self._fork(name, "machines.log", work)

    async def _fork(self, name: str, log: str, work: Work) -> Child:
        return await self.process_group.start(name, Job(work, self._folder / LOGS / log))

    async def _reply(self, child: Child, within_s: float) -> Any:
        """None from a machine's process that has died, since the run goes on without it."""
        problem = (
            f"The process of {child.name} has hung for {within_s:g} s; its log is {child.log}."
        )
        timer = asyncio.get_running_loop().call_later(within_s, self.stop, problem)
        try:
            await self.until(lambda: self._replies or (child.gone and not self.stopping))
        finally:
            timer.cancel()
        return self._replies.pop() if self._replies else None

    def _notify(self, update: Update) -> None:
        try:
            self._watch(update)
        except Exception as error:
            self.watch_error = self.watch_error or error
            self.stop()

    def _on_exit(self, child: Child, program: Exited | None = None) -> None:
        self._dead.add(child)
        text = f"The process of {child.name} has died; its log is {child.log}."
        if program:
            text = f"The program of {child.name} {program.how}. See {child.log}."
        if child in (self.agent, self.broker):
            self.stop(text)
        elif all(self.hosts.get(id) in self._dead for id in self._plan.machine_ids):
            self.stop(f"{text} No machine is left.")
        elif self.agent and child.name in self.exited:
            self.agent.send(Lose(child.name, text))
        else:
            self._notify(Notice(text))

    def _on_message(self, child: Child, message: object) -> None:
        match message:
            case Held(round):
                self.held_at = round
            case Listening() | Fault():
                self._replies.append(message)
            case Done(result):
                self._expected_exits.add(child)
                if isinstance(result, Ending):
                    self.ending = result
                elif isinstance(result, Exited) and not self.ending:
                    self._on_exit(child, result)
                elif isinstance(result, BanditfleetError):
                    self.stop(str(result))
            case None if child not in self._expected_exits and not self.ending:
                self._on_exit(child)
            case Notice(text) if self._broker_is_down and self.inner_url in text:
                pass  # the agent cannot know that this is meant, and would advise starting it
            case _ if isinstance(message, Update):
                self._notify(message)
        self._changed.set()
