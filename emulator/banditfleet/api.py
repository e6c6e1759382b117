"""Run a scenario from Python."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from banditfleet.result import Result
from banditfleet.runtime.launch import Launch
from banditfleet.scenario.keywords import load_keywords
from banditfleet.scenario.loading import Source
from banditfleet.updates import Observer, ignore
from banditfleet_core.errors import RunError


async def run_async(
    scenario: Source = None,
    *,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    broker: str = "embedded",
    out: str | Path | None = None,
    processes: int | None = None,
    listen: str | None = None,
    no_tls: bool = False,
    compose: bool = False,
    scheduler: str | None = None,
    watch: Observer = ignore,
) -> Result:
    """Start a broker, the agent and the machines, and play the scenario to its end.

    `scenario` is a TOML file's path, or a dictionary with the same keys, or None for the default
    one. `overrides` maps dotted keys to values, as `--set` does. `watch` is called with each
    update. Raises `InputError` before anything starts, and `RunError` if the run fails.
    """
    launch = Launch(
        load_keywords(scenario, {}, seed=seed, overrides=overrides or {}),
        broker=broker,
        out=None if out is None else Path(out),
        processes=processes,
        listen=listen,
        no_tls=no_tls,
        compose=compose,
        scheduler=scheduler,
        watch=watch,
    )
    async with launch:
        result = await launch.finish()
    if result.problem:
        raise RunError(result.problem)
    return result


def run(
    scenario: Source = None,
    *,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    broker: str = "embedded",
    out: str | Path | None = None,
    processes: int | None = None,
    listen: str | None = None,
    no_tls: bool = False,
    compose: bool = False,
    scheduler: str | None = None,
    watch: Observer = ignore,
) -> Result:
    """`run_async`, for code that does not await. It works in a notebook too."""
    running: Future[Any] = Future()  # the run's task, so that this thread can cancel it

    async def main() -> Result:
        running.set_result(asyncio.current_task())
        return await run_async(
            scenario,
            seed=seed,
            overrides=overrides,
            broker=broker,
            out=out,
            processes=processes,
            listen=listen,
            no_tls=no_tls,
            compose=compose,
            scheduler=scheduler,
            watch=watch,
        )

    # A thread of its own, because a notebook's thread already runs an event loop.
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(asyncio.run, main())
        try:
            return result.result()
        except BaseException:  # such as Ctrl-C, which only the main thread gets
            task = running.result()
            with suppress(RuntimeError):  # the loop has closed already
                task.get_loop().call_soon_threadsafe(task.cancel)
            raise
