"""Start either broker, always with credentials."""

import resource
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from banditfleet_broker import mosquitto
from banditfleet_broker.listeners import (
    BrokerSettings,
    TlsListener,
    bind,
    hand_over,
    listening_address,
)
from banditfleet_broker.passwords import Passwords
from banditfleet_core.errors import RunError
from banditfleet_core.mqtt.credentials import current, shared_loopback_port, shared_secret
from banditfleet_core.protocol import MAX_MACHINES


async def serve(settings: BrokerSettings, ready: Callable[[int], None]) -> None:
    """Serve until cancelled. `ready` gets the port once the broker accepts logins."""
    _allow_many_connections()
    settings = replace(settings, secret=current(settings.secret))
    with _bound_listeners(settings) as (listener, tls_listener):
        address, port = listener.getsockname()[:2]
        if settings.kind == "mosquitto":
            for each in filter(None, (listener, tls_listener)):
                hand_over(each)
            await mosquitto.serve(settings, address, port, lambda: ready(port))
        else:
            from banditfleet_broker import embedded  # amqtt is slow to import

            listeners: dict[socket.socket, ssl.SSLContext | None] = {listener: None}
            if settings.tls and tls_listener:
                listeners[tls_listener] = _tls_context(settings.tls)
            passwords = Passwords(settings.secret, settings.machines)
            await embedded.serve(passwords, settings.grants, listeners, lambda: ready(port))


def check(settings: BrokerSettings) -> None:
    """Raise now the errors that `serve` would raise at its start, as far as they can be known."""
    current(settings.secret)
    if settings.kind == "mosquitto":
        mosquitto.find_program()
    if settings.tls:
        _tls_context(settings.tls)
    with _bound_listeners(settings):
        pass


@contextmanager
def _bound_listeners(
    settings: BrokerSettings,
) -> Iterator[tuple[socket.socket, socket.socket | None]]:
    """Bind the plain port and any TLS port, and share the secret with this account's commands.

    The sockets do not listen yet, so nobody can connect before the secret is there to be read.
    """
    address = listening_address(settings.host)
    with ExitStack() as stack:
        tls = settings.tls
        tls_listener = stack.enter_context(bind(tls.host, tls.port)) if tls else None
        listener = stack.enter_context(bind(address, settings.port))
        port = listener.getsockname()[1]
        stack.enter_context(shared_secret(address, port, settings.secret))
        if tls:
            stack.enter_context(shared_loopback_port(tls.host, tls.port, port))
        yield listener, tls_listener


def _tls_context(tls: TlsListener) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(tls.cert_file, tls.key_file)
    except OSError:
        raise RunError(
            f"{tls.key_file} is not the key of {tls.cert_file}. Delete both, and they are made "
            "again; devices need no change."
        ) from None
    return context


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_MACHINES + 200
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard)
        )
