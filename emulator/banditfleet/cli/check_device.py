"""`banditfleet check-device`."""

from typing import Annotated

import typer

from banditfleet.cli.options import BrokerUrl, Json
from banditfleet_core.errors import InputError
from banditfleet_core.limits import MAX_ARMS
from banditfleet_core.topics import AGENT_USER, DEFAULT_FLEET

_LONGEST_READ_S = 3600


def check_device(
    id: Annotated[str, typer.Argument(help="The device's id.")],
    broker: BrokerUrl,
    arms: Annotated[
        int, typer.Option(min=2, max=MAX_ARMS, metavar="K", help="How many arms to read.")
    ] = 2,
    fleet: Annotated[str, typer.Option(metavar="NAME", help="The device's fleet.")] = DEFAULT_FLEET,
    read_s: Annotated[
        float, typer.Option(metavar="SECONDS", help="The scenario's read_s, for a slow sensor.")
    ] = 1.0,
    as_json: Json = False,
) -> None:
    """Test a real device before it joins a fleet. It takes K + 11 readings.

    Example: banditfleet check-device porch --broker mqtt://localhost --arms 3
    """
    import asyncio

    from banditfleet.devices import checkup
    from banditfleet.devices.naming import checked_name
    from banditfleet.endpoints import endpoint
    from banditfleet_agent.settings import Timing

    id, fleet = checked_name("ID", id), checked_name("--fleet", fleet)
    if not 0 <= read_s <= _LONGEST_READ_S:
        raise InputError(f"--read-s is {read_s:g}. Give seconds, from 0 to {_LONGEST_READ_S}.")
    way_in = endpoint(broker, AGENT_USER)
    result = asyncio.run(checkup.check_device(way_in, fleet, id, arms, Timing(read_s=read_s)))
    typer.echo(result.model_dump_json(indent=2) if as_json else "\n".join(map(str, result.checks)))
    if not result.passed:
        raise typer.Exit(1)
