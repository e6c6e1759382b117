"""Who may use which topic. This one table drives both brokers.

A corrupted machine that could publish as an honest one would defeat the exclusion rules, so each
user gets its own topics and no others. The same rights hold in every fleet on the broker.
"""

from dataclasses import dataclass
from urllib.parse import unquote

from banditfleet_core.topics import (
    AGENT_USER,
    MACHINE_USER_PREFIX,
    OPERATOR_USER,
    agent_topic,
    machine_topic,
    machine_user,
)


@dataclass(frozen=True)
class Access:
    """Topic filters, in which `+` stands for any one level."""

    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()

    def may_subscribe(self, topic_filter: str) -> bool:
        return "#" not in topic_filter and _covered(topic_filter, self.reads)

    def may_publish(self, topic: str) -> bool:
        return "#" not in topic and "+" not in topic and _covered(topic, self.writes)


def access(username: str) -> Access:
    if username == AGENT_USER:
        return Access(
            reads=(machine_topic(None, None, "report"), agent_topic(None)),
            writes=(machine_topic(None, None, "request"), agent_topic(None)),
        )
    if username == OPERATOR_USER:
        return Access(
            reads=(machine_topic(None, None, "injected"), agent_topic(None)),
            writes=(machine_topic(None, None, "inject"),),
        )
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
    return (AGENT_USER, OPERATOR_USER, *map(machine_user, machines))


def _covered(topic: str, filters: tuple[str, ...]) -> bool:
    levels = topic.split("/")
    return any(
        len(allowed) == len(levels)
        and all(a in ("+", level) for a, level in zip(allowed, levels, strict=True))
        for allowed in (topic_filter.split("/") for topic_filter in filters)
    )
