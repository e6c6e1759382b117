"""The back end for processes on a Dask cluster's workers.

    scheduler   connecting, which sweeps share
    workers     this side of each worker and child
    on_worker   the worker's side
    addresses   which of them are on this computer

All goes through the scheduler, as calls of `Client.run`. So a worker needs no route to this
process, and the scheduler keeps no job. A job is not a Dask task, since Dask cannot signal a task,
and would start one again without the messages that it has had.
"""

import asyncio
import heapq
import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from typing import Any

from banditfleet.runtime.children import Child, Job
from banditfleet.runtime.children.cluster import scheduler
from banditfleet.runtime.children.cluster.addresses import host_of, is_this_computer
from banditfleet.runtime.children.cluster.workers import (
    LONGEST_BEAT_S,
    RemoteChild,
    Worker,
    call,
    write_logs,
)
from banditfleet.updates import Notice
from banditfleet_core.errors import BanditfleetError, InputError, RunError

MOST_WORKERS = 250  # each takes two of the 512 connections that Dask allows a process

_GREET_S = 1.0  # for a further worker to answer, while others are known to
_GREETING_LASTS_S = 3.0
_LOOK_AGAIN_S = 0.25
_MOST_MOVES = 4  # of one child in a row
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

    When a worker is lost, each of its children starts again on another, with all its messages as
    its backlog, and frozen if it was. A job must then repeat its own messages, which are skipped.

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
        self._beat_s = min(max(notice_s / 2.5, 0.1), LONGEST_BEAT_S)
        self._client: Any = None
        self._workers: dict[str, Worker] = {}  # those that have had children, by address
        self._unplaced: list[RemoteChild] = []
        self._has_unplaced = asyncio.Event()
        self._moving: set[RemoteChild] = set()  # from a lost worker, and not yet running again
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
        return [host_of(address) for address in await self._find_workers(notify, strict=True)]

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
        write_logs([(job.log, b"")])  # a message may name it before any line has come
        self._unplaced.append(child := RemoteChild(next(self._numbers), job))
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
            installed = await call(self._client, address, version, "banditfleet")
        except PackageNotFoundError:
            installed = None
        scheduler.check_version(f"The worker {address}", installed)
        if self._check:
            try:
                await call(self._client, address, self._check)
            except RunError as error:
                raise RunError(f"The worker {address}: {error}") from None

    async def _refuse_the_clear(self, address: str) -> None:
        """Of the scheduler or a worker. A job goes from here to the one, and on to the other."""
        if self._no_tls or address.startswith("tls://"):
            return
        for end in dict.fromkeys([self._address, address]):
            if not await asyncio.to_thread(is_this_computer, host_of(end)):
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
                    self._workers[at] = Worker(
                        self._client, at, self._preload, self._beat_s, self._on_loss
                    )
                self._workers[at].take(child)
                heapq.heapreplace(loads, (self._load(at, threads[at]), at))

    def _load(self, address: str, threads: int) -> float:
        """The worker's children for each thread, if it got one more."""
        worker = self._workers.get(address)
        return (1 + (len(worker.children) if worker else 0)) / max(threads, 1)

    def _on_loss(self, worker: Worker, error: BaseException) -> None:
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
