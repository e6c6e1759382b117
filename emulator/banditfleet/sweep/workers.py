"""Runs are dealt out in chunks, each small enough that an interruption loses next to nothing."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from threading import Event
from typing import NamedTuple, Protocol

from pydantic import BaseModel

from banditfleet import simulator
from banditfleet.scenario import CovertPlan, Plan

_CHUNK_S = 0.25
_MOST_IN_CHUNK = 1_000
_GROWTH = 8  # one short run says little about the next


class Played(NamedTuple):
    summaries: list[str]  # as JSON
    seconds: float


def play(plan: Plan, seeds: Sequence[int], abandoned: Event | None = None) -> Played:
    """One chunk, on one core."""
    start = time.perf_counter()
    if isinstance(plan, CovertPlan):
        from banditfleet import covert

        runs: Sequence[BaseModel] = covert.simulate_seeds(plan, seeds, 1, abandoned)
    else:
        runs = simulator.simulate_seeds(plan, seeds, 1, abandoned)
    return Played([run.model_dump_json() for run in runs], time.perf_counter() - start)


class Workers(Protocol):
    def capacity(self) -> int:
        """How many chunks to have under way. It is asked at least once a second."""

    def submit(self, plan: Plan, seeds: Sequence[int]) -> Future[Played]: ...


def play_all(
    workers: Workers,
    plans: Sequence[Plan],
    seeds: Sequence[list[int]],
    finished: Callable[[int, list[int], list[str]], None],
) -> None:
    """Play each plan on its seeds. `finished` gets a plan's number, seeds and their summaries."""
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
                (number, chunk), seconds = running[future], future.result().seconds
                fitting = int(len(chunk) * _CHUNK_S / seconds)
                sizes[number] = max(1, min(fitting, _GROWTH * len(chunk), _MOST_IN_CHUNK))
            top_up()  # first, so that no core waits for the disk
            for future in done:
                finished(*running[future], future.result().summaries)
                del running[future]
    except BaseException:  # whatever stops the sweep, keep the chunks that are done or nearly so
        for future in wait(running, timeout=2 * _CHUNK_S).done:
            if not future.cancelled() and not future.exception():
                finished(*running[future], future.result().summaries)
        raise


def _chunks(
    seeds: Sequence[list[int]], sizes: list[int], workers: Workers
) -> Iterator[tuple[int, list[int]]]:
    """`sizes` changes as the runs are timed. The last chunks shrink, so that all end together."""
    left = sum(map(len, seeds))
    for number, pending in enumerate(seeds):
        start = 0
        while start < len(pending):
            size = min(sizes[number], math.ceil(left / workers.capacity()))
            chunk = pending[start : start + size]
            start, left = start + len(chunk), left - len(chunk)
            yield number, chunk
