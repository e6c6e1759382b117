"""What the agent writes down, and what it needs from whatever keeps it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol


class Opening(NamedTuple):
    """All that timing decides about a batch. The rest follows from the seed and the replies."""

    first: int
    last: int
    absent: tuple[int, ...] = ()  # machines that never showed up
    returned: tuple[int, ...] = ()  # machines that are selectable again


class Share(NamedTuple):
    """One machine's part of a batch. It has no commands or rewards if the machine was silent."""

    machine: int
    rounds: list[int]
    commands: list[int] | None = None
    rewards: list[float | None] | None = None
    pulled: list[int] | None = None  # ground truth, which the agent passes on unread


class Batch(NamedTuple):
    opening: Opening
    shares: list[Share]


@dataclass(frozen=True)
class Event:
    """Something worth telling, which holds from the end of `round` on."""

    round: int
    kind: str
    machine: str | None
    text: str
    detail: dict[str, Any] = field(default_factory=dict)


class Journal(Protocol):
    """What was written before a `commit` survives a crash. What came after it leaves no trace."""

    def batches(self) -> Iterator[Batch]: ...

    def memos(self) -> dict[int, str | None]: ...

    def unfinished(self) -> Opening | None:
        """The batch that was opened and not recorded, if there is one."""

    def write_opening(self, opening: Opening) -> None: ...

    def write_batch(self, batch: Batch, memos: dict[int, str | None]) -> None:
        """`memos` holds those that have changed."""

    def write_events(self, events: Sequence[Event]) -> None: ...

    def commit(self) -> None: ...
