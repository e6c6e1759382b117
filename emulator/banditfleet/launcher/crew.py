"""A run's processes: starting them, hearing from them, and doing them harm."""

import asyncio
import math
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from banditfleet.endpoints import endpoint
from banditfleet.hosting.agent import Ending
from banditfleet.hosting.machines import machine_spec
from banditfleet.launcher import jobs
from banditfleet.launcher.brokers import local_url
from banditfleet.launcher.child import Done, Job
from banditfleet.launcher.nursery import Child, Nursery
from banditfleet.news import News, Notice, Watch
from banditfleet.record.folder import LOGS
from banditfleet.scenario import FleetPlan, Plan
from banditfleet_broker.serving import BrokerSettings
from banditfleet_core.errors import BanditfleetError
from banditfleet_core.topics import AGENT_USER

_BROKER_START_S = 60.0


class RunOverError(Exception):
    """What was being waited for will not come, since the run has ended or is being stopped."""


class Crew:
    def __init__(self, plan: Plan, folder: Path, fleet: str, watch: Watch) -> None:
        self.nursery = Nursery(self._hear)
        self.url = ""
        self.secret: str | None = None  # that of a broker which this crew started
        self.broker: Child | None = None
        self.agent: Child | None = None
        self.hosts: dict[str, Child] = {}  # each emulated machine's process
        self.held_at: int | None = None
        self.ending: Ending | None = None
        self.stopping = False
        self.problem: str | None = None
        self.watch_error: Exception | None = None
        self._plan, self._folder, self._fleet, self._watch = plan, folder, fleet, watch
        self._expected_to_go: set[Child] = set()
        self._dead: set[Child] = set()  # those that went unasked
        self._replies: list[object] = []
        self._news = asyncio.Event()

    def stop(self, problem: str | None = None) -> None:
        if not self.stopping:
            self.stopping, self.problem = True, problem
            self._news.set()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self.stopping or self.ending:
                raise RunOverError
            self._news.clear()
            await self._news.wait()

    async def pause(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self.until(lambda: False)
        except TimeoutError:
            pass

    async def start_broker(self, settings: BrokerSettings) -> BrokerSettings:
        """Returns the settings that bring the same broker back, on the same port."""
        self.broker = await self._start("the broker", "broker", partial(jobs.broker, settings))
        listening = await self._reply(self.broker, _BROKER_START_S)
        settings = replace(settings, port=listening.port)
        self.url, self.secret = local_url(settings), settings.secret
        return settings

    async def start_agent(self) -> None:
        faults = self._plan.faults if isinstance(self._plan, FleetPlan) else ()
        outage_s = sum(fault.for_s or 0 for fault in faults)
        work = partial(
            jobs.agent,
            *(self._plan, self._folder, endpoint(self.url, AGENT_USER, self.secret), self._fleet),
            max(self._plan.timing.start_timeout_s, 10) + outage_s,
        )
        self.held_at = None
        self.agent = await self._start("the agent", "agent", work)

    async def start_machines(self, ids: Sequence[str]) -> None:
        specs = [machine_spec(self._plan, id, self.url, self.secret) for id in ids]
        name = ids[0] if len(ids) == 1 else f"{ids[0]} and {len(ids) - 1} more"
        # The launcher decides when a run is over, so they wait as long as they must. But a user's
        # broker may refuse their logins or topics, which only a finite patience reports.
        patience_s = math.inf if self.secret else sys.float_info.max
        work = partial(jobs.machines, specs, self._fleet, patience_s)
        self.hosts.update(dict.fromkeys(ids, await self._start(name, "machines", work)))

    async def kill(self, child: Child) -> None:
        self._expected_to_go.add(child)
        await self.signal(child, signal.SIGKILL)
        await self.until(lambda: child.gone)

    async def signal(self, child: Child, number: signal.Signals) -> None:
        await self.until(lambda: child.pid or child.gone)
        child.signal(number)

    async def partition(self, machine: str, *, cut: bool) -> None:
        host = self.hosts[machine]
        host.send(jobs.Partition(machine, cut))
        await self._reply(host, self._plan.timing.start_timeout_s)

    async def stop_agent(self, within_s: float) -> None:
        """Have it write down the summary so far, if it is there to do so."""
        if self.agent and not self.agent.gone and not self.ending:
            self.agent.signal(signal.SIGCONT)
            self.agent.send(jobs.Stop(self.problem))
            await asyncio.wait([self.agent.listening], timeout=within_s)

    async def _start(self, name: str, log: str, work: Callable[..., Any]) -> Child:
        return await self.nursery.start(name, Job(work, self._folder / LOGS / f"{log}.log"))

    async def _reply(self, child: Child, within_s: float) -> Any:
        """None from a machine's process that has died, since the run goes on without it."""
        problem = (
            f"The process of {child.name} has hung for {within_s:g} s; its log is {child.log}."
        )
        alarm = asyncio.get_running_loop().call_later(within_s, self.stop, problem)
        try:
            await self.until(lambda: self._replies or (child.gone and not self.stopping))
        finally:
            alarm.cancel()
        return self._replies.pop() if self._replies else None

    def _tell(self, news: News) -> None:
        try:
            self._watch(news)
        except Exception as error:
            self.watch_error = self.watch_error or error
            self.stop()

    def _mourn(self, child: Child) -> None:
        self._dead.add(child)
        text = f"The process of {child.name} has died; its log is {child.log}."
        if child in (self.agent, self.broker):
            self.stop(text)
        elif all(self.hosts.get(id) in self._dead for id in self._plan.machine_ids):
            self.stop(f"{text} No machine is left.")
        else:
            self._tell(Notice(text))

    def _hear(self, child: Child, message: object) -> None:
        match message:
            case jobs.Held(round):
                self.held_at = round
            case jobs.Listening() | jobs.Partition():
                self._replies.append(message)
            case Done(result):
                self._expected_to_go.add(child)
                if isinstance(result, Ending):
                    self.ending = result
                elif isinstance(result, BanditfleetError):
                    self.stop(str(result))
            case None if child not in self._expected_to_go and not self.ending:
                self._mourn(child)
            case _ if isinstance(message, News):
                self._tell(message)
        self._news.set()
