"""What the agent writes down, and what it needs from whatever keeps it."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from banditfleet_agent.events import Event


class BatchHeader(NamedTuple):
    """All that timing decides about a batch. The rest follows from the seed and the replies."""

    first: int
    last: int
    absent: tuple[int, ...] = ()  # machines that never showed up
    returned: tuple[int, ...] = ()  # machines that are selectable again
    readmitted: tuple[int, ...] = ()  # machines whose verdicts were lifted on request
    asleep: tuple[int, ...] = ()  # devices that are left out of this batch, since they sleep
    busy: tuple[int, ...] = ()  # or since their reply to an earlier one is still awaited
    woken: tuple[int, ...] = ()  # devices that get its first round without a draw, and no other


class MachineBatch(NamedTuple):
    """One machine's part of a batch. It has no commands or rewards if the machine was silent."""

    machine: int
    rounds: list[int]
    commands: list[int] | None = None
    rewards: list[float | None] | None = None
    pulled: list[int] | None = None  # ground truth, which the agent passes on unread


class Batch(NamedTuple):
    header: BatchHeader
    entries: list[MachineBatch]
    excused: tuple[int, ...] = ()  # silent but not lost: still within a deadline, or gone to sleep
    late: tuple[MachineBatch, ...] = ()  # what came of excused entries of earlier batches


def settled(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches in order, with each late entry moved to the batch that asked for it."""
    held = deque[Batch]()
    awaited: dict[int, tuple[Batch, int]] = {}  # by machine: the place of its entry
    for batch in batches:
        for entry in batch.late:
            if entry.machine in awaited:
                asking, place = awaited.pop(entry.machine)
                asking.entries[place] = entry
        awaited = {m: place for m, place in awaited.items() if m in batch.header.busy}
        held.append(copy := Batch(batch.header, list(batch.entries)))
        for place, entry in enumerate(batch.entries if batch.excused else ()):
            if entry.machine in batch.excused:
                awaited[entry.machine] = copy, place
        while held and not any(asking is held[0] for asking, _ in awaited.values()):
            yield held.popleft()
    yield from held


class Journal(Protocol):
    """What was written before a `commit` survives a crash. What came after it leaves no trace."""

    def memos(self) -> dict[int, str | None]: ...

    def unfinished(self) -> BatchHeader | None:
        """The batch that was opened and not recorded, if there is one."""

    def write_header(self, header: BatchHeader) -> None: ...

    def write_batch(self, batch: Batch, memos: dict[int, str | None]) -> None:
        """`memos` holds those that have changed."""

    def write_events(self, events: Sequence[Event]) -> None: ...

    def commit(self) -> None: ...
