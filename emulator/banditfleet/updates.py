"""What a run tells its observer while it goes on."""

from collections.abc import Callable
from dataclasses import dataclass

from banditfleet_agent.events import Event


class Progress:
    """How far a run has come, sent a few times a second. Each task adds its own fields."""


@dataclass(frozen=True)
class Notice:
    """A warning or a hint. Unlike an event, it is no part of the run's record."""

    text: str


class Hint(Notice):
    """Why the run is slow, and how to make it quick. Even `chaos` shows these."""


Update = Progress | Event | Notice
Observer = Callable[[Update], None]


def ignore(update: Update) -> None:
    """The `Observer` of a run that nobody watches."""
