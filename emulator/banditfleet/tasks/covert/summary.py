"""The summary of one covert run, the totals of many, and the bound γ* to compare them with."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from banditfleet.scenario.errors import ScenarioError
from banditfleet.summary import RunSummary
from banditfleet.tasks.covert.planning import CovertPlan, check_instance
from banditfleet_agent.covert.ledger import Ledger, chi_square, overlaps
from banditfleet_agent.covert.planner import information, proportions
from banditfleet_agent.covert.strategy import CovertSettings
from banditfleet_core.errors import InputError


class Exponent(NamedTuple):
    gamma: float | None
    """γ*. It is 0 if the best arms tie, and None (no limit) if every warden mean is 0."""
    proportions: tuple[float, ...]
    """P̄*: each arm's share of the pulls."""


def exponent(arms: Iterable[float], warden: Iterable[float], eta: float) -> Exponent:
    """Theorem 2: γ* = √(2η)·max over P of g(P)/√χ²(P), and the P that reaches it.

    As δ → 0, a covert agent needs about (ln(1/δ)/γ*)² steps. With a warden mean of 0 the maximum
    may be only a supremum, and the result is its limit.

    >>> round(exponent([1, 0], [0.3, 1], eta=0.1).gamma, 7)
    0.0798024
    """
    means, warden_means = [float(mean) for mean in arms], [float(mean) for mean in warden]
    try:
        check_instance(means, warden_means, eta)
    except ScenarioError as error:
        raise InputError(str(error)) from None
    overlap = overlaps(warden_means)
    # If every warden mean is 0, no mix shows the warden anything. Then take the fewest pulls.
    price_of_a_pull = 0.0 if overlap.any() else 1.0
    mix = proportions(overlap, price_of_a_pull, np.array(means))
    gain, chi2 = float(information(mix, np.array(means))), chi_square(overlap, mix)
    if gain == 0:
        return Exponent(0.0, tuple(mix.tolist()))
    gamma = math.sqrt(2) * math.sqrt(eta) * gain / math.sqrt(chi2) if chi2 else math.inf
    return Exponent(gamma if math.isfinite(gamma) else None, tuple(mix.tolist()))


Outcome = Literal["identified", "undecided", "interrupted", "failed"]

_cached_exponent = lru_cache(maxsize=16)(exponent)  # it is the same for every run of a plan


class CovertSummary(RunSummary):
    model_config = ConfigDict(use_attribute_docstrings=True)

    outcome: Outcome
    best_arm: str | None
    """The agent's answer, counted from "0". None unless the outcome is `identified`."""
    steps: int
    """τ, the number of steps, null steps included."""
    pulls: int
    counts: list[int]
    """The pulls of each arm."""
    spent: float
    """The KL divergence of each step's side signal from pure noise, summed over steps, in nats."""
    gamma: float | None
    """γ* at the true means."""
    resumed_at: list[int] = Field(default_factory=list)
    """The last step on record each time that the run was resumed."""

    @property
    def succeeded(self) -> bool:
        return self.outcome == "identified"


class Aggregate(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    runs: int
    wrong: int
    """Runs that named an arm with less than the best mean."""
    undecided: int
    mean_steps: float
    mean_pulls: float
    mean_spent: float
    max_spent: float
    exponent: float | None
    """ln(1/δ)/√(mean τ). None if a run was undecided, since its τ would be too low."""
    gamma: float | None
    proportions: list[float]
    """P̄*, the shares that reach γ*."""
    measured_proportions: list[float]


def settings_of(plan: CovertPlan) -> CovertSettings:
    """The part of the plan that the agent may know."""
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
        gamma=_cached_exponent(plan.arms, plan.warden, plan.eta).gamma,
    )


def aggregate(plan: CovertPlan, summaries: Sequence[CovertSummary]) -> Aggregate:
    answers = [int(run.best_arm) for run in summaries if run.best_arm is not None]
    undecided = len(summaries) - len(answers)
    mean_steps = fmean(run.steps for run in summaries)
    counts = [sum(column) for column in zip(*(run.counts for run in summaries), strict=True)]
    best = _cached_exponent(plan.arms, plan.warden, plan.eta)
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
