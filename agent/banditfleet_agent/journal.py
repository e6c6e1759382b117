"""The batches that the agent records, and the interface of the storage that keeps them."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from banditfleet_agent.events import Event


class BatchHeader(NamedTuple):
    """A batch's first and last rounds, and everything else about it that depends on timing.

    The rest follows from the seed and the replies, so a recorded run can be replayed with no clock.
    """

    first: int
    last: int
    absent: tuple[int, ...] = ()  # machines that did not show up, or did not wake, in time
    returned: tuple[int, ...] = ()  # unreachable machines that can be selected again
    readmitted: tuple[int, ...] = ()  # machines whose verdicts were lifted on request
    asleep: tuple[int, ...] = ()  # devices that are left out because they are asleep
    busy: tuple[int, ...] = ()  # machines that are left out because they still owe a reply
    woken: tuple[int, ...] = ()  # devices that just woke: each gets the first round and no other


class MachineBatch(NamedTuple):
    """One machine's part of a batch. It has no commands or rewards if the machine was silent."""

    machine: int
    rounds: list[int]
    commands: list[int] | None = None
    rewards: list[float | None] | None = None  # a reward is None if the read failed
    pulled: list[int] | None = None  # the arms really pulled; recorded, but used in no decision


class Batch(NamedTuple):
    """A finished batch.

    A silent machine normally becomes unreachable. It is `excused` if it went to sleep instead of
    replying, or if a paced batch ended before its deadline. In the second case its reply, or its
    silence at the deadline, is recorded among the `late` entries of a later batch.
    """

    header: BatchHeader
    entries: list[MachineBatch]
    excused: tuple[int, ...] = ()
    late: tuple[MachineBatch, ...] = ()


def place_late_entries(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches in order, with each late entry moved to the batch that asked for it."""
    held_back = deque[Batch]()  # from the oldest batch that may still get a late entry
    awaited: dict[int, tuple[Batch, int]] = {}  # by machine: its silent entry's batch and index
    for batch in batches:
        for entry in batch.late:
            if entry.machine in awaited:
                earlier, index = awaited.pop(entry.machine)
                earlier.entries[index] = entry
        awaited = {m: where for m, where in awaited.items() if m in batch.header.busy}
        copy = Batch(batch.header, list(batch.entries))
        held_back.append(copy)
        if batch.excused:
            for index, entry in enumerate(batch.entries):
                if entry.machine in batch.excused:
                    awaited[entry.machine] = copy, index
        while held_back and not any(earlier is held_back[0] for earlier, _ in awaited.values()):
            yield held_back.popleft()
    yield from held_back


class Journal(Protocol):
    """Stores a fleet's run. A crash keeps all writes up to the last `commit`, and none after it."""

    def memos(self) -> dict[int, str | None]:
        """Each machine's latest memo: the state that it sent, to get back with its next request."""

    def unfinished(self) -> BatchHeader | None:
        """The last header, if it was written and its batch was not."""

    def write_header(self, header: BatchHeader) -> None: ...

    def write_batch(self, batch: Batch, memos: dict[int, str | None]) -> None:
        """`memos` holds only the memos that changed in this batch."""

    def write_events(self, events: Sequence[Event]) -> None: ...

    def commit(self) -> None: ...
