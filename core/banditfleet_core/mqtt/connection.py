"""One MQTT connection: a paho client, driven by the asyncio event loop.

This is paho's interface for external event loops. The loop watches the socket, and calls the
client's `loop_read`, `loop_write` and `loop_misc`, which call the `_on_` methods here.
Only `_FastClient` uses private names of paho.
"""

import asyncio
import io
import math
import os
import secrets
import select
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.reasoncodes import ReasonCode

from banditfleet_core.mqtt import packets
from banditfleet_core.mqtt.endpoint import Endpoint, tls_context
from banditfleet_core.mqtt.impairment import Wire
from banditfleet_core.mqtt.segments import carry_between
from banditfleet_core.protocol import MAX_MACHINES
from banditfleet_core.protocol.topics import ROOT, is_retained

TIMEOUT_S = 5
"""For each step of connecting: the socket, the login, and each group of subscriptions."""

GOODBYE_S = 2.0
"""How long `close` waits for the broker to read what was sent."""

SAMPLE_EVERY = 31
"""One message in this many goes at QoS 1. It is a prime, so that each machine gets its turn."""

_MOST_SAMPLES = 8  # of the messages that are sent together; paho takes long over each

REORDER_S = 0.5
"""An unacknowledged message counts as dropped once one sent this much later is acknowledged.

MQTT has PUBACKs come in order (MQTT-4.6.0-2), but AWS IoT does not keep to that. Only the times of
sending are compared, so a stall of the network or of this process is never taken for a drop.
"""

MAX_DROPS = 1_000
"""Paho keeps each message that the broker drops. After this many, reconnect to free them."""

_MAX_QUEUED = 3 * MAX_MACHINES  # packets that wait for room in the socket, or for a PUBACK
_WRITE_BYTES = 16 * 1024  # small messages leave together, up to about this much
_TOPICS_IN_A_PACKET = 8  # AWS IoT hangs up on a SUBSCRIBE with more
_TOPICS_AT_ONCE = 256  # before it waits for the broker's answers


class RefusedError(ConnectionError):
    """The broker refused the login. The message is paho's name for the broker's return code."""


class DeniedError(ConnectionError):
    """The broker refused a subscription. The message is the topic."""


class HungUpError(ConnectionError):
    """The other end accepted the connection, and closed it without an answer."""


class _FastClient(Client):
    """A paho client that skips paho's own work on a message at QoS 0, as nearly all of them are.

    Paho makes several objects and locks for each. With that work, a run takes 1.2 to 1.3 times
    the CPU time. Skipping it needs three private names: `_out_packet`, `_packet_read` and
    `_sock_recv`. Three more mend two faults of paho's. So its minor version is pinned.
    """

    def __init__(self, deliver: Callable[[str, bytes], None], **options: Any) -> None:
        super().__init__(CallbackAPIVersion.VERSION2, **options)
        self._deliver = deliver
        self._incoming = packets.Packets()
        self._packet_for_paho = io.BytesIO()

    def write_packets(self, data: bytearray) -> None:
        """Send them through paho's queue, which keeps the order and waits for a full socket."""
        if data and len(self._out_packet) < _MAX_QUEUED:
            entry: Any = {"command": 0, "packet": data, "pos": 0, "to_process": len(data)}
            self._out_packet.append(entry)
            self.loop_write()

    def _create_socket_connection(self) -> socket.socket:
        """Paho binds its socket before it connects, which takes a port from the whole computer.

        Logins then slow down once half of the ports are in use, and fail at about 28,000 on Linux.
        Without that, each broker can be reached from that many.
        """
        if self._get_proxy():
            return super()._create_socket_connection()
        return socket.create_connection((self.host, self.port), self.connect_timeout)

    def _packet_read(self) -> MQTTErrorCode:
        """Read all that has come. Deliver the plain messages, and let paho read the rest."""
        try:
            data = super()._sock_recv(packets.CHUNK_BYTES)
        except BlockingIOError:
            return MQTTErrorCode.MQTT_ERR_AGAIN
        if not data:
            return MQTTErrorCode.MQTT_ERR_CONN_LOST
        self._incoming.feed(data)
        while packet := self._incoming.take():
            if packet[0] == packets.PUBLISH:  # at QoS 0, and not retained
                topic, _, payload = packets.parse_publish(*packet)
                self._deliver(topic, payload)
            else:
                self._packet_for_paho = io.BytesIO(packets.frame(*packet))
                if (code := super()._packet_read()) > 0:
                    return code
        return MQTTErrorCode.MQTT_ERR_AGAIN

    def _sock_recv(self, bufsize: int) -> bytes:
        return self._packet_for_paho.read(bufsize)

    def _sock_send(self, buf: bytes | bytearray) -> int:
        """Paho's WebSocket returns 0 when the socket had room for only part of a frame.

        Paho would then drop the packet and garble the next ones. This error makes it try again.
        """
        if sent := super()._sock_send(buf):
            return sent
        raise BlockingIOError


class Connection:
    """It calls `deliver` with each message that comes, and never waits to send one.

    Requests are repeated until they are answered, so messages go at QoS 0. QoS 1 serves only to
    notice a broker that drops messages. A sample of the messages goes at QoS 1, and all of them do
    once the broker has dropped one.

    It subscribes at `qos`. On a topic for which `retained` holds, it retains what it sends, and
    delivers what the broker has retained. On any other it does neither.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        deliver: Callable[[str, bytes], None],
        will: tuple[str, bytes] | None = None,
        on_drop: Callable[[], None] = lambda: None,
        *,
        qos: int = 1,
        retained: Callable[[str], bool] = is_retained,
    ) -> None:
        self._endpoint = endpoint = endpoint.resolved()
        self.login = endpoint.login
        self.has_logged_in = False
        self._deliver, self._on_drop = deliver, on_drop
        self._qos, self._retained = qos, retained
        self._loop = asyncio.get_running_loop()
        self._fd: int | None = None  # the socket, while the loop watches it
        self._aborted = False
        self._carrying: asyncio.Task[None] | None = None  # see `run_over`
        self._changed = asyncio.Event()  # the broker has answered, or the connection has ended
        self._refusal: RefusedError | None = None
        self._awaited: dict[int, Sequence[str]] = {}  # the topics of each unanswered packet, by id
        self._denied: str | None = None  # the first topic that the broker has refused
        self._has_qos_1 = True
        self._unacknowledged: dict[int, float] = {}  # when each was sent, by id, oldest first
        self._posts = self._drops = 0
        self._client = client = _FastClient(
            deliver,
            # Never the machine's id, or two devices given one id would evict each other for ever.
            client_id=endpoint.client_id.replace("*", secrets.token_hex(10)),
            transport="websockets" if endpoint.websocket_path else "tcp",
        )
        client.on_socket_open = self._on_socket_open
        client.connect_timeout = TIMEOUT_S
        client.max_inflight_messages = 0  # no limit
        client.max_queued_messages = _MAX_QUEUED
        if self.login:
            client.username_pw_set(self.login.username, self.login.password)
        if will:
            client.will_set(*will, qos=0, retain=retained(will[0]))  # every broker takes QoS 0
        if endpoint.tls:
            client.tls_set_context(tls_context(endpoint.tls))
        if endpoint.websocket_path:
            client.ws_set_options(endpoint.websocket_path)

    async def open(self, topics: Sequence[str]) -> None:
        """Log in and subscribe, or raise an `OSError` that `diagnosis` can explain."""
        client, endpoint = self._client, self._endpoint
        try:
            # Paho blocks while it looks up the host and makes the connection.
            await asyncio.to_thread(
                client.connect, endpoint.host, endpoint.port, endpoint.keepalive_s
            )
            self._watch_socket()
            await self._wait_for_answer(client.is_connected, TIMEOUT_S)
            for first in range(0, len(topics), _TOPICS_AT_ONCE):
                self.subscribe(topics[first : first + _TOPICS_AT_ONCE])
                await self._wait_for_answer(lambda: self.caught_up, TIMEOUT_S)
                if self._denied:
                    await self.close()  # with a goodbye, or the broker would send the will
                    raise DeniedError(self._denied)
        except BaseException:
            self.abort()
            raise

    @property
    def caught_up(self) -> bool:
        """Whether the broker has answered every `subscribe`."""
        return not self._awaited

    def subscribe(self, topics: Sequence[str]) -> None:
        for first in range(0, len(topics), _TOPICS_IN_A_PACKET):
            some = topics[first : first + _TOPICS_IN_A_PACKET]
            _, id = self._client.subscribe([(topic, self._qos) for topic in some])
            if id is not None:
                self._awaited[id] = some
        self._write_rest_later()

    def unsubscribe(self, topic: str) -> None:
        self._client.unsubscribe(topic)
        self._write_rest_later()

    def post_all(self, messages: Sequence[tuple[str, bytes]], *, watched: bool = False) -> None:
        """Send them, or queue them while the socket is full. If `watched`, all go at QoS 1."""
        data = bytearray()
        every = SAMPLE_EVERY * math.ceil(len(messages) / (SAMPLE_EVERY * _MOST_SAMPLES))
        for topic, payload in messages:
            self._posts += 1
            at_qos_1 = self._has_qos_1 and (watched or self._drops or self._posts % every == 0)
            if at_qos_1 or len(data) + len(payload) > _WRITE_BYTES:
                self._client.write_packets(data)
                data = bytearray()
            if at_qos_1:
                sent = self._client.publish(topic, payload, qos=1, retain=self._retained(topic))
                if sent.rc == MQTTErrorCode.MQTT_ERR_SUCCESS:
                    self._unacknowledged[sent.mid] = time.monotonic()
            else:
                data += packets.publish(topic, payload, retain=self._retained(topic))
        self._client.write_packets(data)
        self._write_rest_later()

    def let_gather(self, seconds: float) -> None:
        """Stop reading for this long, unless something is waiting to be read."""
        if self._fd is None:
            return
        waiting = select.poll()
        waiting.register(self._fd, select.POLLIN)
        if not waiting.poll(0) and self._loop.remove_reader(self._fd):
            self._loop.call_later(seconds, self._read_again)

    async def lost(self) -> None:
        """Wait until the connection ends."""
        await self._wait_until(lambda: False)

    async def close(self) -> None:
        """Send what is still queued and say goodbye, unless the broker is too slow to take it."""
        try:
            with suppress(OSError):
                # A broker may drop what it has not yet read when a connection ends. It answers any
                # UNSUBSCRIBE, and the answer shows that it has read everything before it.
                _, id = self._client.unsubscribe(ROOT)
                self._awaited = {} if id is None else {id: [ROOT]}
                self._write_rest_later()
                await self._wait_for_answer(lambda: self.caught_up, GOODBYE_S)
            self._client.disconnect()
        finally:
            self.abort()

    def abort(self) -> None:
        """Break the connection as a network does, with no goodbye to the broker."""
        self._aborted = True
        self._on_socket_close()
        if sock := self._client.socket():
            sock.close()

    def abandon(self) -> None:
        """Like `abort`, but the broker hears nothing of it, until its keepalive has run out."""
        if self._fd is not None:
            kept_open = socket.socket(fileno=os.dup(self._fd))
            self._loop.call_later(2 * self._endpoint.keepalive_s, kept_open.close)
        self.abort()

    def run_over(self, wire: Wire) -> None:
        """From now on, let the wire split, join and slow its bytes.

        One end of a socket pair takes the socket's file number. So paho, TLS and the broker notice
        nothing, and a connection without such a wire pays nothing for this.
        """
        if self._carrying or self._fd is None:
            return
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        network, (ours, near) = socket.socket(fileno=os.dup(self._fd)), socket.socketpair()
        with ours:
            ours.setblocking(False)
            os.dup2(ours.fileno(), self._fd, inheritable=False)
        self._carrying = asyncio.create_task(carry_between(near, network, wire))
        self._loop.add_reader(self._fd, self._read)
        self._write_rest_later()

    def _watch_socket(self) -> None:
        client = self._client
        if (sock := client.socket()) is None:
            raise HungUpError
        with socket.socket(fileno=os.dup(sock.fileno())) as tcp:  # under TLS or a WebSocket
            tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.on_connect = self._on_connect
        client.on_pre_connect = self._on_retry_in_mqtt_3_1
        client.on_subscribe = self._on_subscribe
        client.on_unsubscribe = self._on_unsubscribe
        client.on_publish = self._on_publish
        client.on_message = self._on_message
        client.on_socket_close = self._on_socket_close
        self._fd = sock.fileno()
        # TLS may hold bytes that it has already taken from the socket, which the loop cannot see.
        self._decrypted: Callable[[], int] = getattr(sock, "pending", lambda: 0)
        self._loop.add_reader(self._fd, self._read)
        self._keep_alive()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait until the condition holds, or the connection ends."""
        while self._fd is not None and not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _wait_for_answer(self, has_come: Callable[[], bool], timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                await self._wait_until(has_come)
        except TimeoutError:
            raise TimeoutError(f"no answer within {timeout_s} s") from None
        if self._fd is None:
            raise self._refusal or HungUpError()

    def _read_again(self) -> None:
        if self._fd is not None:
            self._loop.add_reader(self._fd, self._read)

    def _read(self) -> None:
        try:
            self._client.loop_read()
            while self._fd is not None and self._decrypted():
                self._client.loop_read()
        except RefusedError as refusal:
            self._refusal = refusal
            self.abort()
        except Exception:  # the socket has failed, or what came is not MQTT
            self.abort()
        self._write_rest_later()

    def _write_rest_later(self) -> None:
        """Paho writes at once. If the socket had no room for all of it, wait until it has."""
        if self._fd is not None and self._client.want_write():
            self._loop.add_writer(self._fd, self._write, self._fd)

    def _write(self, fd: int) -> None:
        self._loop.remove_writer(fd)
        self._client.loop_write()
        self._write_rest_later()

    def _keep_alive(self) -> None:
        """Let paho send a ping if one is due, or notice that the last one got no answer.

        MQTT lets a ping be half a keepalive late, and a check each second would slow a big fleet.
        """
        self._timer = self._loop.call_later(self._endpoint.keepalive_s / 8, self._keep_alive)
        self._client.loop_misc()
        self._write_rest_later()

    def _on_socket_open(self, client: Client, data: None, sock: Any) -> None:
        """Cancelling `open` does not stop the thread that connects. This stops it logging in."""
        if self._aborted:
            sock.close()

    def _on_connect(
        self, client: Client, data: None, flags: object, code: ReasonCode, *_: object
    ) -> None:
        if code.is_failure:
            raise RefusedError(str(code))
        self.has_logged_in = True
        self._changed.set()

    def _on_retry_in_mqtt_3_1(self, *_: object) -> None:
        """Paho does not report that MQTT 3.1.1 was refused. It begins to connect again instead."""
        raise RefusedError("Unsupported protocol version")

    def _on_subscribe(
        self, client: Client, data: None, id: int, granted: list[ReasonCode], *_: object
    ) -> None:
        if any(code.value == 0 for code in granted):
            self._has_qos_1 = False
        if topics := self._awaited.pop(id, None):
            denied = (topic for topic, code in zip(topics, granted, strict=True) if code.is_failure)
            self._denied = self._denied or next(denied, None)
            self._changed.set()

    def _on_unsubscribe(self, client: Client, data: None, id: int, *_: object) -> None:
        if self._awaited.pop(id, None):
            self._changed.set()

    def _on_message(self, client: Client, data: None, message: MQTTMessage) -> None:
        if not message.retain or self._retained(message.topic):
            self._deliver(message.topic, bytes(message.payload))

    def _on_publish(self, client: Client, data: None, id: int, *_: object) -> None:
        """Count the messages that this acknowledgement shows to be dropped. See `REORDER_S`."""
        waiting = self._unacknowledged
        dropped_before = waiting.pop(id, -math.inf) - REORDER_S
        while waiting and waiting[oldest := next(iter(waiting))] < dropped_before:
            del waiting[oldest]
            self._drops += 1
            self._on_drop()
        if self._drops >= MAX_DROPS:
            self.abort()

    def _on_socket_close(self, *_: object) -> None:
        if self._fd is not None:
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
            self._timer.cancel()
            self._fd = None
            self._changed.set()
