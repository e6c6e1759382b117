"""Where the scheduler and its workers are, as seen from this computer."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

from banditfleet_core.mqtt.endpoint import is_loopback


def own_address_towards(host: str) -> str | None:
    """The address from which this computer would reach that host. None if it cannot."""
    with suppress(OSError, UnicodeError):
        family, kind, *_, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # for UDP that only looks up the route, and sends nothing
            return str(probe.getsockname()[0])
    return None


def is_this_computer(host: str) -> bool:
    with suppress(OSError, UnicodeError):
        addresses = {str(each[4][0]) for each in socket.getaddrinfo(host, None)}
        return all(is_loopback(each) or own_address_towards(each) == each for each in addresses)
    return False


def host_of(address: str) -> str:
    return urlsplit(address if "://" in address else f"//{address}").hostname or ""
