"""The `judge` command."""

import atexit
import gc
import json
from pathlib import Path
from typing import Annotated

import typer

from banditfleet.cli.options import Json, Step, Tolerance, Wrap, require_pandas
from banditfleet_core.errors import InputError, RunError


def judge(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="The log: one or more files or folders.")
    ],
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of times.")] = None,
    time_format: Annotated[
        str | None,
        typer.Option(metavar="CODES", help="Unusual times in strptime's codes: '%y/%m/%d %H:%M'."),
    ] = None,
    zone: Annotated[
        str | None, typer.Option(metavar="NAME", help="The times' zone, such as Europe/Zurich.")
    ] = None,
    machine: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column of sensors' names, if any.")
    ] = None,
    value: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column or key of the readings.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Judge only the sensors that match. Repeatable."),
    ] = None,
    step: Step = None,
    tolerance: Tolerance = None,
    wrap: Wrap = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page with charts.")
    ] = None,
    flags: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="Also write each reading with its QARTOD flag."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say which sensors in a log are bad, and since when.

    It needs three or more sensors that measure the same thing. The exit code is 1 if one of them is
    faulty or silent at the end of the log, and 2 if none could be judged.

    Example: banditfleet judge greenhouse.csv --out greenhouse.html
    """
    require_pandas("judge")
    # The process is brief and makes no cycles worth collecting, while pandas has many objects.
    gc.disable()
    atexit.register(gc.freeze)
    from banditfleet.display.terminal import Terminal
    from banditfleet.sensors.judging import judgement, wording

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out writes a web page, so name a file that ends in .html, not {out}.")
    if flags and flags.suffix.lower() != ".csv":
        raise InputError(f"--flags writes CSV, so name a file that ends in .csv, not {flags}.")
    found = judgement.judge(
        files,
        time=time,
        time_format=time_format,
        zone=zone,
        machine=machine,
        value=value,
        only=only or (),
        step=step,
        tolerance=tolerance,
        wrap=wrap,
    )
    if as_json:
        typer.echo(json.dumps(found.to_dict(), indent=2))
    else:
        terminal = Terminal(stderr=False)
        for line in wording.lines(found.assessment):
            terminal.line_of(line)
    if out:
        try:
            typer.echo(f"Wrote {found.write_page(out)}.", err=True)
        except RunError as error:  # it exits with 1, which here means a faulty sensor
            raise InputError(str(error)) from None
    if flags:
        typer.echo(f"Wrote {found.write_flags(flags)}.", err=True)
    statuses = {sensor.status for sensor in found.machines.values()}
    if statuses & {"faulty", "silent"}:
        raise typer.Exit(1)
    if statuses == {"undecided"}:
        raise typer.Exit(2)
