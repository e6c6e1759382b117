"""How a sweep of fleets is played and scored: regret, faulty machines caught, false exclusions."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, compress
from threading import Event
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from banditfleet.display.text import counted
from banditfleet.simulation.estimates import Estimate, largest_mean, mean, median, share
from banditfleet.simulation.grid import Cell, CurveKind, Grid, SimulatedRun, Variant
from banditfleet.simulation.result import settings_text
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.scenario.repeatability import play_watched
from banditfleet.tasks.fleet.simulator import simulation
from banditfleet.tasks.fleet.summary import Summary
from banditfleet_core.errors import InputError
from banditfleet_core.names import listing
from banditfleet_machines.noise import Noise

if TYPE_CHECKING:
    from rich.console import RenderableType

COST, COST_TITLE = "regret", "Mean regret"
AXIS_TITLES = {
    "regret": "mean regret",
    "best arm": "share of runs that end on the best arm",
    "faulty caught": "share of faulty machines caught",
    "median round": "median round of exclusion",
    "false exclusions": "share of runs with a false exclusion",
}
CURVES = {
    "regret": CurveKind("mean regret"),
    "caught": CurveKind(AXIS_TITLES["faulty caught"], is_share=True),
}
COUNTS = {"second_chances": "second chances"}
MAX_PLACEMENTS = 1_000

_MOST_MACHINES = 20  # in the terminal's table of faulty machines
_Noises = tuple[tuple[int, Noise], ...]
_HONEST: _Noises = ((0, Noise()),)

is_compiled = simulation.is_compiled
kernels = simulation.kernels
plain_run_s = simulation.plain_run_s
parse = Summary.model_validate_json
play_warden = None


class Catches(BaseModel):
    model_config = ConfigDict(frozen=True)

    caught: Estimate
    caught_at: Estimate | None


class FleetFigures(BaseModel):
    model_config = ConfigDict(frozen=True)

    regret: Estimate
    median_regret: Estimate
    on_best_arm: Estimate | None  # the share of runs; None unless it is known for each of them
    caught: Estimate | None  # the share of faulty machines excluded; None if there are none
    caught_at: Estimate | None  # the median round of those exclusions; None if there was none
    wronged: Estimate  # the share of runs that suspected or excluded a machine while honest
    universal_regret: Estimate | None  # None unless all placements are alike or were played
    worst_placement: list[str] | None  # the faulty machines that gave it, if they were played
    machines: dict[str, Catches]  # the faulty ones
    excluded: dict[str, Catches]  # each machine that some run excluded, most often excluded first

    def columns(self) -> dict[str, tuple[Estimate | None, str]]:
        """The table's headings, each with its figure and format."""
        universal = {"universal regret": (self.universal_regret, ",.0f")}
        return {
            "regret": (self.regret, ",.0f"),
            "median regret": (self.median_regret, ",.0f"),
            **(universal if self.worst_placement is not None else {}),
            "best arm": (self.on_best_arm, ".1%"),
            "faulty caught": (self.caught, ".1%"),
            "median round": (self.caught_at, ",.0f"),
            "false exclusions": (self.wronged, ".1%"),
        }


def play(
    plan: FleetPlan, seeds: Sequence[int], abandoned: Event | None, *, plain: bool
) -> list[SimulatedRun]:
    simulate = partial(simulation.simulate_with_curves, plan, seeds, abandoned, plain=plain)
    if is_compiled(plan):
        return simulate()
    with plan.modules.importable():  # a Dask worker's other threads may play other scenarios
        plan.check_repeatable()
        return play_watched(plan.modules, repr(plan.resolved), simulate)


def ground_truth(plan: FleetPlan) -> dict[str, Any]:
    return {
        "rounds": plan.agent.rounds,
        "faulty": simulation.faulty_machines(plan),
        "interchangeable": interchangeable(plan),
        "replayed": plan.has_own_arms,
        "weak": _weak(plan),
        "judged": plan.agent.exclusion.compares or plan.agent.exclusion.rules == "paper",
    }


def _weak(plan: FleetPlan) -> list[str]:
    """The machines whose means in the trace differ from the others' by more than the tolerance.

    If the trace is replayed in order, that is all of them, since any may differ for a while.
    """
    if plan.trace is None:
        return []
    exclusion, ids = plan.agent.exclusion, list(plan.trace.rewards)
    means = np.vstack([each.means for each in plan.trace.rewards.values()])
    gaps = means.max() - means.max(axis=1)
    if exclusion.same_arms:
        gaps = np.maximum(gaps, np.abs(means - np.median(means, axis=0)).max(axis=1))
    weak = (gaps > exclusion.tolerance) | (plan.trace.course is not None)
    return list(compress(ids, weak))


def row(variant: Variant, run: Summary) -> dict[str, Any]:
    caught = _caught(variant, run)
    middle = median([list(caught.values())])
    return {
        "seed": run.seed,
        "outcome": run.outcome,
        "rounds_played": run.rounds,
        "pulls": run.pulls,
        "missed": run.missed,
        "reward": run.reward,
        "regret": run.regret,
        "best_arm": run.best_arm,
        "on_best_arm": None,  # unless the run has it among its counts
        "faulty": len(variant.faulty),
        "caught": len(caught),
        "caught_at": middle.value if middle else None,
        "wronged": _wronged(variant, run),
        "excluded": "; ".join(run.excluded),
    }


def figures(
    grid: Grid,
    placed: Sequence[tuple[Variant, Iterable[Summary]]],
    counts: Mapping[str, Sequence[int]],
) -> FleetFigures:
    variant, runs = placed[0]
    regrets, catches, exclusions, wronged = [], [], [], 0
    for run in runs:
        exclusions.append({id: run.machines[id].excluded_at or 0 for id in run.excluded})
        regrets.append(_regret(run))
        catches.append(_caught(variant, run))
        wronged += _wronged(variant, run) > 0
    regret, middle = mean(regrets), median([[each] for each in regrets])
    assert middle  # a cell has a run
    universal, worst = (regret if variant.interchangeable else None), None
    samples = [regrets, *([_regret(run) for run in others] for _, others in placed[1:])]
    if grid.universal and all(samples):
        universal = largest_mean(samples)
        means = [sum(sample) / len(sample) for sample in samples]
        worst = list(placed[means.index(max(means))][0].faulty)
    overall = _catches(catches, list(variant.faulty)) if variant.faulty else None
    on_best = counts.get("on_best_arm")
    return FleetFigures(
        regret=regret,
        median_regret=middle,
        on_best_arm=share(sum(on_best), len(on_best)) if on_best else None,
        caught=overall.caught if overall else None,
        caught_at=overall.caught_at if overall else None,
        wronged=share(wronged, len(regrets)),
        universal_regret=universal,
        worst_placement=worst,
        machines={id: _catches(catches, [id]) for id in variant.faulty},
        excluded=_excluded(exclusions),
    )


def _excluded(exclusions: list[dict[str, int]]) -> dict[str, Catches]:
    rounds = defaultdict(list)
    for run in exclusions:
        for id, round in run.items():
            rounds[id].append(round)
    order = sorted(rounds, key=lambda id: (-len(rounds[id]), np.median(rounds[id])))
    return {id: _catches(exclusions, [id]) for id in order}


def _regret(run: Summary) -> float:
    assert run.regret is not None  # only a device has no ground truth, and none is simulated
    return run.regret


def _caught(variant: Variant, run: Summary) -> dict[str, int]:
    """The round of each exclusion of a faulty machine that came after it had turned."""
    rounds = {id: run.machines[id].excluded_at or 0 for id in variant.faulty}
    return {id: round for id, round in rounds.items() if round > variant.faulty[id]}


def _wronged(variant: Variant, run: Summary) -> int:
    """How many honest machines a rule flagged, plus faulty ones excluded before they turned."""
    weak = set(variant.weak)
    return sum(
        machine.rule is not None or machine.readmissions > 0
        if id not in variant.faulty
        else machine.excluded_at is not None and machine.excluded_at <= variant.faulty[id]
        for id, machine in run.machines.items()
        if id not in weak
    )


def _catches(catches: list[dict[str, int]], machines: list[str]) -> Catches:
    rounds = [[caught[id] for id in machines if id in caught] for caught in catches]
    hits = sum(map(len, rounds)) / len(machines)
    return Catches(caught=share(hits, len(rounds)), caught_at=median(rounds))


def interchangeable(plan: FleetPlan) -> bool:
    """Whether the machines differ only in noise, so that every placement has the same regret."""
    return not (
        plan.has_own_arms
        or any(f.starts_or_ends_outage or f.do == "readmit" for f in plan.fleet_faults)
    )


def placements(plan: FleetPlan) -> list[FleetPlan]:
    """`plan`, and then each other way to assign its faulty machines' noises to the machines.

    The paper's universal regret (2) is the worst case over these.
    """
    written = {id: m.bandit.noises for id, m in plan.machines.items() if m.bandit and m.faulty}
    kinds = list(Counter(written.values()).items())
    ways = math.perm(len(plan.machines), len(written))
    if ways > MAX_PLACEMENTS * math.prod(math.factorial(count) for _, count in kinds):
        hint = " These machines are alike, so without it the regret is the universal regret."
        raise InputError(
            f"--universal tries at most {MAX_PLACEMENTS:,} placements, and {len(written):,} faulty "
            f"machines among {len(plan.machines):,} have more."
            + (hint if interchangeable(plan) else " Use fewer machines or fewer kinds of noise.")
        )
    others = (
        assignment for assignment in _assignments(plan.machine_ids, kinds) if assignment != written
    )
    return [plan, *(_placed(plan, assignment) for assignment in others)]


def _assignments(
    free: Sequence[str], kinds: Sequence[tuple[_Noises, int]]
) -> Iterator[dict[str, _Noises]]:
    if not kinds:
        yield {}
        return
    noises, count = kinds[0]
    for chosen in combinations(free, count):
        assigned = dict.fromkeys(chosen, noises)
        for rest in _assignments([id for id in free if id not in assigned], kinds[1:]):
            yield assigned | rest


def _placed(plan: FleetPlan, assignment: dict[str, _Noises]) -> FleetPlan:
    machines = {
        id: replace(machine, bandit=replace(machine.bandit, noises=assignment.get(id, _HONEST)))
        if machine.bandit and (machine.faulty or id in assignment)
        else machine
        for id, machine in plan.machines.items()
    }
    return replace(plan, machines=machines)


def idle_columns(grid: Grid) -> set[str]:
    idle = set() if _is_judged(grid) else {"faulty caught", "median round", "false exclusions"}
    if grid.runs <= 2:  # the median is then the mean
        idle.add("median regret")
    if not _has_faulty(grid):
        idle.add("universal regret")
    return idle


def _is_judged(grid: Grid) -> bool:
    return any(variant.judged for variant in grid.variants)


def _has_faulty(grid: Grid) -> bool:
    return any(variant.faulty for variant in grid.variants)


def error_counts(grid: Grid, cells: Sequence[Cell]) -> Iterator[str]:
    if not _is_judged(grid):
        return
    runs = counted(sum(cell.runs for cell in cells), "run")
    wrong = round(sum(cell.figures.wronged.value * cell.runs for cell in cells))
    yield f"Of {runs}, {f'{wrong:,}' if wrong else 'none'} had a false exclusion."
    yield from _second_chances(cells)


def notes(grid: Grid, cells: Sequence[Cell]) -> Iterator[str]:
    if any(cell.figures.on_best_arm for cell in cells):
        yield "Best arm is the share of runs whose remaining machines command it most at the end:"
        yield "in the last tenth of the rounds, or since the means last changed if that is later."
    if _is_judged(grid):
        yield "False exclusions are runs that suspect or exclude a machine while it is honest."
        if any(variant.weak for variant in grid.variants):
            yield "They leave out the machines that the trace itself may give cause to exclude."
        elif any(variant.replayed for variant in grid.variants):
            yield "Machines with no noise count as honest, even those with weak arms."
    yield from _second_chances(cells)
    if not _has_faulty(grid):
        return
    if grid.universal:
        yield "Universal regret is the highest over all placements of the faulty machines."
    elif all(cell.figures.universal_regret for cell in cells):
        yield "The machines differ only in noise, so regret is also the universal regret."
    else:
        yield "Add --universal for the worst case over which machines are faulty."


def _second_chances(cells: Sequence[Cell]) -> Iterator[str]:
    if any(
        cell.counts["second_chances"].value for cell in cells if "second_chances" in cell.counts
    ):
        yield "Second chances clear part of a machine's record, and so change the regret."
        yield "To measure a policy alone, add --set exclusion.rules=none."


def _who_was_excluded(cell: Cell) -> str:
    def in_words(id: str, each: Catches) -> str:
        if cell.runs == 1 and each.caught_at:
            return f"{id} at round {each.caught_at.value:,.0f}"
        return f"{id} in {round(each.caught.value * cell.runs):,} of {cell.runs:,} runs"

    who = listing((in_words(*each) for each in cell.figures.excluded.items()), 12)
    return f"Excluded{f', with {settings_text(cell.settings)}' if cell.settings else ''}: {who}."


def details(grid: Grid, cells: Sequence[Cell]) -> Iterator["RenderableType"]:
    # Imported here, since a process that only plays runs has no use for Rich.
    from rich.text import Text

    from banditfleet.display.sweep import terminal_table

    if excluding := [cell for cell in cells if cell.figures.excluded]:
        yield Text("\n".join(["", *map(_who_was_excluded, excluding[:_MOST_MACHINES])]))
    if grid.vary:
        return
    only: FleetFigures = cells[0].figures
    if only.worst_placement:
        yield Text(f"\nThe worst placement: {listing(only.worst_placement)}")
    if 1 < len(only.machines) <= _MOST_MACHINES and only.caught_at:
        rows = (
            [id, each.caught.text(".1%"), each.caught_at.text(",.0f") if each.caught_at else "-"]
            for id, each in only.machines.items()
        )
        yield ""
        yield terminal_table(["faulty machine", "caught", "median round"], *rows, labels=1)
