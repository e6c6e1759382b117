"""What the live view costs in a terminal: `python -m benchmarks.view`."""

import asyncio
import os
import time
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from timeit import timeit

from banditfleet.display.view import View
from banditfleet.record.folder import read
from banditfleet.runtime.launch import Launch
from banditfleet.scenario.loading import load
from banditfleet.scenario.plans import Plan
from banditfleet.tasks.fleet.hosting import FleetProgress, open_run
from banditfleet.updates import Update
from benchmarks.targets import at_most

LARGE = {
    "rounds": 2_000,
    "h": 900,
    "seed": 1,
    "arms": [0.9, 0.7, 0.5, 0.3, 0.1],
    "machines": [
        {"id": "good", "count": 950},
        {"id": "evil", "count": 50, "noise": {"kind": "corrupted", "attack": "worst-arm"}},
    ],
}


async def watch(plan: Plan, folder: Path, processes: int | None) -> tuple[float, float]:
    """The seconds of the rounds, and the CPU seconds that went into showing them."""
    view, drawing_s, updates = View(plan, to_stderr=False), 0.0, 0

    def timed(news: Update) -> None:
        nonlocal drawing_s, updates
        before = time.thread_time()
        view(news)
        drawing_s += time.thread_time() - before
        updates += isinstance(news, FleetProgress)

    async with Launch(plan, out=folder, processes=processes, watch=timed) as launch:
        began = time.perf_counter()
        with view.showing(plan, folder, launch.supervisor.url):
            await launch.finish()
        run_s = time.perf_counter() - began
    with read(folder) as record:  # the agent's share is working out the standings
        standings_s = timeit(open_run(record).progress, timer=time.thread_time, number=10) / 10
    return run_s, drawing_s + updates * standings_s


def drain(end: int) -> None:
    while os.read(end, 1 << 16):
        pass


def main() -> None:
    os.environ.update(TERM="xterm-256color", COLUMNS="80", LINES="24")
    ours, theirs = os.openpty()
    Thread(target=drain, args=[ours], daemon=True).start()
    terminal = os.fdopen(theirs, "w", encoding="utf-8", closefd=False)
    for name, plan, processes in ("default run", load(), None), ("1,000 machines", load(LARGE), 2):
        with TemporaryDirectory() as folder, redirect_stdout(terminal):
            run_s, view_s = asyncio.run(watch(plan, Path(folder), processes))
        detail = f"{view_s:.2f} s of {run_s:.1f} s"
        at_most(f"Live view, % of the run's time: {name}", 100 * view_s / run_s, 5, detail)


if __name__ == "__main__":
    main()
