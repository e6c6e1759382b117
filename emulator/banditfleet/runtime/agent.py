"""The agent's process: connects the agent to the broker, its run folder and whoever watches."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Set
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from banditfleet.record.folder import Record, claim, hosting_of
from banditfleet.result import AnySummary
from banditfleet.runtime.children import Parent, collect_rarely
from banditfleet.runtime.status_service import StatusService
from banditfleet.scenario.plans import Plan
from banditfleet.updates import Notice, Observer, Progress, Update
from banditfleet_agent.coordinator import Coordinator, RunUntil
from banditfleet_agent.dispatcher import Health, Holdup, log
from banditfleet_agent.events import Event, Injected, PremiseBroken, RunResumed
from banditfleet_agent.service import STRANGER, AgentService
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.mqtt.endpoint import KEEPALIVE_S, Endpoint
from banditfleet_core.protocol.topics import DEFAULT_FLEET

_PROGRESS_EVERY_S = 0.25
_HOLDUPS_EVERY_S = 0.1
_SAVE_EVERY_S = 5.0
_LAUNCHER_SILENT_S = 4.0  # well within a worker's lease
_LOGIN_S = 0.01  # of each machine, when thousands log in at once
_WARN_OF_WAL_BYTES = 10_000_000

# In a large fleet these jobs take a while, so each gets at most this share of the time.
_PROGRESS_SHARE, _HEALTH_SHARE = 0.01, 0.002


@dataclass(frozen=True)
class Ending:
    summary: AnySummary
    problem: str | None = None  # why the run failed


class AgentHost:
    """Runs the agent, and records what it does.

    It plays no round until `run_until` says how far. Once there, it calls `on_hold` and waits.
    """

    def __init__(
        self, record: Record, endpoint: Endpoint, fleet: str, watch: Observer, *, timeout_s: float
    ) -> None:
        self.on_hold: Callable[[int], None] = lambda round: None
        with _notices(logging.getLogger("banditfleet.compiling"), logging.INFO, watch):
            self._hosted = hosting_of(record.plan).open_run(record)
        self._record, self._database, self._watch = record, record.database, watch
        self._service = AgentService(
            self._hosted.coordinator,
            endpoint,
            fleet,
            deadline_s=record.plan.timing.deadline_s,
            timeout_s=timeout_s,
            endless=record.plan.is_endless,
        )
        self._fleet = fleet
        self._status: StatusService | None = None
        self._earlier_health = self._database.health()
        self._problem: str | None = None
        self._notes: list[Event] = []
        self._down: Set[str] = frozenset()  # by a fault
        self._excusing_all: asyncio.TimerHandle | None = None
        self._report_hold = True
        self._show_at = self._save_at = self._write_health_at = 0.0
        self._warn_of_wal_bytes = _WARN_OF_WAL_BYTES

    def run_until(self, limit: RunUntil) -> None:
        self._hosted.coordinator.run_until(limit)
        self._down = limit.down
        self._report_hold = True
        self._service.link.wake()

    def play_to_the_end(self) -> None:
        self.run_until(RunUntil(started=set(self._record.plan.machine_ids) - self._hosted.missing))

    def lose(self, loss: "Lose") -> None:
        """An exit before the first round has been recorded always fails the run."""
        coordinator = self._hosted.coordinator
        if loss.fails_run or (loss.has_exited and self._hosted.round == 0):
            self.stop(loss.why)
        elif isinstance(coordinator, Coordinator) and not coordinator.finished:
            log.warning("%s", loss.why)
            (coordinator.give_up_on if loss.has_exited else coordinator.go_on_without)(loss.machine)
            self._service.link.wake()

    def excuse(self, excuse: "Excuse") -> None:
        """If no further one comes, the launcher is suspended, and the workers end all machines."""
        if self._excusing_all:
            self._excusing_all.cancel()
        self._excusing_all = asyncio.get_running_loop().call_later(
            _LAUNCHER_SILENT_S,
            lambda: self.excuse(Excuse(frozenset(self._record.plan.emulated_ids))),
        )
        if not excuse.machines:
            return
        dispatcher = self._hosted.coordinator.dispatcher
        reconnect_s = KEEPALIVE_S + _LOGIN_S * len(excuse.machines)
        until = self._service.broker_time + reconnect_s + self._record.plan.timing.deadline_s
        for machine, contact in enumerate(dispatcher.contacts):
            if contact.name in excuse.machines and contact.name not in self._down:
                dispatcher.excuse(machine, until)

    def holdups(self) -> list[Holdup]:
        """The programs that keep the run waiting just now."""
        coordinator, plan = self._hosted.coordinator, self._record.plan
        if not isinstance(coordinator, Coordinator) or coordinator.finished:
            return []
        ids, now = plan.devices.intersection(plan.programs), self._service.broker_time
        return [holdup for id in sorted(ids) if (holdup := coordinator.holdup(id, now))]

    def note(self, event: Event) -> None:
        """Record an event from outside the agent, after its next step."""
        self._notes.append(event)

    def stop(self, problem: str | None = None) -> None:
        """End as `interrupted`, or with a problem as `failed`. Either can be resumed."""
        self._problem = self._problem or problem
        self._service.stop()

    async def run(self) -> Ending:
        self._database.on_event = self._on_event
        try:
            self._begin()
            with _notices(log, logging.WARNING, self._watch):
                await self._serve()
        except RunError as error:
            # What is in memory may be ahead of the record, if writing is what failed.
            self._database.rollback()
            self._problem = str(error)
            health = self._health()
            self._hosted = hosting_of(self._record.plan).open_run(self._record)
        else:
            health = self._health()
        return self._end(health)

    async def _serve(self) -> None:
        async with AsyncExitStack() as stack:
            if isinstance(coordinator := self._hosted.coordinator, Coordinator):
                lasting = self._fleet == (self._record.plan.fleet or DEFAULT_FLEET)
                self._status = StatusService(
                    coordinator,
                    self._service,
                    self._database,
                    self._fleet,
                    lasting=lasting,
                    dated=self._hosted.dated,
                )
                await stack.enter_async_context(self._status.serving(on_failure=self.stop))
            await self._service.run(self._after_step)

    def _begin(self) -> None:
        # A real device's readings cannot be played again, so they must survive a power cut.
        self._database.begin_recording(durable=bool(self._record.plan.devices))
        if self._database.get("begun"):
            self._database.write_events([RunResumed(self._hosted.round, None, "The run resumes.")])
        self._database.set("begun", time.time())
        self._database.commit()
        plan = self._record.plan
        if plan.changes and plan.changes[-1].round == self._hosted.round:
            self._watch(plan.change_event())  # it was recorded before anyone watched
        self._check_premise()

    def _check_premise(self) -> None:
        if premise := self._hosted.check_premise(self._notes):
            if premise.breach and premise.is_new:
                self.note(PremiseBroken(self._hosted.round, None, premise.breach))
            self._service.announce_premise(premise.injections, premise.breach)

    def _after_step(self) -> None:
        if self._status:
            self._status.after_step()
        now = time.monotonic()
        if now >= self._write_health_at:
            self._database.write_health(self._health())
            self._write_health_at = _next_turn(now, _SAVE_EVERY_S, _HEALTH_SHARE)
            self._save_at = now
        if self._notes or now >= self._save_at:
            self._save_at = now + _SAVE_EVERY_S
            self._save()
            self._checkpoint()
        if (now := time.monotonic()) >= self._show_at:
            self._watch(self._hosted.progress())
            self._show_at = _next_turn(now, _PROGRESS_EVERY_S, _PROGRESS_SHARE)
        coordinator = self._hosted.coordinator
        if self._report_hold and coordinator.holding and not coordinator.finished:
            self._report_hold = False
            self.on_hold(self._hosted.round)

    def _save(self) -> None:
        self._database.write_events(self._notes)
        self._notes = []
        self._database.commit()

    def _checkpoint(self) -> None:
        """Bring run.db itself up to date, and warn if a reader has long prevented that."""
        if (waiting := self._database.checkpoint()) > self._warn_of_wal_bytes:
            self._warn_of_wal_bytes = 2 * waiting
            log.warning(
                "Another program has a query or a transaction open on %s, so its log has grown to "
                "%d MB. It grows until that program is done. Close it before the disk fills.",
                self._database.path,
                waiting // 1_000_000,
            )

    def _end(self, health: dict[str, Health]) -> Ending:
        finished = self._hosted.coordinator.finished
        summary = self._hosted.summary("failed" if self._problem else "interrupted")
        problem = None if finished else self._problem
        try:
            self._database.write_health(health)
            self._save()
            self._record.write_summary(summary, final=finished)
        except RunError as error:
            problem = problem or str(error)
        self._watch(self._hosted.progress())
        log.info("The run ends: %s. %s", summary.outcome, problem or "")
        return Ending(cast(AnySummary, summary), problem)

    def _health(self) -> dict[str, Health]:
        dispatcher = self._hosted.coordinator.dispatcher
        health = {contact.name: contact.health for contact in dispatcher.contacts}
        health[""] = Health(dropped=dispatcher.drops.counts[STRANGER])
        earlier = self._earlier_health
        return earlier | health | {id: health[id] + earlier[id] for id in earlier.keys() & health}

    def _on_event(self, event: Event) -> None:
        log.info("Round %d, %s: %s: %s", event.round, event.kind, event.machine or "-", event.text)
        self._watch(event)
        if self._status:
            self._status.on_event(event)
        if isinstance(event, Injected):
            self._check_premise()


@dataclass(frozen=True)
class Held:
    """From the agent's process: it has played as far as it was told, and waits after this round."""

    round: int


@dataclass(frozen=True)
class Stop:
    """To the agent's process: end the run. With a problem, it ends as `failed`."""

    problem: str | None


@dataclass(frozen=True)
class Lose:
    """To the agent's process: this machine's program has exited, or is not to be waited for."""

    machine: str
    why: str
    has_exited: bool = False
    fails_run: bool = False  # unless that has just finished


@dataclass(frozen=True)
class Excuse:
    """To the agent's process, each second of a run on a cluster: whose worker is in trouble.

    That trouble is not the scenario's, so these machines miss no deadline for it.
    """

    machines: frozenset[str]


async def agent_job(
    plan: Plan, folder: Path, endpoint: Endpoint, fleet: str, timeout_s: float, parent: Parent
) -> Ending:
    def watch(update: Update) -> None:
        if not (isinstance(update, Progress) and parent.channel.congested):
            parent.channel.send(update)

    def on_command(command: RunUntil | Event | Lose | Excuse | Stop) -> None:
        if isinstance(command, RunUntil):
            host.run_until(command)
        elif isinstance(command, Event):
            host.note(command)
        elif isinstance(command, Lose):
            host.lose(command)
        elif isinstance(command, Excuse):
            host.excuse(command)
        else:
            host.stop(command.problem)

    def tell_holdups() -> None:
        for holdup in host.holdups():
            parent.channel.send(holdup)
        asyncio.get_running_loop().call_later(_HOLDUPS_EVERY_S, tell_holdups)

    collect_rarely(len(plan.machine_ids))
    with claim(folder, plan) as record:
        host = AgentHost(record, endpoint, fleet, watch, timeout_s=timeout_s)
        host.on_hold = lambda round: parent.channel.send(Held(round))
        parent.on_command, parent.on_stop = on_command, host.stop
        if plan.programs:
            tell_holdups()
        return await host.run()


def _next_turn(began: float, every_s: float, share: float) -> float:
    """When to repeat a job that was just done, so that it takes at most `share` of the time."""
    return began + max(every_s, (time.monotonic() - began) / share)


@contextmanager
def _notices(log: logging.Logger, level: int, watch: Observer) -> Iterator[None]:
    """Within the block, show the log's messages of this level and above to the user."""

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            watch(Notice(record.getMessage()))

    handler = Forward(level)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def refuse_outages(plan: Plan) -> None:
    """An agent that runs alone does not control the other processes, so it cannot stop them."""
    if fault := next((fault for fault in plan.faults if fault.needs_launcher), None):
        raise InputError(
            f'The scenario would {fault.do} "{fault.target}" at round {fault.at:,}, which only '
            "`run` and `simulate` can do. Use one of them (`run --compose` plays in containers), "
            "or keep only set-noise and readmit."
        )
