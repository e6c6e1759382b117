"""What `simulate` prints about a covert plan."""

from collections.abc import Mapping

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from banditfleet.covert.summary import Aggregate
from banditfleet.covert.warden import Watch
from banditfleet.scenario import CovertPlan
from banditfleet_agent.covert.settings import Mode

_FALSE_ALARMS = (0.01, 0.1, 0.5)


def tables(
    plan: CovertPlan, figures: Aggregate, watches: Mapping[Mode, Watch] | None = None
) -> RenderableType:
    """What was measured, beside what theory and the scenario ask for."""
    measured = _table("", "measured", "against")
    measured.add_row(
        "wrong answers", f"{figures.wrong:,} of {figures.runs:,}", f"δ = {plan.delta:g}"
    )
    if figures.undecided:
        measured.add_row("undecided", f"{figures.undecided:,} of {figures.runs:,}", "")
    measured.add_row("mean steps τ", f"{figures.mean_steps:,.0f}", "")
    measured.add_row("mean pulls", f"{figures.mean_pulls:,.0f}", "")
    measured.add_row("exponent", _exponent(figures.exponent, "-"), _gamma(figures.gamma))
    measured.add_row("mean spent", f"{figures.mean_spent:.3g}", "")
    measured.add_row("most spent", f"{figures.max_spent:.3g}", f"η = {plan.eta:g}")

    shares = _table("arm", "mean", "warden's mean", "share of pulls", "optimal share")
    columns = plan.arms, plan.warden, figures.measured_proportions, figures.proportions
    for arm, (mean, side_mean, share, optimal) in enumerate(zip(*columns, strict=True)):
        shares.add_row(str(arm), f"{mean:g}", f"{side_mean:g}", f"{share:.4f}", f"{optimal:.6f}")

    parts: list[RenderableType] = [measured, "", shares]
    if figures.max_spent > plan.eta:
        parts += ["", _overspent(plan)]
    if figures.undecided:
        parts += ["", _undecided(plan)]
    if watches:
        parts += ["", *_warden(watches)]
    return Group(*parts)


def _warden(watches: Mapping[Mode, Watch]) -> list[RenderableType]:
    rates = ", ".join(f"{rate:.0%}" for rate in _FALSE_ALARMS)
    table = _table(
        "warden against", "runs", "false alarms + misses", "floor", f"detects at {rates}"
    )
    for mode, watch in watches.items():
        detections = np.interp(_FALSE_ALARMS, *np.transpose(watch.roc))
        table.add_row(
            mode,
            f"{watch.trials:,}",
            f"{watch.error:.3f} ± {watch.standard_error:.3f}",
            f"{watch.floor:.3f}",
            " ".join(f"{rate:4.0%}" for rate in detections),
        )
    note = (
        "Guessing scores 1, and ± is one standard error.\n"
        "The floor, 1 − √(η/2), holds for an agent that keeps within η.\n"
        "The last column is the ROC curve at three false-alarm rates. --json has it all."
    )
    return [table, Text(note, "dim")]


def _table(first: str, *others: str) -> Table:
    columns = (Column(header, justify="right") for header in others)
    return Table(first, *columns, box=None, pad_edge=False)


def _exponent(value: float | None, otherwise: str) -> str:
    return otherwise if value is None else f"{value:.6g}"


def _gamma(gamma: float | None) -> str:
    return f"γ* = {_exponent(gamma, '∞')}"


def _overspent(plan: CovertPlan) -> Text:
    return Text(f'Not covert: mode = "{plan.mode}" went past η. Only "budgeted" never does.')


def _undecided(plan: CovertPlan) -> Text:
    fix = "The best arms tie, so no limit is enough." if plan.tied else "Raise the limit, η or δ."
    return Text(
        f"A run is undecided at max_steps = {plan.max_steps:,} or max_pulls = {plan.max_pulls:,}. "
        + fix
    )
