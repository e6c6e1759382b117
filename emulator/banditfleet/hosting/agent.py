"""The agent's service, with its run folder and whoever is watching."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from banditfleet.hosting.machines import emulated_ids
from banditfleet.hosting.tasks import AnySummary, open_task
from banditfleet.news import Notice, Watch
from banditfleet.record.folder import Record
from banditfleet.scenario import FleetPlan, Plan
from banditfleet_agent.conductor import Order
from banditfleet_agent.dispatcher import log
from banditfleet_agent.health import Health
from banditfleet_agent.journal import Event
from banditfleet_agent.service import STRANGER, AgentService
from banditfleet_core.endpoint import Endpoint
from banditfleet_core.errors import InputError, RunError

_PROGRESS_EVERY_S = 0.25
_HEALTH_EVERY_S = 5.0


@dataclass(frozen=True)
class Ending:
    summary: AnySummary
    problem: str | None = None  # why the run failed


class AgentHost:
    """It holds at the last recorded round until `obey`, and calls `on_hold` at each hold."""

    def __init__(
        self, record: Record, endpoint: Endpoint, fleet: str, watch: Watch, *, patience_s: float
    ) -> None:
        self.on_hold: Callable[[int], None] = lambda round: None
        self.task = open_task(record)
        self._record, self._database, self._watch = record, record.database, watch
        self._service = AgentService(
            self.task.conductor,
            endpoint,
            fleet,
            deadline_s=record.plan.timing.deadline_s,
            patience_s=patience_s,
        )
        self._earlier_health = self._database.health()
        self._problem: str | None = None
        self._notes: list[Event] = []
        self._hold_is_news = True
        self._show_at = self._save_at = 0.0

    def obey(self, order: Order) -> None:
        self.task.conductor.obey(order)
        self._hold_is_news = True
        self._service.link.wake()

    def play_to_the_end(self) -> None:
        self.obey(Order(started=set(self._record.plan.machine_ids) - self.task.missing))

    def note(self, event: Event) -> None:
        self._notes.append(event)

    def stop(self, problem: str | None = None) -> None:
        """End as `interrupted`, or with a problem as `failed`. Either can be resumed."""
        self._problem = self._problem or problem
        self._service.stop()

    async def run(self) -> Ending:
        self._database.on_event = self._tell
        try:
            self._begin()
            with _warnings_to(self._watch):
                await self._service.run(self._after_step)
        except RunError as error:
            # What is in memory may be ahead of the record, if writing is what failed.
            self._database.rollback()
            self._problem = str(error)
            health = self._health()
            self.task = open_task(self._record)
        else:
            health = self._health()
        return self._end(health)

    def _begin(self) -> None:
        # Devices outlast a power cut here, and their readings cannot be played again.
        plan = self._record.plan
        self._database.begin_recording(durable=emulated_ids(plan) != list(plan.machine_ids))
        if self._database.get("begun"):
            self._database.write_events(
                [Event(self.task.round, "resumed", None, "The run resumes.")]
            )
        self._database.set("begun", time.time())
        self._database.commit()

    def _after_step(self) -> None:
        now = time.monotonic()
        if self._notes or now >= self._save_at:
            self._save_at = now + _HEALTH_EVERY_S
            self._save(self._health())
        if now >= self._show_at:
            self._watch(self.task.progress())
            # In a large fleet this takes a while, so it gets at most 2% of the time.
            self._show_at = now + max(_PROGRESS_EVERY_S, 50 * (time.monotonic() - now))
        conductor = self.task.conductor
        if self._hold_is_news and conductor.holding and not conductor.finished:
            self._hold_is_news = False
            self.on_hold(self.task.round)

    def _save(self, health: dict[str, Health]) -> None:
        self._database.write_events(self._notes)
        self._notes = []
        self._database.write_health(health)
        self._database.commit()

    def _end(self, health: dict[str, Health]) -> Ending:
        finished = self.task.conductor.finished
        summary = self.task.summary("failed" if self._problem else "interrupted")
        problem = None if finished else self._problem
        try:
            self._save(health)
            self._record.write_summary(summary, final=finished)
        except RunError as error:
            problem = problem or str(error)
        self._watch(self.task.progress())
        log.info("The run ends: %s. %s", summary.outcome, problem or "")
        return Ending(summary, problem)

    def _health(self) -> dict[str, Health]:
        dispatcher = self.task.conductor.dispatcher
        health = {peer.name: peer.health for peer in dispatcher.peers}
        health[""] = Health(dropped=dispatcher.drops.counts[STRANGER])
        return {id: new + self._earlier_health.get(id, Health()) for id, new in health.items()}

    def _tell(self, event: Event) -> None:
        log.info("Round %d, %s: %s: %s", event.round, event.kind, event.machine or "-", event.text)
        self._watch(event)


@contextmanager
def _warnings_to(watch: Watch) -> Iterator[None]:
    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            watch(Notice(record.getMessage()))

    handler = Forward(logging.WARNING)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def refuse_outages(plan: Plan) -> None:
    """An agent alone has no hold on the other processes, so it cannot take them down."""
    faults = plan.faults if isinstance(plan, FleetPlan) else ()
    if fault := next((fault for fault in faults if fault.do != "set-noise"), None):
        raise InputError(
            f'The scenario would {fault.do} "{fault.target}" at round {fault.at:,}, which only '
            "`run` and `simulate` can do. Use one of them, or keep only the set-noise faults."
        )
