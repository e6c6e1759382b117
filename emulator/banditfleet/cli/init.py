"""`banditfleet init`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from banditfleet_core.errors import InputError

SCHEMA_FILE = "banditfleet.schema.json"


def init(
    scenario: Annotated[Path, typer.Argument(help="The file to write.")] = Path("scenario.toml"),
) -> None:
    """Write a commented scenario to start from.

    A schema for your editor goes beside it.

    Example: banditfleet init fleet.toml
    """
    from banditfleet.scenario import json_schema
    from banditfleet.scenario.loading import DEFAULT_SCENARIO

    if scenario.is_dir():
        scenario /= "scenario.toml"
    if scenario.exists():
        raise InputError(f"{scenario} already exists; name another file: banditfleet init new.toml")
    text = f"#:schema ./{SCHEMA_FILE}\n\n{DEFAULT_SCENARIO.read_text(encoding='utf-8')}"
    try:
        scenario.parent.mkdir(parents=True, exist_ok=True)
        with scenario.open("x", encoding="utf-8") as file:
            file.write(text)
        if not (schema := scenario.with_name(SCHEMA_FILE)).exists():
            schema.write_text(json.dumps(json_schema(), indent=2) + "\n")
    except OSError as error:
        raise InputError(f"{scenario} cannot be written: {error.strerror}") from None
    typer.echo(f"Wrote {scenario}. Run it with:\n  banditfleet run {shlex.quote(str(scenario))}")
