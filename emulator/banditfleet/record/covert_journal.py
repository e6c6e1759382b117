"""The covert agent's journal, kept in the run's database: one row for each pull."""

from collections.abc import Iterator, Sequence

from banditfleet.record.database import Database
from banditfleet_agent.covert.strategy import Pull
from banditfleet_agent.journal import Event


def read_pulls(database: Database) -> Iterator[Pull]:
    """Each pull in order, with the evidence, its threshold and the divergence spent so far."""
    return map(Pull._make, database.rows("SELECT * FROM pulls ORDER BY number"))


class SqliteCovertJournal:
    def __init__(self, database: Database) -> None:
        self._database = database

    def pulls(self) -> Iterator[Pull]:
        return read_pulls(self._database)

    def write_pull(self, pull: Pull) -> None:
        self._database.execute("INSERT INTO pulls VALUES (?, ?, ?, ?, ?, ?, ?)", *pull)

    def write_events(self, events: Sequence[Event]) -> None:
        self._database.write_events(events)

    def commit(self) -> None:
        self._database.commit()
