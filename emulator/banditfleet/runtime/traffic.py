"""What a relay learns of one connection, from the MQTT packets that a program sends and gets."""

import asyncio
import io
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from banditfleet_core.mqtt import packets
from banditfleet_core.mqtt.impairment import Direction
from banditfleet_core.protocol.topics import is_ours

_FIRST_FAILURE = 0x80  # of the codes in a SUBACK
_SUBSCRIBE = packets.SUBSCRIBE | 0x02  # with the flag that it must have
_NO_ID = bytes(2)
_CLEAN, _WILL, _WILL_RETAINED, _USERNAME = 0x02, 0x04, 0x20, 0x80  # the flags of a CONNECT


class Connect(NamedTuple):
    """A CONNECT packet, without its password. Fields that it is too short for are empty."""

    version: int  # 4 is MQTT 3.1.1
    is_clean: bool
    keepalive_s: int
    client_id: str
    will: bytes | None  # if it is on a topic of the protocol
    retains_will: bool
    username: str


@dataclass(eq=False)
class Traffic:
    """The times are those of `time.monotonic`."""

    to_program: asyncio.StreamWriter
    opened_at: float = field(default_factory=time.monotonic)
    died_at: float | None = None  # since when a fault lets nothing pass, not even its end
    connect: Connect | None = None
    code: int | None = None  # of the broker's CONNACK
    has_session: bool = False  # the broker has kept its subscriptions from before
    subscriptions: dict[str, bool] = field(default_factory=dict)  # whether each was granted
    just_answered: list[str] = field(default_factory=list)  # those of the latest SUBACK
    packets_sent: int = 0
    publishes: int = 0
    highest_qos: int = 0  # of those
    has_retained: bool = False  # any of those, on a topic of the protocol
    has_bad_header: bool = False  # in any packet: a reserved flag is wrong, or its id is 0
    unanswered_pings: int = 0
    unacknowledged: set[bytes] = field(default_factory=set)  # ids of messages to it, at QoS 1
    _asked: dict[bytes, list[str]] = field(default_factory=dict)  # filters, by packet id

    @property
    def is_open(self) -> bool:
        """Whether the program's end is."""
        return not self.to_program.is_closing()

    @property
    def is_logged_in(self) -> bool:
        return self.is_open and self.died_at is None and self.code == 0

    def follow(self, direction: Direction, first: int, body: bytes) -> None:
        kind, version = first & packets.TYPE, self.connect.version if self.connect else 0
        if direction == "to-agent":
            self.packets_sent += 1
            if kind == packets.CONNECT:
                self.connect = _parse_connect(body)
            elif kind == packets.SUBSCRIBE:
                self._asked[body[:2]] = [*_filters(_payload(body, version))]
                self.has_bad_header |= first != _SUBSCRIBE or body[:2] == _NO_ID
            elif kind == packets.PUBLISH:
                self._follow_publish(first, body)
            elif kind == packets.PUBACK:
                self.unacknowledged.discard(body[:2])
            elif kind == packets.PINGREQ:
                self.unanswered_pings += 1
        elif kind == packets.CONNACK:
            self.has_session, self.code = body[:1] == b"\x01", int.from_bytes(body[1:2])
        elif kind == packets.SUBACK:
            answers = zip(self._asked.pop(body[:2], ()), _payload(body, version), strict=False)
            granted = {asked: code < _FIRST_FAILURE for asked, code in answers}
            self.subscriptions |= granted
            self.just_answered = list(granted)
        elif kind == packets.PUBLISH and packets.qos_of(first) == 1:
            self.unacknowledged.add(packets.parse_publish(first, body)[1])
        elif kind == packets.PINGRESP:
            self.unanswered_pings = 0

    def _follow_publish(self, first: int, body: bytes) -> None:
        topic, id, _ = packets.parse_publish(first, body)
        self.publishes += 1
        self.highest_qos = max(self.highest_qos, packets.qos_of(first))
        self.has_retained |= bool(first & packets.RETAIN) and is_ours(topic)
        self.has_bad_header |= id == _NO_ID


def _parse_connect(body: bytes) -> Connect:
    data = io.BytesIO(body)
    _read_field(data)  # the protocol's name
    version, flags, keepalive_s = (int.from_bytes(data.read(size)) for size in (1, 1, 2))
    _skip_properties(data, version)
    client_id, will = _read_text(data), None
    if flags & _WILL:
        _skip_properties(data, version)
        topic, payload = _read_text(data), _read_field(data)
        will = payload if is_ours(topic) else None
    username = _read_text(data) if flags & _USERNAME else ""
    is_clean, retains_will = bool(flags & _CLEAN), bool(will and flags & _WILL_RETAINED)
    return Connect(version, is_clean, keepalive_s, client_id, will, retains_will, username)


def _payload(body: bytes, version: int) -> bytes:
    """Of a SUBSCRIBE or a SUBACK: what follows the packet's id and its properties."""
    _skip_properties(data := io.BytesIO(body[2:]), version)
    return data.read()


def _filters(payload: bytes) -> Iterator[str]:
    data = io.BytesIO(payload)
    while data.tell() < len(payload):
        yield _read_text(data)
        data.read(1)  # its options


def _skip_properties(data: io.BytesIO, version: int) -> None:
    """Only MQTT 5 has them. Their length comes first, in up to four digits of seven bits."""
    if version < 5:
        return
    length = 0
    for place in range(4):
        digit = int.from_bytes(data.read(1))
        length |= (digit & 0x7F) << 7 * place
        if digit < 0x80:
            break
    data.read(length)


def _read_field(data: io.BytesIO) -> bytes:
    return data.read(int.from_bytes(data.read(2)))


def _read_text(data: io.BytesIO) -> str:
    return _read_field(data).decode(errors="replace")
