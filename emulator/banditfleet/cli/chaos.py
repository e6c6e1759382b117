"""`banditfleet chaos`."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from banditfleet.cli.options import Compose, Scenario, Seed, Settings, load_plan
from banditfleet_core.errors import InputError


def chaos(
    scenario: Scenario,
    runs: Annotated[int, typer.Option(min=1, metavar="R", help="The schedules to play.")] = 20,
    seed: Seed = None,
    settings: Settings = None,
    broker: Annotated[
        str, typer.Option(metavar="KIND", help="embedded or mosquitto.")
    ] = "embedded",
    jobs: Annotated[
        int | None,
        typer.Option(min=1, max=64, metavar="J", help="Play J runs at a time. Default: 2 to 6."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder for a failure. Default: runs/<time>."),
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the runs here, as JUnit XML.")
    ] = None,
    compose: Compose = False,
) -> None:
    """Play random schedules of faults, and shrink one that fails.

    The schedules are drawn from the seed. A failure is written as a scenario that `run` replays.

    Example: banditfleet chaos fleet.toml --runs 50 --junit chaos.xml
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` acts like Ctrl-C

    from banditfleet.runtime import PRELOADED
    from banditfleet.runtime.children.processes import Processes

    processes = Processes(PRELOADED)
    processes.fork_server_now()  # before the scenario is read, which may run the user's code

    import asyncio

    from banditfleet.chaos import Search
    from banditfleet.chaos.report import describe_failure, write_junit
    from banditfleet.display.text import counted
    from banditfleet.record.folder import new_folder
    from banditfleet.scenario.plans import SCENARIO_FILE
    from banditfleet_core.files import expanded

    plan = load_plan(scenario, seed, settings)
    search = Search(plan, processes, typer.echo, broker=broker, compose=compose, jobs=jobs)
    folder = expanded(out) if out else new_folder()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} holds other files, which could be lost. Give a new --out.")
    if junit and expanded(junit).is_dir():
        raise InputError(f"{junit} is a folder. Give --junit a file, such as chaos.xml.")
    typer.echo(f"Seed {plan.seed}, {counted(runs, 'run')}")
    try:
        failure = asyncio.run(search.run(runs, folder))
    finally:
        with suppress(OSError):
            folder.rmdir()  # it is empty unless a run has failed
    replay = ["banditfleet", "run", str(folder / SCENARIO_FILE)]
    replay += ["--broker", broker] * (broker != "embedded") + ["--compose"] * compose
    judged = search.judged_runs
    account = describe_failure(failure, [*judged][-1], plan.seed, replay) if failure else []
    passed = "Every run passed."
    if runs < search.runs_in_a_deck:
        passed += f" Some kinds of fault were not tried: that takes --runs {search.runs_in_a_deck}."
    typer.echo("\n".join(["", *(account or [passed])]))
    if junit:
        write_junit(expanded(junit), f"chaos.{scenario.stem}", judged, account)
    if failure:
        raise typer.Exit(1)
