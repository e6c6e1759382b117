"""Follows a client's MQTT packets as its relay passes them on.

A client speaks no protocol of ours. So this is how a run learns that it is ready for the readings,
that they reach it, and what it does that cannot work.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakSet

from banditfleet.runtime.relay import Relay
from banditfleet.runtime.traffic import Traffic
from banditfleet.updates import Notice
from banditfleet_core.mqtt import packets
from banditfleet_core.mqtt.filters import overlap
from banditfleet_core.mqtt.impairment import Direction
from banditfleet_core.service_log import printable

_MOST_NOTICES = 10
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


class Readiness:
    """`tell` gets each `Heard` and `Notice`."""

    def __init__(
        self, relay: Relay, terms: ClientTerms, tell: Callable[[Heard | Notice], object]
    ) -> None:
        self._terms, self._tell = terms, tell
        self._ready: WeakSet[Traffic] = WeakSet()  # the connections that are, or were
        self._waiting: list[Callable[[], object]] = []
        self._has_heard = False
        self._said: set[str] = set()
        relay.on_packet = self._on_packet

    def when_ready(self, callback: Callable[[], object]) -> None:
        """Call it once the client is subscribed to the readings, or else just connected."""
        self._waiting.append(callback)
        self._call_if_ready()

    def _on_packet(self, traffic: Traffic, direction: Direction, first: int, body: bytes) -> None:
        if direction == "to-machine":
            self._to_client(traffic, first, body)
        elif first & packets.TYPE == packets.PUBLISH and (topics := self._terms.topics) is not None:
            topic = packets.parse_publish(first, body)[0]
            if topic and not any(overlap(topic, each) for each in topics):
                self._say(f"may not publish to {topic}, so that is dropped. Add it to its topics.")

    def _to_client(self, traffic: Traffic, first: int, body: bytes) -> None:
        readings = self._terms.readings
        if first == packets.CONNACK:
            if body == _OLD_BROKER:
                self._say("does not speak MQTT 3.1.1, as this broker does. Try --broker mosquitto.")
            if traffic.has_session or not readings:
                self._ready.add(traffic)
            self._call_if_ready()
        elif first == packets.SUBACK:
            for asked in traffic.just_answered:
                if self._has_subscribed(asked, traffic.subscriptions[asked]):
                    self._ready.add(traffic)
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
        if any(each.is_logged_in for each in self._ready):
            while self._waiting:
                self._waiting.pop()()

    def _say(self, text: str) -> None:
        if text not in self._said and len(self._said) < _MOST_NOTICES:
            self._said.add(text)
            self._tell(Notice(printable(f"The client {self._terms.id} {text}")))
