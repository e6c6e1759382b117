"""A fleet's record as a table with one row for each selection, read a piece at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from banditfleet.record.folder import Record
from banditfleet.record.journal import SqliteJournal
from banditfleet_agent.journal import Share
from banditfleet_core.arrays import Floats, Ints

UNKNOWN = -2  # -1 is the protocol's NO_ARM

_ROWS_IN_A_PIECE = 50_000


class Pulls(NamedTuple):
    """Columns of equal length, sorted by round and then by machine."""

    round: Ints
    machine: Ints  # its place in `plan.machine_ids`
    arm: Ints  # the command, as its place in `plan.agent.arms`; UNKNOWN if the machine was silent
    reward: Floats  # NaN for a missed pull
    pulled: Ints  # the arm really pulled; NO_ARM for a stuck reward; UNKNOWN if missed or untold


def read_pulls(record: Record) -> Iterator[Pulls]:
    """The whole table in order. A piece holds whole rounds, and its size is bounded."""
    shares: list[Share] = []
    rows = 0
    for batch in SqliteJournal(record.database, record.plan.machine_ids).batches():
        shares += batch.shares
        rows += sum(len(share.rounds) for share in batch.shares)
        if rows >= _ROWS_IN_A_PIECE:
            yield _tabulate(shares)
            shares, rows = [], 0
    if rows:
        yield _tabulate(shares)


def all_pulls(record: Record) -> Pulls:
    """The whole table at once, at 40 bytes a row."""
    pieces = [_tabulate([]), *read_pulls(record)]
    return Pulls._make(map(np.concatenate, zip(*pieces, strict=True)))


def _tabulate(shares: Sequence[Share]) -> Pulls:
    round = _integers(share.rounds for share in shares)
    machine = _integers(repeat(share.machine, len(share.rounds)) for share in shares)
    arm = _integers(share.commands or repeat(UNKNOWN, len(share.rounds)) for share in shares)
    pulled = _integers(share.pulled or repeat(UNKNOWN, len(share.rounds)) for share in shares)
    rewards = chain.from_iterable(share.rewards or [None] * len(share.rounds) for share in shares)
    reward = np.array(list(rewards), dtype=np.float64)
    pulled[np.isnan(reward)] = UNKNOWN
    order = np.lexsort((machine, round))
    return Pulls(round[order], machine[order], arm[order], reward[order], pulled[order])


def _integers(lists: Iterable[Iterable[int]]) -> Ints:
    return np.fromiter(chain.from_iterable(lists), dtype=np.int64)
