"""The commands that only read and write files.

`init` and `compose` write files to start from. `report`, `export`, `copy` and `verify` read a run
folder.
"""

import atexit
import gc
import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from banditfleet.cli.options import Json, OptionalScenario, RunFolder, Seed, Settings, load_plan
from banditfleet_core.errors import InputError

SCHEMA_FILE = "banditfleet.schema.json"


def init(
    scenario: Annotated[Path, typer.Argument(help="The file to write.")] = Path("scenario.toml"),
    telemetry: Annotated[
        bool, typer.Option("--telemetry", help="Emulate ordinary sensors, to test an MQTT backend.")
    ] = False,
) -> None:
    """Write a commented scenario to start from.

    A schema for your editor goes beside it.

    Example: banditfleet init fleet.toml
    """
    from banditfleet.scenario.loading import DEFAULT_SCENARIO, TELEMETRY_SCENARIO, json_schema

    if scenario.is_dir():
        scenario /= "scenario.toml"
    if scenario.exists():
        raise InputError(f"{scenario} already exists; name another file: banditfleet init new.toml")
    template = TELEMETRY_SCENARIO if telemetry else DEFAULT_SCENARIO
    text = f"#:schema ./{SCHEMA_FILE}\n\n{template.read_text(encoding='utf-8')}"
    try:
        scenario.parent.mkdir(parents=True, exist_ok=True)
        with scenario.open("x", encoding="utf-8") as file:
            file.write(text)
        if not (schema := scenario.with_name(SCHEMA_FILE)).exists():
            schema.write_text(json.dumps(json_schema(), indent=2) + "\n")
    except OSError as error:
        raise InputError(f"{scenario} cannot be written: {error.strerror}") from None
    typer.echo(f"Wrote {scenario}. Run it with:\n  banditfleet run {shlex.quote(str(scenario))}")


def compose(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Write the project here.")],
    scenario: OptionalScenario = None,
    publish: Annotated[
        str | None,
        typer.Option(
            metavar="HOST[:PORT]",
            help="Publish the broker with TLS, for devices that reach this computer as HOST.",
        ),
    ] = None,
    seed: Seed = None,
    settings: Settings = None,
) -> None:
    """Write a Docker Compose project.

    Mosquitto, the agent and each machine get a container.

    Example: banditfleet compose fleet.toml --out fleet-in-docker
    """
    from banditfleet.runtime.brokers import COMPOSE_ENROLL
    from banditfleet.runtime.compose import PublicAddress, write_project
    from banditfleet.scenario.loading import check_own_code

    address = None if publish is None else PublicAddress.parse(publish)
    plan = load_plan(scenario, seed, settings)
    check_own_code(plan)
    write_project(plan, out, address)
    for note in plan.trace.notes if plan.trace else ():
        typer.echo(note, err=True)
    typer.echo(f"Wrote {out}. Run it with:\n  cd {shlex.quote(str(out))} && docker compose up")
    if address:
        typer.echo(
            f"Devices connect to {address.url}. There, this writes all that one needs:\n"
            f"  {shlex.join(COMPOSE_ENROLL)} ID"
        )


def _start_quickly() -> None:
    """Do without NumPy's threads and most garbage collection, which only slow these jobs down."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's or a sweep's folder.")],
) -> None:
    """Write an HTML report of a run or a sweep.

    It is one page that needs no network, report.html in that folder.

    Example: banditfleet report runs/first
    """
    _start_quickly()
    from banditfleet.display.report import write_report

    typer.echo(write_report(folder))


def export(
    folder: RunFolder,
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="Write the table here.")],
    skip_damaged: Annotated[
        bool,
        typer.Option(
            "--skip-damaged",
            help="If the record is damaged, write its intact pulls and say which are left out.",
        ),
    ] = False,
) -> None:
    """Write every pull of a run as CSV.

    pandas, a spreadsheet and a scenario's `trace` can read it. With [telemetry], a row also has the
    value that was published, the true value, and the fault then in force.

    Example: banditfleet export runs/field --out field.csv
    """
    _start_quickly()
    from banditfleet.record.export import export
    from banditfleet.record.folder import read
    from banditfleet.record.salvage import read_intact

    if skip_damaged:
        with read_intact(folder) as (record, losses):
            pulls = export(record, out)
    else:
        with read(folder) as record:
            pulls = export(record, out)
            losses = list(filter(None, [record.database.wal_warning()]))
    for loss in losses:
        typer.echo(loss, err=True)
    noun = "rows" if record.plan.telemetry else "pulls"  # a machine that is down has rows too
    typer.echo(f"Wrote {pulls:,} {noun} to {out}.", err=True)


def copy(
    folder: RunFolder,
    to: Annotated[Path, typer.Argument(metavar="DEST", help="A folder that does not exist yet.")],
) -> None:
    """Copy a run's folder, even while the run goes on.

    The copy is checked, appears whole or not at all, and can be resumed.

    Example: banditfleet copy runs/field backups/field-monday
    """
    _start_quickly()
    from banditfleet.record.folder import copy

    if warning := copy(folder, to):
        typer.echo(warning, err=True)
    typer.echo(f"Copied {folder} to {to}.", err=True)


def verify(folder: RunFolder, as_json: Json = False) -> None:
    """Check a run's record.

    It goes through every pull, selection and exclusion, and the summary.

    Example: banditfleet verify runs/first
    """
    _start_quickly()
    from banditfleet.record.verify import verify

    found = verify(folder)
    typer.echo(json.dumps({"sound": bool(found), **vars(found)}, indent=2) if as_json else found)
    if not found:
        raise typer.Exit(1)
