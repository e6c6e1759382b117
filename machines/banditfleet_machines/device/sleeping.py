"""A device that wakes, answers one request and sleeps. See "Sleeping" in docs/protocol.md."""

import asyncio
import time

from banditfleet_core.mqtt.endpoint import Endpoint
from banditfleet_core.protocol.messages import Answer, End, Hello, Message, Question, Refusal
from banditfleet_machines.machine import Player
from banditfleet_machines.service import MachineService

_FIRST_WAIT_S = 10.0  # until a hello says otherwise
_FLUSH_S = 2.0
_POLL_S = 0.005


class SleepingService(MachineService):
    """It holds no connection while it sleeps, and serves run after run."""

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
                    await self._attend(left_s)
                await self._announce_sleep()
            await asyncio.sleep(self._sleep_s)

    async def _announce_sleep(self) -> None:
        self._report(self._machine.presence().model_copy(update={"sleep_s": self._sleep_s}))
        self.link.subscribe(self._requests)  # its acknowledgement shows that the broker has both
        give_up_at = time.monotonic() + _FLUSH_S
        while self.link.up and not self.link.caught_up and time.monotonic() < give_up_at:
            await self.link.receive(_POLL_S)

    async def _respond(self, message: Hello | Question | End | Refusal) -> None:
        if isinstance(message, Hello) and message.wait_s:
            self._wait_s = message.wait_s
        if not self._has_replied:  # one request for each wake
            await super()._respond(message)

    def _report(self, message: Message) -> None:
        super()._report(message)
        self._has_replied |= isinstance(message, Answer) and self.link.up
