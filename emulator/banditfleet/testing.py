"""The `start_fleet` fixture's value, and the running fleet that a test drives."""

import asyncio
import functools
import inspect
import shlex
import signal
import threading
import warnings
from collections.abc import Callable, Coroutine
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, cast, get_args

from pydantic import ValidationError

from banditfleet.record.database import Database
from banditfleet.record.folder import DATABASE_FILE, read, recorded_summary
from banditfleet.record.verify import verify
from banditfleet.result import Result
from banditfleet.runtime import operating
from banditfleet.runtime.launch import Launch
from banditfleet.runtime.supervisor import RunOverError
from banditfleet.scenario import faults
from banditfleet.scenario.errors import explain
from banditfleet.scenario.faults import Fault
from banditfleet.scenario.keywords import load_keywords
from banditfleet.scenario.loading import Source
from banditfleet.tasks.fleet.timeline import timelines
from banditfleet_agent.agent import RULE_SETS
from banditfleet_agent.events import Event, Excluded, Injected
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.mqtt.endpoint import Endpoint, endpoint
from banditfleet_core.mqtt.impairment import Direction, Impairment
from banditfleet_core.names import suggest
from banditfleet_core.protocol.topics import OPERATOR_USER
from banditfleet_machines.noise import Noise

if TYPE_CHECKING:
    from banditfleet.tasks.fleet.scenario.plan import FleetPlan
    from banditfleet.tasks.fleet.summary import Summary

__tracebackhide__ = True

_REPLAY_FILE = "replay.toml"

_POLL_S = 0.01
_FAULT_KEYS = [each.name for each in fields(Fault) if each.name not in ("at", "do", "target")]

P = ParamSpec("P")
T = TypeVar("T")
_Method = Callable[Concatenate["Fleet", P], Coroutine[Any, Any, T]]


class LoopThread:
    """The event loop of a test's fleets. It can clean them up even if the test's loop is gone."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._calls: list[tuple[str, Coroutine[Any, Any, Any]]] = []

    def call(self, name: str, work: Callable[[], Coroutine[Any, Any, T]]) -> Coroutine[Any, Any, T]:
        """Once awaited, the work cannot be cancelled, so that no fault is left half applied."""

        async def relay() -> T:
            __tracebackhide__ = True
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(shield(), self._loop))

        async def shield() -> T:
            __tracebackhide__ = True
            return await asyncio.shield(work())

        self._calls.append((name, call := relay()))
        return call

    def wait_for(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return asyncio.run_coroutine_threadsafe(work(), self._loop).result()

    def close(self) -> list[str]:
        """Stop the loop, and return the names of the calls that were never awaited."""
        self.wait_for(self._loop.shutdown_asyncgens)
        self.wait_for(self._loop.shutdown_default_executor)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        forgotten = []
        for name, call in self._calls:
            if inspect.getcoroutinestate(call) == inspect.CORO_CREATED:
                call.close()
                forgotten.append(name)
        return forgotten


def _step(method: _Method[P, T]) -> _Method[P, T]:
    """Run the method on the fleet's loop. Steps run one at a time, in the order of awaiting."""

    @functools.wraps(method)
    def call(fleet: "Fleet", /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        async def in_turn() -> T:
            async with fleet._turn:
                return await method(fleet, *args, **kwargs)

        return fleet._loop_thread.call(method.__name__, in_turn)

    return call


class PremiseWarning(UserWarning):
    """A test's faults let the rules exclude an honest machine with a chance above δ."""


class Fleet:
    """Rounds are played only while a test awaits them, so each fault lands on an exact round."""

    def __init__(self, launch: Launch, folder: Path, loop_thread: LoopThread) -> None:
        self.folder = folder
        self.round = 0
        """The last round played."""
        self._launch, self._loop_thread = launch, loop_thread
        self._turn = asyncio.Lock()
        self._running = self._has_started = self._expect_checked = False
        self._result: Result | None = None
        self._injected: list[Fault] = []
        self._applied: list[Fault] = []
        self._breach: str | None = None

    @property
    def plan(self) -> "FleetPlan":
        return cast("FleetPlan", self._launch.plan)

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
    def summary(self) -> "Summary":
        """The summary of the rounds so far. Until the end, its outcome is `interrupted`."""
        with read(self.folder) as record:
            return cast("Summary", recorded_summary(record))

    def endpoint(self, username: str) -> Endpoint:
        """The broker's address and a login, for a client of the test's own."""
        return endpoint(self._launch.supervisor.url, username, self._launch.supervisor.secret)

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
        if machine not in self.plan.machines:
            fix = suggest(str(machine), self.plan.machine_ids)
            raise InputError(f'There is no machine "{machine}"; {fix}')
        if self._running:
            until = self.plan.agent.rounds if within is None else self.round + within
            await self._play(self._launch.advance(until, until_excluded=machine))
        verdict = timelines(self.events, self.round)[machine].condition.verdict
        if isinstance(verdict, Excluded):
            return verdict
        status = self.summary.machines[machine].status
        raise AssertionError(f'"{machine}" is not excluded at round {self.round:,}, but {status}.')

    @_step
    async def apply(self, do: str, /, target: str, *, mid_batch: bool = False, **keys: Any) -> None:
        """Apply any fault now. `keys` are those of an entry of `[[faults]]`, such as `for_s`.

        The methods below are short for this.
        """
        await self._apply(do, target, mid_batch=mid_batch, **keys)

    @_step
    async def inject(self, /, machine: str, **noise: Any) -> None:
        """Give a machine a built-in noise model, written as in a scenario, from its next pull."""
        await self._apply("set-noise", machine, noise=noise)

    @_step
    async def readmit(self, machine: str) -> None:
        """Put an excluded machine or a suspect back with a clean record, from the next round."""
        await self._apply("readmit", machine)

    @_step
    async def kill(
        self, target: str, *, for_s: float | None = None, mid_batch: bool = False
    ) -> None:
        """SIGKILL a machine or a client, or for `for_s` seconds the "broker" or the "agent".

        With `mid_batch`, those two go down during the next batch, which is then played out.
        """
        await self._apply("kill", target, for_s=for_s, mid_batch=mid_batch)

    @_step
    async def restart(self, machine: str) -> None:
        """Start a killed machine in a new process, and wait until the agent has heard it."""
        await self._apply("restart", machine)

    @_step
    async def freeze(
        self, target: str, *, for_s: float | None = None, mid_batch: bool = False
    ) -> None:
        """Like `kill`, with SIGSTOP: its connection stays open, and nothing comes over it."""
        await self._apply("freeze", target, for_s=for_s, mid_batch=mid_batch)

    @_step
    async def thaw(self, machine: str) -> None:
        await self._apply("thaw", machine)

    @_step
    async def partition(self, machine: str, *, direction: Direction | None = None) -> None:
        """Cut a machine's connection, and keep it from making another.

        With a `direction` it stays connected, and only the messages that go that way are lost.
        """
        await self._apply("partition", machine, direction=direction)

    @_step
    async def blackhole(self, target: str, *, for_s: float | None = None) -> None:
        """Let nothing pass on a machine's connection, which stays open and is dead for good.

        This and the next two also take the "broker" for `for_s` seconds, and then hit everyone.
        """
        await self._apply("blackhole", target, for_s=for_s)

    @_step
    async def refuse(
        self, target: str, *, for_s: float | None = None, code: int | None = None
    ) -> None:
        """Close a machine's connection, and refuse new ones: TCP, or with a `code` their logins."""
        await self._apply("refuse", target, for_s=for_s, code=code)

    @_step
    async def stall(self, target: str, *, for_s: float | None = None) -> None:
        """Close a machine's connection. New ones are accepted, and never answered."""
        await self._apply("stall", target, for_s=for_s)

    @_step
    async def heal(self, machine: str) -> None:
        await self._apply("heal", machine)

    @_step
    async def disconnect(self, machine: str) -> None:
        """Break a machine's connection once, and wait until the agent has heard it again."""
        await self._apply("disconnect", machine)

    @_step
    async def set_link(self, /, machine: str, **link: Any) -> None:
        """Give a machine another link, written as in a scenario. With no keys, a sound one."""
        await self._apply("set-link", machine, link=link)

    @_step
    async def finish(self) -> Result:
        """Play to the end. Fails if the record is not sound, or if `[expect]` is not met."""
        self._expect_checked = True
        if self.plan.is_endless:
            raise InputError("The run has no end to play to. Give it rounds, or only advance().")
        result = await self._end()
        if result.unmet:
            raise AssertionError("\n".join(result.unmet))
        return result

    async def _start(self) -> Self:
        async with self._turn:
            await self._launch.__aenter__()
            self._running, self.round = True, self._launch.round
            self._check_premise()
            if not self.plan.hardware:  # the test starts those devices only after this returns
                await self._play(self._launch.advance(self.round))
            self._has_started = True
        return self

    async def _close(self) -> None:
        """Stop a run that the test left unfinished, and raise any failure that it has not seen."""
        if self._running:
            self._launch.supervisor.stop()
        async with self._turn:
            if self._running:
                self._launch.supervisor.stop()  # it may still have been starting at the first stop
                await self._end()
        if self._result and not self._expect_checked and self.plan.expect:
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
        self.round = cast("Summary", result.summary).rounds
        if result.problem:
            has_failed_test = self._launch.culprit and self._has_started
            raise (AssertionError if has_failed_test else RunError)(result.problem)
        if not self._verification:
            raise AssertionError(str(self._verification))
        return result

    async def _apply(self, do: str, target: str, *, mid_batch: bool = False, **keys: Any) -> None:
        fault = self._parse_fault(do, target, keys)
        self._check_unfinished(_method_name(do))
        self._check(fault, mid_batch=mid_batch)
        if fault.verb.acts_on == "verdict":
            await operating.readmit(self.endpoint(OPERATOR_USER), self.name, target)
        self._write_replay(fault)
        if fault.verb.acts_on == "noise":
            await self._inject(fault)
        elif fault.needs_launcher:
            applying = self._apply_mid_batch(fault) if mid_batch else self._launch.apply(fault)
            await self._play(applying)
        if fault.verb.boots:
            await self._repeat_lost_injection(target)

    async def _apply_mid_batch(self, fault: Fault) -> None:
        """Play one batch, with the fault between its requests and their replies.

        The machines are frozen until the batch is open, and the target from then on. So the moment
        is the same in every run.
        """
        launch, supervisor, settings = self._launch, self._launch.supervisor, self.plan.agent
        barriers = [scheduled.at for scheduled in self.plan.faults if scheduled.at > fault.at]
        check = RULE_SETS[settings.exclusion.rules].next_check(settings, fault.at)
        last = min(fault.at + settings.batch, check, *barriers)
        up = [id for id in supervisor.hosts if id not in (*launch.outages.down, *self.plan.clients)]
        await launch.advance(fault.at)  # every machine that was brought back has been heard
        for id in up:
            await supervisor.apply(Fault(fault.at, "freeze", id))
        playing = asyncio.create_task(launch.advance(last))
        while not playing.done() and self._last_opened() <= fault.at:
            await asyncio.sleep(_POLL_S)
        playing.cancel()
        await asyncio.gather(playing, return_exceptions=True)
        await supervisor.target_of(fault).signal(signal.SIGSTOP)
        for id in up:
            await supervisor.apply(Fault(fault.at, "thaw", id))
        await launch.apply(fault)
        await launch.advance(last)

    def _write_replay(self, fault: Fault) -> None:
        """Add the fault to `_REPLAY_FILE`: the scenario, with the test's faults after its own."""
        self._applied.append(fault)
        plan = self.plan
        tables = [*plan.resolved.get("faults", ()), *map(faults.as_table, self._applied)]
        replay = replace(plan, resolved={**plan.resolved, "faults": tables})
        replay.save(self._launch.folder, name=_REPLAY_FILE)

    def _last_opened(self) -> int:
        """The last round of the batch whose requests the agent has sent."""
        with closing(Database(self._launch.folder / DATABASE_FILE, writable=False)) as database:
            return int((database.get("opening") or [0])[0])

    async def _inject(self, fault: Fault) -> None:
        assert fault.noise is not None
        await self._play(self._launch.advance(self.round))  # the machine has joined the run
        await operating.inject(self.endpoint(OPERATOR_USER), self.name, fault.target, fault.noise)
        self._injected.append(fault)
        self._check_premise()

    async def _repeat_lost_injection(self, machine: str) -> None:
        """Until a reply has carried it to the agent, an injection exists only in its machine."""
        if last := {fault.target: fault for fault in self._injected}.get(machine):
            recorded = (e for e in self.events if isinstance(e, Injected) and e.machine == machine)
            if not any(event.round >= last.at for event in recorded):
                await self._inject(replace(last, at=self.round))

    def _parse_fault(self, do: str, target: str, keys: dict[str, Any]) -> Fault:
        if do not in faults.VERBS:
            raise InputError(f'There is no fault "{do}"; {suggest(str(do), list(faults.VERBS))}')
        if key := min(keys.keys() - _FAULT_KEYS, default=None):
            raise InputError(f'{do}: there is no key "{key}"; {suggest(key, _FAULT_KEYS)}')
        if (direction := keys.get("direction")) not in (None, *get_args(Direction)):
            raise InputError(f'direction is {direction!r}. Give "to-agent" or "to-machine".')
        if "noise" in keys:
            keys["noise"] = self._parse_noise(keys["noise"])
        if "link" in keys:
            try:
                keys["link"] = Impairment.model_validate(keys["link"])
            except ValidationError as error:
                raise InputError(f"link: {explain(error, Impairment, keys['link'])}") from None
        return Fault(self.round, do, target, **keys)

    def _parse_noise(self, keys: dict[str, Any]) -> Noise:
        try:
            noise = Noise.model_validate(keys)
            noise.check(len(self.plan.agent.arms))
        except ValidationError as error:
            raise InputError(f"noise: {explain(error, Noise, keys)}") from None
        except ValueError as error:
            raise InputError(f"noise: {error}") from None
        return noise

    def _check(self, fault: Fault, *, mid_batch: bool) -> None:
        """A scenario's checks, with errors that name the call, and those that only a test needs."""
        plan, target, outages = self.plan, fault.target, self._launch.outages
        later = (f for f in plan.faults if f.at > fault.at and f.target == target)
        if fault.starts_or_ends_outage and any(
            f.starts_or_ends_outage or f.verb.returns_at_once for f in later
        ):
            raise InputError(
                f'The scenario still has faults for "{target}". '
                "Advance past them, or take them out of it."
            )
        try:
            named = {id: [id] for id in (*plan.machine_ids, *plan.clients)}
            targets = faults.Targets(named, plan.devices, plan.hardware, plan.clients)
            faults.check(fault, targets, outages)
        except faults.FaultError as error:
            key, problem = error.args
            detail = problem if key in ("do", "target") else f"{key} {problem}"
            raise InputError(f'{_method_name(fault.do)}("{target}"): {detail}') from None
        if fault.verb.acts_on == "noise" and (outage := outages.down.get(target)):
            raise InputError(f'"{target}" is down from a {outage.do}. Bring it back first.')
        if mid_batch and not (fault.on_service and fault.verb.acts_on == "process"):
            raise InputError(
                "mid_batch is only for the broker and the agent, killed or frozen. Leave it out."
            )
        if fault.stops_broker and not self._launch.supervisor.broker:
            raise InputError(
                'A test can stop only a broker that it started. Use broker="embedded" or '
                '"mosquitto".'
            )

    def _check_premise(self) -> None:
        """The agent hears of an injection only with the next pull, so a test is told here."""
        told, self._breach = self._breach, self.plan.breach(self._injected)
        if self._breach and self._breach != told:
            warnings.warn(self._breach, PremiseWarning, stacklevel=1)

    def _check_unfinished(self, verb: str) -> None:
        if not self._running:
            raise InputError(f"Cannot {verb}: the run ended at round {self.round:,}.")


class StartFleet:
    """Starts any number of fleets for one test, and stops them all at its end."""

    def __init__(self, folder: Path, seed: int | None) -> None:
        self.fleets: list[Fleet] = []
        self._folder, self._seed = folder, seed
        self._loop_thread = LoopThread()

    def __call__(
        self,
        scenario: Source = None,
        *,
        broker: str = "embedded",
        out: str | Path | None = None,
        listen: str | None = None,
        no_tls: bool = False,
        compose: bool = False,
        scheduler: str | None = None,
        **keys: Any,
    ) -> Coroutine[Any, Any, Fleet]:
        """A fleet that holds before its first round. The named options are those of `run`.

        `keys` change the scenario's keys or, without one, are the scenario. `machines=4` is short
        for four honest machines, node-1 to node-4.
        """
        plan = load_keywords(scenario, keys)
        if plan.task_name != "fleet":
            raise InputError(
                "A covert run has no faults to inject. Test it with banditfleet.run_async."
            )
        if self._seed is not None and not plan.seed_given:
            plan = plan.with_seed(self._seed)
        folder = self._folder / str(len(self.fleets) + 1) if out is None else Path(out)
        launch = Launch(
            plan,
            broker=broker,
            out=folder,
            listen=listen,
            no_tls=no_tls,
            compose=compose,
            scheduler=scheduler,
            by_hand=True,
            tested=_expected_active(cast("FleetPlan", plan)),
        )
        self.fleets.append(fleet := Fleet(launch, folder, self._loop_thread))
        return self._loop_thread.call("start_fleet", fleet._start)

    def describe(self) -> str:
        """For a failed test: where each run's folder is, and how to repeat the run."""
        lines = []
        for fleet in self.fleets:
            again = "" if fleet.plan.seed_given else f" (repeat with --fleet-seed={fleet.seed})"
            lines += [f"seed: {fleet.seed}{again}", f"run folder: {fleet.folder}"]
            if fleet._applied:
                command = shlex.join(["banditfleet", "run", str(fleet.folder / _REPLAY_FILE)])
                lines.append(f"replay: {command}")
        return "\n".join(lines)

    def close(self) -> list[str]:
        """Stop every fleet, and return the problems that the test has not seen."""
        try:
            problems = self._loop_thread.wait_for(self._close_fleets)
        finally:
            forgotten = self._loop_thread.close()
        return [f"{name}() did nothing. Put `await` before it." for name in forgotten] + problems

    async def _close_fleets(self) -> list[str]:
        closed = await asyncio.gather(*(f._close() for f in self.fleets), return_exceptions=True)
        return [str(problem) for problem in closed if problem]


def _expected_active(plan: "FleetPlan") -> set[str]:
    """The device programs that may not drop out. A test fails as soon as one of them does."""
    expected = plan.machine_ids if plan.expect.active is None else plan.expect.active
    return plan.programs.keys() & expected


def _method_name(do: str) -> str:
    return "inject" if do == "set-noise" else do.replace("-", "_")
