"""Driving the compiled kernel: one plan, many seeds."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from threading import Event

from banditfleet.scenario import FleetPlan
from banditfleet.scoring import Tally, summarize
from banditfleet.simulator import kernel, tables
from banditfleet.simulator.compiling import compiled
from banditfleet.simulator.tables import Court, Fleet, Tables
from banditfleet.simulator.threads import map_seeds
from banditfleet.summary import Summary
from banditfleet_agent import evidence, selection
from banditfleet_agent.rules import algorithm2, base, charges, paper, spans, trial, votes, witnesses
from banditfleet_core import indices, intervals
from banditfleet_core.streams import derive
from banditfleet_machines import faults, rewards

_STEPS = (indices, intervals, faults, rewards, selection, evidence)
_RULES = (algorithm2, base, charges, spans, trial, votes, witnesses)
_play = compiled(kernel.play, tables, *_STEPS, *_RULES, allocates=False)

_SLICE_CELLS = 5_000_000  # rounds × machines × arms between two looks for Ctrl-C


def simulate(
    plan: FleetPlan, seeds: Sequence[int], threads: int | None, abandoned: Event | None
) -> list[Summary]:
    bandits = [machine.bandit for machine in plan.machines.values() if machine.bandit]
    laid_out = Tables(plan.agent, bandits)
    # Playing no round loads or compiles the kernel in this thread, where Ctrl-C can stop it.
    _play(laid_out.setup, laid_out.world, laid_out.open_fleet(0), laid_out.open_court(), 0, 0, 0)
    return map_seeds(partial(_run, plan, laid_out), seeds, threads, abandoned)


def _run(plan: FleetPlan, laid_out: Tables, seed: int, abandoned: Event) -> Summary:
    setup, world = laid_out.setup, laid_out.world
    fleet, court = laid_out.open_fleet(seed), laid_out.open_court()
    key = derive(seed, "selection")
    step = max(_SLICE_CELLS // fleet.indices.size, 1)
    played = 0
    while played < setup.rounds and not (fleet.machines["excluded"].all() or abandoned.is_set()):
        played = _play(setup, world, fleet, court, key, played, min(played + step, setup.rounds))
    tally = Tally(
        outcome="all-excluded" if fleet.machines["excluded"].all() else "completed",
        rounds=played,
        counts=court.ledger.counts,
        sums=court.ledger.sums,
        pulled=[fleet.pulled[first:end] for first, end in pairwise(laid_out.tally_rows)],
        verdicts=_verdicts(fleet, court),
        unreachable=set(),
    )
    return summarize(plan.with_seed(seed), tally)


def _verdicts(fleet: Fleet, court: Court) -> dict[int, tuple[int, str, bool]]:
    verdicts = {}
    for machine in fleet.machines["convicted_at"].nonzero()[0].tolist():
        state, line = fleet.machines[machine], court.lines[machine]
        rule = paper.rule_name(line) if line else charges.RULES[court.docket[machine]["rule"]]
        verdicts[machine] = int(state["convicted_at"]), rule, bool(state["excluded"])
    return verdicts
