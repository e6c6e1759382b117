"""Simulates a fleet in compiled code, with no network. Each seed gives a real run's summary."""

import gc
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from threading import Event
from typing import NamedTuple

import numpy as np

from banditfleet.scenario.faults import UNDOES
from banditfleet.simulation.grid import SimulatedRun
from banditfleet.simulation.workers import map_seeds
from banditfleet.tasks.fleet.regret import regret
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.simulator import kernel
from banditfleet.tasks.fleet.simulator.linking import Callbacks, link_files
from banditfleet.tasks.fleet.simulator.tables import CALIBRATED, PAPER, RunState, Setup, Tables
from banditfleet.tasks.fleet.summary import Summary, Tally, summarize
from banditfleet_agent.comparison.state import NO_RULE, State
from banditfleet_agent.comparison.unjudged import Doubts, doubt_all, find_doubts
from banditfleet_agent.exclusion import calibrated, paper
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.errors import BanditfleetError, InputError
from banditfleet_core.names import listing
from banditfleet_core.streams import machine_seed
from banditfleet_core.usercode.calling import NeedsPython, describe

# A run is played in slices, and can be interrupted only between two. These are their sizes.
_SLICE_CELLS = 5_000_000  # rounds × machines × arms
_PLAIN_SLICE_PULLS = 20_000
_DECIMALS = 4  # of a curve's values


class _Result(NamedTuple):
    summary: Summary
    earned: Floats  # up to each round of the curves,
    caught: Ints  # and how many faulty machines were excluded by then
    second_chances: int


def simulate_seeds(
    plan: FleetPlan, seeds: Sequence[int], threads: int | None = None
) -> list[Summary]:
    """One summary for each seed. A compiled plan uses `threads` cores, or else all of them."""
    job = partial(_play, plan, _prepared(plan))
    return [each.summary for each in map_seeds(job, seeds, threads if is_compiled(plan) else 1)]


def simulate_with_curves(
    plan: FleetPlan, seeds: Sequence[int], abandoned: Event | None
) -> list[SimulatedRun]:
    """Each seed's summary, curves and counts, on one core. It gives up once `abandoned` is set."""
    tables = _prepared(plan)
    faulty = len(faulty_machines(plan))
    runs = []
    for result in map_seeds(partial(_play, plan, tables), seeds, 1, abandoned):
        curves = {"regret": regret(plan, tables.curve_rounds, result.earned)}
        curves |= {"caught": result.caught / faulty} if faulty else {}
        rounded = {name: (each.round(_DECIMALS) + 0.0).tolist() for name, each in curves.items()}
        counts = {"second_chances": result.second_chances}
        runs.append(SimulatedRun(result.summary, rounded, counts, tables.curve_rounds))
    return runs


def is_compiled(plan: FleetPlan) -> bool:
    """Whether it has no users' classes. Those run as plain Python, so threads would not help."""
    return not plan.classes


def faulty_machines(plan: FleetPlan) -> dict[str, int]:
    """The machines that turn faulty before the run ends, each with its last honest round."""
    return {id: at for id, at in plan.last_honest_rounds(()).items() if at < plan.agent.rounds}


def _prepared(plan: FleetPlan) -> Tables:
    if plan.devices:
        raise InputError(f"A real device cannot be simulated: {listing(sorted(plan.devices))}.")
    tables, is_first = Tables(plan), not _kernel.cache_info().currsize
    if plan.files:
        link_files(plan, tables)
    calibrated.link_user_code(state := tables.agent_state(0))
    # Playing no round loads or compiles the kernel in this thread, where Ctrl-C can stop it.
    _kernel()(tables.setup, tables.world, tables.run_state(0), state, 0, 0)
    if is_first:  # compiling leaves the state in a reference cycle, and it may take gigabytes
        del state
        gc.collect()
    return tables


@cache
def _kernel() -> Callable[..., int]:
    from banditfleet_agent.jit.compiling import compiled  # it loads Numba

    return compiled(kernel.play, allocates=False)


def _play(plan: FleetPlan, tables: Tables, seed: int, abandoned: Event) -> _Result:
    """A user's compiled code raises wherever it cannot be sure to give what plain Python gives.

    The run is then played again in plain Python, which either finishes it or stops as `run` would.
    """
    try:
        return _play_compiled(plan, tables, seed, abandoned)
    except Exception as error:
        if isinstance(error, BanditfleetError) or not plan.files:
            raise
        reason = str(error) if isinstance(error, NeedsPython) else f"of {describe(error)}"
    result = _play_in_python(plan.with_seed(seed), tables.curve_rounds, abandoned)
    if not abandoned.is_set():
        _warn_once(plan.agent.modules.folder, " or ".join(plan.files), reason)
    return result


@cache
def _warn_once(folder: Path, files: str, reason: str) -> None:
    print(
        "Some runs are played in plain Python, which gives the same results far more slowly. "
        f"The compiled code of {files} in {folder} gave up, because {reason}.",
        file=sys.stderr,
    )


def _play_in_python(plan: FleetPlan, curve_rounds: list[int], abandoned: Event) -> _Result:
    from banditfleet.tasks.fleet.simulator.inprocess import InProcessRun  # few sweeps need it

    run, faulty = InProcessRun(plan), faulty_machines(plan)
    earned, caught = np.zeros(len(curve_rounds)), np.zeros(len(curve_rounds), np.int64)
    played, step = 0, max(_PLAIN_SLICE_PULLS // plan.agent.h, 1)
    for point, round in enumerate(curve_rounds):
        while played < round and not abandoned.is_set():
            played = min(played + step, round)
            run.play_through(played)
        summary = run.summary()
        assert summary.regret is not None  # only a real device has none
        # Once all machines are excluded, the summary's regret is that of the whole run.
        counted = plan.agent.rounds if summary.outcome == "all-excluded" else summary.rounds
        earned[point] = regret(plan, counted, earned=0.0) - summary.regret
        excluded_at = {id: summary.machines[id].excluded_at or 0 for id in faulty}
        caught[point] = sum(excluded_at[id] > last_honest for id, last_honest in faulty.items())
    return _Result(summary, earned, caught, run.second_chances)


def _callbacks(plan: FleetPlan, seed: int, fleet: RunState, state: State) -> dict[str, Callbacks]:
    if not plan.classes:
        return {}
    made = {}
    for number, (id, machine) in enumerate(plan.machines.items()):
        if bandit := machine.bandit:
            create = partial(bandit.create_objects, plan.agent.rounds, machine_seed(seed, id))
            made[id] = Callbacks(bandit, create, fleet.machines[number], state.evidence, number)
    return made


def _play_compiled(plan: FleetPlan, tables: Tables, seed: int, abandoned: Event) -> _Result:
    setup, world = tables.setup, tables.world
    fleet, state = tables.run_state(seed), tables.agent_state(seed)
    callbacks = _callbacks(plan, seed, fleet, state)
    faults = reversed(plan.fleet_faults) if callbacks else ()
    comebacks = [fault for fault in faults if fault.do in UNDOES or fault.verb.boots]
    step = max(_SLICE_CELLS // fleet.indices.size, 1)
    played, excluded = 0, state.roster.excluded
    while played < setup.rounds and not (excluded.all() or abandoned.is_set()):
        while comebacks and comebacks[-1].at == played:
            fault = comebacks.pop()
            callbacks[fault.target].come_back(reboots=fault.verb.boots)
        until = min(played + step, comebacks[-1].at if comebacks else setup.rounds)
        played = _kernel()(setup, world, fleet, state, played, until)
    tally = Tally(
        outcome="all-excluded" if excluded.all() else "completed",
        rounds=played,
        evidence=state.evidence,
        roster=state.roster,
        pulled=[fleet.pulled[first:end] for first, end in pairwise(tables.tally_rows)],
        verdicts=_verdicts(plan, fleet, state),
        unjudged=_doubts(setup, state, played).unjudged,
    )
    summary, points = summarize(plan.with_seed(seed), tally), fleet.points
    second_chances = int(fleet.progress[0]["second_chances"])
    return _Result(summary, points["earned"], points["caught"], second_chances)


def _doubts(setup: Setup, state: State, played: int) -> Doubts:
    """What `Rules.doubts` gives."""
    if setup.rules == CALIBRATED:
        return find_doubts(state, played)
    if setup.rules == PAPER:
        return paper.paper_doubts(setup.paper, state.roster, played)
    return doubt_all(state.roster, "no-rules")


def _verdicts(plan: FleetPlan, fleet: RunState, state: State) -> dict[int, tuple[int, str]]:
    """For each convicted machine, the round of its exclusion and the name of the rule."""
    verdicts, names, rules = {}, calibrated.rule_names(plan.agent), state.machines["rule"]
    for machine in np.flatnonzero((rules != NO_RULE) | (fleet.lines > 0)).tolist():
        line = fleet.lines[machine]
        rule = paper.rule_name(line) if line else names[rules[machine]]
        verdicts[machine] = int(fleet.machines[machine]["excluded_at"]), rule
    return verdicts
