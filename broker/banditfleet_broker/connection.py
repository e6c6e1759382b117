"""One client's socket as amqtt sees it, with the bounds that amqtt does not keep."""

import asyncio
import io
import socket

from amqtt.adapters import ReaderAdapter, StreamReaderAdapter, WriterAdapter
from amqtt.errors import MQTTError
from amqtt.mqtt.packet import MQTTFixedHeader

from banditfleet_broker.settings import MAX_BACKLOG_BYTES, MAX_PACKET_BYTES

LOGIN_TIMEOUT_S = 30.0
MAX_LOGIN_BYTES = 16 * 1024


class Connection(ReaderAdapter, WriterAdapter):
    """Hangs up on a client that sends too large a packet, falls silent or does not read."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._headers = StreamReaderAdapter(reader)
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._packet = io.BytesIO()
        self._outgoing: list[bytes] = []
        self._max_packet_bytes = MAX_LOGIN_BYTES
        self._heard_at = self._loop.time()
        self._alarm = self._loop.call_later(LOGIN_TIMEOUT_S, self.hang_up)
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def admit(self, keepalive_s: int) -> None:
        """The client has logged in. MQTT lets it be silent for 1.5 keepalives, or for ever at 0."""
        self._max_packet_bytes = MAX_PACKET_BYTES
        self._alarm.cancel()
        if keepalive_s:
            self._watch(1.5 * keepalive_s, heard_at=None)

    def hang_up(self) -> None:
        self._alarm.cancel()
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
        """One whole packet, or nothing once the connection is over."""
        try:
            header = await MQTTFixedHeader.from_stream(self._headers)
            if header and header.remaining_length <= self._max_packet_bytes:
                body = await self._reader.readexactly(header.remaining_length)
                self._heard_at = self._loop.time()
                return b"".join((header.to_bytes(), body))
        except (MQTTError, asyncio.IncompleteReadError, OSError):
            pass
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

    def _watch(self, patience_s: float, heard_at: float | None) -> None:
        if heard_at == self._heard_at:
            self.hang_up()
        else:
            due = self._heard_at + patience_s
            self._alarm = self._loop.call_at(due, self._watch, patience_s, self._heard_at)
