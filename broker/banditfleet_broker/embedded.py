"""The embedded broker: amqtt, with the access table and a short path for QoS 0 and 1.

amqtt's plugins cannot vet wills or retained messages, and cost several tasks for each message. So
this module overrides some of its private methods, which is why amqtt's minor version is pinned.
"""

import asyncio
import hmac
import io
import logging
import re
import socket
import ssl
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from amqtt.adapters import ReaderAdapter, WriterAdapter
from amqtt.broker import Broker
from amqtt.contexts import Action, BrokerConfig, ListenerConfig, ListenerType
from amqtt.mqtt.connack import UNACCEPTABLE_PROTOCOL_VERSION, ConnackPacket
from amqtt.mqtt.protocol.broker_handler import BrokerProtocolHandler
from amqtt.mqtt.protocol.handler import ProtocolHandler
from amqtt.mqtt.publish import PublishPacket
from amqtt.session import Session

from banditfleet_broker.access import MAX_BACKLOG_BYTES, MAX_PACKET_BYTES, Access, access
from banditfleet_core.mqtt import packets
from banditfleet_core.mqtt.credentials import password
from banditfleet_core.protocol import MAX_MACHINES
from banditfleet_core.protocol.quota import Quota
from banditfleet_core.protocol.topics import AGENT_USER, MACHINE_USER_PREFIX

LOGIN_TIMEOUT_S = 30.0
MAX_LOGIN_BYTES = 16 * 1024

MAX_SUBSCRIPTIONS = 100
"""For one connection. The agent may have one more for each machine."""

QUOTA_SCALE = 2
"""A machine is slowed to twice its quota, so that the agent still sees a flood and names it."""

_PACKETS_IN_A_LOGIN = 20  # by what it costs the broker

MAX_PENDING = 100
"""For one connection: unfinished QoS 2 messages, or changes of subscription not yet made."""

MAX_RETAINED = 100
"""For one user. The protocol retains only each fleet's status."""

# CONNECT, its length, the protocol's name, and a level other than 4.
_OTHER_VERSION = re.compile(rb"\x10[\x80-\xff]*[\x00-\x7f]\x00(\x04MQTT|\x06MQIsdp)[^\x04]")

Route = Callable[[int, bytes], Awaitable[bool]]
"""Takes a packet's first byte and body, and says whether it has dealt with it."""


async def serve(
    secret: str, listeners: Mapping[socket.socket, ssl.SSLContext | None], ready: Callable[[], None]
) -> None:
    logging.getLogger("amqtt").setLevel(logging.CRITICAL)  # it warns of every client's mistake
    broker = FleetBroker(secret)
    await broker.start()
    servers = [
        await asyncio.start_server(broker.accept, sock=listener, ssl=tls, backlog=socket.SOMAXCONN)
        for listener, tls in listeners.items()
    ]
    try:
        ready()
        await asyncio.Future()
    finally:
        for server in servers:
            server.close()
        await broker.hang_up()
        await broker.shutdown()


class ClientSocket(ReaderAdapter, WriterAdapter):
    """A client's socket, with bounds that amqtt lacks: on packet size, silence and backlog."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._packets = packets.Packets(MAX_LOGIN_BYTES)
        self._packet = io.BytesIO()  # the one that amqtt is reading
        self._route: Route | None = None
        self._outgoing: list[bytes] = []
        self.quota: Quota | None = None
        self._closed = asyncio.Event()
        self._heard_at = self._loop.time()
        self._timer = self._loop.call_later(LOGIN_TIMEOUT_S, self.hang_up)
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def admit(self, keepalive_s: int, route: Route) -> None:
        """The client has logged in. MQTT lets it be silent for 1.5 keepalives, or for ever at 0."""
        self._packets.max_bytes, self._route = MAX_PACKET_BYTES, route
        self._timer.cancel()
        if keepalive_s:
            self._check_silence(1.5 * keepalive_s, heard_at=None)

    async def charge(self, size: int, messages: int = 1) -> None:
        """Read no more while the machine is over its quota, so that TCP holds it back."""
        if self.quota and (wait_s := self.quota.spend(size, self._loop.time(), messages)):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), wait_s)
            if self._closed.is_set():
                raise ConnectionAbortedError

    async def asks_for_another_version(self) -> bool:
        """Whether the first packet is a login in MQTT 3.1 or 5, which amqtt cannot parse."""
        self._packet = io.BytesIO(packet := await self._next_packet())
        return _OTHER_VERSION.match(packet) is not None

    def hang_up(self) -> None:
        self._closed.set()
        self._timer.cancel()
        self._flush()
        self._writer.transport.abort()

    async def read(self, n: int = -1) -> bytes:
        if (data := self._packet.read(n)) or n == 0:
            return data
        self._packet = io.BytesIO(await self._next_packet())
        return self._packet.read(n)

    def feed_eof(self) -> None:
        self._reader.feed_eof()

    def write(self, data: bytes) -> None:
        """Packets of one turn of the loop leave together: a send costs more than the routing."""
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append(data)

    async def drain(self) -> None:
        """Never waits, so one slow reader holds up nobody else."""

    async def close(self) -> None:
        self.hang_up()

    def get_peer_info(self) -> tuple[str, int] | None:
        peer = self._writer.get_extra_info("peername")
        return (peer[0], peer[1]) if peer else None

    def get_ssl_info(self) -> None:
        return None

    async def _next_packet(self) -> bytes:
        """The next whole packet that is for amqtt, or nothing once the connection is over."""
        with suppress(OSError):
            while True:
                while packet := self._packets.take():
                    await self.charge(len(packet[1]))
                    self._heard_at = self._loop.time()
                    if not (self._route and await self._route(*packet)):
                        return packets.frame(*packet)
                if not (data := await self._reader.read(packets.CHUNK_BYTES)):
                    break
                self._packets.feed(data)
        # At the end of the stream amqtt cancels the packets that it has read but not yet handled.
        await asyncio.sleep(0)
        self.hang_up()
        return b""

    def _flush(self) -> None:
        transport = self._writer.transport
        if self._outgoing and not transport.is_closing():
            transport.write(b"".join(self._outgoing))
            if transport.get_write_buffer_size() > MAX_BACKLOG_BYTES:
                transport.abort()
        self._outgoing.clear()

    def _check_silence(self, timeout_s: float, heard_at: float | None) -> None:
        if heard_at == self._heard_at:
            self.hang_up()
        else:
            due = self._heard_at + timeout_s
            self._timer = self._loop.call_at(due, self._check_silence, timeout_s, self._heard_at)


class _Handler(BrokerProtocolHandler):
    """Routes a message as it arrives, and waits for no acknowledgement.

    Every session is clean, and within one connection MQTT 3.1.1 resends nothing.
    """

    broker: "FleetBroker"

    async def start(self) -> None:
        # amqtt makes this after it starts to read, and so misses a client that leaves at once.
        self._disconnect_waiter: asyncio.Future[Any] = asyncio.Future()
        await ProtocolHandler.start(self)

    async def route(self, first: int, body: bytes) -> bool:
        """Deal with a PUBLISH below QoS 2, or with its acknowledgement."""
        if first & packets.TYPE != packets.PUBLISH or (qos := packets.qos_of(first)) == 2:
            return first == packets.PUBACK
        topic, id, payload = packets.parse_publish(first, body)
        await self.broker._broadcast_message(self.session, topic, payload, qos)
        if first & packets.RETAIN:
            await self.broker.retain_message(self.session, topic, payload, qos)
        if qos:
            self.writer.write(packets.frame(packets.PUBACK, id))
        return True

    async def handle_publish(self, packet: PublishPacket) -> None:
        if self.session.inflight_in_count > MAX_PENDING:
            self.writer.hang_up()
        else:
            await super().handle_publish(packet)

    async def handle_subscribe(self, packet: Any) -> None:
        if self._pending_subscriptions.qsize() > MAX_PENDING:
            self.writer.hang_up()
        await super().handle_subscribe(packet)

    async def handle_unsubscribe(self, packet: Any) -> None:
        if self._pending_unsubscriptions.qsize() > MAX_PENDING:
            self.writer.hang_up()
        await super().handle_unsubscribe(packet)

    async def mqtt_publish(
        self, topic: str, data: bytes, qos: int, retain: bool, ack_timeout: int | None = None
    ) -> None:
        id = self.session.next_packet_id.to_bytes(2) if qos else b""
        self.writer.write(packets.publish(topic, data, id, retain=retain))


class _Subscriptions(dict[str, list[tuple[Session, int]]]):
    def __repr__(self) -> str:
        """amqtt takes this at each SUBSCRIBE, logging or not. In full it would stall a fleet."""
        return f"<{len(self)} filters>"


class FleetBroker(Broker):
    def __init__(self, secret: str) -> None:
        listeners = {"default": ListenerConfig(type=ListenerType.EXTERNAL)}
        super().__init__(BrokerConfig(listeners=listeners, plugins={}))
        self._subscriptions = _Subscriptions()
        self._secret = secret
        self._numbers = count()
        self._clients: dict[ClientSocket, asyncio.Task[None]] = {}
        self._logins: dict[tuple[str, str], ClientSocket] = {}
        self._quotas: dict[str, Quota] = defaultdict(lambda: Quota(QUOTA_SCALE))

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = ClientSocket(reader, writer)
        self._clients[connection] = asyncio.create_task(self._serve(connection))

    async def hang_up(self) -> None:
        for connection in self._clients:
            connection.hang_up()
        await asyncio.gather(*self._clients.values())

    async def _serve(self, connection: ClientSocket) -> None:
        try:
            if await connection.asks_for_another_version():  # MQTT-3.1.2-2
                connection.write(ConnackPacket.build(0, UNACCEPTABLE_PROTOCOL_VERSION).to_bytes())
                return
            handler, session = await _Handler.init_from_connect(
                connection, connection, self.plugins_manager
            )
        except Exception:  # amqtt's parser raises many kinds of error at what is not MQTT
            pass
        else:
            handler.broker = self
            if await self._authenticate(session, None):
                await self._serve_login(connection, handler, session)
            else:
                handler.attach(session, connection, connection)
                await handler.mqtt_connack_authorize(False)
        finally:
            connection.hang_up()
            del self._clients[connection]

    async def _serve_login(
        self, connection: ClientSocket, handler: _Handler, session: Session
    ) -> None:
        if session.username.startswith(MACHINE_USER_PREFIX):
            connection.quota = self._quotas[session.username]  # one for all of its connections
            try:
                await connection.charge(0, _PACKETS_IN_A_LOGIN)
            except ConnectionAbortedError:
                return
        # A client id evicts only the same user's earlier connection, never another user's.
        login = (session.username, session.client_id)
        if earlier := self._logins.get(login):
            earlier.hang_up()
        self._logins[login] = connection
        connection.admit(session.keep_alive, handler.route)
        session.client_id, session.clean_session = str(next(self._numbers)), True
        session.keep_alive = 0  # amqtt would set two timers for each packet, and act on neither
        session.attributes.update(rights=access(session.username), filters=set())
        try:
            await self._handle_client_session(
                connection, connection, session, handler, self._servers["default"], "default"
            )
        finally:
            if self._logins.get(login) is connection:
                del self._logins[login]
            await self._cleanup_session(session.client_id)

    async def _authenticate(self, session: Session, _: Any) -> bool:
        expected = password(self._secret, session.username or "")
        return hmac.compare_digest(expected.encode(), (session.password or "").encode())

    async def add_subscription(self, subscription: tuple[str, int], session: Session) -> Any:
        """Subscribing again takes the new QoS (MQTT-3.8.4-3), where amqtt keeps the old."""
        if subscription[0] in session.attributes["filters"]:
            self._del_subscription(subscription[0], session)
        return await super().add_subscription(subscription, session)

    async def _topic_filtering(self, session: Session, topic: str, action: Action) -> bool:
        if action == Action.PUBLISH:
            return _rights(session).may_publish(topic)
        filters = session.attributes["filters"]
        most = MAX_SUBSCRIPTIONS + (MAX_MACHINES if session.username == AGENT_USER else 0)
        if len(filters) < most and _rights(session).may_subscribe(topic):
            filters.add(topic)
        return topic in filters

    async def _broadcast_message(
        self, session: Session, topic: str, data: bytes, force_qos: int | None = None
    ) -> None:
        """Wills come this way too."""
        if not _rights(session).may_publish(topic):
            return
        for topic_filter in _filters_for(topic):
            for subscriber, qos in self._subscriptions.get(topic_filter, ()):
                if handler := self._get_handler(subscriber):
                    if handler.writer.quota and subscriber.username != session.username:
                        handler.writer.quota.ask(len(data))
                    qos = qos if force_qos is None else min(qos, force_qos)
                    await handler.mqtt_publish(topic, data, qos, retain=False)

    async def retain_message(
        self, source_session: Session, topic_name: str, data: bytes, qos: int | None = None
    ) -> None:
        user = source_session.username
        kept = sum(m.source_session.username == user for m in self._retained_messages.values())
        has_room = kept < MAX_RETAINED or topic_name in self._retained_messages
        if has_room and _rights(source_session).may_publish(topic_name):
            await super().retain_message(source_session, topic_name, data, qos)

    async def _publish_retained_messages_for_subscription(
        self, subscription: tuple[str, int], session: Session
    ) -> None:
        # At each login amqtt calls this with everyone else's subscriptions.
        if subscription[0] in session.attributes["filters"]:
            await super()._publish_retained_messages_for_subscription(subscription, session)

    async def _del_all_subscriptions(self, session: Session) -> None:
        for topic_filter in session.attributes["filters"]:
            self._del_subscription(topic_filter, session)
            if not self._subscriptions.get(topic_filter):
                self._subscriptions.pop(topic_filter, None)


def _rights(session: Session) -> Access:
    rights: Access = session.attributes["rights"]
    return rights


def _filters_for(topic: str) -> list[str]:
    """Every filter that matches the topic and that the access table can grant.

    Looking these few up keeps a message's cost the same in a fleet of any size.
    """
    root, fleet, *rest = topic.split("/")
    tails = ["/".join(rest), f"+/{rest[1]}"] if len(rest) == 2 else rest
    return [f"{root}/{level}/{tail}" for level in (fleet, "+") for tail in tails]
