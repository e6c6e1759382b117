"""The thread on which a test's fleets run."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

__tracebackhide__ = True

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]


class LoopThread:
    """An event loop of its own, so a fleet can be cleaned up whatever became of the test's loop."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._calls: list[tuple[str, Coroutine[Any, Any, Any]]] = []

    def call(self, name: str, work: Work[T]) -> Coroutine[Any, Any, T]:
        """Once awaited, the work goes on to its end, since half a fault is no state to be in."""

        async def relay() -> T:
            __tracebackhide__ = True
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(shield(), self._loop))

        async def shield() -> T:
            __tracebackhide__ = True
            return await asyncio.shield(work())

        self._calls.append((name, call := relay()))
        return call

    def wait_for(self, work: Work[T]) -> T:
        return asyncio.run_coroutine_threadsafe(work(), self._loop).result()

    def close(self) -> list[str]:
        """The names of the calls that were never awaited."""
        self.wait_for(self._loop.shutdown_asyncgens)
        self.wait_for(self._loop.shutdown_default_executor)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        forgotten = []
        for name, call in self._calls:
            if inspect.getcoroutinestate(call) == inspect.CORO_CREATED:
                call.close()
                forgotten.append(name)
        return forgotten
