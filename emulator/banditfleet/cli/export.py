"""`banditfleet export`."""

from pathlib import Path
from typing import Annotated

import typer

from banditfleet.cli.options import RunFolder


def export(
    folder: RunFolder,
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="Write the table here.")],
) -> None:
    """Write every pull of a run as CSV.

    pandas, a spreadsheet and a scenario's `trace` can read it.

    Example: banditfleet export runs/field --out field.csv
    """
    from banditfleet.record.export import export
    from banditfleet.record.folder import read

    with read(folder) as record:
        pulls = export(record, out)
    typer.echo(f"Wrote {pulls:,} pulls to {out}.", err=True)
