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
from banditfleet_machines.machine import Machine, Player

_MOST_DELAYED = 1_000  # messages on their way over one impaired link
_decode_injection: Decoder[Injection] = Decoder.of(Injection)


class _MachineLog(logging.LoggerAdapter[logging.Logger]):
    def __init__(self, id: str) -> None:
        super().__init__(logging.getLogger("banditfleet.machine"))
        self._prefix = id.replace("%", "%%")

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        super().log(level, f"{self._prefix}: %s", str(msg) % args if args else msg, **kwargs)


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

    async def run(self, *, forever: bool = False) -> None:
        """Serve until the agent ends the run, or else run after run."""
        greeted = 0
        heard_at = time.monotonic()
        async with self.link:
            while forever or not self._machine.ended:
                for topic, payload in await self.link.receive(min(self._patience_s / 4, 60)):
                    heard_at = time.monotonic()
                    if topic == self._requests and self._impairment:
                        self._impair(self.link.deliver, "", payload)  # it comes by again
                    else:
                        await self._handle(topic or self._requests, payload)
                if greeted != self.link.connections:
                    greeted, heard_at = self.link.connections, time.monotonic()
                    self._report(self._machine.presence())
                grace_s = HEARTBEAT_S if self._machine.run else 0
                if self.link.up and time.monotonic() > heard_at + grace_s + self._patience_s:
                    raise RunError(
                        f'No word from the agent of the fleet "{self._fleet}" in '
                        f"{self._patience_s:g} s (start_timeout_s). Start the agent. If it is "
                        "running, the broker is silently denying a topic: let this login read "
                        f"{self._requests} and write {self._reports}."
                    )

    async def _handle(self, topic: str, payload: bytes) -> None:
        try:
            if topic == self._requests:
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
        if response:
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
