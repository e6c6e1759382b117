"""When a paced run's rounds took place. Only its departures from the pace are recorded."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from banditfleet.record.database import Database

_SLACK = 0.25  # of a round
_LEAST_SLACK_S = 0.1


class _Mark(NamedTuple):
    """A row of the table `pace`. It holds until the next."""

    round: int
    time: float
    round_s: float  # 0 if the run has no pace from here on

    def time_of(self, round: int) -> float:
        return self.time + (round - self.round) * self.round_s


class Pace:
    def __init__(self, database: Database, round_s: float) -> None:
        self._database, self._round_s = database, round_s
        self._mark = _Mark(*database.last_row("pace") or (0, 0.0, 0.0))

    def note(self, round: int, now: float) -> None:
        """A run that has never had a pace notes nothing."""
        slack_s = max(_SLACK * self._round_s, _LEAST_SLACK_S)
        departs = self._round_s and abs(now - self._mark.time_of(round)) > slack_s
        if departs or self._round_s != self._mark.round_s:
            self._mark = _Mark(round, now, self._round_s)
            self._database.append("pace", *self._mark)


def paced_times(database: Database) -> Callable[[int], datetime | None] | None:
    """From a round to its time, for rounds in rising order. None if the run never had a pace."""
    marks = map(_Mark._make, database.log("pace"))
    mark, coming = _Mark(0, 0.0, 0.0), next(marks, None)

    def time_of(round: int) -> datetime | None:
        nonlocal mark, coming
        while coming and coming.round <= round:
            mark, coming = coming, next(marks, None)
        if not mark.round_s:
            return None
        since_1970 = timedelta(milliseconds=int(1000 * mark.time_of(round)))
        return datetime.fromtimestamp(0, UTC) + since_1970

    return time_of if coming else None
