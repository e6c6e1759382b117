"""A link to the broker, which connects again whenever its connection is lost."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Self
from weakref import WeakKeyDictionary

from banditfleet_core.errors import RunError
from banditfleet_core.mqtt import diagnosis
from banditfleet_core.mqtt.connection import Connection, DeniedError
from banditfleet_core.mqtt.endpoint import Endpoint
from banditfleet_core.mqtt.impairment import Wire
from banditfleet_core.protocol import MAX_PAYLOAD_BYTES
from banditfleet_core.protocol.topics import is_retained
from banditfleet_core.service_log import Log

MAX_BACKOFF_S = 2.0
_FIRST_BACKOFF_S = 0.05

MAX_REFUSALS = 5
"""More than one, since a broker that is just starting may not have written its credentials yet."""

MAX_FLAPS = 30
"""A flap is a connection that the broker accepts at once, and ends within `_STEADY_S`."""

_STEADY_S = 5.0

LOGINS_AT_ONCE = 32
"""In one process. If thousands began together, most would time out while they waited."""

_login_slots: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


class Link:
    """Use it as an async context manager. It connects, subscribes and reconnects by itself.

    It does not promise delivery. What is posted while it is down is dropped, and it keeps only the
    newest `backlog` unread messages.

    `receive` raises `RunError` after `timeout_s` without a broker. Unless `retry_refusals` is set,
    it also does so within seconds if the broker refuses the login or a topic. `keep_trying`
    turns both off.

    `qos` and `retained` are those of each `Connection`.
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
        qos: int = 1,
        retained: Callable[[str], bool] = is_retained,
    ) -> None:
        self.endpoint = endpoint
        self.connections = 0  # how many it has made so far
        self.dropped = 0  # messages at QoS 1 that the broker never acknowledged
        self._subscriptions = subscriptions
        self._only: dict[str, None] | None = None  # an ordered set: see `listen_only_to`
        self._may_name_each = True  # until the broker refuses a subscription to each of those
        self._has_discarded = False  # on this connection
        self._log = log
        self._timeout_s, self._retry_refusals = timeout_s, retry_refusals
        self._keeps_trying = False
        self._will = will
        self._new_connection = partial(Connection, qos=qos, retained=retained)
        self._inbox: deque[tuple[str, bytes]] = deque(maxlen=backlog)
        self._woken = asyncio.Event()
        self._healed = asyncio.Event()
        self._healed.set()
        self._connection: Connection | None = None
        self._wire: Wire | None = None
        self._flaps = 0  # in a row

    async def __aenter__(self) -> Self:
        self._inbox.clear()
        self._connecting = asyncio.create_task(self._stay_connected())
        self._connecting.add_done_callback(lambda _: self.wake())
        return self

    async def __aexit__(self, *_: object) -> None:
        """Returns once the broker has read all that was posted, or has had its time to."""
        self._connecting.cancel()
        await asyncio.gather(self._connecting, return_exceptions=True)

    @property
    def up(self) -> bool:
        return self._connection is not None

    @property
    def caught_up(self) -> bool:
        """Whether the broker has dealt with every `subscribe`, and so with all before them."""
        return self._connection is not None and self._connection.caught_up

    def post(self, topic: str, payload: bytes) -> None:
        self.post_all([(topic, payload)])

    def post_all(self, messages: Sequence[tuple[str, bytes]], *, watched: bool = False) -> None:
        """If `watched`, all go at QoS 1, so that `dropped` counts any that the broker drops."""
        if self._connection:
            self._connection.post_all(messages, watched=watched)

    def subscribe(self, topic: str) -> None:
        """The subscription lasts only as long as the present connection."""
        if self._connection:
            self._connection.subscribe([topic])

    def unsubscribe(self, topic: str) -> None:
        if self._connection:
            self._connection.unsubscribe(topic)

    def listen_only_to(self, topics: Sequence[str]) -> None:
        """From now on, receive only these of the topics that its subscriptions match.

        It connects again, which discards all that the broker has queued, and subscribes to each by
        name. If the broker will not have that, it keeps its subscriptions and discards the rest.
        """
        self._only = dict.fromkeys(topics)
        if self._may_name_each:
            self._abort_connection()

    def skip_backlog(self) -> None:
        """If it receives a flood only to discard it, connect again, to be rid of what is queued."""
        if self._has_discarded:
            self._abort_connection()

    def keep_trying(self) -> None:
        """Once it has connected, never give up on the broker. Warn instead."""
        self._keeps_trying = True

    def run_over(self, wire: Wire) -> None:
        """Let the wire split, join and slow the bytes of this connection, and of later ones."""
        self._wire = wire
        if self._connection and wire.shapes_bytes:
            self._connection.run_over(wire)

    def cut(self, *, silently: bool = False) -> None:
        """Break the connection, and make no new one until `heal`.

        If it does so `silently`, the broker still takes the connection for open.
        """
        self._healed.clear()
        if self._connection and silently:
            self._connection.abandon()
        self._abort_connection()

    def heal(self) -> None:
        self._healed.set()

    async def receive(self, timeout_s: float) -> list[tuple[str, bytes]]:
        """Wait for messages, as topics and payloads. The list may be empty after any `wake`."""
        if timeout_s <= 0 or self._woken.is_set():
            await asyncio.sleep(0)
        else:
            alarm = asyncio.get_running_loop().call_later(timeout_s, self.wake)
            try:
                await self._woken.wait()
            finally:
                alarm.cancel()
        self._woken.clear()
        if self._connecting.done():
            self._connecting.result()  # raises the reason why it gave up
        messages = list(self._inbox)
        self._inbox.clear()
        return messages

    def let_gather(self, seconds: float) -> None:
        """If all that has come is read, read nothing for this long, and then all of it at once."""
        if self._connection:
            self._connection.let_gather(seconds)

    def wake(self) -> None:
        """Make `receive` return."""
        self._woken.set()

    def deliver(self, topic: str, payload: bytes) -> None:
        """Queue a message for `receive`. Too large a payload is cut to one byte over the limit."""
        self._inbox.append((topic, payload[: MAX_PAYLOAD_BYTES + 1]))
        self.wake()

    @property
    def _may_give_up(self) -> bool:
        return not (self._keeps_trying and self.connections)

    def _on_message(self, topic: str, payload: bytes) -> None:
        if self._only is None or topic in self._only:
            self.deliver(topic, payload)
        else:
            self._has_discarded = True

    def _count_drop(self) -> None:
        self.dropped += 1

    def _abort_connection(self) -> None:
        self._flaps = 0
        if self._connection:
            self._connection.abort()
            self._connection = None

    async def _stay_connected(self) -> None:
        while True:
            only = self._only
            connection = await self._connect()
            steady_at = time.monotonic() + _STEADY_S
            try:
                # `listen_only_to` or `cut` may have been called while it connected.
                if only is self._only and self._healed.is_set():
                    self._connection, self._has_discarded = connection, False
                    self.connections += 1
                    if self._wire:
                        self.run_over(self._wire)
                    self._log.info("Connected to %s.", self.endpoint.url)
                    self.wake()
                    await connection.lost()
                    self._log.info("Lost the broker.")
            finally:
                self._connection = None
                await connection.close()
            self._flaps = self._flaps + 1 if time.monotonic() < steady_at else 0
            await self._back_off()

    async def _back_off(self) -> None:
        """Many brokers answer a message that they will not take by closing the connection."""
        if self._flaps == MAX_FLAPS:
            problem = (
                f"The broker at {self.endpoint.url} keeps closing the connection. Its log should "
                "say why. Allow this login's topics in its access list, and raise its limit on a "
                "packet's size or lower batch in the scenario."
            )
            if self._may_give_up and not self._retry_refusals:
                raise RunError(problem)
            self._log.warning("%s", problem)
        await asyncio.sleep(_FIRST_BACKOFF_S if self._flaps < MAX_FLAPS else MAX_BACKOFF_S)

    async def _connect(self) -> Connection:
        """Try until a connection is open, or raise `RunError` when it is time to give up."""
        await self._healed.wait()
        give_up_at = time.monotonic() + self._timeout_s
        slots = _login_slots.setdefault(
            asyncio.get_running_loop(), asyncio.Semaphore(LOGINS_AT_ONCE)
        )
        backoff_s, refusals, logged = _FIRST_BACKOFF_S, 0, ""
        wrong_scheme = None
        while True:
            by_name = list(self._only) if self._only and self._may_name_each else None
            try:
                async with slots:
                    will = self._will and self._will()
                    connection = self._new_connection(
                        self.endpoint, self._on_message, will, self._count_drop
                    )
                    await connection.open(by_name or self._subscriptions)
                return connection
            except OSError as error:
                self._flaps = 0
                if by_name and connection.has_logged_in and diagnosis.is_refusal(error):
                    self._stop_naming_each(len(by_name))
                    continue
                refusals = refusals + 1 if diagnosis.is_refusal(error) else 0
                user = connection.login.username if connection.login else None
                problem = diagnosis.explain(error, self.endpoint, user)
                if connection.has_logged_in:
                    problem += diagnosis.subscription_limit(len(self._subscriptions))
                elif diagnosis.hung_up(error) and not self.connections:
                    if refusals == 2:  # the first may have come from a broker that was starting
                        wrong_scheme = await diagnosis.wrong_scheme(self.endpoint)
                    problem = wrong_scheme or problem
                hopeless = isinstance(error, DeniedError) or (
                    refusals >= MAX_REFUSALS and not self.connections
                )
            is_over = time.monotonic() >= give_up_at or (hopeless and not self._retry_refusals)
            if is_over and self._may_give_up:
                raise RunError(problem)
            if backoff_s > 1 and problem != logged:  # a short outage is not worth a warning
                self._log.warning("%s Trying again.", problem)
                logged = problem
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)

    def _stop_naming_each(self, count: int) -> None:
        self._may_name_each = False
        self._log.warning(
            "The broker at %s does not take a subscription for each of %d topics. So a flood still "
            "arrives here, and is discarded. Stop its sender, or revoke its login.",
            self.endpoint.url,
            count,
        )


@contextlib.asynccontextmanager
async def connected(
    endpoint: Endpoint,
    subscriptions: Sequence[str],
    timeout_s: float,
    retained: Callable[[str], bool] = is_retained,
) -> AsyncIterator[Link]:
    """A link for a short exchange. It is up on entry, and logs nothing."""
    quiet = logging.Logger("quiet", logging.ERROR)
    async with Link(
        endpoint, subscriptions, log=quiet, timeout_s=timeout_s, retained=retained
    ) as link:
        early = []  # a retained message may come before the link is up
        while not link.up:
            early += await link.receive(timeout_s)
        for message in early:
            link.deliver(*message)
        yield link
