"""Simulates a fleet with no network, compiled or not. Each seed gives a real run's summary."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import numpy as np

from banditfleet.simulation.grid import SimulatedRun
from banditfleet.simulation.payback import announce_compiling
from banditfleet.simulation.workers import map_seeds
from banditfleet.tasks.fleet.ending import best_arms, ends_on
from banditfleet.tasks.fleet.regret import from_digits, regret
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.simulator import kernel
from banditfleet.tasks.fleet.simulator.linking import Callbacks, StateLostError, link_files
from banditfleet.tasks.fleet.simulator.tables import CALIBRATED, PAPER, RunState, Setup, Tables
from banditfleet.tasks.fleet.summary import Summary, Tally, summarize
from banditfleet_agent.comparison.cost import plain_check_s
from banditfleet_agent.comparison.state import NO_RULE, State
from banditfleet_agent.comparison.unjudged import Doubts, doubt_all, find_doubts
from banditfleet_agent.exclusion import calibrated, paper
from banditfleet_agent.jit.kernels import Kernel
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.errors import BanditfleetError, InputError
from banditfleet_core.names import listing
from banditfleet_core.streams import machine_seed
from banditfleet_core.usercode.calling import NeedsPython, describe

# A run is played in slices, and can be interrupted only between two. These are their sizes.
_SLICE_CELLS = 5_000_000  # rounds × machines × arms
_PLAIN_SLICE_PULLS = 20_000
_DECIMALS = 4  # of a curve's values

_SIMULATOR = Kernel(kernel.play, compile_s=5.0)

# For `plain_run_s`.
_PULL_S, _REQUEST_S, _BATCH_S = 1.5e-6, 35e-6, 150e-6
_CURVE_BATCHES = 100  # each point of the curves ends a batch


class _Result(NamedTuple):
    summary: Summary
    earned: Floats  # up to each round of the curves,
    caught: Ints  # and how many faulty machines were excluded by then
    second_chances: int
    before_ending: Ints  # the commands up to `Tables.ending_after`, by machine and arm


def simulate_seeds(
    plan: FleetPlan, seeds: Sequence[int], threads: int | None = None
) -> list[Summary]:
    """One summary for each seed. A compiled plan uses `threads` cores, or else all of them."""
    job = _compiled_player(plan, _prepared(plan))
    return [each.summary for each in map_seeds(job, seeds, threads if is_compiled(plan) else 1)]


def simulate_with_curves(
    plan: FleetPlan, seeds: Sequence[int], abandoned: Event | None, *, plain: bool = False
) -> list[SimulatedRun]:
    """Each seed's summary, curves and counts, on one core. It gives up once `abandoned` is set."""
    tables = _prepared(plan)
    job = partial(_play_in_python, plan, tables) if plain else _compiled_player(plan, tables)
    faulty = len(faulty_machines(plan))
    best = best_arms(plan, faulty_machines(plan))
    runs = []
    for result in map_seeds(job, seeds, 1, abandoned):
        curves = {"regret": regret(plan, tables.curve_rounds, result.earned)}
        curves |= {"caught": result.caught / faulty} if faulty else {}
        rounded = {name: (each.round(_DECIMALS) + 0.0).tolist() for name, each in curves.items()}
        counts = {"second_chances": result.second_chances}
        if best.any():
            counts["on_best_arm"] = int(ends_on(best, result.summary, result.before_ending))
        runs.append(SimulatedRun(result.summary, rounded, counts, tables.curve_rounds))
    return runs


def is_compiled(plan: FleetPlan) -> bool:
    """Whether it has no users' classes. Those run as plain Python, so threads would not help."""
    return not plan.classes


def kernels(plan: FleetPlan) -> list[Kernel[Any]]:
    return [_SIMULATOR, calibrated.CHECKS] if plan.agent.exclusion.compares else [_SIMULATOR]


def plain_run_s(plan: FleetPlan) -> float:
    """About how long one run takes in plain Python, in the seconds of `jit.kernels`."""
    agent, rounds = plan.agent, plan.agent.rounds
    batches = min(rounds // agent.exclusion.check_every + _CURVE_BATCHES, rounds)
    if agent.exclusion.rules == "paper":  # after its warm-up, it judges every round
        warm_up = min(paper.warm_up(rounds), rounds)
        if {13, 15} & set(agent.exclusion.lines):  # which soon exclude every machine
            rounds, batches = warm_up, batches * warm_up // rounds
        batches += rounds - warm_up
    pulls = rounds * agent.h
    requests = min(batches * len(agent.machines), pulls)
    run_s = pulls * _PULL_S + requests * _REQUEST_S + batches * _BATCH_S
    if agent.exclusion.compares:
        run_s += rounds // agent.period * plain_check_s(agent, binary=plan.may_be_binary)
    return run_s


def faulty_machines(plan: FleetPlan) -> dict[str, int]:
    """The machines that turn faulty before the run ends, each with its last honest round."""
    return {id: at for id, at in plan.last_honest_rounds(()).items() if at < plan.agent.rounds}


def _prepared(plan: FleetPlan) -> Tables:
    if plan.devices:
        raise InputError(f"A real device cannot be simulated: {listing(sorted(plan.devices))}.")
    tables = Tables(plan)
    # Users' files are compiled even for plain Python, so that a short sweep refuses no less.
    if plan.files:
        link_files(plan, tables)
        calibrated.link_user_code(tables.agent_state(0))
    return tables


def _compiled_player(plan: FleetPlan, tables: Tables) -> Callable[[int, Event], _Result]:
    """It loads or compiles the kernels in this thread, where Ctrl-C can stop that."""
    state = tables.agent_state(0)
    if tables.setup.rules == CALIBRATED:
        checks = calibrated.CHECKS.address_for(state, 0, 0, 0, announce=announce_compiling)
        tables.setup = tables.setup._replace(checks=checks)
    sample = tables.setup, tables.world, tables.run_state(0), state, 0, 0
    play = _SIMULATOR.compiled_for(*sample, announce=announce_compiling)
    return partial(_play, plan, tables, play)


def _play(
    plan: FleetPlan, tables: Tables, play: Callable[..., int], seed: int, abandoned: Event
) -> _Result:
    """A user's compiled code raises wherever it cannot be sure to give what plain Python gives.

    The run is then played again in plain Python, which either finishes it or stops as `run` would.
    So is one in which a restart loses a class's state.
    """
    try:
        return _play_compiled(plan, tables, play, seed, abandoned)
    except StateLostError:
        return _play_in_python(plan, tables, seed, abandoned)
    except Exception as error:
        if isinstance(error, BanditfleetError) or not plan.files:
            raise
        reason = str(error) if isinstance(error, NeedsPython) else f"of {describe(error)}"
    result = _play_in_python(plan, tables, seed, abandoned)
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


def _play_in_python(plan: FleetPlan, tables: Tables, seed: int, abandoned: Event) -> _Result:
    from banditfleet.tasks.fleet.simulator.inprocess import InProcessRun  # few sweeps need it

    plan = plan.with_seed(seed)
    # As in the kernel, a batch is as long as it can be, and no clock paces it.
    timing, batch = replace(plan.agent.timing, round_s=0.0), plan.agent.exclusion.check_every
    run = InProcessRun(replace(plan, agent=replace(plan.agent, timing=timing, batch=batch)))
    faulty, points = faulty_machines(plan), len(tables.curve_rounds)
    earned, caught = np.zeros(points), np.zeros(points, np.int64)
    played, step = 0, max(_PLAIN_SLICE_PULLS // plan.agent.h, 1)
    before_ending = run.commands()
    for point, round in enumerate(tables.curve_rounds):
        while played < round and not abandoned.is_set():
            played = _slice_end(tables, played, min(played + step, round))
            run.play_through(played)
            if played == tables.ending_after:
                before_ending = run.commands()
        earned[point] = from_digits((run.pulled()[..., None] * tables.setup.worth).sum(axis=(0, 1)))
        caught[point] = sum(run.excluded_at(id) > last_honest for id, last_honest in faulty.items())
    return _Result(run.summary(), earned, caught, run.second_chances, before_ending)


def _slice_end(tables: Tables, played: int, until: int) -> int:
    """A slice stops where the run's ending begins, so that the commands can be read there."""
    return tables.ending_after if played < tables.ending_after < until else until


def _callbacks(plan: FleetPlan, seed: int, fleet: RunState, state: State) -> dict[str, Callbacks]:
    if not plan.classes:
        return {}
    made = {}
    for number, (id, machine) in enumerate(plan.machines.items()):
        if bandit := machine.bandit:
            create = partial(bandit.create_objects, plan.agent.rounds, machine_seed(seed, id))
            made[id] = Callbacks(bandit, create, fleet.machines[number], state.evidence, number)
    return made


def _play_compiled(
    plan: FleetPlan, tables: Tables, play: Callable[..., int], seed: int, abandoned: Event
) -> _Result:
    setup, world = tables.setup, tables.world
    fleet, state = tables.run_state(seed), tables.agent_state(seed)
    callbacks = _callbacks(plan, seed, fleet, state)
    faults = reversed(plan.fleet_faults) if callbacks else ()
    restarts = [fault for fault in faults if fault.verb.boots]
    step = max(_SLICE_CELLS // fleet.indices.size, 1)
    played, excluded = 0, state.roster.excluded
    before_ending = state.evidence.counts.copy()
    while played < setup.rounds and not (excluded.all() or abandoned.is_set()):
        while restarts and restarts[-1].at == played:
            id = restarts.pop().target
            callbacks[id].restart(fleet.memory[plan.agent.machines.index(id)])
        until = min(played + step, restarts[-1].at if restarts else setup.rounds)
        played = play(setup, world, fleet, state, played, _slice_end(tables, played, until))
        if played == tables.ending_after:
            before_ending = state.evidence.counts.copy()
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
    earned = from_digits(points["earned"])
    return _Result(summary, earned, points["caught"], second_chances, before_ending)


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
