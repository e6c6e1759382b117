"""Who may use which topic. This one table drives both brokers.

A corrupted machine that could publish as an honest one would defeat the exclusion rules, so each
user gets its own topics and no others. The same rights hold in every fleet on the broker.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote

from banditfleet_core.protocol import MAX_PAYLOAD_BYTES
from banditfleet_core.protocol.topics import (
    AGENT_USER,
    MACHINE_USER_PREFIX,
    OPERATOR_USER,
    VIEWER_USER,
    agent_topic,
    fleet_topic,
    machine_topic,
    machine_user,
)

MAX_PACKET_BYTES = 2 * MAX_PAYLOAD_BYTES
"""Above the protocol's limit, so that the agent can name a machine that sends a little too much."""

MAX_BACKLOG_BYTES = 64 * 1024 * 1024
"""What a broker keeps for one client that does not read."""


@dataclass(frozen=True)
class Access:
    """Topic filters, in which `+` stands for any one level."""

    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()

    def may_subscribe(self, topic_filter: str) -> bool:
        return "#" not in topic_filter and bool(self._readable.fullmatch(topic_filter))

    def may_publish(self, topic: str) -> bool:
        return "#" not in topic and "+" not in topic and bool(self._writable.fullmatch(topic))

    @cached_property
    def _readable(self) -> re.Pattern[str]:
        return _pattern(self.reads)

    @cached_property
    def _writable(self) -> re.Pattern[str]:
        return _pattern(self.writes)


def access(username: str) -> Access:
    agent, status = agent_topic(None), fleet_topic(None, "status")
    readmit, readmitted = fleet_topic(None, "readmit"), fleet_topic(None, "readmitted")
    if username == AGENT_USER:
        return Access(
            reads=(machine_topic(None, None, "report"), agent, status, readmit),
            writes=(machine_topic(None, None, "request"), agent, status, readmitted),
        )
    if username == OPERATOR_USER:
        return Access(
            reads=(machine_topic(None, None, "injected"), agent, status, readmitted),
            writes=(machine_topic(None, None, "inject"), readmit),
        )
    if username == VIEWER_USER:
        return Access(reads=(status,))
    machine = unquote(username.removeprefix(MACHINE_USER_PREFIX))
    if username != machine_user(machine):
        return Access()
    return Access(
        # It reads its own reports to prove that they get through: a denied publish is silent.
        reads=tuple(machine_topic(None, machine, c) for c in ("request", "inject", "report")),
        writes=tuple(machine_topic(None, machine, c) for c in ("report", "injected")),
    )


def usernames(machines: tuple[str, ...]) -> tuple[str, ...]:
    """Everyone who takes part in a fleet of these machines."""
    return (AGENT_USER, OPERATOR_USER, VIEWER_USER, *map(machine_user, machines))


def _pattern(filters: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the topics that these filters cover. Each `+` in them is a whole level."""
    each = (re.escape(topic_filter).replace(r"\+", "[^/]*") for topic_filter in filters)
    return re.compile("|".join(each) or "(?!)")
