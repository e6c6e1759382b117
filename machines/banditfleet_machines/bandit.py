"""What a machine needs from the thing that pulls arms, be it emulated or a real sensor."""

from typing import NamedTuple, Protocol

from banditfleet_core.messages import Hello, Request


class Pulls(NamedTuple):
    """The body of a reply."""

    commands: list[int]
    rewards: list[float | None]
    pulled: list[int] | None = None
    memo: str | None = None


class Bandit(Protocol):
    def join(self, hello: Hello) -> None:
        """Take a new run's settings, or raise `MessageError` to say why they do not fit."""

    def play(self, request: Request) -> Pulls:
        """Pull once for each of the request's rounds, going on from the record that it carries.

        Raises `MessageError` if the record is unusable, and `RunError` if a user's class fails.
        """
