"""A bandit whose rewards are a real sensor's readings, from a `read` that may block or hang."""

import asyncio
import inspect
import logging
import math
import reprlib
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self, SupportsFloat

from banditfleet_core.policies import POLICIES, chooser
from banditfleet_core.protocol.messages import Hello, MessageError, Request
from banditfleet_core.service_log import printable, worth_logging
from banditfleet_machines.machine import Bandit, ReplyBody

log = logging.getLogger("banditfleet.machine")

_READING_FRACTION = 0.8  # of deadline_s. The rest is left for the network.
MAX_HUNG_READS = 8  # each keeps a thread

Read = Callable[[int], float | Awaitable[float]]


class ReadError(Exception):
    """A read gave no value. The message ends a sentence that begins with "read(arm)"."""


class SensorBandit(Bandit):
    """A read fails unless it gives a finite number in time.

    A number outside the range is clamped. To drop it would hide the very worst readings.
    """

    def __init__(
        self, id: str, read: Callable[[int, float], object], reward_range: tuple[float, float]
    ) -> None:
        """`read` takes an arm and a timeout in seconds. It raises `ReadError` if it fails."""
        self._id = id
        self._read = read
        self._lo, self._hi = reward_range
        self._error: str | None = None  # why the request's last failed read failed

    def join(self, hello: Hello) -> None:
        if hello.policy.name == "custom":
            names = " or ".join(f'"{name}"' for name in POLICIES)
            raise MessageError(
                "the scenario's policy is a file or a module:Class, and a device runs only the "
                f"built-in ones. Set policy.name to {names}, for the fleet or this machine."
            )
        self._arms, self._rounds = hello.arms, hello.rounds
        self._choose = chooser(hello.policy.name, hello.policy.exploration)
        self._slack_s, self._read_s = _READING_FRACTION * hello.deadline_s, hello.read_s
        self._problems: Counter[str] = Counter()  # the problems of this run, by kind

    def play(self, request: Request) -> ReplyBody:
        counts, sums = list(request.counts), list(request.sums)
        reply_at = time.monotonic() + self._slack_s + self._read_s * len(request.rounds)
        pulls, self._error = ReplyBody([], []), None
        unread, clamped_before = 0, self._problems["clamped"]
        for round in request.rounds:
            arm, reward = self._choose(counts, sums), None
            if (left_s := reply_at - time.monotonic()) > 0:
                reward = self._pull(round, arm, min(left_s, self._slack_s + self._read_s))
            else:
                unread += 1
            if reward is not None:
                counts[arm] += 1
                sums[arm] += reward
            pulls.commands.append(arm)
            pulls.rewards.append(reward)
        if unread:
            self._error = self._error or "no time was left for it. Raise read_s in the scenario."
            self._warn(
                "too slow",
                f"Missed the last {unread} of {len(request.rounds)} pulls for lack of time. If a "
                f"reading takes more than {self._read_s:g} s, raise read_s in the scenario",
            )
        clamped = self._problems["clamped"] - clamped_before
        return pulls._replace(clamped=clamped or None, error=self._error)

    def inject(self, noise: dict[str, Any]) -> None:
        raise MessageError("it is a real device, and only an emulated machine takes noise")

    def _pull(self, round: int, arm: int, timeout_s: float) -> float | None:
        try:
            reading = _finite(self._read(arm, timeout_s))
        except ReadError as error:
            self._error = f"read({arm}) {printable(str(error))}"
            self._warn("failed", f"Missed round {round}: {self._error}")
            return None
        lo, hi = self._lo, self._hi
        if not lo <= reading <= hi:
            problem = f"read({arm}) returned {reading}, outside reward_range=({lo}, {hi})"
            self._warn("clamped", f"Clamped round {round}: {problem}")
        return (min(max(lo, reading), hi) - lo) / (hi - lo)

    def _warn(self, kind: str, text: str) -> None:
        self._problems[kind] += 1
        if worth_logging(self._problems[kind]):
            log.warning("%s: %s (%d so far).", self._id, text, self._problems[kind])


def _finite(reading: object) -> float:
    if isinstance(reading, SupportsFloat):
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(reading)):
                return number
    raise ReadError(f"returned {reprlib.repr(reading)}, which is not a finite number")


class ReadWorker:
    """A queue of calls to `read`, which are made on the thread that calls `run`."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._calls: SimpleQueue[tuple[int, Future[Any]] | None] = SimpleQueue()

    def start(self) -> Self:
        """Run on a daemon thread. At exit, Python would wait for an executor's hung thread."""
        threading.Thread(target=self.run, name="banditfleet-read", daemon=True).start()
        return self

    def call(self, arm: int) -> Future[Any]:
        outcome: Future[Any] = Future()
        self._calls.put((arm, outcome))
        return outcome

    def stop(self) -> None:
        self._calls.put(None)

    def run(self) -> None:
        for arm, outcome in iter(self._calls.get, None):
            try:
                outcome.set_result(self._read(arm))
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and on_main_thread():
                    raise
                outcome.set_exception(error)


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class SensorReader:
    """Calls the user's `read` with a timeout.

    Create it on the event loop that an async `read` needs, and call it from another thread.

    A plain `read` is always called by one worker, which is `main_worker` if that is given. But a
    thread cannot be killed, so while a call hangs another worker stands in. Whatever the hung call
    returns later is thrown away.
    """

    def __init__(self, read: Read, main_worker: ReadWorker | None = None) -> None:
        self._read = read
        self._loop = asyncio.get_running_loop()
        self._workers = [main_worker or ReadWorker(read).start()]
        self._hung: dict[ReadWorker, Future[Any]] = {}
        self._closed: Future[Any] = Future()

    def __call__(self, arm: int, timeout_s: float) -> object:
        self._hung = {worker: call for worker, call in self._hung.items() if not call.done()}
        if len(self._hung) >= MAX_HUNG_READS:
            raise ReadError(f"was not called, since {MAX_HUNG_READS} earlier calls still hang")
        if len(self._hung) == len(self._workers):
            self._workers.append(ReadWorker(self._read).start())
        worker = next(worker for worker in self._workers if worker not in self._hung)
        outcome = worker.call(arm)
        if not self._wait(outcome, timeout_s):
            self._hung[worker] = outcome
        elif not outcome.exception() and inspect.isawaitable(outcome.result()):
            outcome = asyncio.run_coroutine_threadsafe(_awaited(outcome.result()), self._loop)
            try:
                self._wait(outcome, timeout_s)
            finally:
                outcome.cancel()
        if outcome.cancelled() or not outcome.done():
            raise ReadError(f"did not return within {timeout_s:.3g} s (deadline_s, read_s)")
        try:
            return outcome.result()
        except Exception as error:
            raise ReadError(f"raised {error!r}") from error

    def close(self) -> None:
        """A call that is waiting, and any later one, raises `asyncio.CancelledError`."""
        self._closed.set_result(None)
        for worker in self._workers:
            worker.stop()

    def _wait(self, outcome: Future[Any], timeout_s: float) -> bool:
        wait([outcome, self._closed], timeout_s, FIRST_COMPLETED)
        if self._closed.done():
            raise asyncio.CancelledError
        return outcome.done()


async def _awaited(value: Awaitable[object]) -> object:
    return await value
