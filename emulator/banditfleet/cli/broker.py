"""`banditfleet broker`, and the two commands that hand out its credentials."""

from pathlib import Path
from typing import Annotated

import typer

from banditfleet.cli.options import Scenario, load_plan
from banditfleet_core.errors import InputError


def broker(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 1883,
    host: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 lets other computers in.")
    ] = "127.0.0.1",
) -> None:
    """Run the embedded broker alone, until Ctrl-C. Every client needs a password.

    Commands on this computer and account find theirs by themselves.

    Example: banditfleet broker --port 1883
    """
    import asyncio
    import signal
    from contextlib import suppress
    from ipaddress import ip_address

    from banditfleet.endpoints import account_secret
    from banditfleet_broker.credentials import secret_file
    from banditfleet_broker.serving import BrokerSettings, listening_address, serve
    from banditfleet_core.endpoint import Endpoint

    address = listening_address(host)
    secret, _ = account_secret()

    def ready(port: int) -> None:
        typer.echo(f"Listening on {Endpoint(address, port, lambda: None).url}")
        typer.echo(f"Credentials for this account: {secret_file(address, port)}")
        typer.echo("For a device's password: banditfleet password ID")
        if not ip_address(address).is_loopback:
            typer.echo("This port has no TLS, so use it only on a network that you trust.")

    async def serve_until_stopped() -> None:
        serving = asyncio.create_task(
            serve(BrokerSettings(host=address, port=port, secret=secret), ready)
        )
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
        await serving

    with suppress(asyncio.CancelledError):
        asyncio.run(serve_until_stopped())


def password(
    id: Annotated[str, typer.Argument(help="The machine's id, as in the scenario.")],
    url: Annotated[
        str | None,
        typer.Option("--broker", metavar="URL", help="A broker that `run` has started here."),
    ] = None,
) -> None:
    """Print one machine's password.

    Its username goes to standard error. The password holds for `banditfleet broker`, for a `run`
    with devices, and for the files of `banditfleet credentials`.

    Example: banditfleet password greenhouse-1
    """
    from banditfleet.devices.naming import checked_name
    from banditfleet.endpoints import account_secret, local_secret
    from banditfleet_broker import credentials
    from banditfleet_core.topics import machine_user

    username = machine_user(checked_name("ID", id))
    secret = local_secret(url) if url else account_secret()[0]
    typer.echo(f"The password of the user {username}:", err=True)
    typer.echo(credentials.password(secret, username))


def credentials(
    scenario: Scenario,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Write the files here.")],
) -> None:
    """Write the files that your own Mosquitto needs.

    They hold the passwords, the access list and the settings for one scenario.

    Example: banditfleet credentials fleet.toml --out mosquitto
    """
    import shlex

    from banditfleet.endpoints import account_secret
    from banditfleet_broker.mosquitto import write_files

    plan = load_plan(scenario, None, None)
    secret, secret_path = account_secret()
    try:
        out.mkdir(parents=True, exist_ok=True)
        config = write_files(out.resolve(), secret, plan.machine_ids)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from None
    passwords = shlex.quote(str(config.with_suffix(".passwords")))
    secret_file = shlex.quote(str(secret_path))
    typer.echo(
        f"Wrote {config}, and the password and ACL files that it names.\n"
        f"Add to mosquitto.conf:        include_dir {config.parent}\n"
        f"Let Mosquitto's user read:    sudo chown mosquitto {passwords}\n"
        f"Log in from this account:     export BANDITFLEET_SECRET_FILE={secret_file}\n"
        "Get a device's password:      banditfleet password ID"
    )
