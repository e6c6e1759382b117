"""MQTT 3.1.1's framing (section 2.2) and its PUBLISH packet (section 3.3).

Nearly all traffic is PUBLISH, and paho and amqtt each spend more on one than a machine spends on
answering it. So the connection and the embedded broker handle those themselves, and leave all other
packets to the libraries.
"""

CONNECT, CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP = range(0x10, 0x80, 0x10)
SUBSCRIBE, SUBACK, UNSUBSCRIBE, UNSUBACK, PINGREQ, PINGRESP = range(0x80, 0xE0, 0x10)
TYPE, QOS, RETAIN = 0xF0, 0x06, 0x01  # the parts of a packet's first byte

CHUNK_BYTES = 64 * 1024
"""How much to read at once."""

_LONGEST_BODY = 2**28 - 1


class PacketError(ConnectionError):
    """The stream cannot be read any further."""


def frame(first: int, body: bytes) -> bytes:
    """A whole packet: its first byte, the length of its body, and the body."""
    header, length = [first], len(body)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + body


def publish(topic: str, payload: bytes, id: bytes = b"", *, retain: bool = False) -> bytes:
    """A PUBLISH packet. It is at QoS 1 if it is given an id, of two bytes, and else at QoS 0."""
    name = topic.encode()
    body = b"".join((len(name).to_bytes(2), name, id, payload))
    return frame(PUBLISH | bool(id) << 1 | retain, body)


def qos_of(first: int) -> int:
    return (first & QOS) >> 1


def parse_publish(first: int, body: bytes) -> tuple[str, bytes, bytes]:
    """The topic, the id, which is empty at QoS 0, and the payload."""
    topic_end = 2 + int.from_bytes(body[:2])
    id_end = topic_end + 2 if first & QOS else topic_end
    if id_end > len(body) or first & QOS == QOS:
        raise PacketError("a PUBLISH is malformed")
    try:
        return body[2:topic_end].decode(), body[topic_end:id_end], body[id_end:]
    except UnicodeDecodeError:
        raise PacketError("a topic is not UTF-8") from None


class Packets:
    """Cuts a stream into packets. One over `max_bytes` is refused before its body has come."""

    def __init__(self, max_bytes: int = _LONGEST_BODY) -> None:
        self.max_bytes = max_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def take(self) -> tuple[int, bytes] | None:
        """The next packet's first byte and its body, once all of it has come."""
        buffer, length, start = self._buffer, 0, 1
        while start < len(buffer):
            digit = buffer[start]
            length |= (digit & 0x7F) << 7 * (start - 1)
            start += 1
            if length > self.max_bytes or (digit >= 0x80 and start == 5):
                raise PacketError("a packet is too large")
            if digit < 0x80:
                if len(buffer) < (end := start + length):
                    break
                packet = buffer[0], bytes(buffer[start:end])
                del buffer[:end]
                return packet
        return None
