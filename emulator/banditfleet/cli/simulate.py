"""`banditfleet simulate`."""

import atexit
import gc
import logging
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from banditfleet.cli.options import Json, OptionalScenario, Seed, Settings
from banditfleet_core.errors import InputError, escaped

if TYPE_CHECKING:
    from banditfleet.simulation.result import Sweep

_MOST_WARNINGS = 3

Runs = Annotated[int, typer.Option(help="Runs of each setting, on seeds seed, seed+1, ...")]
Vary = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=V1,V2,...", help="Try each value of a key. Repeatable."),
]
SweepOut = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Keep one row a run here, or resume the sweep that is here."),
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="tcp://HOST:PORT", help="Play on this Dask cluster.")
]
Universal = Annotated[
    bool, typer.Option("--universal", help="Also play every placement of the faulty machines.")
]
Warden = Annotated[
    bool, typer.Option("--warden", help="Have a warden watch each mode of a covert task.")
]


def simulate(
    scenario: OptionalScenario = None,
    runs: Runs = 1,
    vary: Vary = None,
    seed: Seed = None,
    settings: Settings = None,
    out: SweepOut = None,
    scheduler: Scheduler = None,
    universal: Universal = False,
    warden: Warden = False,
    as_json: Json = False,
) -> None:
    """Play a scenario many times with no network. Each seed gives what `run` would.

    Example: banditfleet simulate --runs 100 --vary machines.flaky.noise.rate=0.1,0.3
    """
    # Loading Numba creates many long-lived objects. Scanning them for garbage would take much of
    # a short sweep's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    logging.disable(logging.ERROR)  # Dask logs a traceback for each failure that we explain

    from banditfleet.scenario.documents import parse_setting
    from banditfleet.simulation import api as sweep

    begun: list[Sweep] = []
    try:
        with _progress(begun, warden=warden) as progress:
            sweep.simulate(
                scenario,
                runs=runs,
                vary=_parse_vary(vary or []),
                seed=seed,
                overrides=dict(map(parse_setting, settings or [])),
                out=out,
                scheduler=scheduler,
                universal=universal,
                warden=warden,
                progress=progress,
            )
    except KeyboardInterrupt:
        for stopped in begun:
            _print(stopped, as_json=as_json)
            fix = "Repeat the command to go on." if out else "With --out DIR, a sweep can resume."
            typer.echo(f"Stopped after {stopped.done:,} of {stopped.total:,} runs. {fix}", err=True)
        raise
    _print(begun[0], as_json=as_json)
    for note in begun[0].notes:
        typer.echo(note, err=True)
    _warn(begun[0].warnings)
    if out:
        typer.echo(f"\nOne row a run: {out / 'runs.csv'}", err=True)
        typer.echo(f"For plots: banditfleet report {shlex.quote(str(out))}", err=True)


def _parse_vary(options: list[str]) -> dict[str, list[Any]]:
    from banditfleet.scenario.documents import parse_values

    vary = {}
    for key, values in map(parse_values, options):
        if key in vary:
            raise InputError(f"--vary {key} is given twice; list all of its values in one")
        vary[key] = values
    return vary


@contextmanager
def _progress(begun: list["Sweep"], *, warden: bool) -> Iterator[Callable[["Sweep"], None]]:
    """Shows a bar on a terminal, and puts the sweep in `begun`, to print even after Ctrl-C."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn

    columns = SpinnerColumn(finished_text=""), *Progress.get_default_columns(), MofNCompleteColumn()
    hidden = not sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=hidden) as bar:
        task = bar.add_task("Simulating", total=None)

        def update(sweep: "Sweep") -> None:
            if not begun and sweep.done:
                typer.echo(f"Resuming: {sweep.done:,} of {sweep.total:,} runs are done.", err=True)
            begun[:] = [sweep]
            bar.update(task, completed=sweep.done, total=sweep.total)
            if warden and sweep.done == sweep.total:
                bar.update(task, visible=False)
                bar.add_task("The warden is watching", total=None)

        yield update


def _warn(warnings: list[str]) -> None:
    for warning in warnings[:_MOST_WARNINGS]:
        typer.echo(f"\n{escaped(warning)}", err=True)
    if others := len(warnings[_MOST_WARNINGS:]):
        typer.echo(f"\nOther settings have {others:,} more such warnings.", err=True)


def _print(sweep: "Sweep", *, as_json: bool) -> None:
    from banditfleet.display.text import ascii_json

    if as_json:
        sys.stdout.writelines(map(ascii_json, sweep.json_parts()))
        return
    from rich.console import Console

    from banditfleet.display.sweep import show

    # Output to a file or a pipe need not fit a terminal.
    console = Console(width=None if sys.stdout.isatty() else 200)
    for part in show(sweep):
        console.print(part)
