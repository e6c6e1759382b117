"""How a command that plays a run is stopped, and how it ends."""

import asyncio
import signal
from collections.abc import Callable

import typer

from banditfleet.result import Result
from banditfleet.view import View
from banditfleet.view.terminal import Terminal
from banditfleet_core.errors import RunError


def stop_on_signals(stop: Callable[[], object]) -> None:
    """Ctrl-C and `kill` end the run in order, with the summary so far."""
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stop)


def conclude(result: Result, view: View, *, as_json: bool) -> None:
    if as_json:
        Terminal(stderr=False).out(result.summary.model_dump_json(indent=2))
    view.conclude(result)
    if result.problem:
        raise RunError(result.problem)
    if result.summary.outcome == "interrupted":
        raise typer.Exit(130)
    if not result.passed:
        raise typer.Exit(1)
