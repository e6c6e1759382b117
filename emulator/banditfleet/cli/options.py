"""The arguments, options and first steps that several commands share."""

import signal
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from banditfleet_core.errors import InputError

if TYPE_CHECKING:
    from banditfleet.scenario.plans import Plan

Scenario = Annotated[Path, typer.Argument(help="The scenario's TOML file.")]
OptionalScenario = Annotated[
    Path | None, typer.Argument(help="The scenario's TOML file. Without one, the default scenario.")
]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run's folder.")]
Seed = Annotated[int | None, typer.Option(help="Use this seed in place of the scenario's.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the scenario. Repeatable."),
]
Out = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="Record here, or resume the run that is here. Default: runs/<time>.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
NoTls = Annotated[
    bool, typer.Option("--no-tls", help="Let other computers send their passwords in the clear.")
]
Compose = Annotated[
    bool, typer.Option("--compose", help="Play in Docker containers, not in processes.")
]
BrokerUrl = Annotated[
    str,
    typer.Option("--broker", metavar="URL", help="mqtt://HOST:PORT, mqtts://, ws:// or wss://."),
]
Step = Annotated[
    str | None,
    typer.Option(metavar="LENGTH", help="Compare once in this time, such as 30s or 10min."),
]
Tolerance = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="How far a sound sensor may read from the median: 0.5, or 10%."
    ),
]
Wrap = Annotated[
    float | None, typer.Option(metavar="TURN", help="For angles: a full turn, such as 360.")
]


def require_pandas(command: str) -> None:
    """Without this check the exit code would be 1, by which `judge` means a faulty sensor."""
    if not find_spec("pandas"):
        raise InputError(
            f"{command} needs pandas, which a 32-bit Raspberry Pi does without. "
            "Run `pip install pandas`, or use another computer."
        )


def stop_on_signals(stop: Callable[[], object]) -> None:
    """Make Ctrl-C and `kill` call `stop`, so that the command ends cleanly."""
    import asyncio

    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stop)


def load_plan(scenario: Path | None, seed: int | None, settings: list[str] | None) -> "Plan":
    from banditfleet.scenario.documents import parse_setting
    from banditfleet.scenario.loading import load

    return load(scenario, seed=seed, overrides=dict(map(parse_setting, settings or [])))
