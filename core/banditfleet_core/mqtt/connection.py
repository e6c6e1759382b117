"""One MQTT connection."""

import asyncio
import contextlib
import io
import logging
import os
import secrets
import socket
import ssl
from collections.abc import Callable, Iterable
from typing import Any

import aiomqtt
from aiomqtt.exceptions import MqttConnectError
from paho.mqtt.client import MQTTMessage
from paho.mqtt.enums import MQTTErrorCode
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.reasoncodes import ReasonCode

from banditfleet_core.errors import InputError
from banditfleet_core.mqtt import packets
from banditfleet_core.mqtt.endpoint import Endpoint
from banditfleet_core.protocol import MAX_MACHINES
from banditfleet_core.protocol.topics import is_retained

TIMEOUT_S = 5

SAMPLE_EVERY = 31
"""One message in so many goes at QoS 1. It is a prime, so as to fall on each machine in turn."""

_MAX_QUEUED = 3 * MAX_MACHINES
_WRITE_BYTES = 16 * 1024  # small messages leave together, up to about so much

# Paho logs each packet, and each failure that `explain` reports better.
_SILENT = logging.Logger("paho", logging.CRITICAL)


class HungUpError(aiomqtt.MqttError):
    """The other end took the connection and closed it without an answer."""


class Connection(aiomqtt.Client):
    """A client that neither waits for acknowledgements nor queues what it receives.

    Requests are repeated until they are answered, so messages go at QoS 0. Acknowledgements serve
    only to notice a broker that drops messages: a sample asks for one, and after a drop all do.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        deliver: Callable[[str, bytes], None],
        will: tuple[str, bytes] | None,
    ) -> None:
        endpoint = endpoint.resolved()
        self.login = endpoint.find_login()
        self.qos = 1  # the most that it posts at; 0 once the broker has granted no more than that
        self.subscribing = False  # until the broker has acknowledged the last `listen`
        self.on_drop: Callable[[], None] = lambda: None
        self._deliver = deliver
        self._posts, self._sample_every = 0, SAMPLE_EVERY
        self._ponged: asyncio.Future[None] | None = None
        self._incoming = packets.Packets()
        super().__init__(
            endpoint.host,
            endpoint.port,
            username=self.login.username if self.login else None,
            password=self.login.password if self.login else None,
            # Never the machine's id, or two devices given one id would evict each other for ever.
            identifier=endpoint.client_id.replace("*", secrets.token_hex(10)),
            clean_session=True,
            # At QoS 0, which every broker takes.
            will=aiomqtt.Will(*will, retain=is_retained(will[0])) if will else None,
            keepalive=endpoint.keepalive_s,
            timeout=TIMEOUT_S,
            tls_context=tls_context(endpoint),
            transport="websockets" if endpoint.websocket_path else "tcp",
            websocket_path=endpoint.websocket_path,
            max_inflight_messages=0,
            max_queued_outgoing_messages=_MAX_QUEUED,
            logger=_SILENT,
        )
        self._handle_connack = self._client._handle_connack
        self._client._handle_connack = self._on_connack  # type: ignore[method-assign]
        self._receive, self._paho_read = self._client._sock_recv, self._client._packet_read
        self._client._packet_read = self._read  # type: ignore[method-assign]

    def post_all(self, messages: Iterable[tuple[str, bytes]], *, watched: bool = False) -> None:
        """Small ones leave in one write, which wakes the broker once."""
        data = bytearray()
        for topic, payload in messages:
            self._posts += 1
            sampled = self.qos and (watched or self._posts % self._sample_every == 0)
            if sampled or len(data) + len(payload) > _WRITE_BYTES:
                self._send(data)
                data = bytearray()
            if sampled:
                self._client.publish(topic, payload, qos=1, retain=is_retained(topic))
            else:
                data += packets.publish(topic, payload, retain=is_retained(topic))
        self._send(data)

    async def drain(self, timeout_s: float) -> None:
        """Wait until the broker has read all. It may drop what is unread when a connection ends."""
        self._ponged = self._loop.create_future()
        self._send(packets.frame(packets.PINGREQ, b""))
        ends = self._ponged, self._disconnected
        await asyncio.wait(ends, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)

    def listen(self, topic: str, *, wanted: bool) -> None:
        if wanted:
            self.subscribing = True
            self._client.subscribe(topic, qos=1)
        else:
            self._client.unsubscribe(topic)

    async def lost(self) -> None:
        """Wait until the connection breaks."""
        await asyncio.wait([self._disconnected])

    def abort(self) -> None:
        """Break the connection as a network does, with no goodbye to the broker."""
        if sock := self._client.socket():
            with contextlib.suppress(OSError), _tcp_socket(sock) as tcp:
                tcp.shutdown(socket.SHUT_RDWR)

    def _send(self, data: bytes | bytearray) -> None:
        """Write through paho's queue, so that it keeps the order and waits for a full socket."""
        if data and len(queue := self._client._out_packet) < _MAX_QUEUED:
            entry: Any = {"command": 0, "packet": data, "pos": 0, "to_process": len(data)}
            queue.append(entry)
            self._client.loop_write()

    def _write(self) -> None:
        self._client.loop_write()
        if self._client.want_write() and (sock := self._client.socket()):
            self._loop.add_writer(sock.fileno(), self._write)

    def _read(self) -> MQTTErrorCode:
        """Take all that has come with one system call. Paho makes three or more for each packet."""
        try:
            if not (data := self._receive(packets.CHUNK_BYTES)):
                return MQTTErrorCode.MQTT_ERR_CONN_LOST
            self._incoming.feed(data)
            while packet := self._incoming.take():
                if packet[0] == packets.PUBLISH:  # at QoS 0, and not retained
                    topic, _, payload = packets.parse_publish(*packet)
                    self._deliver(topic, payload)
                elif packet[0] == packets.PINGRESP and self._ponged:
                    self._ponged.set_result(None)
                    self._ponged = None
                elif (code := self._hand_to_paho(packets.frame(*packet))) > 0:
                    return code
        except BlockingIOError:
            pass
        except OSError:
            return MQTTErrorCode.MQTT_ERR_CONN_LOST
        return MQTTErrorCode.MQTT_ERR_AGAIN

    def _hand_to_paho(self, packet: bytes) -> MQTTErrorCode:
        self._client._sock_recv = io.BytesIO(packet).read  # type: ignore[method-assign,assignment]
        return self._paho_read()

    async def _misc_loop(self) -> None:
        """A ping may be half a keepalive late. Looking each second would busy a large fleet."""
        while self._client.loop_misc() == MQTTErrorCode.MQTT_ERR_SUCCESS:
            await asyncio.sleep(self._keepalive / 8)

    def _on_socket_open(self, client: Any, userdata: Any, sock: Any) -> None:
        with _tcp_socket(sock) as tcp:
            tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super()._on_socket_open(client, userdata, sock)

    def _on_socket_register_write(self, client: Any, userdata: Any, sock: Any) -> None:
        """aiomqtt would watch the socket for ever if `_send` emptied the queue before it began."""
        self._loop.call_soon_threadsafe(self._write)

    def _on_connack(self) -> Any:
        """Paho reports every answer to a login but one: that the version of MQTT is refused."""
        result = self._handle_connack()
        if not self._connected.done():
            reason = ReasonCode(PacketTypes.CONNACK, "Unsupported protocol version")
            self._connected.set_exception(MqttConnectError(reason))
        return result

    def _on_message(self, client: Any, userdata: Any, message: MQTTMessage) -> None:
        if not message.retain or is_retained(message.topic):
            self._deliver(message.topic, bytes(message.payload))

    def _on_publish(self, client: Any, userdata: Any, mid: int, *args: Any, **kwargs: Any) -> None:
        """Acknowledgements come in order (MQTT-4.6.0-2), so the broker has dropped any before it.

        Paho would keep those until its queue is full, and from then on send nothing.
        """
        unacknowledged = self._client._out_messages
        while mid in unacknowledged and (oldest := next(iter(unacknowledged))) != mid:
            del unacknowledged[oldest]
            self._sample_every = 1
            self.on_drop()

    def _on_subscribe(
        self, client: Any, userdata: Any, mid: int, granted: list[ReasonCode], *rest: Any
    ) -> None:
        self.subscribing = False
        if any(code.value == 0 for code in granted):
            self.qos = 0
        super()._on_subscribe(client, userdata, mid, granted, *rest)

    def _on_disconnect(self, *args: Any, **kwargs: Any) -> None:
        if self._connected.done():
            if not self._connected.cancelled():
                super()._on_disconnect(*args, **kwargs)
        elif not self._disconnected.done():
            self._connected.set_exception(HungUpError())
        for future in self._connected, self._disconnected:
            future.add_done_callback(lambda done: done.cancelled() or done.exception())


def _tcp_socket(sock: Any) -> socket.socket:
    """A second handle on the socket that lies under TLS or a WebSocket. Close it after use."""
    return socket.socket(fileno=os.dup(sock.fileno()))


def tls_context(endpoint: Endpoint) -> ssl.SSLContext | None:
    if (tls := endpoint.tls) is None:
        return None
    try:
        context = ssl.create_default_context(cafile=tls.ca_file, cadata=tls.ca)
        if tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file)
    except OSError as error:
        files = ", ".join(str(file) for file in (tls.ca_file, tls.cert_file, tls.key_file) if file)
        raise InputError(f"Cannot use {files} for TLS: {error}. Each must be PEM.") from None
    return context
