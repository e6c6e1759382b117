"""A covert run on the agent's side: its journal, its coordinator, its summary and its pulls."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from banditfleet.record.database import Database
from banditfleet.record.folder import Record
from banditfleet.summary import Unfinished
from banditfleet.tasks.covert.planning import CovertPlan
from banditfleet.tasks.covert.summary import CovertSummary, settings_of, summarize
from banditfleet.updates import Progress
from banditfleet_agent.covert.coordinator import CovertCoordinator
from banditfleet_agent.covert.strategy import PullRecord
from banditfleet_agent.events import Event

SUMMARY = CovertSummary


def read_pulls(database: Database) -> Iterator[PullRecord]:
    """Each pull in order, with the evidence, its threshold and the divergence spent so far."""
    return map(PullRecord._make, database.log("pulls"))


class SqliteCovertJournal:
    """The covert coordinator's journal, kept in the run's database."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def pulls(self) -> Iterator[PullRecord]:
        return read_pulls(self._database)

    def write_pull(self, pull: PullRecord) -> None:
        self._database.append("pulls", *pull)

    def write_events(self, events: Sequence[Event]) -> None:
        self._database.write_events(events)

    def commit(self) -> None:
        self._database.commit()


@dataclass(frozen=True)
class CovertProgress(Progress):
    """The run ends once the evidence passes the threshold."""

    steps: int
    pulls: int
    counts: list[int]
    evidence: float
    threshold: float
    spent: float


class CovertRun:
    """A covert run's `HostedRun`."""

    missing = frozenset[str]()  # the run cannot go on without its one machine

    def __init__(self, plan: CovertPlan, database: Database) -> None:
        self._plan, self._database = plan, database
        journal, [machine] = SqliteCovertJournal(database), plan.machine_ids
        self.coordinator = CovertCoordinator(
            settings_of(plan), plan.timing, machine, database.get("run"), journal
        )

    @property
    def round(self) -> int:
        """Where a fleet counts rounds, this task counts steps."""
        return self.coordinator.recorded.steps

    def progress(self) -> CovertProgress:
        ledger, last = self.coordinator.recorded, self.coordinator.last_pull
        evidence, threshold = (last.evidence, last.threshold) if last else (0.0, 0.0)
        counts = self.coordinator.strategy.counts
        return CovertProgress(
            ledger.steps, ledger.pulls, counts, evidence, threshold, float(ledger.spent)
        )

    def summary(self, unfinished: Unfinished) -> CovertSummary:
        strategy = self.coordinator.strategy
        summary = summarize(
            self._plan,
            strategy.outcome or unfinished,
            strategy.best_arm,
            self.coordinator.recorded,
            strategy.counts,
        )
        return summary.model_copy(update={"resumed_at": self._database.resumed_at()})

    def dated(self, text: str) -> str:
        return text

    def check_premise(self, unsaved: Iterable[Event]) -> None:
        return None


def open_run(record: Record) -> CovertRun:
    return CovertRun(cast(CovertPlan, record.plan), record.database)


def columns(record: Record) -> dict[str, NDArray[Any]]:
    table = np.fromiter(read_pulls(record.database), dtype=list(PullRecord.__annotations__.items()))
    return {name: table[name] for name in PullRecord._fields}


def export_rows(record: Record) -> Iterator[list[str]]:
    (machine,) = record.plan.machine_ids
    for pull in read_pulls(record.database):
        yield [f"{pull.step},{machine},{pull.arm},{pull.reward!r},{pull.arm}\n"]
