"""Running one compiled job per seed on every core."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from threading import Event
from typing import TypeVar

T = TypeVar("T")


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
