"""Stands beside a relayed program: applies the faults on its link, and reports how it fares."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self

from banditfleet.runtime.faults import LinkFaults, ends_outage
from banditfleet.runtime.flaws import Flaw, has_subscribed, noticed_by, why_cut_off
from banditfleet.runtime.readiness import ClientTerms, Readiness, Ready
from banditfleet.runtime.relay import Relay
from banditfleet.runtime.traffic import Traffic
from banditfleet.scenario.faults import Fault
from banditfleet.updates import Hint
from banditfleet_core.mqtt import packets
from banditfleet_core.mqtt.impairment import Direction
from banditfleet_core.protocol import LOGIN_S, RETRY_S
from banditfleet_core.protocol.messages import Decoder, MessageError, Request

_POLL_S = 0.05
_NEXT_TRY_S = 1.25 * RETRY_S
_SLEEP = re.compile(rb'"sleep_s"\s*:\s*\d')
_decode_request: Decoder[Request] = Decoder.of(Request)


@dataclass(frozen=True)
class DeviceTerms:
    id: str
    requests: str  # its topic


@dataclass(frozen=True)
class Conduct:
    """From a device's child, whenever it changes."""

    machine: str
    has_logged_in: bool = False  # since it was started
    has_subscribed: bool = False  # likewise
    has_recovered: bool = False  # it has subscribed since a fault last broke its connection
    is_logged_in: bool = False
    owed_pulls: int = 0  # of a request that it has got, if it has sent nothing since
    sleeps: bool = False  # it has said so at some time
    flaw: Flaw | None = None  # why requests do not reach it just now


class Relayed:
    """`tell` gets each command back once it has taken effect, and all news for the supervisor."""

    def __init__(
        self, relay: Relay, terms: DeviceTerms | ClientTerms, tell: Callable[[object], object]
    ) -> None:
        self._relay, self._terms, self._tell = relay, terms, tell
        self._faults = LinkFaults(relay.wire, relay)
        self._readiness = Readiness(relay, terms, tell) if isinstance(terms, ClientTerms) else None
        self._outage: Fault | None = None
        self._began_at = 0.0  # that outage
        self._request = b""  # the latest that a device has got, until it sends something
        self._sleeps = False
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        async with self._relay:
            if isinstance(self._terms, DeviceTerms):
                self._relay.on_packet = self._follow_device
                self._tasks.add(asyncio.create_task(self._report_conduct(self._terms)))
            try:
                yield self
            finally:
                for task in self._tasks:
                    task.cancel()

    def handle(self, command: Fault | Ready) -> None:
        if isinstance(command, Ready):
            assert self._readiness
            self._readiness.when_ready(lambda: self._tell(command))
        else:
            self._tasks.add(task := asyncio.create_task(self._apply(command)))
            task.add_done_callback(self._tasks.discard)

    async def _apply(self, fault: Fault) -> None:
        if ends_outage(fault):
            await self._until_turned_away()
        elif fault.starts_or_ends_outage:
            self._outage, self._began_at = fault, time.monotonic()
        self._faults.apply(fault)
        if fault.do == "heal":
            await self._until_noticed()
        self._tell(fault)

    async def _until_turned_away(self) -> None:
        """Rounds pass in milliseconds, so this outage could end before the program has met it."""
        if not (self._outage and self._outage.do in ("refuse", "stall")):
            return
        while time.monotonic() < self._began_at + _NEXT_TRY_S:
            if any(c.opened_at > self._began_at and c.connect for c in self._relay.connections):
                return
            await asyncio.sleep(_POLL_S)

    async def _until_noticed(self) -> None:
        """Give it the time that its keepalive allows, to find that a connection is dead."""
        if noticed_by(self._relay) - time.monotonic() > LOGIN_S:
            text = (
                f"{self._terms.id} has a long keepalive, and gets twice that to notice a dead "
                "connection. To be quick, let it use BANDITFLEET_KEEPALIVE_S."
            )
            self._tell(Hint(text))
        while time.monotonic() < noticed_by(self._relay):
            if any(each.is_logged_in for each in self._relay.connections):
                return
            await asyncio.sleep(_POLL_S)

    def _follow_device(self, _: Traffic, direction: Direction, first: int, body: bytes) -> None:
        """It is called for every packet, so it only looks for a field's name."""
        if first & packets.TYPE != packets.PUBLISH:
            return
        if direction == "to-agent":
            self._request = b""
            self._sleeps |= bool(_SLEEP.search(body))
        elif b'"counts":' in body:
            self._request = packets.parse_publish(first, body)[2]

    def _owed_pulls(self) -> int:
        try:
            return len(_decode_request(self._request).rounds) if self._request else 0
        except MessageError:
            return 0

    async def _report_conduct(self, terms: DeviceTerms) -> None:
        relay, told = self._relay, Conduct(terms.id)
        while True:
            subscribed = [c for c in relay.connections if has_subscribed(c, terms.requests)]
            conduct = Conduct(
                terms.id,
                has_logged_in=relay.logins > 0,
                has_subscribed=told.has_subscribed or bool(subscribed),
                has_recovered=any(each.opened_at >= relay.restored_at for each in subscribed),
                is_logged_in=any(each.is_logged_in for each in relay.connections),
                owed_pulls=self._owed_pulls(),
                sleeps=self._sleeps,
                flaw=why_cut_off(relay, terms.requests),
            )
            if conduct != told:
                self._tell(told := conduct)
            await asyncio.sleep(_POLL_S)
