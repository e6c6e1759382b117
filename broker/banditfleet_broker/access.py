"""Who may use which topic. This one table drives both brokers.

A corrupted machine that could publish as an honest one would defeat the exclusion rules, so each
user gets its own topics and no others. The same rights hold in every fleet on the broker.

A scenario with telemetry or clients adds *grants*: by username, rights outside the protocol.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote

from banditfleet_core.mqtt.filters import as_pattern, has_wildcard
from banditfleet_core.protocol import MAX_PAYLOAD_BYTES
from banditfleet_core.protocol.topics import (
    AGENT_USER,
    MACHINE_USER_PREFIX,
    OPERATOR_USER,
    VIEWER_USER,
    agent_topic,
    fleet_topic,
    is_ours,
    machine_topic,
    machine_user,
)

MAX_PACKET_BYTES = 2 * MAX_PAYLOAD_BYTES
"""Above the protocol's limit, so that the agent can name a machine that sends a little too much."""

MAX_BACKLOG_BYTES = 64 * 1024 * 1024
"""What a broker keeps for one client that does not read."""


@dataclass(frozen=True)
class Access:
    """The topic filters that a user may read and write."""

    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()

    def may_subscribe(self, topic_filter: str) -> bool:
        """Outside the protocol a filter may be wider than the rights, as Mosquitto lets it be."""
        if not is_ours(topic_filter):
            is_shared = topic_filter.startswith("$share/")  # the embedded broker has no such groups
            return not (is_shared or all(map(is_ours, self.reads)))
        return "#" not in topic_filter and self.may_read(topic_filter)

    def may_read(self, topic: str) -> bool:
        return bool(self._readable.fullmatch(topic))

    def may_publish(self, topic: str) -> bool:
        return not has_wildcard(topic) and bool(self._writable.fullmatch(topic))

    @cached_property
    def _readable(self) -> re.Pattern[str]:
        return _pattern(self.reads)

    @cached_property
    def _writable(self) -> re.Pattern[str]:
        return _pattern(self.writes)


def access(username: str, grants: Mapping[str, Access] = {}) -> Access:
    own, granted = _protocol_access(username), grants.get(username, Access())
    return Access(own.reads + granted.reads, own.writes + granted.writes)


def _protocol_access(username: str) -> Access:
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
        return Access(reads=(status, agent))  # announcements tell `status` the fleet's name
    machine = unquote(username.removeprefix(MACHINE_USER_PREFIX))
    if username != machine_user(machine):
        return Access()
    return Access(
        # It reads its own reports to prove that they get through: a denied publish is silent.
        reads=tuple(machine_topic(None, machine, c) for c in ("request", "inject", "report")),
        writes=tuple(machine_topic(None, machine, c) for c in ("report", "injected")),
    )


def usernames(machines: tuple[str, ...], grants: Mapping[str, Access] = {}) -> tuple[str, ...]:
    """Everyone who takes part in a fleet of these machines."""
    users = AGENT_USER, OPERATOR_USER, VIEWER_USER, *map(machine_user, machines), *grants
    return tuple(dict.fromkeys(users))


def _pattern(filters: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(as_pattern, filters)) or "(?!)")
