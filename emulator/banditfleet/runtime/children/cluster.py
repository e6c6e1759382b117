"""The back end for processes on a Dask cluster's workers. `on_worker` is their side of it.

All goes through the scheduler, as calls of `Client.run`. So a worker needs no route to this
process, and the scheduler keeps no job. A job is not a Dask task, since Dask cannot signal a task,
and would start one again without the messages that it has had.
"""

import asyncio
import heapq
import math
import secrets
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from banditfleet.runtime.children import Child, Done, Job, on_worker, scheduler
from banditfleet.runtime.children.on_worker import Exit, Orders, Report
from banditfleet.runtime.children.processes import LEASE_S
from banditfleet.updates import Notice
from banditfleet_core.errors import BanditfleetError, InputError, RunError
from banditfleet_core.mqtt.endpoint import is_loopback

MOST_WORKERS = 250  # each takes two of the 512 connections that Dask allows a process

_LONGEST_BEAT_S = 2.0
_LOST_AFTER_S = LEASE_S + _LONGEST_BEAT_S  # of silence. By then the worker has ended its children.
_OPEN_S = 45  # for a worker to import our code, perhaps from a network drive
_GREET_S = 1.0  # for a further worker to answer, while others are known to
_GREETING_LASTS_S = 3.0
_LOOK_AGAIN_S = 0.25
_CHILDREN_IN_A_CALL = 500
_MOST_MOVES, _STEADY_S = 4, 60.0  # in a row, with less than that between two
_RUN_AGAIN = "The same command with --out goes on from the recorded rounds."


@dataclass(frozen=True)
class Away:
    """Just now these children, if any, are out of reach, or are starting on another worker."""

    children: frozenset[Child]


@dataclass(frozen=True)
class WorkerLost:
    address: str
    children: frozenset[Child]  # they start again on other workers


Trouble = Away | WorkerLost | Notice | BanditfleetError


class Cluster:
    """A `Backend`. Call `connect` and `prepare` first. Workers get children by their threads.

    When a worker is lost, each of its children starts again on another, and gets all its messages
    and signals again, in order. So a job must then repeat its own messages, which are skipped.

    `tell` hears of each lost worker, and of an error that leaves children with nowhere to run. It
    gets an `Away` at least once a second, which has any child that has been so for `notice_s`.
    Unless `no_tls`, no job crosses a network in the clear.
    """

    def __init__(
        self,
        address: str,
        preload: Sequence[str],
        tell: Callable[[Trouble], None],
        *,
        notice_s: float,
        no_tls: bool = False,
    ) -> None:
        scheduler.check_address(address)
        self._address, self._preload, self._tell, self._no_tls = address, preload, tell, no_tls
        self._beat_s = min(max(notice_s / 2.5, 0.1), _LONGEST_BEAT_S)
        self._client: Any = None
        self._workers: dict[str, _Worker] = {}  # those that have had children, by address
        self._unplaced: list[_RemoteChild] = []
        self._has_unplaced = asyncio.Event()
        self._moving: set[_RemoteChild] = set()  # from a lost worker, and not yet running again
        self._numbers = count()
        self._tasks: list[asyncio.Task[None]] = []
        self._greeted_at: dict[str, float] = {}
        self._left_out: set[str] = set()  # the workers that failed their latest greeting
        self._check: Callable[[], object] | None = None

    async def connect(self, notify: Callable[[Notice], None]) -> list[str]:
        """The workers' host names or addresses. Until it returns, `tell` is not called."""
        await self._refuse_the_clear(self._address)
        with scheduler.connecting(self._address):
            self._client = scheduler.new_client(self._address, asynchronous=True)
            await self._client
        if not await self._listed():
            notify(Notice("The scheduler has no worker yet. Waiting for one."))
        return [_host_of(address) for address in await self._find_workers(notify, strict=True)]

    async def prepare(self, check: Callable[[], object]) -> None:
        """Have each worker call `check`, which raises `RunError` if it can be given no child.

        That is an error now. A worker that joins later and fails is only left out.
        """
        self._check = check
        self._greeted_at.clear()
        await self._find_workers(self._tell, strict=True)
        self._tasks = [asyncio.create_task(each) for each in (self._place(), self._watch())]

    async def start(self, job: Job) -> Child:
        """Returns at once. What is sent to the child waits until it runs."""
        _write_logs([(job.log, b"")])  # a message may name it before any line has come
        self._unplaced.append(child := _RemoteChild(next(self._numbers), job))
        self._has_unplaced.set()
        return child

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(worker.aclose() for worker in list(self._workers.values())))
        if self._client is not None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._client.close(), scheduler.ANSWER_S)

    # Finding workers

    async def _find_workers(
        self, notify: Callable[[Notice], None], *, strict: bool = False
    ) -> dict[str, int]:
        """The threads of each worker that can take children. It waits until there is one."""
        give_up_at = time.monotonic() + scheduler.NO_WORKERS_S
        while True:
            listed = await self._listed()
            failures = await self._greet_strangers(listed)
            refusals = [each for each in failures.values() if isinstance(each, BanditfleetError)]
            if strict and refusals:
                raise refusals[0]
            for at in failures.keys() - self._left_out:
                why = failures[at] if failures[at] in refusals else "It does not answer."
                notify(Notice(f"The worker {at} is left out for now. {why}"))
            self._left_out = {*failures}
            if found := {at: threads for at, threads in listed.items() if self._is_known(at)}:
                return found
            if time.monotonic() >= give_up_at:
                raise refusals[0] if refusals else scheduler.no_workers(self._address)
            await asyncio.sleep(_LOOK_AGAIN_S)

    async def _greet_strangers(self, listed: Collection[str]) -> dict[str, BaseException]:
        """Why each one failed. It waits long only for those that are the best hope."""
        known = set(filter(self._is_known, listed))
        strangers = [at for at in listed if at not in known][: MOST_WORKERS - len(known)]
        hopes = set() if known else {*strangers} - self._left_out or {*strangers}
        greetings = (
            asyncio.wait_for(self._greet(at), scheduler.ANSWER_S if at in hopes else _GREET_S)
            for at in strangers
        )
        answers = await asyncio.gather(*greetings, return_exceptions=True)
        failures = {at: answer for at, answer in zip(strangers, answers, strict=True) if answer}
        self._greeted_at |= dict.fromkeys({*strangers} - failures.keys(), time.monotonic())
        return failures

    def _is_known(self, address: str) -> bool:
        """Whether this worker is fit, and has answered lately."""
        if worker := self._workers.get(address):
            return not worker.is_silent
        return time.monotonic() < self._greeted_at.get(address, -math.inf) + _GREETING_LASTS_S

    async def _listed(self) -> dict[str, int]:
        """The scheduler goes on listing a worker that is cut off, for up to five minutes."""
        try:
            return dict(await asyncio.wait_for(self._client.nthreads(), scheduler.ANSWER_S))
        except Exception as error:
            raise RunError(
                f"The connection to the scheduler at {self._address} was lost. {_RUN_AGAIN}"
            ) from error

    async def _greet(self, address: str) -> None:
        """Raises one of our errors if the worker is unfit, and another if it does not answer."""
        await self._refuse_the_clear(address)
        try:
            installed = await _call(self._client, address, version, "banditfleet")
        except PackageNotFoundError:
            installed = None
        scheduler.check_version(f"The worker {address}", installed)
        if self._check:
            try:
                await _call(self._client, address, self._check)
            except RunError as error:
                raise RunError(f"The worker {address}: {error}") from None

    async def _refuse_the_clear(self, address: str) -> None:
        """Of the scheduler or a worker. A job goes from here to the one, and on to the other."""
        if self._no_tls or address.startswith("tls://"):
            return
        for end in dict.fromkeys([self._address, address]):
            if not await asyncio.to_thread(is_this_computer, _host_of(end)):
                what = "The scheduler" if address == self._address else "The worker"
                raise InputError(
                    f"{what} {address} has no TLS, so the machines' passwords would cross the "
                    "network in the clear. Give the cluster certificates and write tls://, or on a "
                    "network that you trust add --no-tls."
                )

    # Placing children

    async def _place(self) -> None:
        while await self._has_unplaced.wait():
            try:
                threads = await self._find_workers(self._tell)
            except BanditfleetError as error:
                self._tell(error)
                return
            self._has_unplaced.clear()
            children, self._unplaced = self._unplaced, []
            loads = [(self._load(at, each), at) for at, each in threads.items()]
            heapq.heapify(loads)
            for child in children:
                _, at = loads[0]
                if at not in self._workers:
                    self._workers[at] = _Worker(
                        self._client, at, self._preload, self._beat_s, self._on_loss
                    )
                self._workers[at].take(child)
                heapq.heapreplace(loads, (self._load(at, threads[at]), at))

    def _load(self, address: str, threads: int) -> float:
        """The worker's children for each thread, if it got one more."""
        worker = self._workers.get(address)
        return (1 + (len(worker.children) if worker else 0)) / max(threads, 1)

    def _on_loss(self, worker: "_Worker", error: BaseException) -> None:
        del self._workers[worker.address]
        self._greeted_at.pop(worker.address, None)
        if isinstance(error, BanditfleetError):
            self._tell(RunError(f"The worker {worker.address}: {error}"))
            return
        moving = [child for child in worker.children.values() if child.leave_worker()]
        if not moving:
            return
        if max(child.moves for child in moving) > _MOST_MOVES:
            problem = (
                f"Worker after worker is lost, the last being {worker.address} ({error!r:.200}). "
                f"See their logs. If they run out of memory, use --processes. {_RUN_AGAIN}"
            )
            self._tell(RunError(problem))
            return
        self._moving.update(moving)
        self._unplaced += moving
        self._has_unplaced.set()
        self._tell(WorkerLost(worker.address, frozenset(moving)))
        self._tell(Away(frozenset(moving)))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._beat_s / 2)
            self._moving = {child for child in self._moving if not child.is_running}
            silent = (w.children.values() for w in self._workers.values() if w.is_silent)
            self._tell(Away(frozenset(self._moving.union(*silent))))


class _Worker:
    """Our side of one worker's host. It passes on orders, and asks for reports, at every beat."""

    def __init__(
        self,
        client: Any,
        address: str,
        preload: Sequence[str],
        beat_s: float,
        on_loss: Callable[["_Worker", BaseException], None],
    ) -> None:
        self.address = address
        self.children: dict[int, _RemoteChild] = {}
        self._client, self._beat_s, self._on_loss = client, beat_s, on_loss
        self._key = f"banditfleet-{secrets.token_hex(8)}"
        self._with_orders: dict[_RemoteChild, None] = {}  # an ordered set
        self._has_orders = asyncio.Event()
        self._heard_at: float | None = None  # None until the host is open
        self._is_closing = False
        self._serving = asyncio.create_task(self._serve(preload))

    @property
    def is_silent(self) -> bool:
        return self._heard_at is not None and time.monotonic() > self._heard_at + 2 * self._beat_s

    def take(self, child: "_RemoteChild") -> None:
        self.children[child.number], child.worker = child, self
        self.pass_on(child)

    def pass_on(self, child: "_RemoteChild") -> None:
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
            _write_logs(report.logged.items())
            for number, message in report.messages:
                self.children[number].hear(message)
                if isinstance(message, Exit):
                    del self.children[number]
            if report.is_last:
                return

    def _call(self, function: Callable[..., Any], *arguments: object) -> Coroutine[Any, Any, Any]:
        return _call(self._client, self.address, function, self._key, *arguments)


class _RemoteChild(Child):
    def __init__(self, number: int, job: Job) -> None:
        self.number = number
        self.worker: _Worker | None = None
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


def own_address_towards(host: str) -> str | None:
    """The address from which this computer would reach that host. None if it cannot."""
    with suppress(OSError, UnicodeError):
        family, kind, *_, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # for UDP that only looks up the route, and sends nothing
            return str(probe.getsockname()[0])
    return None


def is_this_computer(host: str) -> bool:
    with suppress(OSError, UnicodeError):
        addresses = {str(each[4][0]) for each in socket.getaddrinfo(host, None)}
        return all(is_loopback(each) or own_address_towards(each) == each for each in addresses)
    return False


def _host_of(address: str) -> str:
    return urlsplit(address if "://" in address else f"//{address}").hostname or ""


async def _call(client: Any, worker: str, function: Callable[..., Any], *arguments: object) -> Any:
    return (await client.run(function, *arguments, workers=[worker]))[worker]


async def _briefly(tidying: Awaitable[object]) -> None:
    """For a step that the lease makes up for, if it fails."""
    with suppress(Exception):
        await asyncio.wait_for(tidying, _GREET_S)


async def _all_or_none(*work: Coroutine[Any, Any, None]) -> None:
    """Run them together. If one raises, the others are cancelled."""
    try:
        async with asyncio.TaskGroup() as group:
            for each in work:
                group.create_task(each)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _write_logs(logged: Iterable[tuple[Path | None, bytes]]) -> None:
    """A full disk does not lose the worker. The agent notices it, and says so."""
    for log, text in logged:
        with suppress(OSError), log.open("ab") if log else nullcontext(sys.stderr.buffer) as file:
            file.write(text)
