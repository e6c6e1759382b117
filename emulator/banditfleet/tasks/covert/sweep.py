"""A sweep of covert runs: steps, divergence and wrong answers."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from threading import Event
from typing import Any

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from banditfleet.display.text import counted
from banditfleet.scenario.loading import load
from banditfleet.simulation.estimates import Estimate, mean, share
from banditfleet.simulation.grid import Cell, CurveKind, Grid, SimulatedRun, Variant
from banditfleet.simulation.result import settings_text
from banditfleet.tasks.covert import simulation
from banditfleet.tasks.covert.display import undecided_advice
from banditfleet.tasks.covert.planning import CovertPlan
from banditfleet.tasks.covert.summary import Aggregate, CovertSummary, aggregate
from banditfleet.tasks.covert.warden import Watch, watch, watch_modes
from banditfleet_agent.covert.strategy import Mode

COST, COST_TITLE = "steps", "The mean number of steps"
AXIS_TITLES = {"spent": "mean divergence spent, in nats", "wrong": "share of wrong answers"}
CURVES: dict[str, CurveKind] = {}
COUNTS: dict[str, str] = {}

_FALSE_ALARMS = (0.01, 0.1, 0.5)  # the rates at which the warden's table gives its detections

parse = CovertSummary.model_validate_json
placements = None  # a covert run has one machine, so there are no faulty ones to place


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
            "wrong": (self.error_rate if self.undecided < self.runs else None, ".1%"),
            "exponent": (self.measured_exponent, ".3g"),
            "γ*": (None if self.gamma is None else Estimate(value=self.gamma), ".3g"),
            **({"undecided": undecided} if self.undecided else {}),
        }


def _plan_of(grid: Grid, settings: dict[str, Any]) -> CovertPlan:
    plan = load(grid.scenario, overrides=settings)
    assert isinstance(plan, CovertPlan)
    return plan


def is_compiled(plan: CovertPlan) -> bool:
    return True


kernels = simulation.kernels
plain_run_s = simulation.plain_run_s


def play(
    plan: CovertPlan, seeds: Sequence[int], abandoned: Event | None, *, plain: bool
) -> list[SimulatedRun]:
    return list(
        map(SimulatedRun, simulation.simulate_seeds(plan, seeds, 1, abandoned, plain=plain))
    )


def play_warden(grid: Grid, plan: CovertPlan) -> dict[str, Any]:
    """Test a warden against every mode, or only the plan's own if the sweep varies the mode."""
    watches = {plan.mode: watch(plan)} if "mode" in grid.vary else watch_modes(plan)
    return {mode: each.model_dump(mode="json") for mode, each in watches.items()}


def ground_truth(plan: CovertPlan) -> dict[str, Any]:
    """Empty: `row` and `figures` can load the plan again from the grid's scenario."""
    return {}


def row(variant: Variant, run: CovertSummary) -> dict[str, Any]:
    return {"seed": run.seed, **run.model_dump(exclude={"counts"})}


def figures(
    grid: Grid,
    placed: Sequence[tuple[Variant, Iterable[CovertSummary]]],
    counts: Mapping[str, Sequence[int]],
) -> CovertFigures:
    ((variant, summaries),) = placed
    runs = list(summaries)
    totals = aggregate(_plan_of(grid, variant.settings), runs)
    steps = mean([run.steps for run in runs], least=0)
    return CovertFigures(
        **dict(totals),
        steps=steps,
        spent=mean([run.spent for run in runs], least=0),
        error_rate=share(totals.wrong, len(runs)),
        measured_exponent=None
        if totals.exponent is None
        else _with_interval(totals.exponent, steps),
    )


def _with_interval(value: float, steps: Estimate) -> Estimate:
    """The exponent is proportional to 1/√τ, so its interval follows from that of the mean τ."""
    if steps.low is None or steps.high is None or steps.low <= 0:
        return Estimate(value=value)
    low, high = (value * math.sqrt(steps.value / end) for end in (steps.high, steps.low))
    return Estimate(value=value, low=low, high=high)


def idle_columns(grid: Grid) -> set[str]:
    return set()


def error_counts(grid: Grid, cells: Sequence[Cell]) -> Iterator[str]:
    runs = counted(sum(cell.runs for cell in cells), "run")
    wrong = sum(cell.figures.wrong for cell in cells)
    if any(cell.figures.undecided < cell.runs for cell in cells):
        yield f"Of {runs}, {f'{wrong:,}' if wrong else 'none'} named a wrong arm."
    if undecided := sum(cell.figures.undecided for cell in cells):
        yield f"{counted(undecided, 'run')} ended undecided."


def notes(grid: Grid, cells: Sequence[Cell]) -> Iterator[str]:
    if any(cell.figures.undecided for cell in cells):
        yield "An undecided run counts only its steps up to max_steps or max_pulls."


def details(grid: Grid, cells: Sequence[Cell]) -> Iterator[RenderableType]:
    for cell in cells:
        if cell.warden or len(cells) == 1:
            watches: dict[Any, Watch] = {
                mode: Watch.model_validate(each) for mode, each in (cell.warden or {}).items()
            }
            yield Text("\n" * bool(cell.settings) + settings_text(cell.settings), "bold")
            yield tables(_plan_of(grid, cell.settings), cell.figures, watches)


def tables(
    plan: CovertPlan, figures: Aggregate, watches: Mapping[Mode, Watch] | None = None
) -> RenderableType:
    """Each measured figure, beside the bound or the setting that it should be compared with."""
    measured = _table("", "measured", "against")
    if figures.undecided < figures.runs:
        wrong = f"{figures.wrong:,} of {figures.runs:,}"
        measured.add_row("wrong answers", wrong, f"δ = {plan.delta:g}")
    if figures.undecided:
        measured.add_row("undecided", f"{figures.undecided:,} of {figures.runs:,}", "")
    measured.add_row("mean steps τ", f"{figures.mean_steps:,.0f}", "")
    measured.add_row("mean pulls", f"{figures.mean_pulls:,.0f}", "")
    if figures.exponent is not None:
        bound = "∞" if figures.gamma is None else f"{figures.gamma:.6g}"
        measured.add_row("exponent", f"{figures.exponent:.6g}", f"γ* = {bound}")
    if figures.runs > 1:
        measured.add_row("mean spent", f"{figures.mean_spent:.3g}", "")
    measured.add_row("most spent", f"{figures.max_spent:.3g}", f"η = {plan.eta:g}")

    shares = _table("arm", "mean", "warden's mean", "share of pulls", "optimal share")
    columns = plan.arms, plan.warden, figures.measured_proportions, figures.proportions
    for arm, (arm_mean, warden_mean, part, optimal) in enumerate(zip(*columns, strict=True)):
        shares.add_row(
            str(arm), f"{arm_mean:g}", f"{warden_mean:g}", f"{part:.4f}", f"{optimal:.6f}"
        )

    parts: list[RenderableType] = [measured, "", shares]
    if figures.max_spent > plan.eta:
        warning = f'Not covert: mode = "{plan.mode}" went past η. Only "budgeted" never does.'
        parts += ["", Text(warning)]
    if figures.undecided:
        parts += ["", _undecided_note(plan)]
    if watches:
        parts += ["", *_warden_table(watches)]
    return Group(*parts)


def _warden_table(watches: Mapping[Mode, Watch]) -> list[RenderableType]:
    rates = ", ".join(f"{rate:.0%}" for rate in _FALSE_ALARMS)
    table = _table(
        "warden against", "runs", "false alarms + misses", "floor", f"detects at {rates}"
    )
    for mode, found in watches.items():
        detections = np.interp(_FALSE_ALARMS, *np.transpose(found.roc))
        table.add_row(
            mode,
            f"{found.trials:,}",
            f"{found.error:.3f} ± {found.standard_error:.3f}",
            f"{found.floor:.3f}",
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


def _undecided_note(plan: CovertPlan) -> Text:
    return Text(
        f"A run is undecided at max_steps = {plan.max_steps:,} or max_pulls = {plan.max_pulls:,}. "
        + undecided_advice(plan, "the limit")
    )
