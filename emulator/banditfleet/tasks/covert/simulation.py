"""Covert runs with no network, compiled from the functions that the agent and the machine call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from threading import Event

import numpy as np

from banditfleet.simulation.workers import map_seeds
from banditfleet.tasks.covert.planning import CovertPlan
from banditfleet.tasks.covert.summary import CovertSummary, settings_of, summarize
from banditfleet_agent.covert import strategy
from banditfleet_agent.covert.ledger import Ledger
from banditfleet_agent.covert.strategy import (
    Constants,
    StrategyState,
    StreamKeys,
    add_reward,
    initial_state,
    stream_keys,
)
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.streams import machine_seed
from banditfleet_machines.covert import gaussian_reward, reward_key

UNDECIDED, UNFINISHED = -1, -2

_SLICE = 10_000  # pulls between two chances to hear Ctrl-C


def simulate_seeds(
    plan: CovertPlan,
    seeds: Sequence[int],
    threads: int | None = None,
    abandoned: Event | None = None,
) -> list[CovertSummary]:
    """For each seed, the summary that `run` would give."""
    runs = _play(plan, seeds, np.array([plan.max_steps]), threads, abandoned)
    return [
        summarize(
            plan.with_seed(seed),
            "undecided" if best < 0 else "identified",
            None if best < 0 else best,
            ledger,
            timetable[0].tolist(),
        )
        for seed, (best, ledger, timetable) in zip(seeds, runs, strict=True)
    ]


def timetables(
    plan: CovertPlan, seeds: Sequence[int], ends: Ints, threads: int | None = None
) -> Ints:
    """The pulls by run, period and arm. `ends` holds the last step of each period."""
    return np.array([timetable for _, _, timetable in _play(plan, seeds, ends, threads)])


def _play(
    plan: CovertPlan,
    seeds: Sequence[int],
    ends: Ints,
    threads: int | None,
    abandoned: Event | None = None,
) -> list[tuple[int, Ledger, Ints]]:
    play = _kernel()
    settings = replace(settings_of(plan), max_steps=min(plan.max_steps, int(ends[-1])))
    constants = strategy.constants_of(settings)
    means = np.array(plan.arms, dtype=float)

    def play_one(seed: int, abandoned: Event) -> tuple[int, Ledger, Ints]:
        keys, rewards = stream_keys(seed), reward_key(machine_seed(seed, plan.machine_ids[0]))
        state, timetable = initial_state(len(means)), np.zeros((len(ends), len(means)), np.int64)
        best, ledger = UNFINISHED, Ledger(0, 0, constants.eta, 0.0)
        while best == UNFINISHED and not abandoned.is_set():
            best, ledger = play(constants, keys, state, ledger, means, rewards, ends, timetable)
        return best, ledger, timetable

    return map_seeds(play_one, seeds, threads, abandoned)


@cache
def _kernel() -> Callable[..., tuple[int, Ledger]]:
    from banditfleet_agent.jit.compiling import compiled  # it loads Numba

    return compiled(_play_slice)


def _play_slice(
    constants: Constants,
    keys: StreamKeys,
    state: StrategyState,
    ledger: Ledger,
    means: Floats,
    rewards: int,
    ends: Ints,
    timetable: Ints,
) -> tuple[int, Ledger]:
    """Go on for one slice. Return the best arm, UNDECIDED or UNFINISHED, and the ledger.

    Each pull is counted in `timetable`, by period and arm. `ends` has each period's last step.
    """
    period = 0
    for _ in range(_SLICE):
        ledger, arm = strategy.next_pull(constants, keys, state, ledger)
        if arm == strategy.NO_PULL:
            return UNDECIDED, ledger
        while ledger.steps > ends[period]:
            period += 1
        timetable[period, arm] += 1
        add_reward(state, arm, gaussian_reward(means[arm], rewards, ledger.pulls))
        evidence, threshold = strategy.evidence_and_threshold(constants, state, ledger)
        if evidence > threshold:
            return int(np.argmax(state.means)), ledger
    return UNFINISHED, ledger
