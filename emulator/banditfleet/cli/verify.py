"""`banditfleet verify`."""

import typer

from banditfleet.cli.options import Json, RunFolder


def verify(folder: RunFolder, as_json: Json = False) -> None:
    """Check a run's record.

    It goes through every pull, selection and exclusion, and the summary.

    Example: banditfleet verify runs/first
    """
    import json

    from banditfleet import verification

    found = verification.verify(folder)
    typer.echo(json.dumps({"sound": bool(found), **vars(found)}, indent=2) if as_json else found)
    if not found:
        raise typer.Exit(1)
