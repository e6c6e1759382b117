"""When a paced run's rounds were played: writing that to the table `pace`, and reading it back.

A machine does not say when it read, and it answers a repeated request with the reply that it has
kept. So if a run stands still between a request and its reply, the reading may be from before that
or from after it. Such a round gets no time.
"""

import time
from collections.abc import Callable
from datetime import UTC, datetime

from banditfleet.record.database import Database
from banditfleet.record.tables import PaceRow

# A round's time is recorded only if it is further than both of these from what the pace predicts.
_SLACK_ROUNDS = 0.25
_SLACK_S = 0.1
_STANDSTILL_S = 1.0  # a run has stood still if it lost more than this, and than `_SLACK_ROUNDS`


class PaceWriter:
    """Records when a batch began, but only if that does not follow from the last such row."""

    def __init__(self, database: Database, round_s: float) -> None:
        self._database, self._round_s = database, round_s
        self._last = PaceRow(*database.last_row("pace") or ())
        unfinished = database.unfinished()
        self._asked_before = unfinished.first if unfinished else None  # by an agent that stopped
        self._began = 0.0

    def open(self) -> None:
        """Call this just before a batch's requests go out."""
        self._began = time.time()

    def close(self, first: int, lasted_s: float) -> None:
        """`lasted_s` is by the agent's clock for deadlines, which stops during an outage."""
        lost_s = time.time() - self._began - lasted_s
        is_unknown = first == self._asked_before or _is_standstill(lost_s, self._round_s)
        round_s = 0.0 if is_unknown else self._round_s
        slack_s = max(_SLACK_ROUNDS * round_s, _SLACK_S)
        is_off_pace = round_s and abs(self._began - self._last.time_of(first)) > slack_s
        if is_off_pace or round_s != self._last.round_s:
            self._last = PaceRow(first, self._began, round_s)
            self._database.append("pace", *self._last)


def round_times(database: Database) -> Callable[[int], float | None] | None:
    """A function from rounds, in rising order, to Unix times. None if the run never had a pace."""
    if next(database.log("pace"), None) is None:
        return None
    pace_at, unknown = _paces(database), _answered_after_a_standstill(database)

    def time_of(round: int) -> float | None:
        pace = pace_at(round)
        return pace.time_of(round) if pace.round_s and round not in unknown else None

    return time_of


def time_of_round(database: Database, round: int) -> datetime | None:
    """About when one round was played, in this computer's zone. None if it had no pace."""
    query = (
        f"SELECT round, time, round_s FROM pace WHERE round <= {round:d} ORDER BY 1 DESC LIMIT 1"
    )
    for pace in map(PaceRow._make, database.query(query)):
        if pace.round_s or pace.round == round:
            return datetime.fromtimestamp(int(pace.time_of(round)), UTC).astimezone()
    return None


def _paces(database: Database) -> Callable[[int], PaceRow]:
    """A function from rounds, in rising order, to the row that holds for each."""
    rows = map(PaceRow._make, database.log("pace"))
    current, coming = PaceRow(), next(rows, None)

    def pace_at(round: int) -> PaceRow:
        nonlocal current, coming
        while coming and coming.round <= round:
            current, coming = coming, next(rows, None)
        return current

    return pace_at


def _answered_after_a_standstill(database: Database) -> set[int]:
    """The rounds of late replies for which the run stood still while they were awaited."""
    pace_at, rounds = _paces(database), set[int]()
    asked_under: dict[int, PaceRow] = {}  # by machine: the pace of its latest overdue request
    for header, _, excused, late in database.batches():
        pace = pace_at(header.first)
        for entry in late:
            then = asked_under.get(entry.machine, PaceRow())
            lost_s = pace.time_of(header.first) - then.time_of(header.first)
            if entry.commands and (not pace.round_s or _is_standstill(lost_s, pace.round_s)):
                rounds.update(entry.rounds)
        asked_under.update(dict.fromkeys(excused, pace))
    return rounds


def _is_standstill(lost_s: float, round_s: float) -> bool:
    return lost_s > max(_SLACK_ROUNDS * round_s, _STANDSTILL_S)
