"""The `judge` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from banditfleet.cli.options import Json
from banditfleet_core.errors import InputError, RunError


def judge(
    file: Annotated[Path, typer.Argument(help="The log: a table of readings over time.")],
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of times.")] = None,
    time_format: Annotated[
        str | None,
        typer.Option(metavar="CODES", help="Unusual times in strptime's codes: '%y/%m/%d %H:%M'."),
    ] = None,
    machine: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column of sensors' names, if any.")
    ] = None,
    value: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column of readings, beside --machine.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Judge only the sensors that match. Repeatable."),
    ] = None,
    step: Annotated[
        str | None,
        typer.Option(metavar="LENGTH", help="Compare once in this time, such as 30s or 10min."),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="How far sound sensors may differ, in the readings' unit.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page with charts.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say which sensors in a log are bad, and since when.

    It needs three or more sensors that measure the same thing. The exit code is 1 if one of them is
    faulty at the end of the log.

    Example: banditfleet judge greenhouse.csv --out greenhouse.html
    """
    from banditfleet.display.terminal import Terminal
    from banditfleet.sensors.judging import judgement, wording

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out writes a web page, so name a file that ends in .html, not {out}.")
    found = judgement.judge(
        file,
        time=time,
        time_format=time_format,
        machine=machine,
        value=value,
        only=only or (),
        step=step,
        tolerance=tolerance,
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
    if found.faulty:
        raise typer.Exit(1)
