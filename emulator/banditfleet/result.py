"""What a run gives back."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditfleet import expectations, notebook, wording
from banditfleet.hosting.tasks import AnySummary, recorded_summary
from banditfleet.record import covert_journal
from banditfleet.record.folder import read
from banditfleet.record.pulls import all_pulls
from banditfleet.scenario import FleetPlan, Plan
from banditfleet.summary import Summary
from banditfleet_agent.covert.strategy import Pull
from banditfleet_agent.journal import Event


@dataclass(frozen=True)
class Result:
    """A run and its folder. The events and the columns are read from there on first use."""

    folder: Path
    plan: Plan = field(repr=False)
    summary: AnySummary
    problem: str | None = None  # why the run failed

    @cached_property
    def events(self) -> list[Event]:
        with read(self.folder) as record:
            return record.database.events()

    @cached_property
    def columns(self) -> dict[str, NDArray[Any]]:
        """Every pull, as arrays of one length. `pandas.DataFrame` takes them as they are.

        A fleet has round, machine, arm, reward and pulled: see `record.pulls.Pulls`.
        A covert run has number, step, arm, reward, evidence, threshold and spent.
        """
        with read(self.folder) as record:
            if isinstance(self.plan, FleetPlan):
                return all_pulls(record)._asdict()
            kinds = list(Pull.__annotations__.items())
            table = np.fromiter(covert_journal.read_pulls(record.database), dtype=kinds)
            return {name: table[name] for name in Pull._fields}

    @property
    def machines(self) -> tuple[str, ...]:
        """The names that the column `machine` numbers."""
        return self.plan.machine_ids

    @property
    def arms(self) -> tuple[str, ...]:
        """The names that the columns `arm` and `pulled` number."""
        if isinstance(self.plan, FleetPlan):
            return self.plan.agent.arms
        return tuple(map(str, range(len(self.plan.arms))))

    @property
    def finished(self) -> bool:
        """False for a run that can be resumed, or is still going on."""
        return self.summary.outcome not in ("interrupted", "failed")

    @property
    def answer(self) -> list[str]:
        """What came of the run, in a few sentences."""
        events = self.events if self.summary.outcome == "all-excluded" else []
        return wording.answer(self.plan, self.summary, events)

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

    def _repr_html_(self) -> str:
        if isinstance(self.summary, Summary):
            table, others = wording.machine_table(self.summary)
        else:
            rows = [[str(arm), f"{count:,}"] for arm, count in enumerate(self.summary.counts)]
            table, others = [["arm", "pulls"], *rows], ""
        unmet = [f"Unmet expectation, {each}" for each in self.unmet if self.finished]
        return notebook.table(" ".join([*self.answer, *unmet]), table, others)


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
