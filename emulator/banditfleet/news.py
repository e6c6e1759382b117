"""What a run tells whoever watches it."""

from collections.abc import Callable
from dataclasses import dataclass

from banditfleet_agent.journal import Event
from banditfleet_agent.roster import Status
from banditfleet_agent.rules import Standings


@dataclass(frozen=True)
class Progress:
    """Sent a few times a second. The lists follow the scenario's order of machines."""

    round: int
    rounds: int
    statuses: list[Status]
    pulls: list[int]
    standings: Standings | None


@dataclass(frozen=True)
class CovertProgress:
    """A covert run's `Progress`. The run ends once the evidence passes the threshold."""

    steps: int
    pulls: int
    counts: list[int]
    evidence: float
    threshold: float
    spent: float


@dataclass(frozen=True)
class Notice:
    """A warning or a hint. Unlike an event, it is no part of the run's record."""

    text: str


News = Progress | CovertProgress | Event | Notice
Watch = Callable[[News], None]


def ignore(news: News) -> None:
    """The `Watch` of a run that nobody watches."""
