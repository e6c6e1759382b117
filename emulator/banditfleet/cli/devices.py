"""The commands for devices: `broker`, `enroll`, `password`, `credentials` and `check-device`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from banditfleet.cli.options import Json, NoTls, Scenario, load_plan
from banditfleet_core.errors import InputError, escaped
from banditfleet_core.protocol import MAX_ARMS
from banditfleet_core.protocol.topics import AGENT_USER, DEFAULT_FLEET, client_user, machine_user

if TYPE_CHECKING:
    from banditfleet.scenario.plans import Program

_LONGEST_READ_S = 3600
_SECOND_PORT = 1884  # the system's own Mosquitto has 1883


def broker(
    scenario: Annotated[
        Path | None, typer.Argument(help="Also allow this scenario's telemetry and clients.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Default: 1883, or 8883 with TLS. 0 takes a free one."),
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 lets other computers in, by TLS.")
    ] = "127.0.0.1",
    no_tls: NoTls = False,
) -> None:
    """Run the embedded broker alone, until Ctrl-C. Every client needs a password.

    Commands that you run on this computer, under this account, find their passwords by themselves.

    Example: banditfleet broker --host 0.0.0.0
    """
    import asyncio
    import shlex
    import signal
    from contextlib import suppress
    from dataclasses import replace

    from banditfleet_broker.listeners import BrokerSettings, device_url, listening_address, secured
    from banditfleet_broker.serving import serve
    from banditfleet_core.mqtt.credentials import secret_file
    from banditfleet_core.mqtt.endpoint import DEFAULT_PORTS, account_secret, is_loopback

    address, plain_port = listening_address(host), DEFAULT_PORTS["mqtt"]
    settings = BrokerSettings(host=address, port=port or 0, secret=account_secret()[0])
    if scenario:
        from banditfleet.runtime.clients import grants

        settings = replace(settings, grants=grants(load_plan(scenario, None, None)))
    if no_tls or is_loopback(address):
        settings = replace(settings, port=plain_port if port is None else port)
    elif port is None:
        settings = secured(replace(settings, port=DEFAULT_PORTS["mqtts"]), plain_port)
    else:
        settings = secured(settings)

    def ready(port: int) -> None:
        url = device_url(replace(settings, port=port))
        typer.echo(f"Listening on {url}")
        typer.echo(f"Credentials for this account: {secret_file(settings.host, port)}")
        if is_loopback(address):
            typer.echo("For a device's password: banditfleet password ID")
        else:
            typer.echo(f"For a new device: banditfleet enroll ID --broker {shlex.quote(url)}")

    async def serve_until_stopped() -> None:
        serving = asyncio.create_task(serve(settings, ready))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
        await serving

    with suppress(asyncio.CancelledError):
        asyncio.run(serve_until_stopped())


def enroll(
    id: Annotated[str, typer.Argument(help="The device's id, as in the scenario.")],
    url: Annotated[
        str | None,
        typer.Option(
            "--broker",
            metavar="URL",
            help="How the device reaches this computer. Default: mqtts://ITS-ADDRESS:8883.",
        ),
    ] = None,
    fleet: Annotated[str, typer.Option(metavar="NAME", help="The device's fleet.")] = DEFAULT_FLEET,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: ID.json.")] = None,
    renew: Annotated[
        bool, typer.Option("--renew", help="Give it a new password, and lock out the old one.")
    ] = False,
) -> None:
    """Write a device's password, certificate and address.

    It works with `banditfleet broker`, with a `run` that has devices, and with the Mosquitto of
    `banditfleet credentials`. For one started with --no-tls, give a URL with mqtt://.

    Example: banditfleet enroll porch --broker mqtts://gateway.local:8883
    """
    from banditfleet.runtime.brokers import device_file, write_device_file
    from banditfleet_broker.certificates import CA_FILE
    from banditfleet_broker.listeners import certify, reachable_host, tls_folder
    from banditfleet_core.mqtt.credentials import revocations_of
    from banditfleet_core.mqtt.endpoint import account_secret, account_secret_file, device_file_name

    if renew and not account_secret_file().exists():
        raise InputError(
            f"There is no password to renew, since there is no {account_secret_file()}. Run this "
            "on the broker's computer and under its account, or set BANDITFLEET_SECRET_FILE."
        )
    url = url or f"mqtts://{reachable_host('0.0.0.0')}"
    secret, secret_path = account_secret()
    device = device_file(id, fleet, url, secret)
    ca_file, reissued = tls_folder() / CA_FILE, False
    if not device.no_tls:
        reissued = ca_file.exists() & certify(device.host)  # `and` could skip the call
        device = device.model_copy(update={"ca": ca_file.read_text()})
    out = out or Path(device_file_name(device.id))
    write_device_file(device, out, secret, renew=renew)
    typer.echo(f"Wrote {out}, for {device.url}. It holds a password. Move it to the device.")
    if renew:
        typer.echo(
            f"An embedded broker with the secret in {secret_path} now refuses every earlier "
            f"password of {device.id}. To be sure of the id, see that `banditfleet status` loses "
            "that device until it has the new file.\n"
            "For your own Mosquitto, repeat `banditfleet credentials` and reload it. "
            "Restart a run that has --broker mosquitto or --compose."
        )
    elif machine_user(device.id) in revocations_of(secret).removed:
        typer.echo(
            f"{device.id} was removed from a run, and is locked out until a run has it again. "
            "If its old file may be in other hands, add --renew."
        )
    if reissued:
        typer.echo(f"The certificate now has {device.host}. If the broker is running, restart it.")


def password(
    id: Annotated[str | None, typer.Argument(help="The machine's id, as in the scenario.")] = None,
    user: Annotated[
        Literal["viewer", "operator"] | None,
        typer.Option(
            help="In place of ID: a viewer reads the status and telemetry, an operator readmits."
        ),
    ] = None,
    client: Annotated[
        str | None, typer.Option(metavar="ID", help="In place of a machine's ID: a client's.")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option("--broker", metavar="URL", help="A broker that `run` has started here."),
    ] = None,
) -> None:
    """Print the password of one machine, or of a user.

    Its username goes to standard error. The password works with `banditfleet broker`, with a `run`
    that has devices, and with the files of `banditfleet credentials`.

    Example: banditfleet password greenhouse-1
    """
    from banditfleet_core.mqtt import credentials
    from banditfleet_core.mqtt.endpoint import account_secret, local_secret
    from banditfleet_core.names import checked_name

    if [id, user, client].count(None) != 2:
        raise InputError("Give either a machine's ID, --user or --client.")
    if client is None:
        username = user or machine_user(checked_name("ID", id))
    else:
        username = client_user(checked_name("--client", client))
    secret = local_secret(url) if url else account_secret()[0]
    typer.echo(f"The password of the user {username}:", err=True)
    typer.echo(credentials.password(secret, username))


def credentials(
    scenario: Scenario,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Write the files here.")],
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="[ADDRESS:]PORT",
            help="Default: 1884 on loopback. Beyond loopback it speaks TLS, and keeps 1884 too.",
        ),
    ] = None,
    no_tls: NoTls = False,
) -> None:
    """Write the files for a Mosquitto that you start yourself.

    They hold the passwords, the access list and the settings for one scenario. It has ports of its
    own, so a Mosquitto that serves other devices is left as it is.

    Example: banditfleet credentials fleet.toml --out mosquitto
    """
    import shlex

    from banditfleet.runtime.brokers import local_url
    from banditfleet.runtime.clients import grants
    from banditfleet_broker.listeners import BrokerSettings, device_url, parse_listen, secured
    from banditfleet_broker.mosquitto import write_config
    from banditfleet_core.mqtt.endpoint import account_secret

    plan = load_plan(scenario, None, None)
    secret, secret_path = account_secret()
    host, port = parse_listen(listen or str(_SECOND_PORT))
    if not port:
        raise InputError(f'--listen "{listen}": give a port from 1 to 65535.')
    settings = BrokerSettings(
        host=host, port=port, secret=secret, machines=plan.machine_ids, grants=grants(plan)
    )
    if not no_tls:
        settings = secured(settings, _SECOND_PORT + (port == _SECOND_PORT))
    try:
        out.mkdir(parents=True, exist_ok=True)
        config = write_config(out.resolve(), settings)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from None
    secret_file, url = shlex.quote(str(secret_path)), shlex.quote(device_url(settings))
    typer.echo(
        f"Wrote {config}, and the files that it names.\n"
        f"Start it, beside any other:  mosquitto -c {shlex.quote(str(config))}\n"
        f"Log in from this account:    export BANDITFLEET_SECRET_FILE={secret_file}\n"
        f"Give commands here:          --broker {shlex.quote(local_url(settings))}\n"
        f"Enroll a device:             banditfleet enroll ID --broker {url}"
    )


def check_device(
    id: Annotated[str, typer.Argument(help="The device's id.")],
    broker: Annotated[
        str | None, typer.Option(metavar="URL", help="The broker that the running device is on.")
    ] = None,
    command: Annotated[
        str | None,
        typer.Option(
            metavar="'PROGRAM ARGS'",
            help="Start the device, on a broker of its own, and also test how it recovers.",
        ),
    ] = None,
    arms: Annotated[
        int, typer.Option(min=2, max=MAX_ARMS, metavar="K", help="How many arms to read.")
    ] = 2,
    fleet: Annotated[str, typer.Option(metavar="NAME", help="The device's fleet.")] = DEFAULT_FLEET,
    read_s: Annotated[
        float, typer.Option(metavar="SECONDS", help="The scenario's read_s, for a slow sensor.")
    ] = 1.0,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, metavar="J", help="With --command, run at most J copies at once."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Test a real device before it joins a fleet. Give --broker or --command.

    Example: banditfleet check-device porch --command 'python porch.py' --arms 3
    """
    import signal

    from banditfleet.runtime import PRELOADED
    from banditfleet.runtime.children.processes import Processes

    processes = Processes(PRELOADED)
    if command is not None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` acts like Ctrl-C
        processes.fork_server_now()

    import asyncio
    import tempfile

    from banditfleet import conformance
    from banditfleet_agent.settings import Timing
    from banditfleet_core.mqtt.endpoint import endpoint
    from banditfleet_core.names import checked_name

    def show(check: conformance.Check) -> None:
        if not as_json:
            typer.echo(escaped(str(check)))

    def hint(text: str) -> None:
        typer.echo(text, err=True)

    id, fleet = checked_name("ID", id), checked_name("--fleet", fleet)
    if not 0 <= read_s <= _LONGEST_READ_S:
        raise InputError(f"--read-s is {read_s:g}. Give seconds, from 0 to {_LONGEST_READ_S}.")
    timing = Timing(read_s=read_s)
    if broker is not None and command is None:
        as_agent = endpoint(broker, AGENT_USER)
        result = asyncio.run(conformance.check_device(as_agent, fleet, id, arms, timing, show))
    elif command is not None and broker is None:
        program = _parse_command(command)
        with tempfile.TemporaryDirectory() as logs:
            setup = conformance.Setup(program, fleet, id, arms, timing, Path(logs), processes)
            result = asyncio.run(conformance.check_program(setup, jobs, show, hint))
    else:
        raise InputError(
            "Give either --broker, for a device that is running, or --command, to start one on a "
            "broker of its own."
        )
    if as_json:
        typer.echo(json.dumps(result.model_dump(mode="json"), indent=2))
    if not result.passed:
        if failed := next((check for check in result.checks if check.log), None):
            heading = f"\nAt `{failed.name}`, the program's log ends with:"
            typer.echo(escaped("\n".join([heading, *failed.log])), err=True)
        raise typer.Exit(1)


def _parse_command(command: str) -> "Program":
    """Split the command as a shell would. No shell runs it."""
    import shlex

    from banditfleet.runtime.programs import check_command
    from banditfleet.scenario.plans import Program

    try:
        program = Program(tuple(shlex.split(command) or [""]), Path.cwd())
    except ValueError as error:
        raise InputError(f"--command: {error}. Write it as in a shell.") from None
    check_command("--command", program)
    return program
