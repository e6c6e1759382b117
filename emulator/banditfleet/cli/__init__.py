"""The `banditfleet` command. A subcommand imports what it needs only when it is run."""

import errno
import inspect
import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from banditfleet.cli.chaos import chaos
from banditfleet.cli.devices import broker, check_device, credentials, enroll, password
from banditfleet.cli.files import compose, copy, export, init, report, verify
from banditfleet.cli.judge import judge
from banditfleet.cli.operating import inject, readmit, status
from banditfleet.cli.output import outlast_output_errors
from banditfleet.cli.run import agent, container, machine, run
from banditfleet.cli.simulate import simulate
from banditfleet.cli.watch import watch
from banditfleet_core.errors import BanditfleetError, InputError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _help(command: Callable[..., None]) -> str:
    """The command's docstring. `\\b` tells Typer not to wrap the example, so it can be copied."""
    return (inspect.getdoc(command) or "").replace("Example: ", "\b\nExample:\n")


for command in (
    run,
    simulate,
    judge,
    watch,
    chaos,
    init,
    agent,
    machine,
    broker,
    enroll,
    password,
    credentials,
    compose,
    status,
    readmit,
    inject,
    check_device,
    report,
    export,
    copy,
    verify,
):
    app.command(help=_help(command))(command)
app.command(hidden=True)(container)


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
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # the locale may lack a character
    try:
        app(arguments, prog_name="banditfleet")
    except BanditfleetError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        sys.exit("Error: Out of memory. Use fewer machines or arms, or fewer runs at once.")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        outlast_output_errors()  # or Python would try to write the rest as it exits
        target = error.filename or "the output"
        sys.exit(f"Error: Cannot write {target}: {error.strerror}. Make room, and try again.")
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in ("numba", "pandas", "scipy"):
            raise
        sys.exit(
            f"Error: This needs {package}, which a 32-bit Raspberry Pi and the containers do "
            "without. Install it, or use another computer."
        )
