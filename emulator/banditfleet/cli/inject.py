"""`banditfleet inject`."""

from typing import Annotated

import typer

from banditfleet.cli.options import BrokerUrl


def inject(
    id: Annotated[str, typer.Argument(help="The emulated machine.")],
    noise: Annotated[
        str, typer.Option(metavar="TABLE", help="A built-in noise model, written as in a scenario.")
    ],
    broker: BrokerUrl,
    fleet: Annotated[
        str | None, typer.Option(metavar="NAME", help="Needed only if the broker has several.")
    ] = None,
) -> None:
    """Change a running machine's noise, from its next pull on.

    Example: banditfleet inject good-1 --broker mqtt://localhost \\
        --noise '{kind="defective", rate=0.3}'
    """
    import asyncio

    from banditfleet import injection
    from banditfleet.endpoints import endpoint
    from banditfleet.scenario import parse_noise
    from banditfleet_core.topics import OPERATOR_USER

    model = parse_noise(noise)
    fleet = asyncio.run(injection.inject(endpoint(broker, OPERATOR_USER), fleet, id, model))
    typer.echo(f'"{id}" in the fleet "{fleet}" confirmed. The noise holds from its next pull on.')
