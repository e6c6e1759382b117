"""Where each message travels, and the usernames that brokers tie to those topics.

Names are percent-encoded, so that `/`, `+` and `#` in one stay text.
"""

from typing import Literal
from urllib.parse import quote, unquote

ROOT = "banditfleet"
DEFAULT_FLEET = "default"

AGENT_USER = "agent"
OPERATOR_USER = "operator"
VIEWER_USER = "viewer"
MACHINE_USER_PREFIX = "machine."

Channel = Literal["request", "report", "inject", "injected"]
"""Agent to machine, machine to agent, operator to machine, machine to operator."""


def machine_topic(fleet: str | None, machine: str | None, channel: Channel) -> str:
    """One machine's topic. None stands for any fleet or machine, and makes it a filter."""
    return f"{ROOT}/{_level(fleet)}/{_level(machine)}/{channel}"


def fleet_topic(fleet: str | None, channel: Literal["status", "readmit", "readmitted"]) -> str:
    """Agent to anyone, operator to agent, agent to operator. None stands for any fleet."""
    return f"{ROOT}/{_level(fleet)}/{channel}"


def is_retained(topic: str) -> bool:
    """Only the status is retained. A retained message on any other topic is ignored."""
    return topic.endswith("/status")


def agent_topic(fleet: str | None) -> str:
    """Where a fleet's agent announces itself. None stands for any fleet."""
    return f"{ROOT}/{_level(fleet)}/agent"


def fleet_of(topic: str) -> str:
    return unquote(topic.split("/")[1])


def machine_of(topic: str) -> str:
    return unquote(topic.split("/")[2])


def machine_user(machine: str) -> str:
    return MACHINE_USER_PREFIX + _level(machine)


def _level(name: str | None) -> str:
    return "+" if name is None else quote(name, safe="")
