"""The covert task as an agent's host sees it: a conductor, its journal and its summary."""

from typing import Literal

from banditfleet.covert.summary import CovertSummary, settings_of, summarize
from banditfleet.news import CovertProgress
from banditfleet.record.covert_journal import SqliteCovertJournal
from banditfleet.record.database import Database
from banditfleet.scenario import CovertPlan
from banditfleet_agent.covert.conductor import CovertConductor


class CovertTask:
    """Made by going through the record so far, so it serves a read-only database too."""

    missing = frozenset[str]()  # the run cannot go on without its one machine

    def __init__(self, plan: CovertPlan, database: Database) -> None:
        self._plan, self._database = plan, database
        journal, [machine] = SqliteCovertJournal(database), plan.machine_ids
        self.conductor = CovertConductor(
            settings_of(plan), plan.timing, machine, database.get("run"), journal
        )

    @property
    def round(self) -> int:
        """Where a fleet counts rounds, this task counts steps."""
        return self.conductor.recorded.steps

    def progress(self) -> CovertProgress:
        ledger, last = self.conductor.recorded, self.conductor.last_pull
        evidence, threshold = (last.evidence, last.threshold) if last else (0.0, 0.0)
        counts = self.conductor.strategy.counts
        return CovertProgress(
            ledger.steps, ledger.pulls, counts, evidence, threshold, float(ledger.spent)
        )

    def summary(self, unfinished: Literal["interrupted", "failed"]) -> CovertSummary:
        strategy = self.conductor.strategy
        summary = summarize(
            self._plan,
            strategy.outcome or unfinished,
            strategy.best_arm,
            self.conductor.recorded,
            strategy.counts,
        )
        return summary.model_copy(update={"resumed_at": self._database.resumed_at()})
