"""What a run gives back."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from banditfleet import expectations
from banditfleet.hosting.tasks import AnySummary, recorded_summary
from banditfleet.record.folder import read
from banditfleet.scenario import FleetPlan, Plan
from banditfleet.summary import Summary
from banditfleet_agent.journal import Event


@dataclass(frozen=True)
class Result:
    folder: Path
    plan: Plan = field(repr=False)
    summary: AnySummary
    problem: str | None = None  # why the run failed

    @cached_property
    def events(self) -> list[Event]:
        with read(self.folder) as record:
            return record.database.events()

    @cached_property
    def unmet(self) -> list[str]:
        """A sentence for each expectation in `[expect]` that the run did not meet."""
        if isinstance(self.plan, FleetPlan) and isinstance(self.summary, Summary):
            return expectations.unmet(self.plan, self.summary, self.events)
        return []

    @property
    def passed(self) -> bool:
        """Whether the command would exit with 0."""
        succeeded = self.summary.outcome in ("completed", "identified")
        return succeeded and not self.problem and not self.unmet


def load(folder: str | Path) -> Result:
    """Open a run folder, finished or not."""
    with read(Path(folder)) as record:
        return Result(record.folder, record.plan, recorded_summary(record))


def stopped_result(folder: Path, problem: str | None) -> Result:
    """The result of a run whose agent was not there to give one."""
    result = load(folder)
    if problem and result.summary.outcome == "interrupted":
        failed = result.summary.model_copy(update={"outcome": "failed"})
        return Result(folder, result.plan, failed, problem)
    return result
