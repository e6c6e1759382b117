"""Splitting, joining and slowing a connection's bytes on purpose, as a network does below MQTT."""

import asyncio
import math
import socket
from contextlib import suppress
from itertools import pairwise
from random import Random

from banditfleet_core.mqtt.impairment import SOUND, Wire
from banditfleet_core.mqtt.packets import CHUNK_BYTES

_JOIN_S = 0.03  # how long a packet waits for the next to leave with it
_GAP_S = 0.004  # between two segments, so that the other end reads them one by one
_TICK_S = 0.02  # a slow link sends this much of a second's bytes in each segment
_HEADER_BYTES = 3  # a packet's type, and a length of two bytes


class Segments:
    """Writes one direction of a connection, in the segments that the wire's link makes of it."""

    def __init__(self, wire: Wire, writer: asyncio.StreamWriter) -> None:
        self._wire, self._writer = wire, writer
        self._random = Random(wire.seed)
        self._waiting = bytearray()
        self._sending: asyncio.Task[None] | None = None
        self._is_stopped = False

    def write(self, data: bytes) -> None:
        if self._sending or self._wire.shapes_bytes:
            self._waiting += data
            self._sending = self._sending or asyncio.create_task(self._send_waiting())
        else:
            self._send(data)

    def stop(self) -> None:
        """Send nothing more, not even what is waiting."""
        self._is_stopped = True
        if self._sending:
            self._sending.cancel()

    async def drain(self) -> None:
        """Wait while much is unsent, so that TCP holds the sender back."""
        if len(self._waiting) > CHUNK_BYTES:
            await self._flush()
        await self._writer.drain()

    async def close(self) -> None:
        await self._flush()
        self._writer.close()

    async def _flush(self) -> None:
        if self._sending:
            await asyncio.wait([self._sending])

    async def _send_waiting(self) -> None:
        while self._waiting and self._is_open:
            link = self._wire.impairment or SOUND
            if self._random.random() < link.join:
                await asyncio.sleep(_JOIN_S)
            data, self._waiting = bytes(self._waiting), bytearray()
            cuts = self._cuts(len(data)) if self._random.random() < link.split else []
            for start, end in pairwise([0, *cuts, len(data)]):
                if start:
                    await asyncio.sleep(_GAP_S)
                await self._send_slowly(data[start:end])
        self._waiting.clear()
        self._sending = None

    def _cuts(self, size: int) -> list[int]:
        """One in the header, where parsers go wrong most, and up to two anywhere."""
        places = {self._random.randint(1, end) for end in (_HEADER_BYTES, size, size)}
        return sorted(place for place in places if place < size)

    async def _send_slowly(self, data: bytes) -> None:
        """It looks at the link for each segment, so that a new one takes effect at once."""
        while data and self._is_open:
            size = len(data)
            if bytes_per_s := (self._wire.impairment or SOUND).bytes_per_s:
                size = min(size, math.ceil(bytes_per_s * _TICK_S))
                await asyncio.sleep(size / bytes_per_s)
            self._send(data[:size])
            data = data[size:]

    @property
    def _is_open(self) -> bool:
        return not (self._is_stopped or self._writer.is_closing())

    def _send(self, data: bytes) -> None:
        if self._is_open:
            self._writer.write(data)


async def carry_between(near: socket.socket, far: socket.socket, wire: Wire) -> None:
    """Pass each socket's bytes to the other over the wire, until one of them closes."""

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        segments = Segments(wire, writer)
        with suppress(OSError):
            while data := await reader.read(CHUNK_BYTES):
                segments.write(data)
                await segments.drain()
        await segments.close()

    from_near, to_near = await asyncio.open_connection(sock=near)
    from_far, to_far = await asyncio.open_connection(sock=far)
    await asyncio.gather(carry(from_near, to_far), carry(from_far, to_near))
