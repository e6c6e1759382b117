"""What a sweep consists of, and what a task must provide to be swept.

A *grid* has one *cell* for each combination of the varied values. A cell has one *variant*, or
with `--universal` one for each placement of its faulty machines. Each variant has one plan, which
is played once for each seed.
"""

import hashlib
import json
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, NamedTuple, Protocol, cast

from pydantic import BaseModel, ConfigDict
from rich.console import RenderableType

from banditfleet.scenario.documents import NameClass, plain
from banditfleet.scenario.errors import ScenarioError
from banditfleet.scenario.loading import check_own_code, load
from banditfleet.scenario.plans import Plan
from banditfleet.simulation.estimates import Estimate
from banditfleet.tasks import task_names, task_part
from banditfleet_agent.jit.kernels import Kernel
from banditfleet_core.errors import InputError
from banditfleet_core.names import listing

MAX_CELLS = 10_000
MAX_RUNS = 1_000_000
MAX_MACHINE_RUNS = 10_000_000  # each machine of each run is about 130 bytes of summary

_CURVE_POINTS = 100
_MOST_CHANGES = 100  # of one kind, that get a point of their own


class Variant(BaseModel):
    """One plan of a sweep: a cell, with its faulty machines in one placement."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    settings: dict[str, Any]
    placement: int  # 0 is the scenario's own; the cell's other placements follow it
    seed: int  # of its first run
    digest: str  # of the scenario, its trace and the user's modules
    rounds: int = 0  # 0 if its runs have no curves
    faulty: dict[str, int] = {}  # each faulty machine, with its last honest round
    interchangeable: bool = False  # every placement has the same expected regret
    replayed: bool = False  # machines have means of their own, from a trace or from their `arms`
    weak: list[str] = []  # machines whose trace alone may justify excluding them
    judged: bool = True  # False if it has no rule, so that nobody can be excluded

    @property
    def key(self) -> str:
        """What its runs are stored under. It does not depend on the sweep's other values."""
        text = _canonical([self.settings, self.placement, self.digest])
        return hashlib.sha256(text.encode()).hexdigest()[:16]


class Grid(BaseModel):
    """What was swept. With it, a stored sweep can be scored without loading its scenario."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    task: Literal[*task_names()]  # type: ignore[valid-type]
    seed: int
    runs: int  # of each variant
    vary: dict[str, list[Any]]
    universal: bool
    scenario: dict[str, Any]  # by dotted key
    variants: list[Variant]
    held: dict[str, str] = {}  # the fingerprint of each class that was given as an object, by name

    def differences(self, other: "Grid", played: Iterable[Variant]) -> list[str]:
        """What keeps this sweep from resuming the other, whose `played` variants have runs.

        `runs` is no such difference, and nor are the values of a varied key.
        """
        options = ["--vary, whose keys must stay"] * (self.vary.keys() != other.vary.keys())
        options += ["--universal"] * (self.universal != other.universal)
        digests = {_canonical(each.settings): each.digest for each in self.variants}
        alike = [
            digests[cell] == each.digest
            for each in played
            if (cell := _canonical(each.settings)) in digests
        ]
        if alike and all(alike):  # `scenario` may still differ, if it has the first varied values
            return options
        ours, theirs = self.scenario, other.scenario
        keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        if alike and not keys:
            keys = ["the contents of a trace or one of your modules or classes"]
        return keys + options

    def lacking(self, variant: Variant) -> dict[str, Any]:
        """Those of another sweep's variant's settings that are not among this one's values."""
        return {
            key: value
            for key, value in variant.settings.items()
            if _canonical(value) not in map(_canonical, self.vary[key])
        }


@dataclass(frozen=True)
class Cell:
    """One combination of the varied values."""

    variant: int  # the number of its first variant
    settings: dict[str, Any]
    runs: int  # how many have finished
    figures: Any  # the task's own; see docs/reference/sweeps.md
    counts: dict[str, Estimate]  # the mean of each of the task's `COUNTS` that all its runs have
    warden: dict[str, Any] | None = None  # by mode: a `banditfleet.covert.Watch`, as a dictionary


class SimulatedRun(NamedTuple):
    """What a sweep keeps of one run."""

    summary: BaseModel
    curves: Mapping[str, list[float]] = {}  # each has one value for each of `rounds`
    counts: Mapping[str, int] = {}  # how often something happened that the summary does not show
    rounds: Sequence[int] = ()  # from `curve_rounds`


class CurveKind(NamedTuple):
    title: str
    is_share: bool = False


def curve_rounds(rounds: int, changes: Iterable[Iterable[int]] = ()) -> list[int]:
    """The rounds at which curves have a point: ⌈n·(i/100)²⌉ for i from 1 to 100, and `changes`.

    The first lie closest together early in the run, where most happens. A sweep's folder stores
    no rounds for a run that has only those, so the formula is part of its format.

    `changes` has, for each kind of change, the rounds after which one comes. Each kind is thinned
    by itself, so that a thousand steps of drift do not crowd out one machine's turning.
    """
    points = {-(-rounds * i * i // _CURVE_POINTS**2) for i in range(1, _CURVE_POINTS + 1)}
    for kind in changes:
        within = sorted(round for round in kind if 0 < round < rounds)
        last = len(within) - 1
        points.update(
            within[last * i // (_MOST_CHANGES - 1)] for i in range(_MOST_CHANGES if within else 0)
        )
    return sorted(points)


class TaskSweep(Protocol):
    """Many simulated runs: how they are played, scored and shown."""

    # Playing

    def is_compiled(self, plan: Any) -> bool:
        """Whether its runs release the GIL, so that they need only threads, and no processes."""

    def kernels(self, plan: Any) -> Sequence[Kernel[Any]]:
        """What `play` compiles, with the task's own loop first."""

    def plain_run_s(self, plan: Any) -> float:
        """About how long one run takes if it is played `plain`."""

    def play(
        self, plan: Any, seeds: Sequence[int], abandoned: threading.Event | None, *, plain: bool
    ) -> Sequence[SimulatedRun]:
        """For each seed, on one core: the summary that `run` would give, its curves and counts.

        They are the same in `plain` Python, which needs no kernel.
        """

    @property
    def placements(self) -> Callable[[Any], Sequence[Any]] | None:
        """For `--universal`: a plan, and then each other placement of its faulty machines."""

    @property
    def play_warden(self) -> Callable[[Grid, Any], dict[str, Any]] | None:
        """For `--warden`: how well a warden does against a plan, by mode."""

    # Scoring

    def ground_truth(self, plan: Any) -> dict[str, Any]:
        """The fields of `Variant` that `row` and `figures` need, since they get no plan."""

    def parse(self, summary: str) -> Any:
        """A run's summary from its JSON."""

    def row(self, variant: Variant, run: Any) -> dict[str, Any]:
        """A run's columns in runs.csv."""

    def figures(
        self,
        grid: Grid,
        placed: Sequence[tuple[Variant, Iterable[Any]]],
        counts: Mapping[str, Sequence[int]],
    ) -> Any:
        """A cell's figures, from the runs of each of its placements. Only the first must have runs.

        `counts` has those that all runs of the first placement have, with a value for each run.
        The result is a pydantic model, whose `columns()` gives each heading a figure and a format.
        """

    # Showing

    COST: str  # what the task keeps low: both a figure and a column of `row`
    COST_TITLE: str  # its name at the start of a sentence
    AXIS_TITLES: dict[str, str]  # longer forms of some headings, for charts
    CURVES: dict[str, CurveKind]  # by their columns in curves.csv
    COUNTS: dict[str, str]  # the headings of the counts whose mean is shown, by column in runs.csv

    def idle_columns(self, grid: Grid) -> set[str]:
        """The headings whose figures say nothing in this sweep, whatever its runs gave."""

    def error_counts(self, grid: Grid, cells: Sequence[Cell]) -> Iterator[str]:
        """Sentences for the report, on how many runs went wrong."""

    def notes(self, grid: Grid, cells: Sequence[Cell]) -> Iterator[str]:
        """The terminal's footnotes to the table."""

    def details(self, grid: Grid, cells: Sequence[Cell]) -> Iterator[RenderableType]:
        """What the terminal shows below the footnotes."""


def sweep_of(task: str) -> TaskSweep:
    return cast(TaskSweep, task_part(task, "sweep"))


def check_vary(vary: Mapping[str, Iterable[Any]], name_class: NameClass) -> dict[str, list[Any]]:
    checked = {}
    for key, values in vary.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise InputError(f"vary: {key} needs a list of values")
        try:
            checked[key] = [None if v is None else plain(v, (key,), name_class) for v in values]
        except ScenarioError as error:
            raise InputError(f"vary: {error}") from None
        if not checked[key] or len(set(map(_canonical, checked[key]))) < len(checked[key]):
            raise InputError(f"--vary {key}: list one or more values, each of them once")
    if (cells := math.prod(map(len, checked.values()))) > MAX_CELLS:
        raise InputError(f"--vary makes {cells:,} combinations; a sweep has at most {MAX_CELLS:,}")
    return checked


def lay_out(
    base: Plan, runs: int, vary: dict[str, list[Any]], held: dict[str, str], *, universal: bool
) -> tuple[Grid, list[Plan]]:
    """The grid and each variant's plan. Every plan is checked before any is played."""
    if runs < 1:
        raise InputError(f"--runs must be at least 1, not {runs}")
    task = sweep_of(base.task_name)
    if universal and task.placements is None:
        raise InputError("--universal is for fleets; a covert task has one machine")
    plans: list[Plan] = []
    variants = []
    machine_runs = 0
    for values in product(*vary.values()):
        settings = dict(zip(vary, values, strict=True))
        cell = load(base, overrides=settings)
        if cell.devices:
            raise InputError(
                f"A real device cannot be simulated: {listing(sorted(cell.devices))}. "
                "Use `run`, and then simulate the trace that `export` makes of it."
            )
        if cell.is_endless:
            raise InputError("A run with no end cannot be simulated. Give the scenario rounds.")
        if cell.task_name != base.task_name:
            raise InputError("--vary task: a sweep has one task. Run one sweep for each.")
        # A class could crash this process, so the workers that play it make its dry runs.
        check_own_code(cell, dry_runs=task.is_compiled(cell))
        digest = _digest(cell, held)
        shared: dict[str, Any] = {"settings": settings, "seed": cell.seed, "digest": digest}
        placed = task.placements(cell) if universal and task.placements else [cell]
        for placement, plan in enumerate(placed):
            plans.append(plan)
            variants.append(Variant(placement=placement, **shared, **task.ground_truth(plan)))
        machine_runs += runs * len(placed) * len(cell.machine_ids)
        if runs * len(plans) > MAX_RUNS or machine_runs > MAX_MACHINE_RUNS:
            raise InputError(
                f"A sweep has at most {MAX_RUNS:,} runs, with {MAX_MACHINE_RUNS:,} machines "
                "in all of them together. Lower --runs, or split the sweep with --seed."
            )
    grid = Grid(
        task=base.task_name,
        seed=base.seed,
        runs=runs,
        vary=vary,
        universal=universal,
        scenario=base.fingerprint(),
        variants=variants,
        held=held,
    )
    return grid, plans


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _digest(plan: Plan, held: Mapping[str, str]) -> str:
    digest = hashlib.sha256(_canonical(plan.fingerprint()).encode())
    for _, source in sorted(plan.modules.sources.items()):
        digest.update(source)
    for name in sorted(held.keys() & plan.classes):
        digest.update(held[name].encode())
    return digest.hexdigest()[:16]
