"""What a sweep consists of: one cell for each combination of the varied values."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from banditfleet.scenario.documents import plain
from banditfleet.scenario.errors import ScenarioError
from banditfleet.scenario.loading import check_classes, load
from banditfleet.scenario.plans import Plan
from banditfleet.tasks.protocol import task_names
from banditfleet_core.errors import InputError
from banditfleet_core.names import listing

MAX_CELLS = 10_000
MAX_RUNS = 1_000_000
MAX_MACHINE_RUNS = 10_000_000  # each machine of each run is about 130 bytes of summary


class Variant(BaseModel):
    """One plan of a sweep: a cell, with its faulty machines in one placement."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    settings: dict[str, Any]
    placement: int  # 0 is the scenario's own; the cell's other placements follow it
    seed: int  # the first
    digest: str  # of the scenario, its trace and the user's modules
    rounds: int = 0  # 0 if its runs have no curves
    faulty: dict[str, int] = {}  # each one's last honest round
    interchangeable: bool = False
    replayed: bool = False
    weak: list[str] = []  # those that their trace gives cause to exclude


class Grid(BaseModel):
    """All that is needed to make sense of a sweep's summaries."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    task: Literal[*task_names()]  # type: ignore[valid-type]
    seed: int
    runs: int  # of each variant
    vary: dict[str, list[Any]]
    universal: bool
    scenario: dict[str, Any]  # by dotted key
    variants: list[Variant]

    def differences(self, other: "Grid") -> list[str]:
        """What keeps the two from sharing runs. The number of runs does not."""
        ours, theirs = self.scenario, other.scenario
        keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        keys += ["--vary"] * (list(self.vary.items()) != list(other.vary.items()))
        keys += ["--universal"] * (self.universal != other.universal)
        if not keys and self.variants != other.variants:
            return ["what a trace or one of your modules holds"]
        return keys


def check_vary(vary: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    checked = {}
    for key, values in vary.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise InputError(f"vary: {key} needs a list of values")
        try:
            checked[key] = [None if value is None else plain(value, (key,)) for value in values]
        except ScenarioError as error:
            raise InputError(f"vary: {error}") from None
        if not checked[key] or len(set(map(repr, checked[key]))) < len(checked[key]):
            raise InputError(f"--vary {key}: list one or more values, each of them once")
    if (cells := math.prod(map(len, checked.values()))) > MAX_CELLS:
        raise InputError(f"--vary makes {cells:,} combinations; a sweep has at most {MAX_CELLS:,}")
    return checked


def lay_out(
    base: Plan, runs: int, vary: dict[str, list[Any]], *, universal: bool
) -> tuple[Grid, list[Plan]]:
    """The grid and each variant's plan. Every one is checked before any is played."""
    if runs < 1:
        raise InputError(f"--runs must be at least 1, not {runs}")
    task = base.task.sweep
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
        check_classes(cell)
        if cell.task is not base.task:
            raise InputError("--vary task: a sweep has one task. Run one sweep for each.")
        shared: dict[str, Any] = {"settings": settings, "seed": cell.seed, "digest": _digest(cell)}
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
    )
    return grid, plans


def _digest(plan: Plan) -> str:
    digest = hashlib.sha256(json.dumps(plan.fingerprint(), sort_keys=True).encode())
    for _, source in sorted(plan.modules.sources.items()):
        digest.update(source)
    return digest.hexdigest()[:16]
