"""What a run gives back, and how a notebook shows it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, cast

from numpy.typing import NDArray

from banditfleet.record.folder import hosting_of, read, recorded_summary
from banditfleet.record.snapshots import standing_events
from banditfleet.scenario.plans import Expectation, Plan
from banditfleet.tasks import task_part
from banditfleet_agent.events import Event

if TYPE_CHECKING:
    from banditfleet.tasks.covert.summary import CovertSummary
    from banditfleet.tasks.fleet.summary import Summary

# Spelled out, so that an editor can complete `result.summary.`
AnySummary: TypeAlias = "Summary | CovertSummary"


class Wording(Protocol):
    """How a task describes a run's result to the user."""

    def answer(self, plan: Any, summary: Any, events: Sequence[Event]) -> list[str]:
        """The result in sentences, of which the first can stand alone."""

    def expectations(self, plan: Any, summary: Any, events: Sequence[Event]) -> list[Expectation]:
        """Whether each of the scenario's expectations held."""

    def summary_table(self, plan: Any, summary: Any) -> tuple[list[list[str]], str]:
        """The headings and the rows, and a note on any rows left out."""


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
            return [self.plan.with_time(event) for event in record.database.events()]

    @cached_property
    def columns(self) -> dict[str, NDArray[Any]]:
        """Every pull, as arrays of one length. `pandas.DataFrame` takes them as they are.

        A fleet has round, machine, arm, reward and pulled: see docs/reference/python.md.
        A covert run has number, step, arm, reward, evidence, threshold and spent.
        """
        with read(self.folder) as record:
            return hosting_of(self.plan).columns(record)

    @property
    def machines(self) -> tuple[str, ...]:
        """The machines' names. The column `machine` holds places in this tuple."""
        return self.plan.all_ids

    @property
    def arms(self) -> tuple[str, ...]:
        """The arms' names. The columns `arm` and `pulled` hold places in this tuple."""
        return self.plan.arm_names

    @property
    def finished(self) -> bool:
        """False for a run that can be resumed, or is still going on."""
        return self.summary.finished

    @property
    def answer(self) -> list[str]:
        """The run's result, in a few sentences."""
        return self._wording.answer(self.plan, self.summary, self._closing_events)

    @cached_property
    def expectations(self) -> list[Expectation]:
        """Each one's `key`, whether it `held`, and an `account` of what happened."""
        if self.plan.is_endless:  # it can have no `[expect]`, and has no end for machines to reach
            return []
        return self._wording.expectations(self.plan, self.summary, self._closing_events)

    @property
    def met(self) -> list[str]:
        """A sentence for each expectation that held."""
        return [str(each) for each in self.expectations if each.held]

    @property
    def unmet(self) -> list[str]:
        """A sentence for each expectation that did not."""
        return [str(each) for each in self.expectations if not each.held]

    @property
    def passed(self) -> bool:
        """Whether the command would exit with 0."""
        stopped = self.plan.is_endless and self.summary.outcome == "interrupted"  # its normal end
        return (self.summary.succeeded or stopped) and not self.problem and not self.unmet

    @property
    def _wording(self) -> Wording:
        return cast(Wording, task_part(self.plan.task_name, "display"))

    @cached_property
    def _closing_events(self) -> list[Event]:
        """The events that `answer` and `expectations` go by.

        A run with no end has too many to read them all, so it gives those that a resume needs.
        """
        if not self.plan.is_endless:
            return self.events
        with read(self.folder) as record:
            events = record.database.events(standing_events(record.database))
        return list(map(self.plan.with_time, events))

    def _repr_html_(self) -> str:
        table, others = self._wording.summary_table(self.plan, self.summary)
        judged = [f"{each.heading} {each}" for each in self.expectations if self.finished]
        return notebook_table(" ".join([*self.answer, *judged]), table, others)


def load(folder: str | Path) -> Result:
    """Open a run folder, finished or not."""
    with read(Path(folder)) as record:
        return Result(record.folder, record.plan, cast(AnySummary, recorded_summary(record)))


def notebook_table(caption: str, rows: Sequence[Sequence[str]], note: str = "") -> str:
    """An HTML table with all its text escaped. The first row holds the headings."""
    lines = (_row("td" if place else "th", row) for place, row in enumerate(rows))
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'  # a notebook would typeset $x_1$
        f"<p>{escape(caption)}</p><table>{''.join(lines)}</table><p>{escape(note)}</p></div>"
    )


def _row(tag: str, cells: Sequence[str]) -> str:
    texts = (escape(cell).replace("\n", "<br>") for cell in cells)
    return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>"
