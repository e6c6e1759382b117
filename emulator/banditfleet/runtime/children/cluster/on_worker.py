"""The part of the `cluster` back end that runs in a Dask worker.

A *host* starts one run's children on this worker, with the back end for processes. The run calls
the functions here through Dask, and names its host by a key.

No child outlives the run or the worker:

    the run ends           it calls `close_host`
    the run is killed      the scheduler cancels its `occupy` task
    the worker is killed   the fork server's control socket closes
    either is cut off      the fork server's lease runs out, since only `report` renews it
"""

import asyncio
import logging
import signal
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from banditfleet.runtime.children import Child, Done, Job, allow_open_files
from banditfleet.runtime.children.processes import LEASE_S, Processes
from banditfleet_core.errors import BanditfleetError, RunError
from banditfleet_core.service_log import log_line

_MOST_LOG_BYTES = 4_000_000  # of one log in one report
_CHECK_TASK_S = 0.2

_hosts: dict[str, "_Host"] = {}


@dataclass(frozen=True)
class Orders:
    """For each child's number, in order: its `Job`, signals, and messages for the job."""

    orders: list[tuple[int, Sequence[object]]] = field(repr=False)  # Dask logs a failed call


@dataclass(frozen=True)
class Exit:
    """A child's last message."""

    code: int


@dataclass(frozen=True)
class Report:
    """What has happened since the last report."""

    messages: list[tuple[int, object]]  # each with its child's number
    logged: dict[Path | None, bytes]  # by `Job.log`
    is_last: bool


class _Host:
    def __init__(self, key: str, preload: Sequence[str], worker: Any) -> None:
        self.loop = asyncio.get_running_loop()
        self.is_forgotten = threading.Event()
        self._key, self._address = key, worker.address
        self._processes = Processes(preload)
        # Dask clears a worker's folder, even after `kill -9`.
        self._folder = TemporaryDirectory(prefix="banditfleet-", dir=worker.local_directory)
        self._children: dict[int, Child] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._messages: list[tuple[int, object]] = []
        self._logs: dict[Path | None, Path] = {}  # the file here for each `Job.log`
        self._reported: dict[Path, int] = {}  # how many bytes of each of those
        self._has_news = asyncio.Event()
        self._in_use = asyncio.Lock()  # the back end must not close in the middle of a request
        self._closing: asyncio.Task[None] | None = None
        self._lapse = self.loop.call_later(LEASE_S, self.forget)

    async def renew(self) -> bool:
        """False if the lease has run out."""
        async with self._in_use:
            if self._closing:
                return True
            self._lapse.cancel()
            is_alive = await self._processes.renew_lease()
            self._lapse = self.loop.call_later(LEASE_S, self.forget)
            return is_alive

    async def obey(self, number: int, orders: Sequence[object]) -> None:
        """The orders that come with a job take effect before it can do anything."""
        if orders and isinstance(job := orders[0], Job):
            backlog = tuple(each for each in orders[1:] if not isinstance(each, signal.Signals))
            orders = [each for each in orders if isinstance(each, signal.Signals)][-1:]
            async with self._in_use:
                if not self._closing:
                    frozen = signal.SIGSTOP in orders
                    await self._start(number, replace(job, backlog=backlog), frozen=frozen)
        if not (child := self._children.get(number)):
            return  # it has exited
        for order in orders:
            if isinstance(order, signal.Signals):
                await child.signal(order)
            else:
                child.send(order)

    async def report(self, within_s: float) -> Report | None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), within_s)
        if self._closing:
            await asyncio.shield(self._closing)
            last = Report([], self._new_log_lines(), is_last=True)
            self.forget()
            return last
        if not await self.renew():  # then the children's exits are no news of theirs
            self.forget()
            return None
        if not self._closing:
            self._has_news.clear()
        messages, self._messages = self._messages, []
        return Report(messages, self._new_log_lines(), is_last=False)

    def close(self) -> asyncio.Task[None]:
        """End the children. The next report is the last."""
        if not self._closing:
            self._closing = self.loop.create_task(self._end_children())
            self._has_news.set()
        return self._closing

    def forget(self) -> None:
        """`close`, with no report to follow."""
        self._lapse.cancel()
        _hosts.pop(self._key, None)
        self.is_forgotten.set()
        self.close().add_done_callback(lambda _: self._folder.cleanup())

    async def _end_children(self) -> None:
        async with self._in_use:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._processes.aclose()

    async def _start(self, number: int, job: Job, *, frozen: bool) -> None:
        allow_open_files(len(self._children) + 1)
        output = self._logs.setdefault(job.log, Path(self._folder.name, f"{len(self._logs)}.log"))
        child = await self._processes.start(job.writing_to(output), frozen=frozen)
        self._children[number] = child
        with output.open("a", encoding="utf-8") as file:
            print(log_line(f"{job.name} is process {child.pid} on {self._address}."), file=file)
        self._tasks.add(task := asyncio.create_task(self._listen(number, child)))
        task.add_done_callback(self._tasks.discard)

    async def _listen(self, number: int, child: Child) -> None:
        while (message := await child.receive()) is not None:
            if isinstance(message, Done) and isinstance(message.result, BanditfleetError):
                message = Done(RunError(f"On the worker {self._address}: {message.result}"))
            self._tell(number, message)
        del self._children[number]
        self._tell(number, Exit(await child.exit_code()))

    def _tell(self, number: int, message: object) -> None:
        self._messages.append((number, message))
        self._has_news.set()

    def _new_log_lines(self) -> dict[Path | None, bytes]:
        """Whole lines where it can, since other workers' lines may come between two reports."""
        logged = {}
        for log, output in self._logs.items():
            with suppress(FileNotFoundError), output.open("rb") as file:
                start = file.seek(self._reported.get(output, 0))
                text = file.read(-1 if self._closing else _MOST_LOG_BYTES)
                if not self._closing:
                    text = text[: text.rfind(b"\n") + 1] or text
                logged[log], self._reported[output] = text, start + len(text)
        return logged


async def open_host(key: str, preload: Sequence[str], dask_worker: Any) -> None:
    logging.getLogger("distributed.worker").addFilter(_is_not_routine)
    _hosts[key] = host = _Host(key, preload, dask_worker)
    # The jobs are unpickled on the worker's event loop, which an import would hold up.
    await asyncio.gather(host.renew(), asyncio.to_thread(_import, preload))
    await host.renew()


async def obey_host(key: str, orders: Orders) -> bool:
    """Returns once each order has taken effect. False if there is no such host any more."""
    for number, of_child in orders.orders:
        if not (host := _hosts.get(key)):
            return False
        await host.obey(number, of_child)
    return True


async def hear_host(key: str, within_s: float) -> Report | None:
    """Waits for news, but only so long. None if the lease has run out, and the children with it."""
    return await host.report(within_s) if (host := _hosts.get(key)) else None


async def close_host(key: str) -> None:
    if host := _hosts.get(key):
        host.close()


def occupy(key: str) -> None:
    """A task, named `key`, that lasts as long as the host, and leaves the worker's threads free.

    Without it the worker would look idle, and a cluster that adapts its size would shut it down.
    """
    from distributed import get_worker, secede

    leave_the_pool: Any = secede  # Dask's own annotations are incomplete
    leave_the_pool()
    task = get_worker().state.tasks[key]
    while (host := _hosts.get(key)) and task.state != "cancelled":
        host.is_forgotten.wait(_CHECK_TASK_S)
    if host:
        host.loop.call_soon_threadsafe(host.forget)


def _import(modules: Iterable[str]) -> None:
    for module in modules:
        import_module(module)


def _is_not_routine(record: logging.LogRecord) -> bool:
    """Dask logs a line for each call, and a run makes one every second or two."""
    return record.args not in ((hear_host.__name__,), (obey_host.__name__,))
