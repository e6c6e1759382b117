"""What one covert run came to, and what many came to together."""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, ConfigDict

from banditfleet.covert.bounds import exponent
from banditfleet.scenario import CovertPlan
from banditfleet_agent.covert.ledger import Ledger
from banditfleet_agent.covert.settings import CovertSettings

Outcome = Literal["identified", "undecided", "interrupted", "failed"]

_exponent = lru_cache(maxsize=16)(exponent)  # every run of a plan has the same


class CovertSummary(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    outcome: Outcome
    seed: int
    best_arm: str | None
    """The agent's answer, counted from "0". None unless the outcome is `identified`."""
    steps: int
    """τ, null steps included."""
    pulls: int
    counts: list[int]
    """The pulls of each arm."""
    spent: float
    """The sum over all steps of the exact KL of that step's side signal from the null, in nats."""
    gamma: float | None
    """γ* at the true means."""
    resumed_at: list[int] = []
    """The last step on record each time that the run was resumed."""


class Aggregate(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    runs: int
    wrong: int
    """Runs that named an arm with less than the best mean."""
    undecided: int
    mean_steps: float
    mean_pulls: float
    mean_spent: float
    max_spent: float
    exponent: float | None
    """ln(1/δ)/√(mean τ). None if a run was cut short, which would flatter it."""
    gamma: float | None
    proportions: list[float]
    """P̄*, the shares that reach γ*."""
    measured_proportions: list[float]


def settings_of(plan: CovertPlan) -> CovertSettings:
    """The agent's share of the plan."""
    return CovertSettings(
        plan.seed, plan.warden, plan.eta, plan.delta, plan.mode, plan.max_steps, plan.max_pulls
    )


def summarize(
    plan: CovertPlan, outcome: Outcome, best_arm: int | None, ledger: Ledger, counts: list[int]
) -> CovertSummary:
    return CovertSummary(
        outcome=outcome,
        seed=plan.seed,
        best_arm=None if best_arm is None else str(best_arm),
        steps=ledger.steps,
        pulls=ledger.pulls,
        counts=counts,
        spent=ledger.spent,
        gamma=_exponent(plan.arms, plan.warden, plan.eta).gamma,
    )


def aggregate(plan: CovertPlan, summaries: Sequence[CovertSummary]) -> Aggregate:
    answers = [int(run.best_arm) for run in summaries if run.best_arm is not None]
    undecided = len(summaries) - len(answers)
    mean_steps = fmean(run.steps for run in summaries)
    counts = [sum(column) for column in zip(*(run.counts for run in summaries), strict=True)]
    best = _exponent(plan.arms, plan.warden, plan.eta)
    return Aggregate(
        runs=len(summaries),
        wrong=sum(plan.arms[answer] < max(plan.arms) for answer in answers),
        undecided=undecided,
        mean_steps=mean_steps,
        mean_pulls=fmean(run.pulls for run in summaries),
        mean_spent=fmean(run.spent for run in summaries),
        max_spent=max(run.spent for run in summaries),
        exponent=None if undecided else -math.log(plan.delta) / math.sqrt(mean_steps),
        gamma=best.gamma,
        proportions=list(best.proportions),
        measured_proportions=[count / max(sum(counts), 1) for count in counts],
    )
