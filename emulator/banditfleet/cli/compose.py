"""`banditfleet compose`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from banditfleet.cli.options import OptionalScenario, Seed, Settings, load_plan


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
    from banditfleet.compose.project import Address, write_project
    from banditfleet.scenario import check_classes

    address = None if publish is None else Address.parse(publish)
    plan = load_plan(scenario, seed, settings)
    check_classes(plan)
    write_project(plan, out, address)
    typer.echo(f"Wrote {out}. Run it with:\n  cd {shlex.quote(str(out))} && docker compose up")
    if address:
        typer.echo(
            f"Devices connect to mqtts://{address.host}:{address.port}. This prints a device's "
            "password, and writes the certificate to trust to certificates/ca.crt:\n"
            "  docker compose run --rm broker banditfleet password ID"
        )
