"""The `banditfleet` command. Each subcommand has a module, and imports what it needs when run."""

import inspect
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from banditfleet.cli.agent import agent
from banditfleet.cli.broker import broker, credentials, password
from banditfleet.cli.check_device import check_device
from banditfleet.cli.compose import compose
from banditfleet.cli.export import export
from banditfleet.cli.init import init
from banditfleet.cli.inject import inject
from banditfleet.cli.machine import machine
from banditfleet.cli.report import report
from banditfleet.cli.run import run
from banditfleet.cli.simulate import simulate
from banditfleet.cli.verify import verify
from banditfleet_core.errors import BanditfleetError, InputError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _help(command: Callable[..., None]) -> str:
    """Its docstring. The backspace keeps the example from being wrapped, so it can be copied."""
    return (inspect.getdoc(command) or "").replace("Example: ", "\b\nExample:\n")


for command in (
    run,
    simulate,
    init,
    agent,
    machine,
    broker,
    password,
    credentials,
    compose,
    inject,
    check_device,
    report,
    export,
    verify,
):
    app.command(help=_help(command))(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"banditfleet {version('banditfleet')}")
        raise typer.Exit


@app.callback()
def _banditfleet(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Emulate a network of bandit machines over MQTT, and exclude the faulty ones.

    Example: banditfleet run
    """


def main(arguments: list[str] | None = None) -> None:
    """Exits with 1 if the job failed, 2 if the input was bad, and 130 on Ctrl-C."""
    try:
        app(arguments, prog_name="banditfleet")
    except BanditfleetError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in ("numba", "scipy"):
            raise
        sys.exit(
            f"Error: This needs {package}, which a 32-bit Raspberry Pi and the containers do "
            "without. Install it, or use another computer."
        )
