"""Where a broker is, and how to prove to it who one is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Login:
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class Tls:
    """Certificates are always verified: against `ca_file`, or else the system's authorities."""

    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None


@dataclass(frozen=True)
class Endpoint:
    """One user's way to one broker.

    `find_login` is called before each attempt to connect, because a broker that starts after its
    clients writes their credentials only then. It returns None for an anonymous login.
    """

    host: str
    port: int
    find_login: Callable[[], Login | None]
    tls: Tls | None = None

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'mqtts' if self.tls else 'mqtt'}://{host}:{self.port}"
