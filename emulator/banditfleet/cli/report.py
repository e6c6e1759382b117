"""`banditfleet report`."""

import typer

from banditfleet.cli.options import RunFolder


def report(folder: RunFolder) -> None:
    """Write an HTML report of a run or a sweep.

    It is one page that needs no network, report.html in that folder.

    Example: banditfleet report runs/first
    """
    from banditfleet.report import write_report

    typer.echo(write_report(folder))
