"""A stand-in for a hosted broker: a proxy on loopback that enforces a vendor's limits.

AWS IoT Core's are in its service quotas, and under "differences from MQTT specifications" in its
developer guide. EMQX Serverless' are under "Quotas and Limits" in the EMQX Cloud manual.
"""

import asyncio
import math
import random
import time
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from types import SimpleNamespace

from banditfleet_core.mqtt import packets
from banditfleet_core.mqtt.credentials import shared_secret
from banditfleet_core.mqtt.endpoint import endpoint


@dataclass(frozen=True)
class Limits:
    filters_in_a_packet: float = math.inf  # it hangs up on more
    payload_bytes: float = math.inf  # it hangs up on more
    subscriptions: float = math.inf  # of one connection
    forbidden: str | None = None  # a filter that its access list lacks
    hangs_up: bool = False  # at a subscription that it does not take, instead of refusing it
    retains_for_wildcards: bool = True
    jitter_s: float = 0  # each acknowledgement is up to this late, so some overtake others
    publishes_per_s: float = math.inf  # of one connection; more are dropped, unacknowledged
    burst: float = math.inf
    bytes_per_s: float = math.inf  # of one connection, each way; more are delayed


AWS = Limits(
    filters_in_a_packet=8,
    payload_bytes=128 * 1024,
    subscriptions=50,
    hangs_up=True,
    retains_for_wildcards=False,
    jitter_s=0.003,
    bytes_per_s=512 * 1024,
)
EMQX = Limits(subscriptions=10, payload_bytes=1024 * 1024)


class _Connection:
    def __init__(self, limits, to_client, to_broker):
        self._limits, self._to_client, self._to_broker = limits, to_client, to_broker
        self._filters = []
        self._refused = {}  # by a SUBSCRIBE's id: whether each of its filters is
        self._tokens, self._filled_at = limits.burst, time.monotonic()
        self._chance = random.Random(1)

    def from_client(self, first, body):
        if first & packets.TYPE == packets.SUBSCRIBE:
            body = self._subscribe(body)
        elif first & packets.TYPE == packets.UNSUBSCRIBE:
            self._filters = [each for each in self._filters if each != body[4:]]
        elif first & packets.TYPE == packets.PUBLISH:
            if len(packets.parse_publish(first, body)[2]) > self._limits.payload_bytes:
                raise ConnectionError
            if not self._take_token():
                return
        self._to_broker.write(packets.frame(first, body))

    def from_broker(self, first, body):
        if first == packets.SUBACK:
            codes = zip(body[2:], self._refused.pop(body[:2]), strict=True)
            body = body[:2] + bytes(0x80 if is_refused else code for code, is_refused in codes)
        elif first & packets.TYPE == packets.PUBLISH and first & packets.RETAIN:
            by_name = packets.parse_publish(first, body)[0].encode() in self._filters
            if not (by_name or self._limits.retains_for_wildcards):
                return
        packet = packets.frame(first, body)
        if first in (packets.PUBACK, packets.SUBACK) and self._limits.jitter_s:
            delay_s = self._chance.uniform(0, self._limits.jitter_s)
            asyncio.get_running_loop().call_later(delay_s, self._answer, packet)
        else:
            self._answer(packet)

    def _answer(self, packet):
        if not self._to_client.is_closing():
            self._to_client.write(packet)

    def _subscribe(self, body):
        """The packet for the real broker. In place of a refused filter it has a useless one."""
        passed, rest, refused, limits = body[:2], body[2:], [], self._limits
        while rest:
            end = 2 + int.from_bytes(rest[:2])
            asked, is_full = rest[2:end], len(self._filters) >= limits.subscriptions
            is_new = asked not in self._filters
            refused.append(asked.decode() == limits.forbidden or (is_new and is_full))
            if is_new and not refused[-1]:
                self._filters.append(asked)
            passed += b"\0\7nothing\0" if refused[-1] else rest[: end + 1]
            rest = rest[end + 1 :]
        if len(refused) > limits.filters_in_a_packet or (any(refused) and limits.hangs_up):
            raise ConnectionError
        self._refused[body[:2]] = refused
        return passed

    def _take_token(self):
        if self._limits.publishes_per_s == math.inf:
            return True
        now = time.monotonic()
        earned = self._limits.publishes_per_s * (now - self._filled_at)
        self._tokens, self._filled_at = min(self._tokens + earned, self._limits.burst), now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


async def _carry(reader, handle, writer, bytes_per_s):
    incoming = packets.Packets()
    with suppress(OSError), closing(writer):
        while data := await reader.read(packets.CHUNK_BYTES):
            incoming.feed(data)
            while (packet := incoming.take()) and not writer.is_closing():
                handle(*packet)
            await writer.drain()
            await asyncio.sleep(len(data) / bytes_per_s)


@asynccontextmanager
async def hosted(broker, limits):
    """The broker behind these limits, with its `url`, `port`, `secret` and `endpoint`."""
    relays, writers = [], []

    async def relay(from_client, to_client):
        relays.append(asyncio.current_task())
        writers.append(to_client)
        with suppress(OSError), closing(to_client):
            from_broker, to_broker = await asyncio.open_connection("127.0.0.1", broker.port)
            writers.append(to_broker)
            connection = _Connection(limits, to_client, to_broker)
            await asyncio.gather(
                _carry(from_client, connection.from_client, to_broker, limits.bytes_per_s),
                _carry(from_broker, connection.from_broker, to_client, limits.bytes_per_s),
            )

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    url = f"mqtt://127.0.0.1:{port}"
    try:
        with shared_secret("127.0.0.1", port, broker.secret):
            yield SimpleNamespace(
                url=url,
                port=port,
                secret=broker.secret,
                endpoint=lambda username: endpoint(url, username, broker.secret),
            )
    finally:
        server.close()
        for writer in writers:
            writer.transport.abort()
        await asyncio.gather(*relays)
