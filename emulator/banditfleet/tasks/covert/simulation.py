"""Covert runs with no network, compiled from the functions that the agent and the machine call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from threading import Event
from typing import Any

import numpy as np

from banditfleet.simulation.payback import announce_compiling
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
from banditfleet_agent.jit.kernels import Kernel
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.streams import machine_seed
from banditfleet_machines.covert import gaussian_reward, reward_key

UNDECIDED, UNFINISHED = -1, -2

_SLICE, _PLAIN_SLICE = 10_000, 200  # pulls between two chances to hear Ctrl-C


def simulate_seeds(
    plan: CovertPlan,
    seeds: Sequence[int],
    threads: int | None = None,
    abandoned: Event | None = None,
    *,
    plain: bool = False,
) -> list[CovertSummary]:
    """For each seed, the summary that `run` would give."""
    runs = _play(plan, seeds, np.array([plan.max_steps]), threads, abandoned, plain=plain)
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


def kernels(plan: CovertPlan) -> list[Kernel[Any]]:
    return [_SIMULATOR]


def plain_run_s(plan: CovertPlan) -> float:
    """A first guess, in the seconds of `jit.kernels`. Only playing shows how long a run is."""
    return 0.1


def _play(
    plan: CovertPlan,
    seeds: Sequence[int],
    ends: Ints,
    threads: int | None,
    abandoned: Event | None = None,
    *,
    plain: bool = False,
) -> list[tuple[int, Ledger, Ints]]:
    settings = replace(settings_of(plan), max_steps=min(plan.max_steps, int(ends[-1])))
    constants = strategy.constants_of(settings)
    means = np.array(plan.arms, dtype=float)
    at_start, pulls = Ledger(0, 0, constants.eta, 0.0), _PLAIN_SLICE if plain else _SLICE

    def new_run(seed: int) -> tuple[Any, ...]:
        keys, rewards = stream_keys(seed), reward_key(machine_seed(seed, plan.machine_ids[0]))
        timetable = np.zeros((len(ends), len(means)), np.int64)
        return constants, keys, initial_state(len(means)), means, rewards, ends, timetable

    def play_one(seed: int, abandoned: Event) -> tuple[int, Ledger, Ints]:
        run, best, ledger = new_run(seed), UNFINISHED, at_start
        while best == UNFINISHED and not abandoned.is_set():
            best, ledger = play(*run, ledger, pulls)
        return best, ledger, run[-1]

    play: Callable[..., tuple[int, Ledger]] = _play_slice
    if not plain:
        play = _SIMULATOR.compiled_for(*new_run(0), at_start, pulls, announce=announce_compiling)
    return map_seeds(play_one, seeds, threads, abandoned)


def _play_slice(
    constants: Constants,
    keys: StreamKeys,
    state: StrategyState,
    means: Floats,
    rewards: int,
    ends: Ints,
    timetable: Ints,
    ledger: Ledger,
    pulls: int,
) -> tuple[int, Ledger]:
    """Go on for so many pulls. Return the best arm, UNDECIDED or UNFINISHED, and the ledger.

    Each pull is counted in `timetable`, by period and arm. `ends` has each period's last step.
    """
    period = 0
    for _ in range(pulls):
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


_SIMULATOR = Kernel(_play_slice, compile_s=4.5, allocates=True)
