"""Start either broker, always with credentials."""

import errno
import resource
import socket
from collections.abc import Callable
from ipaddress import ip_address

from banditfleet_broker import mosquitto
from banditfleet_broker.credentials import live_secret, shared_secret
from banditfleet_broker.settings import BrokerSettings
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.limits import MAX_MACHINES

__all__ = ["BrokerSettings", "check", "listening_address", "serve"]


async def serve(settings: BrokerSettings, ready: Callable[[int], None]) -> None:
    """Serve until cancelled. `ready` gets the port once the broker accepts logins."""
    _allow_many_connections()
    address = listening_address(settings.host)
    # Bound but not yet listening: the port is ours, and nobody connects before the secret is there.
    with _bind(address, settings.port) as listener:
        port = listener.getsockname()[1]
        with shared_secret(address, port, settings.secret):
            if settings.kind == "mosquitto":
                listener.close()
                await mosquitto.serve(settings, address, port, lambda: ready(port))
            else:
                from banditfleet_broker import embedded  # amqtt is slow to import

                await embedded.serve(settings.secret, listener, lambda: ready(port))


def check(settings: BrokerSettings) -> None:
    """Raise now what would keep `serve` from starting, as far as that can be known."""
    if settings.kind == "mosquitto":
        mosquitto.find_program()
    address = listening_address(settings.host)
    with (
        _bind(address, settings.port) as listener,
        shared_secret(address, listener.getsockname()[1], settings.secret),
    ):
        pass


def listening_address(host: str) -> str:
    try:
        return str(ip_address("127.0.0.1" if host == "localhost" else host))
    except ValueError:
        raise InputError(
            f"cannot listen on {host!r}: give one of this computer's IP addresses, "
            "or 0.0.0.0 for all of them"
        ) from None


def _bind(address: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if listener.family == socket.AF_INET6:  # or `::` would take IPv4 too, unasked
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    try:
        if live_secret(address, port):  # a broker that is still starting does not block the bind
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
