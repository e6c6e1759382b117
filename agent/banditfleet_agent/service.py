"""The agent on its MQTT connection."""

import math
import random
import time
from collections.abc import Callable
from typing import Protocol

from banditfleet_agent.clock import BrokerClock
from banditfleet_agent.dispatcher import Dispatcher, log
from banditfleet_core.endpoint import Endpoint
from banditfleet_core.errors import RunError
from banditfleet_core.limits import MAX_MACHINES
from banditfleet_core.link import MAX_BACKOFF_S, Link
from banditfleet_core.messages import (
    SESSIONS,
    Announcement,
    Answer,
    Decoder,
    End,
    MessageError,
    Presence,
)
from banditfleet_core.topics import agent_topic, machine_of, machine_topic

STRANGER = "a sender outside the fleet"

_FIRST_ECHO_S = 5.0
_FAREWELL_S = 2.0
_decode_announcement: Decoder[Announcement] = Decoder.of(Announcement)


class Task(Protocol):
    """A state machine that puts questions to the machines through its dispatcher."""

    @property
    def dispatcher(self) -> Dispatcher: ...

    @property
    def answer(self) -> type[Answer]:
        """The kind of answer that it expects."""

    @property
    def finished(self) -> bool: ...

    def step(self, now: float) -> float:
        """Do what can be done now, and say when to call again if no message comes."""


class AgentService:
    """The agent hears its own announcements, which proves that the broker carries messages."""

    def __init__(
        self, task: Task, endpoint: Endpoint, fleet: str, *, deadline_s: float, patience_s: float
    ) -> None:
        self._task, self._dispatcher, self._fleet = task, task.dispatcher, fleet
        self._patience_s = patience_s
        ids = [peer.name for peer in task.dispatcher.peers]
        self._request_topics = [machine_topic(fleet, id, "request") for id in ids]
        self._senders = {machine_topic(fleet, id, "report"): m for m, id in enumerate(ids)}
        self._own_topic = agent_topic(fleet)
        self._decode: Decoder[Presence | Answer] = Decoder.of(Presence, task.answer)
        self._announcement = Announcement(
            run=task.dispatcher.run, session=random.randrange(SESSIONS), new=True
        )
        self._interval_s = min(1.0, deadline_s / 5)
        self._clock = BrokerClock(trust_s=2 * self._interval_s)
        self._announce_at = 0.0
        self._joined_at = math.inf
        self._connections = self._unheard = 0
        self._rival: tuple[int, float] | None = None  # its session, and since when it outranks us
        self._stopping = False
        self.link = Link(
            endpoint,
            [machine_topic(fleet, None, "report"), self._own_topic],
            log=log,
            patience_s=patience_s,
            backlog=5 * MAX_MACHINES,
        )

    def stop(self) -> None:
        """Leave the run unfinished. The machines are not told, so that it can resume."""
        self._stopping = True
        self.link.wake()

    async def run(self, after_step: Callable[[], None]) -> None:
        async with self.link:
            timeout_s = 0.0
            while not (self._task.finished or self._stopping):
                messages = await self.link.receive(timeout_s)
                real = time.monotonic()
                for topic, payload in messages:
                    self._hear(topic, payload, real)
                self._announce(real)
                timeout_s = self._announce_at - real
                if self._clock.proven_at is not None:
                    timeout_s = min(timeout_s, self._step(real))
                after_step()
            if self._task.finished:
                await self._say_farewell()

    def _step(self, real: float) -> float:
        now = self._clock.read(real)
        self._dispatcher.tick(now)
        wake_at = min(self._task.step(now), self._dispatcher.wake_at)
        for machine, message in self._dispatcher.outbox:
            self.link.post(self._request_topics[machine], message.encode())
        self._dispatcher.outbox.clear()
        return wake_at - now if self._clock.is_running(real) else math.inf

    def _announce(self, real: float) -> None:
        if self._connections != self.link.connections:
            self._connections, self._announce_at, self._unheard = self.link.connections, real, 0
            self._joined_at = min(self._joined_at, real)
            self._dispatcher.extend(2 * MAX_BACKOFF_S)  # the machines may be reconnecting too
        if real < self._announce_at:
            return
        self._announce_at = real + self._interval_s
        self._unheard += self.link.up
        self.link.post(self._own_topic, self._announcement.encode())
        limit_s = _FIRST_ECHO_S if self._clock.proven_at is None else self._patience_s
        if self._unheard * self._interval_s > max(limit_s, _FIRST_ECHO_S):
            raise RunError(
                f"The broker at {self.link.endpoint.url} accepts messages on {self._own_topic} "
                "and does not deliver them. It is silently denying that topic, so let the agent "
                "read and write it in the broker's access list."
            )

    def _hear(self, topic: str, payload: bytes, real: float) -> None:
        machine = self._senders.get(topic)
        try:
            if machine is not None:
                self._dispatcher.receive(machine, self._decode(payload), self._clock.read(real))
            elif topic == self._own_topic:
                self._hear_announcement(_decode_announcement(payload), real)
            else:
                raise MessageError(f"the scenario has no machine {machine_of(topic)!r:.120}")
        except MessageError as error:
            if machine is None:
                self._dispatcher.drops.add(STRANGER, error)
            else:
                self._dispatcher.drop(machine, error)

    def _hear_announcement(self, announcement: Announcement, real: float) -> None:
        if announcement.session == self._announcement.session:
            self._announcement = self._announcement.model_copy(update={"new": False})
            self._unheard = 0
            self._clock.prove(real)
        elif self._rival is None or self._rival[0] != announcement.session:
            # The broker's order decides who came first. One that has run for a while stays anyway.
            came_later = announcement.new and not self._announcement.new
            senior = came_later or real > self._joined_at + _FIRST_ECHO_S
            self._rival = announcement.session, math.inf if senior else real
        # An agent that has just died may have one announcement on its way, but not a series.
        elif real > self._rival[1] + 0.5 and not announcement.ended:
            raise RunError(
                f'Another agent is running the fleet "{self._fleet}" on this broker. Stop it, or '
                'give this one a name of its own with --set fleet="NAME".'
            )

    async def _say_farewell(self) -> None:
        """Tell the machines, again and again, until those that were there have signed off."""
        end = End(run=self._dispatcher.run).encode()
        last_word = self._announcement.model_copy(update={"ended": True}).encode()
        staying = set(self._senders.values())
        # After a resume that found the run over, nobody has been heard yet, so all are awaited.
        awaited = set(filter(self._dispatcher.is_present, staying)) or set(staying)
        give_up_at, send_at = time.monotonic() + _FAREWELL_S, 0.0
        while awaited & staying and (real := time.monotonic()) < give_up_at:
            if real >= send_at:
                send_at = real + _FAREWELL_S / 10
                for machine in staying:
                    self.link.post(self._request_topics[machine], end)
            for topic, payload in await self.link.receive(send_at - real):
                if topic in self._senders and self._is_sign_off(payload):
                    staying.discard(self._senders[topic])
        self.link.post(self._own_topic, last_word)

    def _is_sign_off(self, payload: bytes) -> bool:
        try:
            message = self._decode(payload)
        except MessageError:
            return False
        return isinstance(message, Presence) and not message.online
