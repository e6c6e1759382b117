"""This computer's cores: a thread for each compiled chunk, and a process for each in Python."""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from multiprocessing import Pipe
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

from banditfleet.scenario import FleetPlan, Plan
from banditfleet.simulator import is_compilable
from banditfleet.simulator.threads import usable_cores
from banditfleet.sweep.workers import Played, play
from banditfleet_core.errors import RunError


class Cores:
    """Whatever is still being played stops when this context ends."""

    def __init__(self) -> None:
        self._abandoned = threading.Event()
        self._processes: list[_Process] = []
        self._idle: SimpleQueue[_Process] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abandoned.set()
        for process in self._processes:
            process.end()

    def capacity(self) -> int:
        return usable_cores()

    def submit(self, plan: Plan, seeds: Sequence[int]) -> Future[Played]:
        future: Future[Played] = Future()
        process = self._borrow() if _needs_a_process(plan) else None

        def work() -> None:
            try:
                if process:
                    played = process.play(plan, seeds)
                    self._idle.put(process)
                else:
                    played = play(plan, seeds, self._abandoned)
                future.set_result(played)
            except BaseException as error:
                future.set_exception(error)

        # Not an executor's thread: that is joined at exit, so Ctrl-C would wait for the compiler.
        threading.Thread(target=work, daemon=True).start()
        return future

    def _borrow(self) -> "_Process":
        try:
            return self._idle.get_nowait()
        except Empty:
            self._processes.append(_Process())
            return self._processes[-1]


def _needs_a_process(plan: Plan) -> bool:
    """Only compiled code releases the interpreter's lock. A notebook's class exists only here."""
    if not isinstance(plan, FleetPlan) or is_compilable(plan):
        return False
    return not any(name.startswith("__main__:") for name in plan.classes)


class _Process:
    """One `sweep.process`. `multiprocessing` would run a script without a guard again."""

    def __init__(self) -> None:
        self._line, theirs = Pipe()
        path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "banditfleet.sweep.process", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a class's `print` must not end up in the JSON
                start_new_session=True,  # Ctrl-C is for the sweep, which keeps what is nearly done
                env={**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"},
            )

    def play(self, plan: Plan, seeds: Sequence[int]) -> Played:
        try:
            self._line.send((plan, seeds))
            answer: Played | Exception = self._line.recv()
        except (EOFError, OSError):
            raise RunError(
                f"The process that played from seed {seeds[0]} on died with exit code "
                f"{self._process.wait()}. It ran out of memory, or one of your classes ended it."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
