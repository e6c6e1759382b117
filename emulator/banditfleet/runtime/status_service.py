"""The agent's side of `status` and `readmit`: it publishes the one and answers the other.

It has a connection of its own, so a broker that refuses these topics never disturbs the run.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np

from banditfleet.record.database import Database
from banditfleet.record.snapshots import standing_events
from banditfleet_agent.coordinator import Coordinator
from banditfleet_agent.dispatcher import log
from banditfleet_agent.events import Event
from banditfleet_agent.service import AgentService
from banditfleet_agent.status import StatusBoard, statuses_with_sleep
from banditfleet_core.errors import RunError
from banditfleet_core.mqtt.link import Link
from banditfleet_core.names import suggest
from banditfleet_core.protocol.messages import Confirmation, Decoder, MessageError, Readmission
from banditfleet_core.protocol.status import STATUS_EVERY_S, AgentState, Status
from banditfleet_core.protocol.topics import fleet_topic

_LOOK_EVERY_S = 0.25
_WAIT_FOR_DEVICES_S = 3.0  # before the first status, or a restart would show all as unreachable
_SAVE_EVERY_S = 60.0
_DENIED_AFTER_S = 30.0  # if our own status has not come back by then, the broker denies its topic
_KEPT_ANSWERS = 1_000
_RUNNING = b'"agent":"running"'
_decode: Decoder[Readmission] = Decoder.of(Readmission)


class StatusService:
    """`lasting` says that later runs use this fleet name. If not, the end clears the status."""

    def __init__(
        self,
        coordinator: Coordinator,
        service: AgentService,
        database: Database,
        fleet: str,
        *,
        lasting: bool,
        dated: Callable[[str], str],
    ) -> None:
        self._coordinator, self._agent, self._service = coordinator, coordinator.agent, service
        self._database, self._fleet, self._lasting = database, fleet, lasting
        self._topic, self._ids = fleet_topic(fleet, "status"), self._agent.settings.machines
        begun = database.get("begun") or time.time()
        self._board = StatusBoard(self._agent, coordinator.dispatcher, begun, dated)
        for row in standing_events(database):
            [event], written_at = database.events([row]), row[-1]
            self._board.note(event, written_at)
        self._heard_before: Mapping[str, float] = database.get("last_heard") or {}
        asked = self._agent.numbers.keys() & (database.get("readmitting") or ())
        self._readmitting = {self._agent.numbers[id] for id in asked}  # what the database has
        coordinator.readmitting |= self._readmitting
        self._answers: dict[str, Confirmation] = {}
        self._told_excluded = np.zeros(len(self._ids), np.bool_)
        self._publish_at = self._look_at = 0.0
        self._unheard_s = 0.0  # how long our status has not come back; -inf once that is settled
        self._save_at = time.monotonic() + _SAVE_EVERY_S
        self._connections = 0
        endpoint = service.link.endpoint
        if "*" not in endpoint.client_id:  # or the two connections would evict each other
            endpoint = replace(endpoint, client_id=f"{endpoint.client_id}-status")
        self._link = Link(
            endpoint,
            [self._topic, fleet_topic(fleet, "readmit")],
            log=logging.Logger("quiet", logging.ERROR),
            retry_refusals=True,
            backlog=16,
            will=lambda: (self._topic, self._heading("gone").encode()),
        )
        self._tell_devices()

    @asynccontextmanager
    async def serving(self, on_failure: Callable[[str], None]) -> AsyncIterator[None]:
        async with self._link:
            task = asyncio.create_task(self._serve(on_failure))
            try:
                yield
            finally:
                task.cancel()
                await asyncio.wait([task])
                self._board.update(statuses_with_sleep(self._coordinator), time.time())
                self._publish("ended" if self._coordinator.finished else "stopped")
                if not self._lasting:
                    self._link.post(self._topic, b"")
            if not task.cancelled():
                task.result()
        self._note_last_heard()

    def on_event(self, event: Event) -> None:
        self._board.note(event, time.time())

    def after_step(self) -> None:
        self._board.recent.advance()
        self._tell_devices()
        self._save_readmitting()

    async def _serve(self, on_failure: Callable[[str], None]) -> None:
        settled_at = time.monotonic() + _WAIT_FOR_DEVICES_S
        while self._coordinator.awaited_devices and time.monotonic() < settled_at:
            await asyncio.sleep(_LOOK_EVERY_S)
        try:
            while True:
                for topic, payload in await self._link.receive(self._look_at - time.monotonic()):
                    if topic != self._topic:
                        self._answer(payload)
                    elif _RUNNING in payload:
                        self._unheard_s = -math.inf
                    else:  # an earlier connection's will has replaced our status
                        self._publish_at = 0.0
                if time.monotonic() >= self._look_at:
                    self._look(time.monotonic())
        except RunError as error:
            on_failure(str(error))

    def _look(self, now: float) -> None:
        """Publish the status if it has changed or is due."""
        changed = self._board.update(statuses_with_sleep(self._coordinator), time.time())
        if changed or now >= self._publish_at or self._connections != self._link.connections:
            self._publish_at, self._connections = now + STATUS_EVERY_S, self._link.connections
            self._publish("running")
        if now >= self._save_at:
            self._save_at = now + _SAVE_EVERY_S
            self._note_last_heard()
            self._database.commit()
        self._unheard_s += _LOOK_EVERY_S * self._service.link.up
        if self._unheard_s > _DENIED_AFTER_S:
            self._unheard_s = -math.inf
            log.warning(
                "The broker does not carry %s, so `status` and `readmit` will not work. Give the "
                "agent a second connection and the topics in docs/reference/brokers.md, or run "
                "`banditfleet credentials` again.",
                self._topic,
            )
        # In a large fleet this takes a while, so it gets at most 1% of the time.
        wait_s = max(_LOOK_EVERY_S, 100 * (time.monotonic() - now))
        self._look_at = now + min(wait_s, STATUS_EVERY_S)

    def _heading(self, state: AgentState) -> Status:
        return Status(fleet=self._fleet, run=self._coordinator.dispatcher.run, agent=state)

    def _publish(self, state: AgentState) -> None:
        if self._link.up:
            status = self._board.describe(self._heading(state), self._last_heard(), time.time())
            self._link.post(self._topic, status.encode())

    def _last_heard(self) -> list[float | None]:
        heard = zip(self._ids, self._service.heard_at, strict=True)
        return [at or self._heard_before.get(id) for id, at in heard]

    def _note_last_heard(self) -> None:
        heard = zip(self._ids, self._last_heard(), strict=True)
        self._database.set("last_heard", {id: int(at) for id, at in heard if at})

    def _tell_devices(self) -> None:
        """Put a device's exclusion into its hello, so that it is told again after each boot."""
        excluded, dispatcher = self._agent.roster.excluded, self._coordinator.dispatcher
        for machine in (excluded != self._told_excluded).nonzero()[0].tolist():
            self._told_excluded[machine] = excluded[machine]
            if self._ids[machine] in self._agent.settings.devices:
                why = self._board.reason(machine) or "a rule convicted it"
                contact, told = dispatcher.contacts[machine], why if excluded[machine] else None
                contact.hello = contact.hello.model_copy(update={"excluded": told})
                dispatcher.outbox.append((machine, contact.hello))
                self._service.link.wake()

    def _answer(self, payload: bytes) -> None:
        try:
            request = _decode(payload)
        except MessageError as error:
            self._coordinator.dispatcher.drops.add("the operator", error)
            return
        if request.run != self._coordinator.dispatcher.run:
            return
        if request.token not in self._answers:
            if not (problem := self._objection(request.machine)):
                self._coordinator.readmitting.add(self._agent.numbers[request.machine])
                self._save_readmitting()
                self._service.link.wake()
            error_text = problem and problem[:1_000]
            self._answers[request.token] = Confirmation(token=request.token, error=error_text)
            if len(self._answers) > _KEPT_ANSWERS:
                del self._answers[next(iter(self._answers))]
        answer = self._answers[request.token].encode()
        self._link.post(fleet_topic(self._fleet, "readmitted"), answer)

    def _objection(self, id: str) -> str | None:
        """Why this machine cannot be readmitted, or None if it can."""
        if (machine := self._agent.numbers.get(id)) is None:
            return f"the fleet has no such machine; {suggest(id, self._ids)}"
        if not (exclusion := self._agent.settings.exclusion).compares:
            return f'only rules = "calibrated" can readmit, and this run has "{exclusion.rules}".'
        if machine not in self._agent.verdicts:
            return f"it is not excluded, but {statuses_with_sleep(self._coordinator)[machine]}."
        return None

    def _save_readmitting(self) -> None:
        """Commit now: the next batch may be far off, and a confirmed request must not be lost."""
        if self._readmitting != self._coordinator.readmitting:
            self._readmitting = set(self._coordinator.readmitting)
            self._database.set("readmitting", sorted(self._ids[m] for m in self._readmitting))
            self._database.commit()
