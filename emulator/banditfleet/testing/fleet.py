"""A running fleet, as a test drives it."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from banditfleet import injection
from banditfleet.endpoints import endpoint
from banditfleet.launcher.crew import RunOverError
from banditfleet.launcher.launch import Launch
from banditfleet.record.folder import read
from banditfleet.result import Result, load
from banditfleet.scenario import Expect, Fault, FleetPlan
from banditfleet.scenario.keys import Verb
from banditfleet.summary import Summary
from banditfleet.testing import misuse
from banditfleet.testing.backstage import Backstage
from banditfleet.testing.mid_batch import strike_mid_batch
from banditfleet.verification import verify
from banditfleet_agent.journal import Event
from banditfleet_core.endpoint import Endpoint
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.topics import OPERATOR_USER
from banditfleet_machines.noise import Noise

__tracebackhide__ = True

P = ParamSpec("P")
T = TypeVar("T")
_Method = Callable[Concatenate["Fleet", P], Coroutine[Any, Any, T]]


def _step(method: _Method[P, T]) -> _Method[P, T]:
    """Steps are taken backstage, one at a time, in the order that they were awaited."""

    @functools.wraps(method)
    def call(fleet: "Fleet", /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        async def in_turn() -> T:
            async with fleet._turn:
                return await method(fleet, *args, **kwargs)

        return fleet._backstage.call(method.__name__, in_turn)

    return call


class Fleet:
    """Rounds are played only while a test awaits them, so each fault lands on an exact round."""

    def __init__(self, launch: Launch, folder: Path, backstage: Backstage) -> None:
        self.folder = folder
        self.round = 0
        """The last round played."""
        self._launch, self._backstage = launch, backstage
        self._turn = asyncio.Lock()
        self._running = self._judged = False
        self._result: Result | None = None
        self._injected: dict[str, tuple[int, Noise]] = {}

    @property
    def plan(self) -> FleetPlan:
        return cast(FleetPlan, self._launch.plan)

    @property
    def seed(self) -> int:
        return self.plan.seed

    @property
    def name(self) -> str:
        """The fleet's name in its topics."""
        return self._launch.fleet

    @property
    def events(self) -> list[Event]:
        with read(self.folder) as record:
            return record.database.events()

    @property
    def summary(self) -> Summary:
        """That of the rounds so far. Until the end, its outcome is `interrupted`."""
        return cast(Summary, load(self.folder).summary)

    def endpoint(self, username: str) -> Endpoint:
        """The broker's address and a login, for a client of the test's own."""
        return endpoint(self._launch.crew.url, username, self._launch.crew.secret)

    @_step
    async def advance(self, to: int) -> None:
        """Play through round `to`, and the scenario's faults on the way."""
        self._check_unfinished("advance")
        if to not in range(self.round, (last := self.plan.agent.rounds) + 1):
            raise InputError(f"Cannot advance to {to!r}. Give a round from {self.round} to {last}.")
        await self._play(self._launch.advance(to))
        if self.round < to:
            raise AssertionError(f"Every machine was excluded by round {self.round:,}.")

    @_step
    async def wait_for_exclusion(self, machine: str, *, within: int | None = None) -> Event:
        """Play until the machine is excluded. Fails at the run's end, or after `within` rounds."""
        misuse.check_machine(self.plan, machine, emulated=False)
        if self._running:
            until = self.plan.agent.rounds if within is None else self.round + within
            await self._play(self._launch.advance(until, until_excluded=machine))
        for event in self.events:
            if (event.kind, event.machine) == ("excluded", machine):
                return event
        status = self.summary.machines[machine].status
        raise AssertionError(f'"{machine}" is not excluded at round {self.round:,}, but {status}.')

    @_step
    async def inject(self, /, machine: str, **noise: Any) -> None:
        """Give a machine a built-in noise model, written as in a scenario, from its next pull."""
        self._check_unfinished("inject")
        misuse.check_machine(self.plan, machine)
        if outage := self._launch.down.get(machine):
            raise InputError(f'"{machine}" is down from a {outage}. Bring it back first.')
        await self._inject(machine, misuse.check_noise(self.plan, noise))

    @_step
    async def kill(
        self, target: str, *, for_s: float | None = None, mid_batch: bool = False
    ) -> None:
        """SIGKILL a machine, or for `for_s` seconds the "broker" or the "agent".

        With `mid_batch`, those two are struck during the next batch, which is then played out.
        """
        await self._apply("kill", target, for_s, mid_batch=mid_batch)

    @_step
    async def restart(self, machine: str) -> None:
        """Start a killed machine in a new process, and wait until the agent has heard it."""
        await self._apply("restart", machine)
        # Until a reply has carried it to the agent, an injection lives only in its machine.
        if machine in self._injected:
            at, noise = self._injected[machine]
            taken = [e.round for e in self.events if (e.kind, e.machine) == ("injected", machine)]
            if max(taken, default=-1) < at:
                await self._inject(machine, noise)

    @_step
    async def freeze(
        self, target: str, *, for_s: float | None = None, mid_batch: bool = False
    ) -> None:
        """Like `kill`, with SIGSTOP: its connection stays open, and nothing comes over it."""
        await self._apply("freeze", target, for_s, mid_batch=mid_batch)

    @_step
    async def thaw(self, machine: str) -> None:
        await self._apply("thaw", machine)

    @_step
    async def partition(self, machine: str) -> None:
        """Cut a machine's connection, and keep it from making another."""
        await self._apply("partition", machine)

    @_step
    async def heal(self, machine: str) -> None:
        await self._apply("heal", machine)

    @_step
    async def finish(self) -> Result:
        """Play to the end. Fails if the record is not sound, or if `[expect]` is not met."""
        self._judged = True
        result = await self._end()
        if result.unmet:
            raise AssertionError("\n".join(result.unmet))
        return result

    async def _start(self) -> Self:
        async with self._turn:
            await self._launch.__aenter__()
            self._running, self.round = True, self._launch.round
            if not self.plan.agent.devices:  # a test needs the address before it can start one
                await self._play(self._launch.advance(self.round))
        return self

    async def _close(self) -> None:
        """Stop a run that the test left unfinished, and raise what the test has overlooked."""
        if self._running:
            self._launch.crew.stop()
        async with self._turn:
            if self._running:
                self._launch.crew.stop()  # it may have been still starting
                await self._end()
        if self._result and not self._judged and self.plan.expect != Expect():
            raise AssertionError("The scenario's [expect] was never checked. Await finish().")

    async def _play(self, playing: Coroutine[Any, Any, None]) -> None:
        try:
            await playing
            self.round = self._launch.round
        except RunOverError:
            await self._end()

    async def _end(self) -> Result:
        if self._running:
            self._running = False
            try:
                self._result = await self._launch.finish()
            finally:
                await self._launch.__aexit__()
            self._verification = await asyncio.to_thread(verify, self.folder)
        result = self._result
        assert result
        self.round = cast(Summary, result.summary).rounds
        if result.problem:
            raise RunError(result.problem)
        if not self._verification:
            raise AssertionError(str(self._verification))
        return result

    async def _apply(
        self, do: Verb, target: str, for_s: float | None = None, *, mid_batch: bool = False
    ) -> None:
        self._check_unfinished(do)
        fault = Fault(self.round, do, target, for_s)
        misuse.check_fault(self._launch, self.plan, fault, mid_batch=mid_batch)
        if mid_batch:
            await self._play(strike_mid_batch(self._launch, self.plan, fault))
        else:
            await self._play(self._launch.apply(fault))

    async def _inject(self, machine: str, noise: Noise) -> None:
        await self._play(self._launch.advance(self.round))  # the machine has joined the run
        await injection.inject(self.endpoint(OPERATOR_USER), self.name, machine, noise)
        self._injected[machine] = self.round, noise

    def _check_unfinished(self, verb: str) -> None:
        if not self._running:
            raise InputError(f"Cannot {verb}: the run ended at round {self.round:,}.")
