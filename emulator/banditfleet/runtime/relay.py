"""A proxy on loopback between a user's program and the broker, which applies a link's faults.

It passes MQTT packets on as they are. While the wire is degraded, it acknowledges each PUBLISH
itself and sends it over the wire at QoS 0, so that neither end waits for one that was lost.
"""

import asyncio
import socket
import ssl
import struct
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from typing import Any, Self

from banditfleet.runtime.traffic import Traffic
from banditfleet_broker.access import MAX_PACKET_BYTES
from banditfleet_core.mqtt import packets
from banditfleet_core.mqtt.endpoint import Endpoint, tls_context
from banditfleet_core.mqtt.impairment import Direction, Wire
from banditfleet_core.mqtt.segments import Segments

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
PacketObserver = Callable[
    [Traffic, Direction, int, bytes], None
]  # with the first byte and the body
_Reception = Callable[[asyncio.StreamReader, Traffic], Coroutine[Any, Any, None]]

SHORT_KEEPALIVE_S = 2
"""What a program is told under test, so that it soon notices a dead link."""

_BROKERS_KEEPALIVE_S = 60  # in place of that, which a slow reading would overrun
_MOST_REMEMBERED = 256  # connections
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # for SO_LINGER
_MQTT_5_CODES = {1: 0x84, 2: 0x85, 3: 0x88, 4: 0x86, 5: 0x87}  # for those of MQTT 3.1.1


class Relay:
    """An async context manager. Inside it, a program that connects to `url` reaches the broker.

    If the program logs in with the password `stand_in`, the relay gives the broker the password of
    `broker` in its place.
    """

    def __init__(
        self, broker: Endpoint, wire: Wire, *, port: int = 0, stand_in: str | None = None
    ) -> None:
        self.wire = wire
        self.connections: deque[Traffic] = deque(maxlen=_MOST_REMEMBERED)  # the latest
        self.logins = 0  # that the broker has accepted
        self.restored_at = 0.0  # when the broker last became reachable again
        self.on_packet: PacketObserver = lambda *_: None
        self._broker, self._port, self._stand_in = broker, port, stand_in
        self._tls = tls_context(broker.tls) if broker.tls else None
        self._receive: _Reception | None = self._pass_on  # None while the port is closed
        self._routes: dict[Traffic, list[Segments]] = {}  # each open one, and what writes for it
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._listener = self._bind()
        self._port = self._listener.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self._port}"
        self._listen()
        return self

    async def __aexit__(self, *_: object) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()
        self._hang_up()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    # Each of these faults lasts until `heal`.

    def cut(self) -> None:
        """Reset every connection, and hang up on new ones."""
        self._receive_with(_do_nothing)
        for traffic in self._routes:
            with suppress(OSError):
                end = traffic.to_program.get_extra_info("socket")
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._hang_up()

    def blackhole(self) -> None:
        """Leave every connection open and dead for good, and new ones too."""
        self._receive_with(self._swallow)
        for traffic, writers in self._routes.items():
            traffic.died_at = traffic.died_at or time.monotonic()
            for segments in writers:
                segments.stop()

    def refuse(self, code: int | None = None) -> None:
        """Close every connection. Refuse new ones: TCP, or with a `code` their logins."""
        self._receive_with(partial(self._refuse_login, code) if code else None)
        self._hang_up()

    def stall(self) -> None:
        """Close every connection. Accept new ones, and never answer on them."""
        self._receive_with(self._swallow)
        self._hang_up()

    def heal(self) -> None:
        if self._receive != self._pass_on:
            self.restored_at = time.monotonic()
        self._receive_with(self._pass_on)

    def _bind(self) -> socket.socket:
        listener = socket.socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setblocking(False)
        listener.bind(("127.0.0.1", self._port))
        return listener

    def _listen(self) -> None:
        self._listener.listen()
        asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def _receive_with(self, receive: _Reception | None) -> None:
        if receive and not self._receive:
            self._listen()
        elif self._receive and not receive:
            # A socket that is bound and does not listen refuses connections, and keeps the port.
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
            self._listener = self._bind()
        self._receive = receive

    def _hang_up(self) -> None:
        """No fault reaches the program over a connection that is dead already."""
        for traffic, writers in self._routes.items():
            if not traffic.died_at:
                traffic.to_program.transport.abort()
                for segments in writers:
                    segments.stop()

    def _accept(self) -> None:
        with suppress(OSError):
            self._tasks.add(task := asyncio.create_task(self._serve(self._listener.accept()[0])))
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, end: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=end)
        self.connections.append(traffic := Traffic(writer))
        self._routes[traffic] = []
        try:
            with closing(writer), suppress(OSError):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await (self._receive or _do_nothing)(reader, traffic)
        finally:
            del self._routes[traffic]

    async def _swallow(self, reader: asyncio.StreamReader, traffic: Traffic) -> None:
        traffic.died_at = traffic.opened_at
        async for packet in _read_packets(reader):
            traffic.follow("to-agent", *packet)

    async def _refuse_login(
        self, code: int, reader: asyncio.StreamReader, traffic: Traffic
    ) -> None:
        async for packet in _read_packets(reader):
            traffic.follow("to-agent", *packet)
            is_mqtt_5 = traffic.connect and traffic.connect.version == 5
            answer = bytes([0, _MQTT_5_CODES[code], 0] if is_mqtt_5 else [0, code])
            traffic.follow("to-machine", packets.CONNACK, answer)
            traffic.to_program.write(packets.frame(packets.CONNACK, answer))
            return

    async def _pass_on(self, reader: asyncio.StreamReader, traffic: Traffic) -> None:
        async with AsyncExitStack() as stack:
            replies, broker = await self._connect(stack)
            stack.callback(broker.close)
            up, down = Segments(self.wire, broker), Segments(self.wire, traffic.to_program)
            self._routes[traffic] += up, down
            await asyncio.gather(
                self._forward(traffic, "to-agent", reader, up, down),
                self._forward(traffic, "to-machine", replies, down, up),
            )

    async def _connect(self, stack: AsyncExitStack) -> Streams:
        if self._broker.websocket_path:
            return await stack.enter_async_context(_websocket(self._broker.url, self._tls))
        return await asyncio.open_connection(self._broker.host, self._broker.port, ssl=self._tls)

    async def _forward(
        self,
        traffic: Traffic,
        direction: Direction,
        reader: asyncio.StreamReader,
        onward: Segments,
        back: Segments,
    ) -> None:
        unreleased: set[bytes] = set()  # the ids of QoS 2 messages that were acknowledged here
        with suppress(OSError):
            async for first, body in _read_packets(reader):
                if direction == "to-agent" or not traffic.died_at:
                    self._observe(traffic, direction, first, body)
                if traffic.died_at:
                    continue
                if first & packets.TYPE == packets.PUBLISH and self.wire.degraded:
                    topic, id, payload = packets.parse_publish(first, body)
                    if packets.qos_of(first) == 1:
                        back.write(packets.frame(packets.PUBACK, id))
                    elif packets.qos_of(first) == 2:
                        back.write(packets.frame(packets.PUBREC, id))
                        unreleased.add(id)
                    at_qos_0 = packets.publish(topic, payload, retain=bool(first & packets.RETAIN))
                    self.wire.carry(direction, payload, partial(onward.write, at_qos_0))
                elif first & packets.TYPE == packets.PUBREL and body[:2] in unreleased:
                    unreleased.remove(body[:2])
                    back.write(packets.frame(packets.PUBCOMP, body[:2]))
                elif first == packets.CONNECT:
                    onward.write(packets.frame(first, self._for_the_broker(body)))
                else:
                    onward.write(packets.frame(first, body))
                await onward.drain()
        # The end of a dead connection does not reach the other side either.
        await (back if traffic.died_at else onward).close()

    def _observe(self, traffic: Traffic, direction: Direction, first: int, body: bytes) -> None:
        traffic.follow(direction, first, body)
        self.logins += first == packets.CONNACK and traffic.code == 0
        self.on_packet(traffic, direction, first, body)

    def _for_the_broker(self, connect: bytes) -> bytes:
        """A CONNECT without our two stand-ins. Its password is its last field, in any version."""
        at = 4 + int.from_bytes(connect[:2])  # past the protocol's name and level, and the flags
        if connect[at : at + 2] == SHORT_KEEPALIVE_S.to_bytes(2):
            connect = connect[:at] + _BROKERS_KEEPALIVE_S.to_bytes(2) + connect[at + 2 :]
        if self._stand_in and connect.endswith(given := _field(self._stand_in)):
            login = self._broker.find_login()
            assert login
            return connect.removesuffix(given) + _field(login.password)
        return connect


async def _do_nothing(reader: asyncio.StreamReader, traffic: Traffic) -> None:
    """The connection is then closed."""


def _field(text: str) -> bytes:
    return len(data := text.encode()).to_bytes(2) + data


@asynccontextmanager
async def _websocket(url: str, tls: ssl.SSLContext | None) -> AsyncIterator[Streams]:
    """A WebSocket as a plain stream, since its frames need not end where packets do."""
    from websockets import Subprotocol, WebSocketException, connect  # few runs need it

    async def send() -> None:
        with suppress(WebSocketException, OSError):
            while data := await reader.read(MAX_PACKET_BYTES):
                await websocket.send(data)
        await websocket.close()

    async def receive() -> None:
        with closing(writer), suppress(WebSocketException, OSError):
            while True:
                writer.write(await websocket.recv(decode=False))
                await writer.drain()

    try:
        websocket = await connect(
            url, ssl=tls, subprotocols=[Subprotocol("mqtt")], proxy=None, ping_interval=None
        )
    except WebSocketException as error:
        raise ConnectionError(error) from None
    near, far = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=far)
    async with asyncio.TaskGroup() as pumps:
        pumps.create_task(send())
        pumps.create_task(receive())
        yield await asyncio.open_connection(sock=near)


async def _read_packets(reader: asyncio.StreamReader) -> AsyncIterator[tuple[int, bytes]]:
    stream = packets.Packets(MAX_PACKET_BYTES)
    while data := await reader.read(packets.CHUNK_BYTES):
        stream.feed(data)
        while packet := stream.take():
            yield packet
