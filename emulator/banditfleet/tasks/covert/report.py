"""The figures, charts and tables of a covert run's HTML report."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from banditfleet.display import charts
from banditfleet.display.charts import Chart, Curve, Tile
from banditfleet.record.folder import Record, recorded_summary
from banditfleet.tasks.covert.display import answer
from banditfleet.tasks.covert.hosting import read_pulls
from banditfleet.tasks.covert.planning import CovertPlan
from banditfleet.tasks.covert.summary import CovertSummary, exponent
from banditfleet_agent.covert.strategy import PullRecord

TEMPLATE = Path(__file__).with_name("template.html")

_MOST_POINTS = 800  # in one curve


def page(record: Record) -> dict[str, Any]:
    plan, summary = cast(CovertPlan, record.plan), cast(CovertSummary, recorded_summary(record))
    pulls, sums = _sample(read_pulls(record.database), summary)
    x = charts.exact("step", 0, summary.steps, whole=True)
    steps = [pull.step for pull in pulls]
    evidence, threshold = [pull.evidence for pull in pulls], [pull.threshold for pull in pulls]
    spent = [0.0, *(pull.spent for pull in pulls), summary.spent]
    gamma = "∞" if summary.gamma is None else f"{summary.gamma:.3g}"
    return {
        "plan": plan,
        "summary": summary,
        "answer": answer(plan, summary),
        "tiles": [
            Tile(summary.best_arm or "–", "the arm named"),
            Tile(f"{summary.steps:,}", "steps"),
            Tile(f"{summary.pulls:,}", "pulls"),
            Tile(f"{summary.spent / plan.eta:,.0%}", "of the budget spent"),
            Tile(gamma, "γ*, the best exponent"),
        ],
        "evidence": Chart(
            x,
            charts.around("nats", [0, *evidence, *threshold]),
            [
                Curve("evidence", steps, evidence),
                Curve("threshold", steps, threshold, "bad dashed"),
            ],
        ),
        "budget": Chart(
            x,
            charts.around("nats", [*spent, plan.eta]),
            [
                Curve("spent", [0, *steps, summary.steps], spent),
                Curve("budget η", [x.low, x.high], [plan.eta] * 2, "bad dashed"),
            ],
        ),
        "arms": _arm_table(plan, summary, sums),
        "events": record.database.events(),
    }


def _sample(
    pulls: Iterable[PullRecord], summary: CovertSummary
) -> tuple[list[PullRecord], list[float]]:
    """Evenly spaced pulls to plot, ending with the last, and each arm's total reward in the run."""
    stride = summary.pulls // _MOST_POINTS + 1
    kept, sums = [], [0.0] * len(summary.counts)
    for pull in pulls:
        sums[pull.arm] += pull.reward
        if (summary.pulls - pull.number) % stride == 0:
            kept.append(pull)
    return kept, sums


def _arm_table(plan: CovertPlan, summary: CovertSummary, sums: list[float]) -> list[list[str]]:
    optimal = exponent(plan.arms, plan.warden, plan.eta).proportions
    table = [["arm", "mean", "measured", "warden's mean", "pulls", "share", "optimal share"]]
    for arm, count in enumerate(summary.counts):
        means = f"{plan.arms[arm]:g}", f"{sums[arm] / count:z.2f}" if count else ""
        shares = f"{count / max(summary.pulls, 1):.0%}", f"{optimal[arm]:.0%}"
        table.append([str(arm), *means, f"{plan.warden[arm]:g}", f"{count:,}", *shares])
    return table
