"""A broker's settings: where it listens, and the names and certificate by which devices reach it.

A listener that other computers can reach speaks TLS. Beside it is a plain one on loopback, for this
account's own processes.
"""

import errno
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from ipaddress import ip_address
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import psutil

from banditfleet_broker.access import Access
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.mqtt.credentials import local_broker, state_folder
from banditfleet_core.mqtt.endpoint import host_and_port


@dataclass(frozen=True)
class TlsListener:
    """A second port, for devices on other computers."""

    host: str
    port: int
    cert_file: Path
    key_file: Path


@dataclass(frozen=True, kw_only=True)
class BrokerSettings:
    kind: Literal["embedded", "mosquitto"] = "embedded"
    host: str = "127.0.0.1"
    port: int = 0
    """0 takes a free one."""
    secret: str = field(repr=False)
    machines: tuple[str, ...] = ()
    """Mosquitto admits only these. The embedded broker also admits any other not locked out."""
    grants: Mapping[str, Access] = field(default_factory=dict)
    tls: TlsListener | None = None


def listening_address(host: str) -> str:
    try:
        return str(ip_address("127.0.0.1" if host == "localhost" else host))
    except ValueError:
        raise InputError(
            f"cannot listen on {host!r}: give one of this computer's IP addresses, "
            "or 0.0.0.0 for all of them"
        ) from None


def hand_over(reserved: socket.socket) -> None:
    """Let a broker bind this socket's port.

    Linux allows that while the socket stays bound, so that no other program can take the port
    meanwhile. Other systems do not.
    """
    if sys.platform != "linux":
        reserved.close()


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


def parse_listen(listen: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//:{listen}" if listen.isdigit() else f"//{listen}")
        if parts.port is not None:
            return listening_address(parts.hostname or "127.0.0.1"), parts.port
    except ValueError:
        pass
    raise InputError(f'--listen "{listen}": write PORT or ADDRESS:PORT, such as 0.0.0.0:8883.')


def secured(settings: BrokerSettings, loopback_port: int = 0) -> BrokerSettings:
    """If other computers can reach the port, give it TLS and add a plain port on loopback."""
    if ip_address(settings.host).is_loopback:
        return settings
    port = settings.port
    if not port:
        with bind(settings.host, 0) as free:
            port = free.getsockname()[1]
    certify()
    return replace(
        settings, host="127.0.0.1", port=loopback_port, tls=tls_listener(settings.host, port)
    )


def tls_listener(host: str, port: int, folder: Path | None = None) -> TlsListener:
    from banditfleet_broker.certificates import CERT_FILE, KEY_FILE

    folder = folder or tls_folder()
    return TlsListener(host, port, folder / CERT_FILE, folder / KEY_FILE)


def tls_folder() -> Path:
    return state_folder() / "tls"


def certify(host: str | None = None) -> bool:
    """Bring this account's certificate up to date. True if that changed it.

    It has this computer's names and addresses, and each `host` that was ever given here.
    """
    from banditfleet_broker.certificates import issue  # a run on loopback never loads the library

    path = tls_folder() / "hosts"
    name = socket.gethostname().lower()
    try:
        given = set(path.read_text(encoding="utf-8").split()) if path.exists() else set()
        given |= {host} if host else set()
        own = {"localhost", name, f"{name.partition('.')[0]}.local", *_addresses()}
        changed = issue(own | given, tls_folder())
        if host:
            path.write_text("".join(f"{each}\n" for each in sorted(given)), encoding="utf-8")
    except OSError as error:
        raise RunError(f"Cannot keep the broker's names in {path}: {error.strerror}.") from None
    return changed


def device_url(settings: BrokerSettings) -> str:
    """The broker's URL, as a device must write it."""
    listener = settings.tls or settings
    scheme = "mqtts" if settings.tls else "mqtt"
    return f"{scheme}://{host_and_port(reachable_host(listener.host), listener.port)}"


def reachable_host(listening_on: str) -> str:
    """The address that a device should use. For 0.0.0.0 or ::, this computer's first outward one.

    It is not a name, which a microcontroller often cannot look up.
    """
    listener = ip_address(listening_on)
    if not listener.is_unspecified:
        return listening_on
    own = [each for each in map(ip_address, _addresses()) if each.version == listener.version]
    outward = (str(each) for each in own if not (each.is_loopback or each.is_link_local))
    return next(outward, socket.gethostname())


def _addresses() -> list[str]:
    """This computer's addresses, in an order that puts those of containers and tunnels last."""
    interfaces = psutil.net_if_addrs()
    return [
        entry.address
        for _, name in sorted(socket.if_nameindex())
        for entry in interfaces.get(name, ())
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
    ]
