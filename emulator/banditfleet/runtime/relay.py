"""A proxy on loopback between a user's program and the broker, which applies a link's faults.

It passes MQTT packets on as they are. While the wire is degraded, it acknowledges each PUBLISH
itself and sends it over the wire at QoS 0, so that neither end waits for one that was lost.
"""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from typing import Self

from banditfleet_broker.access import MAX_PACKET_BYTES
from banditfleet_core.mqtt import packets
from banditfleet_core.mqtt.endpoint import Endpoint, tls_context
from banditfleet_core.mqtt.impairment import Direction, Wire

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
PacketObserver = Callable[[Direction, int, bytes], None]  # with the first byte, and the body


class Relay:
    """An async context manager. Inside it, a program that connects to `url` reaches the broker.

    If the program logs in with the password `stand_in`, the relay gives the broker the password of
    `broker` in its place.
    """

    def __init__(
        self, broker: Endpoint, wire: Wire, *, port: int = 0, stand_in: str | None = None
    ) -> None:
        self._broker, self._wire, self._port, self._stand_in = broker, wire, port, stand_in
        self._tls = tls_context(broker.tls) if broker.tls else None
        self._writers: set[asyncio.StreamWriter] = set()
        self._is_cut = False
        self.follow: Callable[[asyncio.StreamWriter], PacketObserver] | None = None
        """If set, it gives the observer of each connection, from the program's end of it."""

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self._port)
        self.url = f"mqtt://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        self.cut()

    def cut(self) -> None:
        """Break every connection, and hang up on new ones until `heal`."""
        self._is_cut = True
        for writer in self._writers:
            writer.transport.abort()

    def heal(self) -> None:
        self._is_cut = False

    async def _serve(self, reader: asyncio.StreamReader, machine: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            async with AsyncExitStack() as stack:
                self._track(machine, stack)
                if self._is_cut:
                    return
                replies, broker = await self._connect(stack)
                self._track(broker, stack)
                observe = self.follow(machine) if self.follow else None
                await asyncio.gather(
                    self._forward("to-agent", reader, machine, broker, observe),
                    self._forward("to-machine", replies, broker, machine, observe),
                )

    def _track(self, writer: asyncio.StreamWriter, stack: AsyncExitStack) -> None:
        self._writers.add(writer)
        stack.callback(self._writers.remove, writer)
        stack.callback(writer.close)

    async def _connect(self, stack: AsyncExitStack) -> Streams:
        if self._broker.websocket_path:
            return await stack.enter_async_context(_websocket(self._broker.url, self._tls))
        return await asyncio.open_connection(self._broker.host, self._broker.port, ssl=self._tls)

    async def _forward(
        self,
        direction: Direction,
        reader: asyncio.StreamReader,
        sender: asyncio.StreamWriter,
        receiver: asyncio.StreamWriter,
        observe: PacketObserver | None,
    ) -> None:
        unreleased: set[bytes] = set()  # the ids of QoS 2 messages that were acknowledged here
        with suppress(OSError):
            async for first, body in _read_packets(reader):
                if observe:
                    observe(direction, first, body)
                if first & packets.TYPE == packets.PUBLISH and self._wire.degraded:
                    topic, id, payload = packets.parse_publish(first, body)
                    if packets.qos_of(first) == 1:
                        _write(sender, packets.frame(packets.PUBACK, id))
                    elif packets.qos_of(first) == 2:
                        _write(sender, packets.frame(packets.PUBREC, id))
                        unreleased.add(id)
                    at_qos_0 = packets.publish(topic, payload, retain=bool(first & packets.RETAIN))
                    self._wire.carry(direction, payload, partial(_write, receiver, at_qos_0))
                elif first & packets.TYPE == packets.PUBREL and body[:2] in unreleased:
                    unreleased.remove(body[:2])
                    _write(sender, packets.frame(packets.PUBCOMP, body[:2]))
                elif first == packets.CONNECT:
                    _write(receiver, packets.frame(first, self._with_real_password(body)))
                else:
                    _write(receiver, packets.frame(first, body))
                await receiver.drain()
        receiver.close()

    def _with_real_password(self, connect: bytes) -> bytes:
        """The password is the last field of a CONNECT, in every version of MQTT."""
        if self._stand_in and connect.endswith(given := _field(self._stand_in)):
            login = self._broker.find_login()
            assert login
            return connect.removesuffix(given) + _field(login.password)
        return connect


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


def _write(writer: asyncio.StreamWriter, packet: bytes) -> None:
    if not writer.is_closing():
        writer.write(packet)
