"""Where runs are played: on this computer's cores, or on a Dask cluster.

Runs are handed out in chunks, each small enough that an interruption loses very little work.
"""

import asyncio
import math
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from importlib.metadata import version
from itertools import islice, repeat
from threading import Event, Thread
from typing import Any, NamedTuple, Protocol, TypeVar

from banditfleet.runtime.children import Child, Done, Job, Parent
from banditfleet.runtime.children.cluster import scheduler
from banditfleet.runtime.children.processes import Processes
from banditfleet.scenario.plans import Plan
from banditfleet.simulation.grid import sweep_of
from banditfleet.simulation.payback import Payback
from banditfleet.simulation.result import KeptRun
from banditfleet.tasks import task_part
from banditfleet_core.errors import BanditfleetError, RunError

T = TypeVar("T")

_CHUNK_S = 0.25
_MOST_IN_CHUNK = 1_000
_GROWTH = 8  # the most that a chunk grows over the last, since one short run predicts little


class Played(NamedTuple):
    runs: list[KeptRun]
    seconds: float
    plain_s: float | None = None  # the CPU time, if it was played in plain Python


class _Patience(Event):
    """It counts as set once `abandoned` is, or once this thread has worked for so long."""

    def __init__(self, seconds: float, abandoned: Event | None) -> None:
        super().__init__()
        self._until_s, self._abandoned = time.thread_time() + seconds, abandoned or Event()

    def is_set(self) -> bool:
        return self._abandoned.is_set() or time.thread_time() > self._until_s


def play(
    plan: Plan, seeds: Sequence[int], patience_s: float = 0.0, abandoned: Event | None = None
) -> Played:
    """Play one chunk, on one core: in plain Python if `patience_s` is enough, or else compiled."""
    task, start = sweep_of(plan.task_name), time.perf_counter()
    if patience_s:
        task.play(plan, [], abandoned, plain=True)  # what is set up only once is not timed
        begun_s, patience = time.thread_time(), _Patience(patience_s, abandoned)
        runs = task.play(plan, seeds, patience, plain=True)
        if not patience.is_set() or (abandoned and abandoned.is_set()):
            plain_s = time.thread_time() - begun_s
            return Played(list(map(KeptRun.of, runs)), time.perf_counter() - start, plain_s)
    runs = task.play(plan, seeds, abandoned, plain=False)
    return Played(list(map(KeptRun.of, runs)), time.perf_counter() - start)


class Workers(Protocol):
    def capacity(self) -> int:
        """How many chunks to have under way. It is asked at least once a second."""

    def submit(self, plan: Plan, seeds: Sequence[int]) -> Future[Played]: ...


def play_all(
    workers: Workers,
    plans: Sequence[Plan],
    seeds: Sequence[list[int]],
    finished: Callable[[int, list[int], list[KeptRun]], None],
) -> None:
    """Play each plan on its seeds. `finished` gets a plan's number, seeds and their runs.

    A cluster is for long sweeps, so its workers always compile.
    """
    payback = workers.expect(plans, seeds) if isinstance(workers, Cores) else Payback([], [])
    sizes = [1] * len(plans)
    chunks = _chunks(seeds, sizes, workers)
    running: dict[Future[Played], tuple[int, list[int]]] = {}

    def top_up() -> None:
        room = workers.capacity() - sum(not future.done() for future in running)
        for number, chunk in islice(chunks, max(room, 0)):
            running[workers.submit(plans[number], chunk)] = number, chunk

    try:
        top_up()
        while running:
            done, _ = wait(running, timeout=1, return_when=FIRST_COMPLETED)
            for future in done:
                (number, chunk), (_, seconds, plain_s) = running[future], future.result()
                payback.count(plans[number], len(chunk), plain_s)
                fitting = int(len(chunk) * _CHUNK_S / seconds)
                sizes[number] = max(1, min(fitting, _GROWTH * len(chunk), _MOST_IN_CHUNK))
            top_up()  # first, so that no core waits for the disk
            for future in done:
                finished(*running[future], future.result().runs)
                del running[future]
    except BaseException:  # whatever stops the sweep, keep the chunks that are done or nearly so
        for future in wait(running, timeout=2 * _CHUNK_S).done:
            if not future.cancelled() and not future.exception():
                finished(*running[future], future.result().runs)
        raise


def _chunks(
    seeds: Sequence[list[int]], sizes: list[int], workers: Workers
) -> Iterator[tuple[int, list[int]]]:
    """Each chunk, as a plan's number and some of its seeds.

    The caller changes `sizes` as it times the runs. The last chunks are smaller, so that all the
    workers finish together.
    """
    left = sum(map(len, seeds))
    for number, pending in enumerate(seeds):
        start = 0
        while start < len(pending):
            size = min(sizes[number], math.ceil(left / workers.capacity()))
            chunk = pending[start : start + size]
            start, left = start + len(chunk), left - len(chunk)
            yield number, chunk


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_seeds(
    job: Callable[[int, Event], T],
    seeds: Sequence[int],
    threads: int | None,
    abandoned: Event | None = None,
) -> list[T]:
    """`job(seed, abandoned)` for each seed, in order.

    Compiled code cannot see Ctrl-C. So a job works in short slices, and gives up between two once
    `abandoned` is set, here or by the caller. What it returns then must be thrown away.
    """
    abandoned = abandoned or Event()
    workers = min(threads or usable_cores(), len(seeds))
    if workers <= 1:
        return [job(seed, abandoned) for seed in seeds]
    pool = ThreadPoolExecutor(workers)
    try:
        return list(pool.map(job, seeds, repeat(abandoned)))
    except BaseException:
        abandoned.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


class Cores:
    """This computer's cores. `close` stops whatever is still being played.

    Compiled code releases the GIL, so its chunks run in threads. The others run in child processes.
    A short sweep is played in plain Python, unless the caller `will_compile` anyway.
    """

    def __init__(self, *, will_compile: bool = False) -> None:
        self._will_compile, self._payback = will_compile, Payback([], [])
        self._abandoned = Event()
        self._pool: _Pool | None = None

    def close(self) -> None:
        self._abandoned.set()
        if self._pool:
            self._pool.close()
        self._payback.close()

    def expect(self, plans: Sequence[Plan], seeds: Sequence[Sequence[int]]) -> Payback:
        """Say what is about to be submitted. Whether to compile rests on all of it."""
        self._payback.close()
        self._payback = Payback([], []) if self._will_compile else Payback(plans, seeds)
        return self._payback

    def capacity(self) -> int:
        """One while it compiles, or each child would. Threads of plain Python gain nothing."""
        is_plain_pool = self._pool and not self._payback.should_compile()
        return usable_cores() if is_plain_pool or self._payback.is_at_hand() else 1

    def submit(self, plan: Plan, seeds: Sequence[int]) -> Future[Played]:
        patience_s = self._payback.patience_s(plan, len(seeds))
        # A notebook's class exists only in this process.
        in_notebook = any(name.startswith("__main__:") for name in plan.classes)
        if not (in_notebook or sweep_of(plan.task_name).is_compiled(plan)):
            preload = __name__, task_part(plan.task_name, "sweep").__name__
            self._pool = self._pool or _Pool(preload)
            return self._pool.submit(plan, seeds, patience_s)
        future: Future[Played] = Future()

        def work() -> None:
            try:
                future.set_result(play(plan, seeds, patience_s, self._abandoned))
            except BaseException as error:
                future.set_exception(error)

        # An executor's thread would be joined at exit, so Ctrl-C would wait for the compiler.
        Thread(target=work, daemon=True).start()
        return future


class _Pool:
    """Children that play one chunk at a time. They are driven by an event loop in a thread."""

    def __init__(self, preload: Sequence[str]) -> None:
        self._processes = Processes(preload)
        self._idle: list[Child] = []
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit(self, plan: Plan, seeds: Sequence[int], patience_s: float) -> Future[Played]:
        return asyncio.run_coroutine_threadsafe(self._play(plan, seeds, patience_s), self._loop)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._end_children(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _play(self, plan: Plan, seeds: Sequence[int], patience_s: float) -> Played:
        job = Job("worker", _play_chunks)
        child = self._idle.pop() if self._idle else await self._processes.start(job)
        child.send((plan, seeds, patience_s))
        answer: Played | BanditfleetError | Done | None = await child.receive()
        if answer is None:
            raise RunError(
                f"The process that played from seed {seeds[0]} on died with exit code "
                f"{await child.exit_code()}. It ran out of memory, or one of your classes ended it."
            )
        if isinstance(answer, Done):  # the job ends only by crashing
            raise RunError(str(answer.result))
        self._idle.append(child)
        if isinstance(answer, BanditfleetError):
            raise answer
        return answer

    async def _end_children(self) -> None:
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await self._processes.aclose()


async def _play_chunks(parent: Parent) -> None:
    """Answers the arguments of each `play` with its result, or with the error."""
    # Playing blocks the event loop, so SIGTERM must end this process without the loop's help.
    asyncio.get_running_loop().remove_signal_handler(signal.SIGTERM)
    sys.stdout = sys.stderr  # which is not buffered, so a class's `print` shows at once
    chunks: asyncio.Queue[tuple[Plan, Sequence[int], float]] = asyncio.Queue()
    parent.on_command = chunks.put_nowait
    while True:
        try:
            parent.channel.send(play(*await chunks.get()))
        except BanditfleetError as error:
            parent.channel.send(error)


class Cluster:
    """A Dask cluster. If a worker is lost, Dask plays its chunks again on another."""

    def __init__(self, client: Any, address: str) -> None:
        self._client = client
        self._address = address
        self._executor = client.get_executor(pure=False)
        self._sent: tuple[Plan, object] | None = None
        self._threads = 0
        self._asked_at = -float("inf")
        self._had_workers_at = time.monotonic()

    def capacity(self) -> int:
        now = time.monotonic()
        if now - self._asked_at > 1:
            self._threads = sum(self._client.nthreads(callback_timeout=scheduler.ANSWER_S).values())
            self._asked_at = now
        if self._threads:
            self._had_workers_at = now
        elif now - self._had_workers_at > scheduler.NO_WORKERS_S:
            raise scheduler.no_workers(self._address)
        return 2 * max(self._threads, 1)  # one at work and one waiting

    def submit(self, plan: Plan, seeds: Sequence[int]) -> Future[Played]:
        if self._sent is None or self._sent[0] is not plan:
            # The plan goes as a task, since scattered data is lost with the worker that has it.
            sent = self._client.submit(_receive, pickle.dumps(plan), version("banditfleet"))
            self._sent = plan, sent
        future: Future[Played] = self._executor.submit(play, self._sent[1], seeds)
        return future


def _receive(pickled: bytes, sent_by: str) -> object:
    scheduler.check_version("A worker", version("banditfleet"), sent_by)
    return pickle.loads(pickled)


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    with scheduler.connecting(address):
        client = scheduler.new_client(address)
    try:
        yield Cluster(client, address)
    except BanditfleetError:
        raise
    except Exception as error:
        lost = isinstance(error, OSError | CancelledError)
        cause = "the connection was lost" if lost else f"{error!r:.300}"
        raise RunError(
            f"The cluster at {address} failed: {cause}.\n"
            "Check that it is up, and that its scheduler and workers have banditfleet. "
            "With --out, the same command goes on from the finished runs."
        ) from error
    finally:
        with suppress(TimeoutError):
            client.close(timeout=scheduler.ANSWER_S)
