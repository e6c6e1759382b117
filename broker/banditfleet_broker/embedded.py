"""The embedded broker: amqtt, with the access table and a short path for QoS 0 and 1.

amqtt's plugins cannot vet wills or retained messages, and cost several tasks for each message. So
this module overrides some of its private methods, which is why amqtt's minor version is pinned.
"""

import asyncio
import hmac
import logging
import socket
from collections.abc import Callable
from itertools import count
from typing import Any

from amqtt.broker import Broker
from amqtt.contexts import Action, BrokerConfig, ListenerConfig, ListenerType
from amqtt.mqtt.protocol.broker_handler import BrokerProtocolHandler
from amqtt.mqtt.protocol.handler import ProtocolHandler
from amqtt.mqtt.puback import PubackPacket
from amqtt.mqtt.publish import PublishPacket
from amqtt.session import Session

from banditfleet_broker.access import Access, access
from banditfleet_broker.connection import Connection
from banditfleet_broker.credentials import password

MAX_SUBSCRIPTIONS = 100
"""For one connection."""

MAX_PENDING = 100
"""For one connection: unfinished QoS 2 messages, or changes of subscription not yet made."""

MAX_RETAINED = 100
"""For one user. The protocol itself retains nothing."""


async def serve(secret: str, listener: socket.socket, ready: Callable[[], None]) -> None:
    logging.getLogger("amqtt").setLevel(logging.CRITICAL)  # it warns of every client's mistake
    broker = FleetBroker(secret)
    await broker.start()
    server = await asyncio.start_server(broker.accept, sock=listener, backlog=socket.SOMAXCONN)
    try:
        ready()
        await asyncio.Future()
    finally:
        server.close()
        await broker.hang_up()
        await broker.shutdown()


class _Handler(BrokerProtocolHandler):
    """Routes a message as it arrives, and waits for no acknowledgement.

    Every session is clean, and within one connection MQTT 3.1.1 resends nothing.
    """

    broker: "FleetBroker"

    async def start(self) -> None:
        # amqtt makes this after it starts to read, and so misses a client that leaves at once.
        self._disconnect_waiter: asyncio.Future[Any] = asyncio.Future()
        await ProtocolHandler.start(self)

    async def handle_publish(self, packet: PublishPacket) -> None:
        if packet.qos > 2 or self.session.inflight_in_count > MAX_PENDING:
            self.writer.hang_up()
        elif packet.qos == 2:
            await super().handle_publish(packet)
        else:
            message = (self.session, packet.topic_name, packet.data, packet.qos)
            await self.broker._broadcast_message(*message)
            if packet.retain_flag:
                await self.broker.retain_message(*message)
            if packet.qos == 1:
                self.writer.write(PubackPacket.build(packet.packet_id).to_bytes())

    async def handle_subscribe(self, packet: Any) -> None:
        if self._pending_subscriptions.qsize() > MAX_PENDING:
            self.writer.hang_up()
        await super().handle_subscribe(packet)

    async def handle_unsubscribe(self, packet: Any) -> None:
        if self._pending_unsubscriptions.qsize() > MAX_PENDING:
            self.writer.hang_up()
        await super().handle_unsubscribe(packet)

    async def handle_puback(self, puback: PubackPacket) -> None:
        pass

    async def mqtt_publish(
        self, topic: str, data: bytes, qos: int, retain: bool, ack_timeout: int | None = None
    ) -> None:
        qos = min(qos, 1)
        number = self.session.next_packet_id if qos else None
        self.writer.write(PublishPacket.build(topic, data, number, False, qos, retain).to_bytes())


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
        self._clients: dict[Connection, asyncio.Task[None]] = {}
        self._logins: dict[tuple[str, str], Connection] = {}

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(reader, writer)
        self._clients[connection] = asyncio.create_task(self._serve(connection))

    async def hang_up(self) -> None:
        for connection in self._clients:
            connection.hang_up()
        await asyncio.gather(*self._clients.values())

    async def _serve(self, connection: Connection) -> None:
        try:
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
        self, connection: Connection, handler: _Handler, session: Session
    ) -> None:
        # A client id evicts only the same user's earlier connection, never another user's.
        login = (session.username, session.client_id)
        if earlier := self._logins.get(login):
            earlier.hang_up()
        self._logins[login] = connection
        connection.admit(session.keep_alive)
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

    async def _topic_filtering(self, session: Session, topic: str, action: Action) -> bool:
        if action == Action.PUBLISH:
            return _rights(session).may_publish(topic)
        filters = session.attributes["filters"]
        if len(filters) < MAX_SUBSCRIPTIONS and _rights(session).may_subscribe(topic):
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
