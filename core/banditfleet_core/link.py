"""A connection to the broker that keeps coming back."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self

import aiomqtt
from paho.mqtt.reasoncodes import ReasonCode

from banditfleet_core.connection import Connection, explain
from banditfleet_core.endpoint import Endpoint
from banditfleet_core.errors import RunError
from banditfleet_core.limits import MAX_PAYLOAD_BYTES

MAX_BACKOFF_S = 2.0
_FIRST_BACKOFF_S = 0.05
_REFUSALS = 5  # a few, since a broker that is just starting may not have its credentials out yet
_STEADY_S = 5.0
_FLAPS = 30  # connections in a row that a broker took at once, and ended before they were steady

Log = logging.Logger | logging.LoggerAdapter[logging.Logger]


class Link:
    """Use it as an async context manager. It connects, subscribes and reconnects by itself.

    It promises no delivery: what is posted while it is down is dropped, as are the oldest of more
    than `backlog` unread messages. After `patience_s` with no broker, `receive` raises `RunError`.
    With any finite patience, so it does within seconds if the broker will not have this client.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        subscriptions: Sequence[str],
        *,
        log: Log,
        patience_s: float = math.inf,
        backlog: int = 256,
        will: Callable[[], tuple[str, bytes]] | None = None,
    ) -> None:
        self.endpoint = endpoint
        self.connections = 0
        self._subscriptions = subscriptions
        self._log = log
        self._patience_s = patience_s
        self._will = will
        self._inbox: deque[tuple[str, bytes]] = deque(maxlen=backlog)
        self._news = asyncio.Event()
        self._healed = asyncio.Event()
        self._healed.set()
        self._connection: Connection | None = None
        self._flaps = 0
        self._closing = False

    async def __aenter__(self) -> Self:
        self._keeper = asyncio.create_task(self._keep_connected())
        self._keeper.add_done_callback(lambda _: self.wake())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing = True  # as well, because Python 3.11's `wait_for` can swallow a cancel
        self._keeper.cancel()
        await asyncio.gather(self._keeper, return_exceptions=True)

    @property
    def up(self) -> bool:
        return self._connection is not None

    @property
    def caught_up(self) -> bool:
        """Whether the broker has dealt with the last `subscribe`, and so with all before it."""
        return self._connection is not None and not self._connection.subscribing

    def post(self, topic: str, payload: bytes) -> None:
        if self._connection:
            self._connection.post(topic, payload)

    def subscribe(self, topic: str) -> None:
        """For this connection only."""
        if self._connection:
            self._connection.listen(topic, wanted=True)

    def unsubscribe(self, topic: str) -> None:
        if self._connection:
            self._connection.listen(topic, wanted=False)

    async def receive(self, timeout_s: float) -> list[tuple[str, bytes]]:
        """The topics and payloads that came. It returns early, maybe empty, on any news."""
        if timeout_s <= 0 or self._news.is_set():
            await asyncio.sleep(0)
        else:
            alarm = asyncio.get_running_loop().call_later(timeout_s, self.wake)
            try:
                await self._news.wait()
            finally:
                alarm.cancel()
        self._news.clear()
        if self._keeper.done():
            self._keeper.result()
        messages = list(self._inbox)
        self._inbox.clear()
        return messages

    def wake(self) -> None:
        """Make `receive` return."""
        self._news.set()

    def deliver(self, topic: str, payload: bytes) -> None:
        self._inbox.append((topic, payload[: MAX_PAYLOAD_BYTES + 1]))
        self.wake()

    def cut(self) -> None:
        """Break the connection, and make no new one until `heal`."""
        self._healed.clear()
        self._flaps = 0
        if self._connection:
            self._connection.abort()
            self._connection = None

    def heal(self) -> None:
        self._healed.set()

    async def _keep_connected(self) -> None:
        while not self._closing:
            connection = await self._connect()
            steady_at = time.monotonic() + _STEADY_S
            try:
                if self._healed.is_set() and not self._closing:
                    self._connection = connection
                    self.connections += 1
                    self._log.info("Connected to %s.", self.endpoint.url)
                    self.wake()
                    await connection.lost()
                    self._log.info("Lost the broker.")
            finally:
                self._connection = None
                await _disconnect(connection)
            self._flaps = self._flaps + 1 if time.monotonic() < steady_at else 0
            await self._back_off()

    async def _back_off(self) -> None:
        """Many brokers answer a message that they will not take by closing the connection."""
        if self._flaps == _FLAPS:
            problem = (
                f"The broker at {self.endpoint.url} keeps closing the connection. Its log should "
                "say why. Allow this login's topics in its access list, and raise its limit on a "
                "packet's size or lower batch in the scenario."
            )
            if self._patience_s < math.inf:
                raise RunError(problem)
            self._log.warning("%s", problem)
        await asyncio.sleep(_FIRST_BACKOFF_S if self._flaps < _FLAPS else MAX_BACKOFF_S)

    async def _connect(self) -> Connection:
        await self._healed.wait()
        give_up_at = time.monotonic() + self._patience_s
        backoff_s, refusals, said = _FIRST_BACKOFF_S, 0, ""
        while not self._closing:
            connection = Connection(self.endpoint, self.deliver, self._will and self._will())
            try:
                await self._open(connection)
                return connection
            except aiomqtt.MqttError as error:
                user = connection.login.username if connection.login else None
                problem, refused = explain(error, self.endpoint, user)
            refusals, self._flaps = refusals + 1 if refused else 0, 0
            hopeless = refusals >= _REFUSALS and not self.connections
            if time.monotonic() >= give_up_at or (hopeless and self._patience_s < math.inf):
                raise RunError(problem)
            if backoff_s > 1 and problem != said:
                self._log.warning("%s Trying again.", problem)
                said = problem
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)
        raise asyncio.CancelledError

    async def _open(self, connection: Connection) -> None:
        try:
            await connection.__aenter__()
            granted = await connection.subscribe([(topic, 1) for topic in self._subscriptions])
        except BaseException:
            connection.abort()
            raise
        for topic, code in zip(self._subscriptions, granted, strict=True):
            if isinstance(code, ReasonCode) and code.is_failure:
                await _disconnect(connection)
                problem = (
                    f"The broker at {self.endpoint.url} denies this login the topic {topic}. "
                    "Allow it in the broker's access list, or log in as its owner."
                )
                if self._patience_s < math.inf:
                    raise RunError(problem)
                raise aiomqtt.MqttError(f"it denies this login the topic {topic}")


async def _disconnect(connection: Connection) -> None:
    """Send what is still queued and say goodbye, unless the broker is too slow to take it."""
    connection.timeout = 1
    with contextlib.suppress(aiomqtt.MqttError):
        await connection.__aexit__(None, None, None)
    connection.abort()
