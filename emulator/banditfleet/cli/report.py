"""`banditfleet report`."""

import typer

from banditfleet.cli.options import RunFolder


def report(folder: RunFolder) -> None:
    """Write report.html, one page that needs no network, in the folder of a run or a sweep.

    Example: banditfleet report runs/first
    """
    from banditfleet.report import write_report

    typer.echo(write_report(folder))
