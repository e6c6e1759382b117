"""Calls to a user's `read`, which may block, be async, or never return."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from queue import SimpleQueue
from typing import Any

MAX_HUNG_READS = 8

Read = Callable[[int], float | Awaitable[float]]


class ReadError(Exception):
    """A read gave no value. The message goes on from "read(arm)"."""


class _Worker(threading.Thread):
    """Not an executor's thread, since Python waits for those at exit, hung or not."""

    def __init__(self, read: Read) -> None:
        super().__init__(name="banditfleet-read", daemon=True)
        self._read = read
        self._calls: SimpleQueue[tuple[int, Future[Any]] | None] = SimpleQueue()
        self.start()

    def call(self, arm: int) -> Future[Any]:
        outcome: Future[Any] = Future()
        self._calls.put((arm, outcome))
        return outcome

    def retire(self) -> None:
        self._calls.put(None)

    def run(self) -> None:
        for arm, outcome in iter(self._calls.get, None):
            try:
                outcome.set_result(self._read(arm))
            except BaseException as error:
                outcome.set_exception(error)


class Reader:
    """Make it on the event loop that an async `read` needs, and call it from another thread.

    A plain `read` stays on one thread until it hangs. A thread cannot be killed, so that one is
    left behind, and whatever it returns later is thrown away.
    """

    def __init__(self, read: Read) -> None:
        self._read = read
        self._loop = asyncio.get_running_loop()
        self._worker = _Worker(read)
        self._hung: list[Future[Any]] = []
        self._closed: Future[Any] = Future()

    def __call__(self, arm: int, timeout_s: float) -> object:
        self._hung = [outcome for outcome in self._hung if not outcome.done()]
        if len(self._hung) >= MAX_HUNG_READS:
            raise ReadError(f"was not called, since {MAX_HUNG_READS} earlier calls still hang")
        outcome = self._worker.call(arm)
        if not self._wait(outcome, timeout_s):
            self._hung.append(outcome)
            self._worker.retire()
            self._worker = _Worker(self._read)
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
        self._worker.retire()

    def _wait(self, outcome: Future[Any], timeout_s: float) -> bool:
        wait([outcome, self._closed], timeout_s, FIRST_COMPLETED)
        if self._closed.done():
            raise asyncio.CancelledError
        return outcome.done()


async def _awaited(value: Awaitable[object]) -> object:
    return await value
