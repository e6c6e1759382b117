"""Start either broker, always with credentials."""

import errno
import resource
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address

from banditfleet_broker import mosquitto
from banditfleet_broker.access import BrokerSettings, TlsListener
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.mqtt.credentials import local_broker, shared_loopback_port, shared_secret
from banditfleet_core.protocol import MAX_MACHINES


async def serve(settings: BrokerSettings, ready: Callable[[int], None]) -> None:
    """Serve until cancelled. `ready` gets the port once the broker accepts logins."""
    _allow_many_connections()
    with _bound_listeners(settings) as (listener, tls_listener):
        address, port = listener.getsockname()[:2]
        if settings.kind == "mosquitto":
            for each in filter(None, (listener, tls_listener)):
                each.close()
            await mosquitto.serve(settings, address, port, lambda: ready(port))
        else:
            from banditfleet_broker import embedded  # amqtt is slow to import

            listeners: dict[socket.socket, ssl.SSLContext | None] = {listener: None}
            if settings.tls and tls_listener:
                listeners[tls_listener] = _tls_context(settings.tls)
            await embedded.serve(settings.secret, listeners, lambda: ready(port))


def check(settings: BrokerSettings) -> None:
    """Raise now the errors that `serve` would raise at its start, as far as they can be known."""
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


def listening_address(host: str) -> str:
    try:
        return str(ip_address("127.0.0.1" if host == "localhost" else host))
    except ValueError:
        raise InputError(
            f"cannot listen on {host!r}: give one of this computer's IP addresses, "
            "or 0.0.0.0 for all of them"
        ) from None


def bind(address: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if listener.family == socket.AF_INET6:  # or `::` would take IPv4 too, unasked
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    try:
        if local_broker(address, port):  # a broker that is still starting does not block the bind
            raise OSError(errno.EADDRINUSE, "")
        listener.bind((address, port))
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise RunError(
                f"port {port} on {address} is taken; stop the program that uses it, or pick another"
            ) from None
        raise RunError(f"cannot listen on {address}, port {port}: {error.strerror}") from None
    return listener


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_MACHINES + 200
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard)
        )
