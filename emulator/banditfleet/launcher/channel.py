"""The private line between the launcher and one of its children.

It is a socket pair that nobody else can reach, which is why it may carry pickles. Its end is the
one sign of death that neither side can miss, even after `kill -9`.
"""

import asyncio
import pickle
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Self

_BACKLOG_BYTES = 1_000_000


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    @property
    def congested(self) -> bool:
        return self._writer.transport.get_write_buffer_size() > _BACKLOG_BYTES

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(8) + data)

    async def __aiter__(self) -> AsyncIterator[Any]:
        """Each message, until the other side is gone."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(8))
                yield pickle.loads(await self._reader.readexactly(size))

    async def flush(self) -> None:
        self._writer.transport.set_write_buffer_limits(0)
        with suppress(ConnectionError):
            await self._writer.drain()

    def close(self) -> None:
        self._writer.transport.abort()
