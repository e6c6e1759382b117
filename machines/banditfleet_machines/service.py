"""One machine on one MQTT connection."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable
from typing import Any

from banditfleet_core.drops import Drops
from banditfleet_core.endpoint import Endpoint
from banditfleet_core.errors import RunError
from banditfleet_core.impairment import Impairment
from banditfleet_core.limits import HEARTBEAT_S
from banditfleet_core.link import Link
from banditfleet_core.messages import (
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
)
from banditfleet_core.topics import machine_topic
from banditfleet_machines.echo import RETRY_S, Echo
from banditfleet_machines.machine import Machine, Player

_PAST_IMPAIRMENT = ""  # the topic of a request that has crossed an impaired link
_MOST_DELAYED = 1_000  # messages on their way over one impaired link
_decode_injection: Decoder[Injection] = Decoder.of(Injection)


class _MachineLog(logging.LoggerAdapter[logging.Logger]):
    def __init__(self, id: str) -> None:
        super().__init__(logging.getLogger("banditfleet.machine"))
        self._id = id

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        super().log(level, "%s: %s", self._id, str(msg) % args if args else msg, **kwargs)


class MachineService:
    """Give a `blocking` player's calls a thread, so that a slow sensor keeps its connection.

    `patience_s` bounds the wait for a broker, and for a word from the agent.
    """

    def __init__(
        self,
        id: str,
        player: Player,
        endpoint: Endpoint,
        fleet: str,
        *,
        patience_s: float = math.inf,
        impairment: Impairment | None = None,
        blocking: bool = False,
    ) -> None:
        self.id, self._fleet = id, fleet
        self._patience_s = patience_s
        self._impairment = impairment
        self._blocking = blocking
        self._chance = random.Random()
        self._machine = Machine(player, self._chance.randrange(SESSIONS))
        self._decode: Decoder[Hello | Question | End] = Decoder.of(Hello, End, player.question)
        self._requests = machine_topic(fleet, id, "request")
        self._reports = machine_topic(fleet, id, "report")
        self._delayed = 0
        self.log = _MachineLog(id)
        self.drops = Drops(self.log)
        self.link = Link(
            endpoint,
            [self._requests, machine_topic(fleet, id, "inject")],
            log=self.log,
            patience_s=patience_s,
            will=lambda: (self._reports, self._machine.presence(online=False).encode()),
        )
        self._echo = Echo(self.link, self._reports)
        self._heard_at = time.monotonic()

    async def run(self, *, forever: bool = False) -> None:
        """Serve until the agent ends the run, or else run after run."""
        greeted = 0
        async with self.link:
            while forever or not self._machine.ended:
                timeout_s = min(self._patience_s / 4, 60) if self._echo.settled else RETRY_S
                for topic, payload in await self.link.receive(timeout_s):
                    if topic == self._reports:
                        self._echo.settle()
                    elif topic == self._requests and self._impairment:
                        self._impair(self.link.deliver, _PAST_IMPAIRMENT, payload)
                    else:
                        await self._handle(topic, payload)
                if greeted != self.link.connections:
                    greeted, self._heard_at = self.link.connections, time.monotonic()
                    if self._echo.settled:
                        self._report(self._machine.presence())
                self._check_contact()

    def _check_contact(self) -> None:
        if not self._echo.settled and self._echo.is_denied(self._machine.presence().encode()):
            problem = (
                f"The broker at {self.link.endpoint.url} accepts messages on {self._reports} and "
                "does not deliver them. It is silently denying that topic, so let this login "
                "read and write it in the broker's access list."
            )
            if self._patience_s < math.inf:
                raise RunError(problem)
            self.log.warning("%s", problem)
        grace_s = HEARTBEAT_S if self._machine.run else 0
        if self.link.up and time.monotonic() > self._heard_at + grace_s + self._patience_s:
            raise RunError(
                f'No word from the agent of the fleet "{self._fleet}" in {self._patience_s:g} s '
                "(start_timeout_s). Start the agent, and check that the broker lets this login "
                f"read {self._requests}."
            )

    async def _handle(self, topic: str, payload: bytes) -> None:
        try:
            if topic in (self._requests, _PAST_IMPAIRMENT):
                await self._obey(self._decode(payload))
            else:
                confirmation = self._machine.inject(_decode_injection(payload))
                topic = machine_topic(self._fleet, self.id, "injected")
                self.link.post(topic, confirmation.encode())
        except MessageError as error:
            self.drops.add("the broker", error)

    async def _obey(self, message: Hello | Question | End) -> None:
        run, ended = self._machine.run, self._machine.ended
        if self._blocking:
            response = await asyncio.to_thread(self._machine.receive, message)
        else:
            response = self._machine.receive(message)
        if response is None:
            raise MessageError("it is stale: a later request or run has overtaken it")
        self._heard_at = time.monotonic()
        if isinstance(response, Answer):
            self._echo.settle()  # the agent knows this session, so it hears this machine
        self._report(response)
        if isinstance(response, Presence) and response.error:
            raise MessageError(f"cannot join run {message.run}: {response.error}")
        if self._machine.run != run:
            self.log.info("Joined run %s.", message.run)
        elif self._machine.ended and not ended:
            self.log.info("Run %s has ended.", message.run)

    def _report(self, message: Message) -> None:
        if self._impairment and not self._machine.ended:
            self._impair(self.link.post, self._reports, message.encode())
        else:
            self.link.post(self._reports, message.encode())

    def _impair(self, carry: Callable[[str, bytes], None], topic: str, payload: bytes) -> None:
        def arrive() -> None:
            self._delayed -= 1
            carry(topic, payload)

        assert self._impairment
        for delay_s in self._impairment.delays_s(self._chance):
            if self._delayed < _MOST_DELAYED:
                self._delayed += 1
                asyncio.get_running_loop().call_later(delay_s, arrive)
