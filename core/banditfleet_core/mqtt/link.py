"""A connection to the broker that keeps coming back."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Self
from weakref import WeakKeyDictionary

import aiomqtt
from paho.mqtt.reasoncodes import ReasonCode

from banditfleet_core.errors import RunError
from banditfleet_core.mqtt.connection import Connection
from banditfleet_core.mqtt.diagnosis import explain, hung_up, wrong_scheme
from banditfleet_core.mqtt.endpoint import Endpoint
from banditfleet_core.protocol import MAX_PAYLOAD_BYTES
from banditfleet_core.service_log import Log

MAX_BACKOFF_S = 2.0
_FIRST_BACKOFF_S = 0.05
_REFUSALS = 5  # a few, since a broker that is just starting may not have its credentials out yet
_STEADY_S = 5.0
_GOODBYE_S = 1.0
_TOPICS_IN_A_PACKET = 250
_FLAPS = 30  # connections in a row that a broker took at once, and ended before they were steady
_AT_ONCE = 32  # logins that one process has under way. Thousands would time out in line.

_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


class Link:
    """Use it as an async context manager. It connects, subscribes and reconnects by itself.

    It promises no delivery: what is posted while it is down is dropped, as are the oldest of more
    than `backlog` unread messages. After `timeout_s` with no broker, `receive` raises `RunError`.
    It does so within seconds if the broker refuses the login or a topic, unless `retry_refusals`.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        subscriptions: Sequence[str],
        *,
        log: Log,
        timeout_s: float = math.inf,
        retry_refusals: bool = False,
        backlog: int = 256,
        will: Callable[[], tuple[str, bytes]] | None = None,
    ) -> None:
        self.endpoint = endpoint
        self.connections = 0
        self.dropped = 0  # messages that the broker has passed over without an acknowledgement
        self._subscriptions = subscriptions
        self._log = log
        self._timeout_s, self._retry_refusals = timeout_s, retry_refusals
        self._will = will
        self._inbox: deque[tuple[str, bytes]] = deque(maxlen=backlog)
        self._woken = asyncio.Event()
        self._wake_at = math.inf
        self._alarm: asyncio.TimerHandle | None = None
        self._healed = asyncio.Event()
        self._healed.set()
        self._connection: Connection | None = None
        self._flaps = 0
        self._closing = False

    async def __aenter__(self) -> Self:
        self._closing = False
        self._inbox.clear()
        self._keeper = asyncio.create_task(self._keep_connected())
        self._keeper.add_done_callback(lambda _: self.wake())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing = True  # as well, because Python 3.11's `wait_for` can swallow a cancel
        self._keeper.cancel()
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None
        await asyncio.gather(self._keeper, return_exceptions=True)

    @property
    def up(self) -> bool:
        return self._connection is not None

    @property
    def caught_up(self) -> bool:
        """Whether the broker has dealt with the last `subscribe`, and so with all before it."""
        return self._connection is not None and not self._connection.subscribing

    def post(self, topic: str, payload: bytes) -> None:
        self.post_all([(topic, payload)])

    def post_all(self, messages: Sequence[tuple[str, bytes]], *, watched: bool = False) -> None:
        """Cheaper than one by one. If `watched`, all go at QoS 1, so that any drop is noticed."""
        if self._connection:
            self._connection.post_all(messages, watched=watched)

    def subscribe(self, topic: str) -> None:
        """For this connection only."""
        if self._connection:
            self._connection.listen(topic, wanted=True)

    def unsubscribe(self, topic: str) -> None:
        if self._connection:
            self._connection.listen(topic, wanted=False)

    def resubscribe(self, subscriptions: Sequence[str]) -> None:
        """Connect afresh with these, which also discards all that the broker has queued."""
        self._subscriptions = subscriptions
        self._drop_connection()

    async def receive(self, timeout_s: float) -> list[tuple[str, bytes]]:
        """The topics and payloads that came. It returns early, maybe empty, at any `wake`."""
        if timeout_s <= 0 or self._woken.is_set():
            await asyncio.sleep(0)
        else:
            self._wake_at = asyncio.get_running_loop().time() + timeout_s
            if self._alarm is None or self._alarm.when() > self._wake_at:
                self._set_alarm()
            await self._woken.wait()
        self._woken.clear()
        if self._keeper.done():
            self._keeper.result()
        messages = list(self._inbox)
        self._inbox.clear()
        return messages

    def wake(self) -> None:
        """Make `receive` return."""
        self._woken.set()

    def deliver(self, topic: str, payload: bytes) -> None:
        self._inbox.append((topic, payload[: MAX_PAYLOAD_BYTES + 1]))
        self.wake()

    def cut(self) -> None:
        """Break the connection, and make no new one until `heal`."""
        self._healed.clear()
        self._drop_connection()

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = asyncio.get_running_loop().call_at(self._wake_at, self._ring, self._wake_at)

    def _ring(self, set_for: float) -> None:
        """Most waits end early. Putting one alarm off is cheaper than setting one for each."""
        self._alarm = None
        if self._wake_at > set_for:
            self._set_alarm()
        else:
            self.wake()

    def _count_drop(self) -> None:
        self.dropped += 1

    def _drop_connection(self) -> None:
        self._flaps = 0
        if self._connection:
            self._connection.abort()
            self._connection = None

    def heal(self) -> None:
        self._healed.set()

    async def _keep_connected(self) -> None:
        while not self._closing:
            subscriptions = self._subscriptions
            connection = await self._connect()
            connection.on_drop = self._count_drop
            steady_at = time.monotonic() + _STEADY_S
            try:
                current = subscriptions is self._subscriptions
                if current and self._healed.is_set() and not self._closing:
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
            if not self._retry_refusals:
                raise RunError(problem)
            self._log.warning("%s", problem)
        await asyncio.sleep(_FIRST_BACKOFF_S if self._flaps < _FLAPS else MAX_BACKOFF_S)

    async def _connect(self) -> Connection:
        await self._healed.wait()
        give_up_at = time.monotonic() + self._timeout_s
        backoff_s, refusals, said = _FIRST_BACKOFF_S, 0, ""
        mismatch = None
        turns = _turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_AT_ONCE))
        while not self._closing:
            try:
                async with turns:
                    will = self._will and self._will()
                    connection = Connection(self.endpoint, self.deliver, will)
                    await self._open(connection)
                return connection
            except aiomqtt.MqttError as error:
                user = connection.login.username if connection.login else None
                problem, refused = explain(error, self.endpoint, user)
                if hung_up(error) and not self.connections:
                    if refusals == 1:  # once, and not for a broker that was merely starting
                        mismatch = await wrong_scheme(self.endpoint)
                    problem = mismatch or problem
            refusals, self._flaps = refusals + 1 if refused else 0, 0
            hopeless = refusals >= _REFUSALS and not self.connections
            if time.monotonic() >= give_up_at or (hopeless and not self._retry_refusals):
                raise RunError(problem)
            if backoff_s > 1 and problem != said:
                self._log.warning("%s Trying again.", problem)
                said = problem
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)
        raise asyncio.CancelledError

    async def _open(self, connection: Connection) -> None:
        topics, granted = self._subscriptions, list[int | ReasonCode]()
        try:
            await connection.__aenter__()
            for first in range(0, len(topics), _TOPICS_IN_A_PACKET):
                some = topics[first : first + _TOPICS_IN_A_PACKET]
                granted += await connection.subscribe([(topic, 1) for topic in some])
        except BaseException:
            connection.abort()
            raise
        for topic, code in zip(topics, granted, strict=True):
            if isinstance(code, ReasonCode) and code.is_failure:
                await _disconnect(connection)
                problem = (
                    f"The broker at {self.endpoint.url} denies this login the topic {topic}. "
                    "Allow it in the broker's access list, or log in as its owner."
                )
                if not self._retry_refusals:
                    raise RunError(problem)
                raise aiomqtt.MqttError(f"it denies this login the topic {topic}")


@contextlib.asynccontextmanager
async def connected(
    endpoint: Endpoint, subscriptions: Sequence[str], timeout_s: float
) -> AsyncIterator[Link]:
    """A link for a short exchange. It is up on entry, and logs nothing."""
    quiet = logging.Logger("quiet", logging.ERROR)
    async with Link(endpoint, subscriptions, log=quiet, timeout_s=timeout_s) as link:
        early = []  # a retained message may come before the link is up
        while not link.up:
            early += await link.receive(timeout_s)
        for message in early:
            link.deliver(*message)
        yield link


async def _disconnect(connection: Connection) -> None:
    """Send what is still queued and say goodbye, unless the broker is too slow to take it."""
    connection.timeout = _GOODBYE_S
    await connection.drain(_GOODBYE_S)
    with contextlib.suppress(aiomqtt.MqttError):
        await connection.__aexit__(None, None, None)
    connection.abort()
