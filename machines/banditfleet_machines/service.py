"""Puts one machine on MQTT: it hands the machine each message, and sends back the responses."""

import asyncio
import logging
import math
import secrets
import time
from functools import partial
from typing import Any

from banditfleet_core.errors import RunError
from banditfleet_core.mqtt.endpoint import Endpoint
from banditfleet_core.mqtt.impairment import Impairment, Wire
from banditfleet_core.mqtt.link import Link
from banditfleet_core.protocol import HEARTBEAT_S
from banditfleet_core.protocol.messages import (
    SESSIONS,
    Answer,
    Decoder,
    End,
    Hello,
    Injection,
    Message,
    MessageError,
    Presence,
    Question,
    Refusal,
    Reply,
    Request,
)
from banditfleet_core.protocol.topics import machine_topic
from banditfleet_core.service_log import Drops, Log, printable
from banditfleet_machines.machine import Machine, Player
from banditfleet_machines.telemetry import Telemetry

RETRY_S = 1.0
"""Between two tries of the echo test."""

REMIND_S = 60.0
"""A device that has heard nothing for this long repeats its presence."""

_ECHO_TRIES = 8
_FIRST_WAIT_S = 10.0  # how long a sleeping device stays awake, until a hello gives `wait_s`
_PAST_WIRE = ""  # stands for the topic of a request that has already crossed a degraded wire

_decode_injection: Decoder[Injection] = Decoder.of(Injection)


class Echo:
    """Tests that the broker delivers this machine's reports, since a denied publish is silent.

    Until `settle` is called, it sends a message on `topic` each second and expects it back. Each
    try waits for the broker to catch up, so a slow broker is neither blamed nor given more work.
    """

    def __init__(self, link: Link, topic: str) -> None:
        self.settled = False
        self._link, self._topic = link, topic
        self._connection = self._tries = 0
        self._try_at = 0.0

    def settle(self) -> None:
        """End the test."""
        if not self.settled:
            self.settled = True
            self._link.unsubscribe(self._topic)

    def is_denied(self, payload: bytes) -> bool:
        """Try again if it is time. Returns True, once, when all tries on one connection failed."""
        if not self._link.caught_up:
            return False
        if self._connection != self._link.connections:
            self._connection, self._tries, self._try_at = self._link.connections, 0, 0.0
        if (now := time.monotonic()) >= self._try_at:
            if self._tries == _ECHO_TRIES:
                self.settle()
                return True
            self._tries, self._try_at = self._tries + 1, now + RETRY_S
            self._link.subscribe(self._topic)
            self._link.post(self._topic, payload)
        return False


class _MembershipLog:
    """Logs that the machine is excluded, readmitted or not in the fleet, once for each change."""

    def __init__(self, log: Log, fleet: str) -> None:
        self._log, self._fleet = log, fleet
        self._excluded_from: str | None = None  # the run's id
        self._refused_by: str | None = None  # the run's id
        self._last_answer: Answer | None = None

    def on_hello(self, hello: Hello) -> None:
        self._refused_by = None
        if hello.excluded is None:
            self._take_part(hello.run)
        elif self._excluded_from != hello.run:
            self._excluded_from = hello.run
            self._log.warning(
                "Excluded from the fleet: %s. Once it is repaired, run `banditfleet readmit`.",
                printable(hello.excluded),
            )

    def on_answer(self, answer: Answer) -> None:
        """A new request also shows a readmission, in case the hello was lost."""
        if answer is not self._last_answer:
            self._last_answer = answer
            self._take_part(answer.run)

    def on_refusal(self, refusal: Refusal) -> None:
        if self._refused_by != refusal.run:
            self._refused_by = refusal.run
            self._log.warning(
                'Not in the fleet "%s". Check this id, or add it to the scenario.', self._fleet
            )

    def _take_part(self, run: str) -> None:
        if self._excluded_from == run:
            self._log.info("Readmitted, with a clean record.")
        self._excluded_from = None


class _MachineLog(logging.LoggerAdapter[logging.Logger]):
    """Starts each line with the machine's id."""

    def __init__(self, id: str) -> None:
        super().__init__(logging.getLogger("banditfleet.machine"))
        self._id = id

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        super().log(level, "%s: %s", self._id, str(msg) % args if args else msg, **kwargs)


class MachineService:
    """A machine that stays connected.

    A `blocking` player is called on a thread, so that a slow sensor does not lose its connection.
    `timeout_s` limits the wait for a broker, and for a message from the agent. Unless
    `retry_refusals` is set, a broker that refuses the login or a topic is an error.

    With `telemetry` it also publishes each reading, and `wire` degrades only those messages. The
    agent's requests then stand for the sensor's own clock, which no network delays.
    """

    def __init__(
        self,
        id: str,
        player: Player,
        endpoint: Endpoint,
        fleet: str,
        *,
        timeout_s: float = math.inf,
        retry_refusals: bool = True,
        impairment: Impairment | None = None,
        blocking: bool = False,
        telemetry: Telemetry | None = None,
    ) -> None:
        self.id, self._fleet = id, fleet
        self._timeout_s, self._retry_refusals = timeout_s, retry_refusals
        self.wire = Wire(impairment)
        self._telemetry = telemetry
        self._published: Reply | None = None
        self._agent_wire = Wire(None) if telemetry else self.wire
        self._blocking = blocking
        self._machine = Machine(player, secrets.randbelow(SESSIONS))
        self._decode: Decoder[Hello | Question | End | Refusal] = Decoder.of(
            Hello, End, Refusal, player.question
        )
        self._requests = machine_topic(fleet, id, "request")
        self._reports = machine_topic(fleet, id, "report")
        self.log = _MachineLog(id)
        self.drops = Drops(self.log)
        self._membership = _MembershipLog(self.log, fleet)
        self.link = Link(
            endpoint,
            [self._requests, machine_topic(fleet, id, "inject")],
            log=self.log,
            timeout_s=timeout_s,
            retry_refusals=retry_refusals,
            will=lambda: (self._reports, self._machine.presence(online=False).encode()),
        )
        self.link.run_over(self.wire)
        self._echo = Echo(self.link, self._reports)
        self._heard_at = time.monotonic()
        self._connections = 0

    async def run(self, *, forever: bool = False) -> None:
        """Serve until the agent ends the run. If `forever`, go on to each later run."""
        async with self.link:
            while forever or not self._machine.ended:
                await self._handle_messages(min(self._timeout_s / 4, REMIND_S))
                if forever and time.monotonic() >= self._heard_at + REMIND_S:
                    self._heard_at = time.monotonic()  # a new agent may not know of this device
                    self._report(self._machine.presence())

    async def _handle_messages(self, wait_s: float) -> None:
        """Handle the next messages, if any come within `wait_s`."""
        if self.link.up and not self._echo.settled:  # a link that comes up ends the wait anyway
            wait_s = min(wait_s, RETRY_S)
        for topic, payload in await self.link.receive(wait_s):
            if topic == self._reports:
                self._echo.settle()
            elif topic == self._requests and self._agent_wire.degraded:
                deliver = partial(self.link.deliver, _PAST_WIRE, payload)
                self._agent_wire.carry("to-machine", payload, deliver)
            else:
                await self._handle(topic, payload)
        if self._connections != self.link.connections:  # it has connected again
            self._connections, self._heard_at = self.link.connections, time.monotonic()
            if self._echo.settled:
                self._report(self._machine.presence())
        self._check_contact()

    def _check_contact(self) -> None:
        """Complain if reports do not get through, or if the agent has been silent too long."""
        if not self._echo.settled and self._echo.is_denied(self._machine.presence().encode()):
            problem = (
                f"The broker at {self.link.endpoint.url} accepts messages on {self._reports} and "
                "does not deliver them. It is silently denying that topic, so let this login "
                "read and write it in the broker's access list."
            )
            if not self._retry_refusals:
                raise RunError(problem)
            self.log.warning("%s", problem)
        grace_s = HEARTBEAT_S if self._machine.run else 0
        if self.link.up and time.monotonic() > self._heard_at + grace_s + self._timeout_s:
            raise RunError(
                f'No word from the agent of the fleet "{self._fleet}" in {self._timeout_s:g} s '
                "(start_timeout_s). Start the agent, and check that the broker lets this login "
                f"read {self._requests}."
            )

    async def _handle(self, topic: str, payload: bytes) -> None:
        try:
            if topic in (self._requests, _PAST_WIRE):
                await self._respond(self._decode(payload))
            else:
                confirmation = self._machine.inject(_decode_injection(payload))
                topic = machine_topic(self._fleet, self.id, "injected")
                self.link.post(topic, confirmation.encode())
        except MessageError as error:
            self.drops.add("the broker", error)

    async def _respond(self, message: Hello | Question | End | Refusal) -> None:
        if isinstance(message, Refusal):
            self._membership.on_refusal(message)
            return
        run, ended = self._machine.run, self._machine.ended
        if isinstance(message, Hello):
            self.wire.seed = int(message.seed, 16)
        if self._blocking:
            response = await asyncio.to_thread(self._machine.receive, message)
        else:
            response = self._machine.receive(message)
        if response is None:
            raise MessageError("it is stale: a later request or run has overtaken it")
        self._heard_at = time.monotonic()
        if isinstance(response, Answer):
            self._echo.settle()  # the agent knows this session, so it hears this machine
        if isinstance(message, Request) and isinstance(response, Reply):
            self._publish_readings(message, response)
        self._report(response)
        if isinstance(response, Presence) and response.error:
            raise MessageError(f"cannot join run {message.run}: {response.error}")
        if self._machine.run != run:
            self.log.info("Joined run %s.", message.run)
        elif self._machine.ended and not ended:
            self.log.info("Run %s has ended.", message.run)
        if isinstance(message, Hello):
            self._membership.on_hello(message)
        elif isinstance(response, Answer):
            self._membership.on_answer(response)

    def _publish_readings(self, request: Request, reply: Reply) -> None:
        """Once, though a reply may be repeated. They go at QoS 1, so that a reader can choose."""
        if not self._telemetry or reply is self._published:
            return
        self._published = reply
        for message in self._telemetry.messages(self.id, request, reply):
            post = partial(self.link.post_all, [message], watched=True)
            if self.wire.degraded:
                self.wire.carry("to-agent", b"", post)  # the payload must not decide its own fate
            else:
                post()

    def _report(self, message: Message) -> None:
        payload = message.encode()
        if self._agent_wire.degraded and not self._machine.ended:
            post = partial(self.link.post, self._reports, payload)
            self._agent_wire.carry("to-agent", payload, post)
        else:
            self.link.post(self._reports, payload)


class SleepingService(MachineService):
    """A device that wakes, answers one request and sleeps, with no connection while it sleeps.

    See "Sleeping" in docs/reference/protocol.md.
    """

    def __init__(
        self, id: str, player: Player, endpoint: Endpoint, fleet: str, sleep_s: float
    ) -> None:
        super().__init__(id, player, endpoint, fleet, blocking=True)
        self._sleep_s, self._wait_s = sleep_s, _FIRST_WAIT_S
        self._has_replied = False

    async def run(self, *, forever: bool = False) -> None:
        while forever or not self._machine.ended:
            woke_at, self._has_replied = time.monotonic(), False
            async with self.link:
                while (
                    not self._has_replied
                    and (left_s := woke_at + self._wait_s - time.monotonic()) > 0
                ):
                    await self._handle_messages(left_s)
                presence = self._machine.presence()
                self._report(presence.model_copy(update={"sleep_s": self._sleep_s}))
            await asyncio.sleep(self._sleep_s)

    async def _respond(self, message: Hello | Question | End | Refusal) -> None:
        if isinstance(message, Hello) and message.wait_s:
            self._wait_s = message.wait_s
        if not self._has_replied:  # one request for each wake
            await super()._respond(message)

    def _report(self, message: Message) -> None:
        super()._report(message)
        self._has_replied |= isinstance(message, Answer) and self.link.up
