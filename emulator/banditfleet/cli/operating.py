"""The commands for a fleet that is running: `status`, `readmit` and `inject`."""

from typing import Annotated

import typer

from banditfleet.cli.options import BrokerUrl, Json
from banditfleet_core.protocol.topics import OPERATOR_USER, VIEWER_USER

AnyFleet = Annotated[
    str | None, typer.Option(metavar="NAME", help="Needed only if the broker has several.")
]


def status(
    broker: BrokerUrl,
    fleet: AnyFleet = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 unless every machine is active and judged.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show each machine's status, and the best arm.

    It exits with 1 unless the agent is running.

    Example: banditfleet status --broker mqtt://localhost
    """
    import asyncio

    from banditfleet.display.status import check_line, status_lines
    from banditfleet.display.terminal import Terminal
    from banditfleet.display.text import ascii_json
    from banditfleet.runtime.operating import read_status
    from banditfleet_core.mqtt.endpoint import endpoint

    found = asyncio.run(read_status(endpoint(broker, VIEWER_USER), _checked(fleet)))
    terminal = Terminal(stderr=False)
    if as_json:
        terminal.out(ascii_json(found.model_dump_json(indent=2)))
    else:
        for line in status_lines(found):
            terminal.line_of(line)
        if check:
            terminal.line_of(check_line(found))
    if found.agent != "running" or (check and not found.all_is_well):
        raise typer.Exit(1)


def readmit(
    id: Annotated[str, typer.Argument(help="The machine that is excluded, or a suspect.")],
    broker: BrokerUrl,
    fleet: AnyFleet = None,
) -> None:
    """Put a repaired machine back, with a clean record.

    Example: banditfleet readmit porch --broker mqtt://localhost
    """
    import asyncio

    from banditfleet.runtime import operating
    from banditfleet_core.errors import escaped
    from banditfleet_core.mqtt.endpoint import endpoint
    from banditfleet_core.names import checked_name

    id, operator = checked_name("ID", id), endpoint(broker, OPERATOR_USER)
    fleet = asyncio.run(operating.readmit(operator, _checked(fleet), id))
    typer.echo(escaped(f'"{id}" is back in the fleet "{fleet}" from the next batch on.'))


def inject(
    id: Annotated[str, typer.Argument(help="The emulated machine.")],
    noise: Annotated[
        str, typer.Option(metavar="TABLE", help="A built-in noise model, written as in a scenario.")
    ],
    broker: BrokerUrl,
    fleet: AnyFleet = None,
) -> None:
    """Change a running machine's noise, from its next pull on.

    Example: banditfleet inject good-1 --broker mqtt://localhost \\
        --noise '{kind="defective", rate=0.3}'
    """
    import asyncio

    from banditfleet.runtime import operating
    from banditfleet.scenario.loading import parse_noise
    from banditfleet_core.mqtt.endpoint import endpoint

    model = parse_noise(noise)
    operator = endpoint(broker, OPERATOR_USER)
    fleet, warning = asyncio.run(operating.inject(operator, fleet, id, model, follow=True))
    typer.echo(f'"{id}" in the fleet "{fleet}" confirmed. The noise holds from its next pull on.')
    if warning:
        typer.echo(warning, err=True)


def _checked(fleet: str | None) -> str | None:
    from banditfleet_core.names import checked_name

    return None if fleet is None else checked_name("--fleet", fleet)
