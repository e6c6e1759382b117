"""The embedded broker: amqtt, with the access table, limits, and faster routing.

amqtt logs clients in, and keeps their sessions, subscriptions, wills and retained messages.
`FleetBroker` checks each of those against the access table. `ClientSocket` stands between amqtt and
each client. It applies the limits, and hands a message at QoS 0 or 1 straight to the routing, where
amqtt would spend several tasks on it.

`FleetBroker` overrides three private names of amqtt, each with its reason beside it. That is why
amqtt's minor version is pinned.
"""

import asyncio
import io
import logging
import re
import secrets
import socket
import ssl
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from amqtt.adapters import ReaderAdapter, WriterAdapter
from amqtt.broker import Broker
from amqtt.contexts import BrokerConfig, ListenerConfig, ListenerType
from amqtt.mqtt.connack import UNACCEPTABLE_PROTOCOL_VERSION, ConnackPacket
from amqtt.plugins.base import BaseAuthPlugin
from amqtt.session import Session
from paho.mqtt.matcher import MQTTMatcher

from banditfleet_broker.access import MAX_BACKLOG_BYTES, MAX_PACKET_BYTES, Access, access
from banditfleet_broker.passwords import Passwords
from banditfleet_core.mqtt import packets
from banditfleet_core.mqtt.credentials import log
from banditfleet_core.mqtt.filters import overlap
from banditfleet_core.protocol import MAX_MACHINES
from banditfleet_core.protocol.quota import Quota
from banditfleet_core.protocol.topics import AGENT_USER, MACHINE_USER_PREFIX, is_ours

LOGIN_TIMEOUT_S = 30.0
MAX_LOGIN_BYTES = 16 * 1024

RELOAD_EVERY_S = 0.2
"""How long a connection can outlast its password."""

MAX_SUBSCRIPTIONS = 100
"""For one connection. The agent, or a reader of telemetry, may have one more for each machine."""

MAX_PENDING = 100
"""For one connection: unfinished QoS 2 messages, or changes of subscription not yet made."""

MAX_RETAINED = 100
"""For one user. The protocol retains only each fleet's status."""

MAX_RETAINED_BY_CLIENT = MAX_MACHINES

QUOTA_SCALE = 2
"""A machine is slowed to twice its quota, so that the agent still sees a flood and names it."""

_DENIED = 0x80  # in a SUBACK
_LOGIN_COST = 20  # in messages of a machine's quota: a login takes the broker about that long

# CONNECT, its length, the protocol's name, and a level other than 4, which is MQTT 3.1.1.
_OTHER_VERSION = re.compile(rb"\x10[\x80-\xff]*[\x00-\x7f]\x00(\x04MQTT|\x06MQIsdp)[^\x04]")

_current_client: ContextVar["ClientSocket"] = ContextVar("client")
"""The client that this task serves. amqtt gives a plugin the session, but not the socket."""


async def serve(
    passwords: Passwords,
    grants: Mapping[str, Access],
    listeners: Mapping[socket.socket, ssl.SSLContext | None],
    ready: Callable[[], None],
) -> None:
    """Serve on these sockets until cancelled."""
    logging.getLogger("amqtt").setLevel(logging.CRITICAL)  # it warns of every client's mistake
    broker = FleetBroker(passwords, grants)
    await broker.start()
    servers = [
        await asyncio.start_server(broker.accept, sock=listener, ssl=tls, backlog=socket.SOMAXCONN)
        for listener, tls in listeners.items()
    ]
    try:
        ready()
        while True:
            await asyncio.sleep(RELOAD_EVERY_S)
            broker.apply_revocations()
    finally:
        for server in servers:
            server.close()
        await broker.hang_up()
        await broker.shutdown()


class LoginPlugin(BaseAuthPlugin):
    """amqtt loads it by name, and asks it about each login."""

    async def authenticate(self, *, session: Session) -> bool:
        client = _current_client.get()
        return await client.broker.log_in(client, session)


class FleetBroker(Broker):
    def __init__(self, passwords: Passwords, grants: Mapping[str, Access] = {}) -> None:
        listeners = {"default": ListenerConfig(type=ListenerType.EXTERNAL)}
        plugins: dict[str, object] = {f"{__name__}.{LoginPlugin.__name__}": {}}
        super().__init__(BrokerConfig(listeners=listeners, plugins=plugins))
        self._subscriptions = _Subscriptions()
        self._passwords, self._grants = passwords, grants
        self._other_filters: Any = MQTTMatcher()  # type: ignore[no-untyped-call]
        """Each filter outside the protocol that has a subscriber."""
        self._clients: dict[ClientSocket, asyncio.Task[None]] = {}
        self._logins: dict[tuple[str, str], ClientSocket] = {}  # by username and client id
        self._quotas: dict[str, Quota] = defaultdict(lambda: Quota(QUOTA_SCALE))  # by username

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = ClientSocket(self, reader, writer)
        self._clients[client] = asyncio.create_task(self._serve(client))

    async def hang_up(self) -> None:
        for client in self._clients:
            client.hang_up()
        await asyncio.gather(*self._clients.values())

    def apply_revocations(self) -> None:
        """Drop each client whose password no longer holds, with its will and its unread packets."""
        if not self._passwords.reload():
            return
        for client in self._clients:
            if client.proof and not self._passwords.holds(*client.proof):
                log.warning("Dropped a connection of %s: it is locked out.", client.proof[0])
                client.proof, client.rights = None, Access()
                client.hang_up()

    async def _serve(self, client: "ClientSocket") -> None:
        _current_client.set(client)
        try:
            if await client.asks_for_another_version():  # MQTT-3.1.2-2
                client.write(ConnackPacket.build(0, UNACCEPTABLE_PROTOCOL_VERSION).to_bytes())
            else:
                with suppress(Exception):  # amqtt raises many kinds of error at what is not MQTT
                    await self.external_connected(client, client, "default")
        finally:
            client.hang_up()
            self._forget(client)

    async def log_in(self, client: "ClientSocket", session: Session) -> bool:
        """Check the password, and set the client up if it is right."""
        login = username, _ = session.username or "", session.client_id
        # Before it checks a password, amqtt ends or takes over any session with the same client
        # id. So it is given ids that nobody can guess, and only `_logins` has the clients' own.
        session.client_id, session.clean_session = secrets.token_hex(16), True
        session.attributes["client"], client.session = client, session
        self.apply_revocations()
        if not self._passwords.admits(*(proof := (username, session.password or ""))):
            return False
        client.proof = proof
        # A machine with grants is emulated, and publishes as many readings as it is asked for.
        if username.startswith(MACHINE_USER_PREFIX) and username not in self._grants:
            client.quota = self._quotas[username]
            await client.charge(0, _LOGIN_COST)
        if earlier := self._logins.get(login):
            earlier.hang_up()
        self._logins[login], client.login = client, login
        client.admit(access(username, self._grants), session.keep_alive)
        session.keep_alive = 0  # amqtt would set two timers for each packet, and act on neither
        return True

    def _forget(self, client: "ClientSocket") -> None:
        """Left to amqtt, a refused session would stay, and any other would cost a full search."""
        del self._clients[client]
        if client.login and self._logins.get(client.login) is client:
            del self._logins[client.login]
        if client.session:
            self.sessions.pop(client.session.client_id, None)
        for topic_filter in client.filters:
            self._remove_subscription(topic_filter, client.session)

    async def route(
        self, sender: Session, topic: str, payload: bytes, qos: int | None = None
    ) -> None:
        """Every session is clean, so nothing is ever resent and no PUBACK is awaited."""
        if not _client_of(sender).rights.may_publish(topic):
            return
        if not is_ours(topic):
            self._route_outside_protocol(topic, payload, qos)
            return
        for topic_filter in _filters_for(topic):
            for subscriber, granted_qos in self.subscriptions.get(topic_filter, ()):
                client = _client_of(subscriber)
                if client.quota and subscriber.username != sender.username:
                    client.quota.ask(len(payload))
                client.publish(topic, payload, 0 if qos == 0 else granted_qos)

    def _route_outside_protocol(self, topic: str, payload: bytes, qos: int | None) -> None:
        """A client whose filters overlap gets one copy, at their highest QoS (MQTT-3.3.5-1)."""
        granted: dict[ClientSocket, int] = defaultdict(int)
        for topic_filter in self._other_filters.iter_match(topic):
            for subscriber, granted_qos in self.subscriptions.get(topic_filter, ()):
                granted[_client_of(subscriber)] |= granted_qos
        for client, granted_qos in granted.items():
            if client.rights.may_read(topic):
                client.publish(topic, payload, 0 if qos == 0 else granted_qos)

    # Private: amqtt routes wills and QoS 2 with this. Its own routing loses a message if anyone
    # subscribes or leaves meanwhile, so the status could miss that the agent is gone.
    _broadcast_message = route

    async def retain_message(
        self, source_session: Session, topic_name: str, data: bytes, qos: int | None = None
    ) -> None:
        user, retained = source_session.username, self.retained_messages
        owned = (each.source_session.username == user for each in retained.values())
        most = MAX_RETAINED if is_ours(topic_name) else MAX_RETAINED_BY_CLIENT
        has_room = topic_name in retained or sum(owned) < most
        if has_room and _client_of(source_session).rights.may_publish(topic_name):
            await super().retain_message(source_session, topic_name, data, qos)

    async def add_subscription(self, subscription: tuple[str, int], session: Session) -> int:
        """Returns the QoS that is granted, or `_DENIED`."""
        topic_filter, qos = subscription
        client = _client_of(session)
        names_machines = session.username == AGENT_USER or not is_ours(topic_filter)
        most = MAX_SUBSCRIPTIONS + (MAX_MACHINES if names_machines else 0)
        has_room = len(client.filters) < most or topic_filter in client.filters
        if not (has_room and client.rights.may_subscribe(topic_filter)):
            return _DENIED
        client.filters.add(topic_filter)
        # Subscribing again takes the new QoS (MQTT-3.8.4-3), where amqtt would keep the old.
        self._remove_subscription(topic_filter, session)
        if not is_ours(topic_filter):
            self._other_filters[topic_filter] = topic_filter
        return int(await super().add_subscription((topic_filter, min(qos, 1)), session))

    def _remove_subscription(self, topic_filter: str, session: Session) -> None:
        subscribers = self.subscriptions.pop(topic_filter, ())
        if others := [(other, qos) for other, qos in subscribers if other is not session]:
            self.subscriptions[topic_filter] = others
        else:
            with suppress(KeyError):
                del self._other_filters[topic_filter]

    async def _publish_retained_messages_for_subscription(
        self, subscription: tuple[str, int], session: Session
    ) -> None:
        """Private: at each login, amqtt calls this with the filters of all other clients too.

        That would show the new client their retained messages, and slow a large fleet's start.
        """
        topic_filter, qos = subscription
        if topic_filter in (client := _client_of(session)).filters:
            for topic, message in self.retained_messages.items():
                if _delivers(topic_filter, topic) and client.rights.may_read(topic):
                    client.publish(topic, message.data, min(qos, message.qos), retain=True)


class _Subscriptions(dict[str, list[tuple[Session, int]]]):
    """Private: it replaces `Broker._subscriptions`, which amqtt formats after each SUBSCRIBE.

    It does so even with logging off, so a fleet's start would take time in the square of its size.
    """

    def __repr__(self) -> str:
        return f"<{len(self)} filters>"


class ClientSocket(ReaderAdapter, WriterAdapter):
    """A client's socket as amqtt sees it, with limits on packet size, rate, silence and backlog."""

    def __init__(
        self, broker: FleetBroker, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.broker = broker
        self.session: Session = None  # until amqtt has read its CONNECT
        self.login: tuple[str, str] | None = None  # its username and client id, once it is admitted
        self.proof: tuple[str, str] | None = None  # its username and password, if they are right
        self.rights = Access()
        self.filters: set[str] = set()  # all that it has subscribed to
        self.quota: Quota | None = None  # a machine's, shared by all of that machine's connections
        self._reader, self._writer = reader, writer
        self._loop = asyncio.get_running_loop()
        self._incoming = packets.Packets(MAX_LOGIN_BYTES)
        self._packet = io.BytesIO()  # the one that amqtt is reading
        self._outgoing: list[bytes] = []
        self._unanswered = 0  # of its SUBSCRIBE and UNSUBSCRIBE packets
        self._closed = asyncio.Event()
        self._heard_at = self._loop.time()
        self._timer = self._loop.call_later(LOGIN_TIMEOUT_S, self.hang_up)
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def asks_for_another_version(self) -> bool:
        """Whether the first packet is a login in MQTT 3.1 or 5, which amqtt cannot parse."""
        self._packet = io.BytesIO(packet := await self._next_packet_for_amqtt())
        return _OTHER_VERSION.match(packet) is not None

    def admit(self, rights: Access, keepalive_s: int) -> None:
        """The client has logged in. MQTT lets it be silent for 1.5 keepalives, or for ever at 0."""
        self.rights, self._incoming.max_bytes = rights, MAX_PACKET_BYTES
        self._timer.cancel()
        if keepalive_s:
            self._check_silence(1.5 * keepalive_s, heard_at=None)

    async def charge(self, size: int, messages: int = 1) -> None:
        """Wait while the machine is over its quota. Nothing is read, so TCP holds it back."""
        if self.quota and (wait_s := self.quota.spend(size, self._loop.time(), messages)):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), wait_s)
            if self._closed.is_set():
                raise ConnectionAbortedError

    def publish(self, topic: str, payload: bytes, qos: int, *, retain: bool = False) -> None:
        id = self.session.next_packet_id.to_bytes(2) if qos else b""
        self.write(packets.publish(topic, payload, id, retain=retain))

    def hang_up(self) -> None:
        self._closed.set()
        self._timer.cancel()
        self._flush()
        self._writer.transport.abort()

    async def read(self, n: int = -1) -> bytes:
        if (data := self._packet.read(n)) or n == 0:
            return data
        self._packet = io.BytesIO(await self._next_packet_for_amqtt())
        return self._packet.read(n)

    def feed_eof(self) -> None:
        self._reader.feed_eof()

    def write(self, data: bytes) -> None:
        """Takes one whole packet. All of one turn of the loop leave together, in one send."""
        if data[0] in (packets.SUBACK, packets.UNSUBACK):
            self._unanswered -= 1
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

    async def _next_packet_for_amqtt(self) -> bytes:
        """The next packet that is not handled here, or nothing once the connection is over."""
        # Let amqtt deal with the packet before. It would drop that one at the end of the stream,
        # and it would never notice an end that comes straight after the login.
        await asyncio.sleep(0)
        with suppress(OSError):
            while True:
                while packet := self._incoming.take():
                    await self.charge(len(packet[1]))
                    self._heard_at = self._loop.time()
                    if not (self.login and await self._handle_directly(*packet)):
                        self._limit_pending(packet[0])
                        return packets.frame(*packet)
                if not (data := await self._reader.read(packets.CHUNK_BYTES)):
                    break
                self._incoming.feed(data)
        self.hang_up()
        return b""

    async def _handle_directly(self, first: int, body: bytes) -> bool:
        """Route a PUBLISH below QoS 2, and ignore a PUBACK. False if the packet is for amqtt."""
        if first & packets.TYPE != packets.PUBLISH or (qos := packets.qos_of(first)) == 2:
            return first == packets.PUBACK
        topic, id, payload = packets.parse_publish(first, body)
        await self.broker.route(self.session, topic, payload, qos)
        if first & packets.RETAIN:
            await self.broker.retain_message(self.session, topic, payload, qos)
        if qos:
            self.write(packets.frame(packets.PUBACK, id))
        return True

    def _limit_pending(self, first: int) -> None:
        """amqtt's queues of work have no bounds of their own."""
        self._unanswered += first & packets.TYPE in (packets.SUBSCRIBE, packets.UNSUBSCRIBE)
        if self.login and max(self._unanswered, self.session.inflight_in_count) > MAX_PENDING:
            raise ConnectionAbortedError

    def _flush(self) -> None:
        transport = self._writer.transport
        if self._outgoing and not transport.is_closing():
            transport.write(b"".join(self._outgoing))
            if transport.get_write_buffer_size() > MAX_BACKLOG_BYTES:
                transport.abort()
        self._outgoing.clear()

    def _check_silence(self, timeout_s: float, heard_at: float | None) -> None:
        """Hang up if nothing has come since the last check, which saw `heard_at`."""
        if heard_at == self._heard_at:
            self.hang_up()
        else:
            due = self._heard_at + timeout_s
            self._timer = self._loop.call_at(due, self._check_silence, timeout_s, self._heard_at)


def _client_of(session: Session) -> ClientSocket:
    client: ClientSocket = session.attributes["client"]
    return client


def _delivers(topic_filter: str, topic: str) -> bool:
    return topic_filter in _filters_for(topic) if is_ours(topic) else overlap(topic_filter, topic)


def _filters_for(topic: str) -> list[str]:
    """Every filter that matches a topic of the protocol, and that the access table can grant.

    Looking these few up keeps a message's cost the same in a fleet of any size.
    """
    root, fleet, *rest = topic.split("/")
    tails = ["/".join(rest), f"+/{rest[1]}"] if len(rest) == 2 else rest
    return [f"{root}/{level}/{tail}" for level in (fleet, "+") for tail in tails]
