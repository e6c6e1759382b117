"""The fleet without a network, at compiled speed. Each seed's summary equals that of a real run."""

import gc
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from threading import Event
from typing import TYPE_CHECKING

import numpy as np

from banditfleet.simulation.grid import SimulatedRun
from banditfleet.simulation.workers import map_seeds
from banditfleet.tasks.fleet.regret import regret
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.simulator import kernel
from banditfleet.tasks.fleet.simulator.pulling import World
from banditfleet.tasks.fleet.simulator.tables import RunState, Setup, Tables
from banditfleet.tasks.fleet.summary import Summary, Tally, summarize
from banditfleet_agent.comparison.state import NO_RULE, State
from banditfleet_agent.exclusion import calibrated, paper
from banditfleet_core.errors import BanditfleetError, InputError
from banditfleet_core.names import listing
from banditfleet_core.streams import machine_seed
from banditfleet_core.usercode.calling import failure

if TYPE_CHECKING:
    from banditfleet.tasks.fleet.simulator.linking import Callbacks

_SLICE_CELLS = 5_000_000  # rounds × machines × arms between two looks for Ctrl-C
_DECIMALS = 4  # of a curve's values


def simulate_seeds(
    plan: FleetPlan, seeds: Sequence[int], threads: int | None = None
) -> list[Summary]:
    """One summary for each seed. A compiled plan uses `threads` cores, or else all of them."""
    job = partial(_run_or_blame, plan, _prepared(plan))
    return [summary for summary, _ in map_seeds(job, seeds, threads if is_compiled(plan) else 1)]


def simulate_with_curves(
    plan: FleetPlan, seeds: Sequence[int], abandoned: Event | None
) -> list[SimulatedRun]:
    """The same on one core, with each run's curves. It gives up once `abandoned` is set."""
    tables = _prepared(plan)
    faulty = len(faulty_machines(plan))
    runs = []
    for summary, fleet in map_seeds(partial(_run_or_blame, plan, tables), seeds, 1, abandoned):
        points, second_chances = fleet.points, int(fleet.progress[0]["second_chances"])
        curves = {"regret": regret(plan, tables.curve_rounds, points["earned"])}
        curves |= {"caught": points["caught"] / faulty} if faulty else {}
        rounded = {name: (each.round(_DECIMALS) + 0.0).tolist() for name, each in curves.items()}
        runs.append(SimulatedRun(summary, rounded, {"second_chances": second_chances}))
    return runs


def is_compiled(plan: FleetPlan) -> bool:
    """Users' classes hold the GIL."""
    return not plan.classes


def faulty_machines(plan: FleetPlan) -> dict[str, int]:
    """Those that turn before the last round, each with its last honest one."""
    return {id: at for id, at in plan.turns(()).items() if at < plan.agent.rounds}


def _prepared(plan: FleetPlan) -> Tables:
    if plan.devices:
        raise InputError(f"A real device cannot be simulated: {listing(sorted(plan.devices))}.")
    tables, is_first = Tables(plan), not _kernel.cache_info().currsize
    calibrated.link_user_code(state := tables.agent_state(0))
    # Playing no round loads or compiles the kernel in this thread, where Ctrl-C can stop it.
    _kernel()(tables.setup, tables.world, tables.run_state(0), state, 0, 0)
    if is_first:  # compiling leaves the state in a reference cycle, and it may take gigabytes
        del state
        gc.collect()
    return tables


@cache
def _kernel() -> Callable[..., int]:
    from banditfleet_agent.jit.by_address import pass_by_address  # these load Numba
    from banditfleet_agent.jit.compiling import compiled

    pass_by_address(Setup, World, RunState)
    return compiled(kernel.play, allocates=False)


def _run_or_blame(
    plan: FleetPlan, tables: Tables, seed: int, abandoned: Event
) -> tuple[Summary, RunState]:
    """Machine code knows no lines. So a user's file that fails is run again as plain Python."""
    try:
        return _run(plan, tables, seed, abandoned)
    except Exception as error:
        if isinstance(error, BanditfleetError) or not plan.files:
            raise
        from banditfleet.tasks.fleet.simulator import inprocess

        inprocess.play(plan.with_seed(seed))
        raise failure(f"Compiled, {' or '.join(plan.files)}", error) from error


def _callbacks(plan: FleetPlan, seed: int, fleet: RunState, state: State) -> dict[str, "Callbacks"]:
    if not plan.classes:
        return {}
    from banditfleet.tasks.fleet.simulator.linking import Callbacks

    made = {}
    for number, (id, machine) in enumerate(plan.machines.items()):
        if bandit := machine.bandit:
            create = partial(bandit.create_objects, plan.agent.rounds, machine_seed(seed, id))
            made[id] = Callbacks(bandit, create, fleet.machines[number], state.evidence, number)
    return made


def _run(plan: FleetPlan, tables: Tables, seed: int, abandoned: Event) -> tuple[Summary, RunState]:
    """The run's summary, and its points."""
    setup, world = tables.setup, tables.world
    fleet, state = tables.run_state(seed), tables.agent_state(seed)
    callbacks = _callbacks(plan, seed, fleet, state)
    boots = [f for f in reversed(plan.faults) if f.verb.boots] if callbacks else []
    step = max(_SLICE_CELLS // fleet.indices.size, 1)
    played, excluded = 0, state.roster.excluded
    while played < setup.rounds and not (excluded.all() or abandoned.is_set()):
        while boots and boots[-1].at == played:
            callbacks[boots.pop().target].reboot()
        until = min(played + step, boots[-1].at if boots else setup.rounds)
        played = _kernel()(setup, world, fleet, state, played, until)
        for each in callbacks.values():
            each.objects.save([])  # it raises where `run` would, on a state that cannot be kept
    tally = Tally(
        outcome="all-excluded" if excluded.all() else "completed",
        rounds=played,
        evidence=state.evidence,
        roster=state.roster,
        pulled=[fleet.pulled[first:end] for first, end in pairwise(tables.tally_rows)],
        verdicts=_verdicts(plan, fleet, state),
    )
    return summarize(plan.with_seed(seed), tally), fleet


def _verdicts(plan: FleetPlan, fleet: RunState, state: State) -> dict[int, tuple[int, str]]:
    verdicts, names, rules = {}, calibrated.rule_names(plan.agent), state.machines["rule"]
    for machine in np.flatnonzero((rules != NO_RULE) | (fleet.lines > 0)).tolist():
        line = fleet.lines[machine]
        rule = paper.rule_name(line) if line else names[rules[machine]]
        verdicts[machine] = int(fleet.machines[machine]["excluded_at"]), rule
    return verdicts
