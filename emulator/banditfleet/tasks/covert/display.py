"""What the terminal shows of a covert run: its progress while it runs, and then its result."""

from collections.abc import Sequence

from rich.console import RenderableType
from rich.text import Text

from banditfleet.display.terminal import meter
from banditfleet.display.text import counted
from banditfleet.scenario.plans import Expectation
from banditfleet.tasks.covert.hosting import CovertProgress
from banditfleet.tasks.covert.planning import CovertPlan
from banditfleet.tasks.covert.summary import CovertSummary
from banditfleet_agent.events import Event

UNIT = "Step"


def answer(plan: CovertPlan, summary: CovertSummary, events: Sequence[Event] = ()) -> list[str]:
    length = f"{counted(summary.pulls, 'pull')} in {counted(summary.steps, 'step')}"
    spent = f"It spent {summary.spent:.3g} nats of its budget η = {plan.eta:g}"
    if summary.spent > plan.eta:
        spent += ', so it was not covert. Only mode = "budgeted" never goes past η'
    if summary.outcome == "identified":
        return [
            f"The agent named arm {summary.best_arm} the best, after {length}.",
            f"Its stopping rule errs with a chance below δ = {plan.delta:g}.",
            f"{spent}.",
        ]
    if summary.outcome != "undecided":
        state = "failed" if summary.outcome == "failed" else "is unfinished"
        return [f"The run {state}, with no answer after {length}.", f"{spent}."]
    limit = "max_pulls" if summary.pulls >= plan.max_pulls else "max_steps"
    return [f"The agent is undecided after {length}.", f"{spent}.", undecided_advice(plan, limit)]


def undecided_advice(plan: CovertPlan, limit: str) -> str:
    if plan.best_arms_tie:
        return "The best arms tie, so no limit is enough."
    return f"Raise {limit}, η or δ."


def expectations(
    plan: CovertPlan, summary: CovertSummary, events: Sequence[Event]
) -> list[Expectation]:
    """A covert scenario has no `[expect]`."""
    return []


def summary_table(plan: CovertPlan, summary: CovertSummary) -> tuple[list[list[str]], str]:
    rows = [[str(arm), f"{count:,}"] for arm, count in enumerate(summary.counts)]
    return [["arm", "pulls"], *rows], ""


def closing_table(plan: CovertPlan, summary: CovertSummary) -> list[RenderableType]:
    return []


def opening_notes(plan: CovertPlan) -> list[str]:
    if not plan.best_arms_tie:
        return []
    return [
        f"The best arms tie, so expect up to {plan.max_pulls:,} pulls and no answer. "
        "To wait less, lower max_pulls or use simulate."
    ]


class CovertBoard:
    """The live view: one bar for the evidence, and one for the budget spent."""

    _progress: CovertProgress

    def __init__(self, plan: CovertPlan) -> None:
        self._eta = plan.eta

    def on_event(self, event: Event) -> None:
        """No event changes this board."""

    def advance(self, progress: CovertProgress, now: float) -> None:
        self._progress = progress

    def draw(self, width: int, height: int) -> list[Text]:
        progress = self._progress
        lines = [Text(self._heading(), "bold")]
        for name, value, goal, what in (
            ("evidence", progress.evidence, progress.threshold, "to answer"),
            ("spent   ", progress.spent, self._eta, "allowed"),
        ):
            label = f"{value:.3g} of {goal:.3g} {what}"
            lines.append(meter(name, value / (goal or 1), f"{label:<28}", width))
        counts = ", ".join(f"{count:,}" for count in progress.counts)
        return [*lines, Text(f"pulls by arm: {counts}", "dim")]

    def line(self) -> str:
        progress = self._progress
        return (
            f"{self._heading()}: evidence {progress.evidence:.1f} of {progress.threshold:.1f}, "
            f"spent {progress.spent:.3g}"
        )

    def _heading(self) -> str:
        return f"Step {self._progress.steps:,}, {counted(self._progress.pulls, 'pull')}"


def open_board(plan: CovertPlan) -> CovertBoard:
    return CovertBoard(plan)
