"""`banditfleet agent`."""

import signal

from banditfleet.cli.options import BrokerUrl, Json, Out, Scenario, Seed, Settings, load_plan


def agent(
    scenario: Scenario,
    broker: BrokerUrl,
    seed: Seed = None,
    settings: Settings = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Run the agent alone. Its broker and machines may start before it or after.

    Example: banditfleet agent fleet.toml --broker mqtt://localhost --out runs/first
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C, from the first moment

    import asyncio
    import logging

    from banditfleet.cli.ending import conclude, stop_on_signals
    from banditfleet.devices.directions import directions
    from banditfleet.endpoints import endpoint
    from banditfleet.files import expanded
    from banditfleet.hosting.agent import AgentHost, Ending, refuse_outages
    from banditfleet.hosting.logs import log_to
    from banditfleet.news import Notice
    from banditfleet.record.folder import LOGS, claim, new_folder
    from banditfleet.result import Result
    from banditfleet.view import View
    from banditfleet_core.topics import AGENT_USER, DEFAULT_FLEET

    plan = load_plan(scenario, seed, settings)
    refuse_outages(plan)
    way_in = endpoint(broker, AGENT_USER)
    view = View(plan, to_stderr=as_json)

    async def play(host: AgentHost) -> Ending:
        stop_on_signals(host.stop)
        host.play_to_the_end()
        return await host.run()

    with claim(expanded(out) if out else new_folder(), plan) as record:
        log_to(logging.FileHandler(record.folder / LOGS / "agent.log", encoding="utf-8"))
        fleet, patience_s = plan.fleet or DEFAULT_FLEET, plan.timing.start_timeout_s
        host = AgentHost(record, way_in, fleet, view, patience_s=patience_s)
        with view.showing(record.plan, record.folder, way_in.url):
            for line in directions(record.plan, way_in.url):
                view(Notice(line))
            ending = asyncio.run(play(host))
    result = Result(record.folder, record.plan, ending.summary, ending.problem)
    conclude(result, view, as_json=as_json)
