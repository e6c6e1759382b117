"""Follows a client's MQTT packets as its relay passes them on.

A client speaks no protocol of ours. So this is how a run learns that it is ready for the readings,
that they reach it, and what it does that cannot work.
"""

import asyncio
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from banditfleet.runtime.relay import PacketObserver
from banditfleet.updates import Notice
from banditfleet_core.mqtt import packets
from banditfleet_core.mqtt.filters import overlap
from banditfleet_core.mqtt.impairment import Direction
from banditfleet_core.service_log import printable

_MOST_NOTICES = 10
_FIRST_FAILURE = 0x80  # of the codes in a SUBACK
_OLD_BROKER = b"\x00\x01"  # the CONNACK with which MQTT 3.1.1 refuses another version
_SHARED = re.compile(r"\$share/[^/]*/")


class Ready:
    """To a client's child, which sends it back as soon as the client is ready."""


class Heard:
    """From a client's child, when the first reading reaches the client."""


@dataclass(frozen=True)
class ClientTerms:
    id: str
    readings: str | None  # the telemetry's filter, if the client is to read it
    topics: tuple[str, ...] | None  # the others that it may use, unless the broker is the user's


@dataclass
class _Connection:
    to_client: asyncio.StreamWriter
    version: int = 0
    is_ready: bool = False
    asked: dict[bytes, list[str]] = field(default_factory=dict)  # filters, by packet id


class Readiness:
    """`tell` gets each `Heard` and `Notice`."""

    def __init__(self, terms: ClientTerms, tell: Callable[[Heard | Notice], object]) -> None:
        self._terms, self._tell = terms, tell
        self._connections: list[_Connection] = []
        self._waiting: list[Callable[[], object]] = []
        self._has_heard = False
        self._said: set[str] = set()

    def when_ready(self, callback: Callable[[], object]) -> None:
        """Call it once the client is subscribed to the readings, or else just connected."""
        self._waiting.append(callback)
        self._call_if_ready()

    def follow(self, to_client: asyncio.StreamWriter) -> PacketObserver:
        """The observer of a new connection."""
        self._connections = [each for each in self._connections if not each.to_client.is_closing()]
        self._connections.append(connection := _Connection(to_client))

        def observe(direction: Direction, first: int, body: bytes) -> None:
            if direction == "to-agent":
                self._from_client(connection, first, body)
            else:
                self._to_client(connection, first, body)

        return observe

    def _from_client(self, connection: _Connection, first: int, body: bytes) -> None:
        kind, topics = first & packets.TYPE, self._terms.topics
        if kind == packets.CONNECT:
            after_name = 2 + int.from_bytes(body[:2])
            connection.version = int.from_bytes(body[after_name : after_name + 1])
        elif kind == packets.SUBSCRIBE:
            connection.asked[body[:2]] = [*_filters(_payload(body, connection.version))]
        elif kind == packets.PUBLISH and topics is not None:
            topic = packets.parse_publish(first, body)[0]
            if topic and not any(overlap(topic, each) for each in topics):
                self._say(f"may not publish to {topic}, so that is dropped. Add it to its topics.")

    def _to_client(self, connection: _Connection, first: int, body: bytes) -> None:
        readings = self._terms.readings
        if first == packets.CONNACK:
            if body == _OLD_BROKER:
                self._say("does not speak MQTT 3.1.1, as this broker does. Try --broker mosquitto.")
            has_session = body[:1] == b"\x01"  # and with it the subscriptions
            connection.is_ready = body[1:2] == b"\x00" and (has_session or not readings)
            self._call_if_ready()
        elif first == packets.SUBACK:
            codes = _payload(body, connection.version)
            for asked, code in zip(connection.asked.pop(body[:2], ()), codes, strict=False):
                connection.is_ready |= self._has_subscribed(asked, code < _FIRST_FAILURE)
            self._call_if_ready()
        elif first & packets.TYPE == packets.PUBLISH and readings and not self._has_heard:
            self._has_heard = overlap(packets.parse_publish(first, body)[0], readings)
            if self._has_heard:
                self._tell(Heard())

    def _has_subscribed(self, asked: str, is_granted: bool) -> bool:
        """Whether that brings it readings. It says so if the filter can bring nothing at all."""
        readings, topics = self._terms.readings, self._terms.topics
        if not is_granted:
            self._say(f"was refused a subscription to {asked}.")
            return False
        plain = _SHARED.sub("", asked, count=1)
        if readings and overlap(plain, readings):
            return True
        if topics is not None and not any(overlap(plain, each) for each in topics):
            self._say(f"subscribes to {asked}, which is neither telemetry nor among its topics.")
        return False

    def _call_if_ready(self) -> None:
        if any(each.is_ready and not each.to_client.is_closing() for each in self._connections):
            while self._waiting:
                self._waiting.pop()()

    def _say(self, text: str) -> None:
        if text not in self._said and len(self._said) < _MOST_NOTICES:
            self._said.add(text)
            self._tell(Notice(printable(f"The client {self._terms.id} {text}")))


def _payload(body: bytes, version: int) -> bytes:
    """Of a SUBSCRIBE or a SUBACK: what follows the packet's id, and in MQTT 5 its properties."""
    if version < 5:
        return body[2:]
    length = 0
    for place, digit in enumerate(body[2:6]):
        length |= (digit & 0x7F) << 7 * place
        if digit < 0x80:
            return body[3 + place + length :]
    return b""


def _filters(payload: bytes) -> Iterator[str]:
    """Each has two bytes of length before it, and one of options after it."""
    start = 0
    while start < len(payload):
        end = start + 2 + int.from_bytes(payload[start : start + 2])
        yield payload[start + 2 : end].decode(errors="replace")
        start = end + 1
