"""The commands that play a run or a part of one: `run`, `agent` and `machine`."""

import shlex
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from banditfleet.cli.options import (
    BrokerUrl,
    Compose,
    Json,
    NoTls,
    OptionalScenario,
    Out,
    Scenario,
    Seed,
    Settings,
    load_plan,
    stop_on_signals,
)
from banditfleet.cli.output import outlast_output_errors, output_problem
from banditfleet_core.errors import RunError

if TYPE_CHECKING:
    from banditfleet.display.view import View
    from banditfleet.result import Result
    from banditfleet.scenario.plans import Plan


def run(
    scenario: OptionalScenario = None,
    broker: Annotated[
        str,
        typer.Option(
            metavar="KIND|URL",
            help="embedded, mosquitto (start a local one), or the URL of your own.",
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
            help="Where the broker listens, for other computers. Beyond loopback it speaks TLS.",
        ),
    ] = None,
    no_tls: NoTls = False,
    compose: Compose = False,
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Start the machines on this Dask cluster's workers."),
    ] = None,
) -> None:
    """Play a scenario over MQTT.

    It starts a broker, the agent and one process for each machine.

    Example: banditfleet run fleet.toml --set rounds=20_000 --broker mosquitto
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` acts like Ctrl-C

    from banditfleet.runtime import PRELOADED
    from banditfleet.runtime.children.processes import Processes

    local = Processes(PRELOADED)
    if not compose:
        local.fork_server_now()  # before the scenario is read, which may run the user's code
    outlast_output_errors()

    import asyncio

    from banditfleet.display.view import View
    from banditfleet.runtime.brokers import directions
    from banditfleet.runtime.launch import Launch
    from banditfleet.updates import Notice

    plan = load_plan(scenario, seed, settings)
    view = View(plan, to_stderr=as_json)
    launch = Launch(
        plan,
        broker=broker,
        out=out,
        processes=processes,
        listen=listen,
        no_tls=no_tls,
        compose=compose,
        scheduler=scheduler,
        watch=view,
        local=local,
    )
    launch.before_start = lambda: stop_on_signals(launch.supervisor.stop)

    async def play() -> "Result":
        async with launch:
            if not launch.supervisor.url:  # it was stopped before it had a broker
                return await launch.finish()
            with view.showing(launch.plan, launch.folder, launch.supervisor.url):
                url = launch.supervisor.url
                for line in directions(launch.plan, url, launch.own_broker, plan.programs):
                    view(Notice(line))
                return await launch.finish()

    result = asyncio.run(play())
    _conclude(result, view, _as_typed(result.folder), as_json=as_json)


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
    result, view = _play_agent(scenario, broker, seed, settings, out, as_json=as_json)
    _conclude(result, view, _as_typed(result.folder), as_json=as_json)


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
    _play_machines(scenario, ids, broker, settings, broker_returns=True)


def _play_machines(
    scenario: Path,
    ids: list[str],
    broker: str,
    settings: list[str] | None = None,
    *,
    broker_returns: bool,
) -> None:
    """If `broker_returns`, the machines of a run with no end wait out any outage of the broker."""
    import asyncio
    import logging

    from banditfleet.runtime.children import allow_open_files, collect_rarely
    from banditfleet.runtime.machines import machine_services, machine_spec, serve_all
    from banditfleet.scenario.loading import check_own_code
    from banditfleet_core.mqtt.endpoint import refuse_one_client_id
    from banditfleet_core.protocol.topics import DEFAULT_FLEET
    from banditfleet_core.service_log import log_to

    plan = load_plan(scenario, None, settings)
    specs = [machine_spec(plan, id, broker) for id in dict.fromkeys(ids)]
    if len(specs) > 1:
        refuse_one_client_id()
    check_own_code(plan)
    allow_open_files(len(specs))
    collect_rarely()
    log_to(logging.StreamHandler())
    fleet, timeout_s = plan.fleet or DEFAULT_FLEET, plan.timing.start_timeout_s
    hosted = machine_services(specs, fleet, timeout_s=timeout_s, retry_refusals=False)
    if plan.is_endless and broker_returns:
        for service in hosted.values():
            service.link.keep_trying()
    asyncio.run(serve_all(list(hosted.values())))


def container(
    service: str,
    id: Annotated[str, typer.Option("--id")] = "",
    host: str | None = None,
    tls: bool = False,
    url: str = "",
    renew: bool = False,
) -> None:
    """The entry point of each service of a Compose project, and of a job of `run --compose`."""
    import asyncio

    from banditfleet.runtime import entrypoints
    from banditfleet.runtime.children.containers import run_child_in_container
    from banditfleet.runtime.services import BROKER_URL

    match service:
        case "job":
            run_child_in_container()
        case "setup":
            entrypoints.set_up(host)
        case "enroll":
            path = entrypoints.enroll(id, url, renew=renew)
            typer.echo(f"Wrote {path}, for {url}. It holds a password. Move it to the device.")
            if renew:
                typer.echo("To lock out the old password: docker compose restart broker")
        case "broker":
            entrypoints.run_broker(tls=tls)
        case "machine":
            # A project's broker exits once the agent has, and its machines must not outlive that.
            _play_machines(entrypoints.scenario_file(), [id], BROKER_URL, broker_returns=False)
        case "relay":
            asyncio.run(entrypoints.run_relay(id))
        case "agent":
            out = entrypoints.run_folder()
            explain = partial(entrypoints.directions, url)
            scenario = entrypoints.scenario_file()
            entrypoints.wait_for_clients()
            result, view = _play_agent(scenario, BROKER_URL, out=out, explain=explain)
            _conclude(result, view, entrypoints.resume_command(result.plan, out))
        case _:
            raise typer.BadParameter(f'there is no service "{service}"')


def _play_agent(
    scenario: Path,
    broker: str,
    seed: int | None = None,
    settings: list[str] | None = None,
    out: Path | None = None,
    *,
    as_json: bool = False,
    explain: Callable[["Plan"], list[str]] | None = None,
) -> tuple["Result", "View"]:
    """`explain` replaces the usual lines that tell the user how to connect the devices."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` acts like Ctrl-C
    outlast_output_errors()

    import asyncio
    import logging

    from banditfleet.display.view import View
    from banditfleet.record.folder import LOGS, claim, new_folder
    from banditfleet.result import Result
    from banditfleet.runtime.agent import AgentHost, Ending, refuse_outages
    from banditfleet.runtime.brokers import directions
    from banditfleet.updates import Notice
    from banditfleet_core.files import expanded
    from banditfleet_core.mqtt.endpoint import endpoint
    from banditfleet_core.protocol.topics import AGENT_USER, DEFAULT_FLEET
    from banditfleet_core.service_log import log_to

    plan = load_plan(scenario, seed, settings)
    refuse_outages(plan)
    as_agent = endpoint(broker, AGENT_USER)
    view = View(plan, to_stderr=as_json)

    async def play(host: AgentHost) -> Ending:
        stop_on_signals(host.stop)
        host.play_to_the_end()
        return await host.run()

    with claim(expanded(out) if out else new_folder(), plan) as record:
        log_to(logging.FileHandler(record.folder / LOGS / "agent.log", encoding="utf-8"))
        fleet, timeout_s = plan.fleet or DEFAULT_FLEET, plan.timing.start_timeout_s
        host = AgentHost(record, as_agent, fleet, view, timeout_s=timeout_s)
        with view.showing(record.plan, record.folder, as_agent.url):
            for line in explain(plan) if explain else directions(plan, as_agent.url):
                view(Notice(line))
            ending = asyncio.run(play(host))
    return Result(record.folder, record.plan, ending.summary, ending.problem), view


def _as_typed(folder: Path) -> list[str]:
    """The command that resumes this run: the user's own, so its broker and settings are kept."""
    arguments = ["banditfleet", *sys.argv[1:]]
    has_out = any(argument.partition("=")[0] == "--out" for argument in arguments)
    return arguments if has_out else [*arguments, "--out", str(folder)]


def _conclude(result: "Result", view: "View", resume: list[str], *, as_json: bool = False) -> None:
    """Print the result and exit with its code. `resume` is the command that resumes the run."""
    from banditfleet.display.terminal import Terminal
    from banditfleet.display.text import ascii_json

    if as_json:
        Terminal(stderr=False).out(ascii_json(result.summary.model_dump_json(indent=2)))
    view.conclude(result, shlex.join(resume))
    if result.problem:
        raise RunError(result.problem)
    if as_json and (problem := output_problem()):
        raise RunError(f"Cannot print the summary: {problem}. It is in {result.folder}.")
    if result.summary.outcome == "interrupted" and not result.plan.is_endless:
        raise typer.Exit(130)
    if not result.passed:
        raise typer.Exit(1)
