"""`banditfleet run`."""

import signal
from typing import Annotated

import typer

from banditfleet.cli.options import Json, OptionalScenario, Out, Seed, Settings, load_plan


def run(
    scenario: OptionalScenario = None,
    broker: Annotated[
        str,
        typer.Option(
            metavar="KIND|URL",
            help="embedded, mosquitto (start a local one), or your own at mqtt[s]://HOST:PORT.",
        ),
    ] = "embedded",
    seed: Seed = None,
    settings: Settings = None,
    out: Out = None,
    as_json: Json = False,
    processes: Annotated[
        int | None,
        typer.Option(min=1, metavar="P", help="Host the machines in P processes, not one each."),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="[ADDRESS:]PORT",
            help="Where the broker listens, for real devices. Default: a free loopback port.",
        ),
    ] = None,
) -> None:
    """Play a scenario over MQTT.

    It starts a broker, the agent and one process for each machine.

    Example: banditfleet run fleet.toml --set rounds=20_000 --broker mosquitto
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C, from the first moment

    import asyncio

    from banditfleet.cli.ending import conclude, stop_on_signals
    from banditfleet.devices.directions import directions
    from banditfleet.launcher.launch import Launch
    from banditfleet.news import Notice
    from banditfleet.result import Result
    from banditfleet.view import View

    plan = load_plan(scenario, seed, settings)
    view = View(plan, to_stderr=as_json)
    launch = Launch(plan, broker=broker, out=out, processes=processes, listen=listen, watch=view)
    launch.on_crew = lambda crew: stop_on_signals(crew.stop)

    async def play() -> Result:
        async with launch:
            if not launch.crew.url:  # it was stopped before it had a broker
                return await launch.finish()
            with view.showing(launch.plan, launch.folder, launch.crew.url):
                for line in directions(launch.plan, launch.crew.url, launch.listening_on):
                    view(Notice(line))
                return await launch.finish()

    conclude(asyncio.run(play()), view, as_json=as_json)
