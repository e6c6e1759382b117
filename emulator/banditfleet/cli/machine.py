"""`banditfleet machine`."""

from typing import Annotated

import typer

from banditfleet.cli.options import BrokerUrl, Scenario, Settings, load_plan


def machine(
    scenario: Scenario,
    ids: Annotated[
        list[str],
        typer.Option("--id", metavar="ID", help="The machine to run. Repeat it to host several."),
    ],
    broker: BrokerUrl,
    settings: Settings = None,
) -> None:
    """Run emulated machines alone.

    They get their seeds from the agent, and exit when it ends the run.

    Example: banditfleet machine fleet.toml --id good-1 --id evil --broker mqtt://localhost
    """
    import asyncio
    import logging

    from banditfleet.hosting.logs import log_to
    from banditfleet.hosting.machines import machine_spec, serve_all, services
    from banditfleet.hosting.open_files import allow_open_files
    from banditfleet.scenario import check_classes
    from banditfleet_core.topics import DEFAULT_FLEET

    plan = load_plan(scenario, None, settings)
    specs = [machine_spec(plan, id, broker) for id in dict.fromkeys(ids)]
    check_classes(plan)
    allow_open_files(len(specs))
    log_to(logging.StreamHandler())
    hosted = services(specs, plan.fleet or DEFAULT_FLEET, plan.timing.start_timeout_s)
    asyncio.run(serve_all(list(hosted.values())))
