"""What covert runs come to: how long they took, what they spent, and how often they erred."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from banditfleet.covert import Aggregate, CovertSummary, aggregate
from banditfleet.scenario import CovertPlan, load
from banditfleet.sweep.estimates import Estimate, mean, share
from banditfleet.sweep.grid import Grid, Variant

SUMMARY = CovertSummary


class CovertFigures(Aggregate):
    steps: Estimate
    spent: Estimate
    error_rate: Estimate
    measured_exponent: Estimate | None  # `exponent` with its interval

    def columns(self) -> dict[str, tuple[Estimate | None, str]]:
        """The table's headings, each with its figure and format."""
        undecided = share(self.undecided, self.runs), ".1%"
        return {
            "mean steps": (self.steps, ".3g"),
            "spent": (self.spent, ".3g"),
            "wrong": (self.error_rate, ".1%"),
            "exponent": (self.measured_exponent, ".3g"),
            "γ*": (None if self.gamma is None else Estimate(value=self.gamma), ".3g"),
            **({"undecided": undecided} if self.undecided else {}),
        }


def plan_of(grid: Grid, settings: dict[str, Any]) -> CovertPlan:
    plan = load(grid.scenario, overrides=settings)
    assert isinstance(plan, CovertPlan)
    return plan


def row(variant: Variant, run: CovertSummary) -> dict[str, Any]:
    return {"seed": run.seed, **run.model_dump(exclude={"counts"})}


def figures(grid: Grid, placed: Sequence[tuple[Variant, Iterable[CovertSummary]]]) -> CovertFigures:
    ((variant, summaries),) = placed
    runs = list(summaries)
    totals = aggregate(plan_of(grid, variant.settings), runs)
    steps = mean([run.steps for run in runs], least=0)
    return CovertFigures(
        **dict(totals),
        steps=steps,
        spent=mean([run.spent for run in runs], least=0),
        error_rate=share(totals.wrong, len(runs)),
        measured_exponent=None if totals.exponent is None else _exponent(totals.exponent, steps),
    )


def _exponent(value: float, steps: Estimate) -> Estimate:
    """The exponent goes as 1/√τ, so the interval of the mean steps carries over."""
    if steps.low is None or steps.high is None or steps.low <= 0:
        return Estimate(value=value)
    low, high = (value * math.sqrt(steps.value / end) for end in (steps.high, steps.low))
    return Estimate(value=value, low=low, high=high)
