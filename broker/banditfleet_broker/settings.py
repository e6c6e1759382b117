"""What a broker needs to know, and the limits that both brokers keep."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from banditfleet_core.limits import MAX_PAYLOAD_BYTES

MAX_PACKET_BYTES = 2 * MAX_PAYLOAD_BYTES
"""Above the protocol's limit, so that the agent can name a machine that sends a little too much."""

MAX_BACKLOG_BYTES = 64 * 1024 * 1024
"""What a broker keeps for one client that does not read."""


@dataclass(frozen=True)
class TlsListener:
    """A second port, on every interface, for devices on other computers."""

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
    """Mosquitto admits only these. The embedded broker admits any that knows its password."""
    tls: TlsListener | None = None
    """Mosquitto only."""
