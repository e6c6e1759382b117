"""The run's side of one worker, and of each child on it."""

import asyncio
import secrets
import signal
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from banditfleet.runtime.children import Child, Done, Job
from banditfleet.runtime.children.cluster import on_worker
from banditfleet.runtime.children.cluster.on_worker import Exit, Orders, Report
from banditfleet.runtime.children.processes import LEASE_S

LONGEST_BEAT_S = 2.0

_LOST_AFTER_S = LEASE_S + LONGEST_BEAT_S  # of silence. By then the worker has ended its children.
_OPEN_S = 45  # for a worker to import our code, perhaps from a network drive
_TIDY_S = 1.0
_CHILDREN_IN_A_CALL = 500
_STEADY_S = 60.0  # two moves with less than this between them are in a row


class Worker:
    """Our side of one worker's host. It passes on orders, and asks for reports, at every beat."""

    def __init__(
        self,
        client: Any,
        address: str,
        preload: Sequence[str],
        beat_s: float,
        on_loss: Callable[["Worker", BaseException], None],
    ) -> None:
        self.address = address
        self.children: dict[int, RemoteChild] = {}
        self._client, self._beat_s, self._on_loss = client, beat_s, on_loss
        self._key = f"banditfleet-{secrets.token_hex(8)}"
        self._with_orders: dict[RemoteChild, None] = {}  # an ordered set
        self._has_orders = asyncio.Event()
        self._heard_at: float | None = None  # None until the host is open
        self._is_closing = False
        self._serving = asyncio.create_task(self._serve(preload))

    @property
    def is_silent(self) -> bool:
        return self._heard_at is not None and time.monotonic() > self._heard_at + 2 * self._beat_s

    def take(self, child: "RemoteChild") -> None:
        self.children[child.number], child.worker = child, self
        self.pass_on(child)

    def pass_on(self, child: "RemoteChild") -> None:
        """The child has new orders."""
        self._with_orders[child] = None
        self._has_orders.set()

    async def aclose(self) -> None:
        """Returns once its children are gone, or it is lost."""
        self._is_closing = True
        self._has_orders.set()
        if self._heard_at is None:  # it has no child yet, but may have a fork server
            self._serving.cancel()
            await _briefly(self._call(on_worker.close_host))
        await asyncio.wait([self._serving])

    async def _serve(self, preload: Sequence[str]) -> None:
        occupying = None
        try:
            await asyncio.wait_for(self._call(on_worker.open_host, preload), _OPEN_S)
            self._heard_at = time.monotonic()
            occupying = self._client.submit(
                on_worker.occupy, self._key, key=self._key, workers=[self.address]
            )
            await _all_or_none(self._send_orders(), self._hear_reports())
            await _briefly(occupying.result())  # or a cluster that closes now would warn of it
        except Exception as error:
            if not self._is_closing:
                self._on_loss(self, error)
        finally:
            if occupying is not None:
                occupying.release()

    async def _send_orders(self) -> None:
        while not self._is_closing:
            if not self._with_orders:
                self._has_orders.clear()
                await self._has_orders.wait()
                continue
            children = [*self._with_orders][:_CHILDREN_IN_A_CALL]
            for child in children:
                del self._with_orders[child]
            orders = Orders([(child.number, child.orders[child.obeyed :]) for child in children])
            if not await self._call(on_worker.obey_host, orders):
                raise TimeoutError("the lease has run out")
            for child, (_, obeyed) in zip(children, orders.orders, strict=True):
                child.confirm(len(obeyed))
        await self._call(on_worker.close_host)

    async def _hear_reports(self) -> None:
        while True:
            hearing = self._call(on_worker.hear_host, self._beat_s)
            report: Report | None = await asyncio.wait_for(hearing, _LOST_AFTER_S)
            if report is None or (report.is_last and not self._is_closing):
                raise TimeoutError("the lease has run out")
            self._heard_at = time.monotonic()
            write_logs(report.logged.items())
            for number, message in report.messages:
                self.children[number].hear(message)
                if isinstance(message, Exit):
                    del self.children[number]
            if report.is_last:
                return

    def _call(self, function: Callable[..., Any], *arguments: object) -> Coroutine[Any, Any, Any]:
        return call(self._client, self.address, function, self._key, *arguments)


class RemoteChild(Child):
    def __init__(self, number: int, job: Job) -> None:
        self.number = number
        self.worker: Worker | None = None
        self.orders: list[object] = [job]  # all that it has ever had
        self.obeyed = 0  # how many of them have taken effect on its present worker
        self.moves = 0  # in a row
        self._moved_at = time.monotonic()
        self._inbox: deque[object] = deque()
        self._heard = self._to_skip = 0  # messages
        self._has_returned = False
        self._exit: Exit | None = None
        self._changed = asyncio.Event()

    @property
    def is_running(self) -> bool:
        """Whether it has started on its present worker, or will never start again."""
        return bool(self.obeyed or self._exit)

    def send(self, message: object) -> None:
        if not self._exit:
            self.orders.append(message)
            if self.worker:
                self.worker.pass_on(self)

    async def receive(self) -> Any:
        await self._until(lambda: self._inbox or self._exit)
        if self._inbox:
            return self._inbox.popleft()
        self.gone = True
        return None

    async def signal(self, number: signal.Signals) -> None:
        self.send(number)
        sent = len(self.orders)
        await self._until(lambda: self.obeyed >= sent or self._exit)

    async def exit_code(self) -> int:
        assert self._exit
        return self._exit.code

    def confirm(self, orders: int) -> None:
        self.obeyed += orders
        self._changed.set()

    def hear(self, message: object) -> None:
        if isinstance(message, Exit):
            self._exit = message
        elif self._to_skip and not isinstance(message, Done):
            self._to_skip -= 1
        else:
            self._heard += 1
            self._has_returned |= isinstance(message, Done)
            self._inbox.append(message)
        self._changed.set()

    def leave_worker(self) -> bool:
        """Its worker is lost. Returns whether it must start again on another."""
        self.worker = None
        if self._has_returned or any(order is signal.SIGKILL for order in self.orders):
            self.hear(Exit(-signal.SIGKILL))
            return False
        now = time.monotonic()
        self.moves = 1 + (self.moves if now < self._moved_at + _STEADY_S else 0)
        self.obeyed, self._to_skip, self._moved_at = 0, self._heard, now
        return True

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()


async def call(client: Any, worker: str, function: Callable[..., Any], *arguments: object) -> Any:
    return (await client.run(function, *arguments, workers=[worker]))[worker]


async def _briefly(tidying: Awaitable[object]) -> None:
    """For a step that the lease makes up for, if it fails."""
    with suppress(Exception):
        await asyncio.wait_for(tidying, _TIDY_S)


async def _all_or_none(*work: Coroutine[Any, Any, None]) -> None:
    """Run them together. If one raises, the others are cancelled."""
    try:
        async with asyncio.TaskGroup() as group:
            for each in work:
                group.create_task(each)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def write_logs(logged: Iterable[tuple[Path | None, bytes]]) -> None:
    """A full disk does not lose the worker. The agent notices it, and says so."""
    for log, text in logged:
        with suppress(OSError), log.open("ab") if log else nullcontext(sys.stderr.buffer) as file:
            file.write(text)
