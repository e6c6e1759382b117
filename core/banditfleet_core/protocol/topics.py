"""Where each message travels, and the usernames that brokers tie to those topics.

Names are percent-encoded, so that `/`, `+` and `#` in one stay text.
"""

from typing import Literal, get_args
from urllib.parse import quote, unquote

ROOT = "banditfleet"
DEFAULT_FLEET = "default"

AGENT_USER = "agent"
OPERATOR_USER = "operator"
VIEWER_USER = "viewer"
MACHINE_USER_PREFIX = "machine."
CLIENT_USER_PREFIX = "client."

Channel = Literal["request", "report", "inject", "injected"]
"""Agent to machine, machine to agent, operator to machine, machine to operator."""

FleetChannel = Literal["status", "readmit", "readmitted"]
"""Agent to anyone, operator to agent, agent to operator."""

PROTOCOL_FILTERS = (
    *(f"{ROOT}/+/+/{channel}" for channel in get_args(Channel)),
    *(f"{ROOT}/+/{channel}" for channel in (*get_args(FleetChannel), "agent")),
)
"""Together they match every topic of the protocol."""


def machine_topic(fleet: str | None, machine: str | None, channel: Channel) -> str:
    """One machine's topic. None stands for any fleet or machine, and makes it a filter."""
    return f"{ROOT}/{_level(fleet)}/{_level(machine)}/{channel}"


def fleet_topic(fleet: str | None, channel: FleetChannel) -> str:
    """None stands for any fleet."""
    return f"{ROOT}/{_level(fleet)}/{channel}"


def is_retained(topic: str) -> bool:
    """Only the status is retained. A retained message on any other topic is ignored."""
    return topic.endswith("/status") and is_ours(topic)


def is_ours(topic: str) -> bool:
    """Whether a topic or a filter is under our own root. Telemetry and clients use the others."""
    return topic.startswith(f"{ROOT}/")


def agent_topic(fleet: str | None) -> str:
    """Where a fleet's agent announces itself. None stands for any fleet."""
    return f"{ROOT}/{_level(fleet)}/agent"


def fleet_of(topic: str) -> str:
    return unquote(topic.split("/")[1])


def machine_of(topic: str) -> str:
    return unquote(topic.split("/")[2])


def machine_user(machine: str) -> str:
    return MACHINE_USER_PREFIX + _level(machine)


def client_user(client: str) -> str:
    return CLIENT_USER_PREFIX + _level(client)


def _level(name: str | None) -> str:
    return "+" if name is None else quote(name, safe="")
