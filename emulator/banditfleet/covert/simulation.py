"""Many covert runs, with no network."""

from collections.abc import Sequence
from dataclasses import replace
from threading import Event

import numpy as np

from banditfleet.covert.summary import CovertSummary, settings_of, summarize
from banditfleet.scenario import CovertPlan
from banditfleet.simulator.threads import map_seeds
from banditfleet_agent.covert.conductor import machine_seed
from banditfleet_agent.covert.ledger import Ledger
from banditfleet_agent.covert.state import blank_record, keys_of
from banditfleet_agent.covert.strategy import task_of
from banditfleet_core.arrays import Ints
from banditfleet_machines.gaussian import reward_key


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
    from banditfleet.covert.kernel import UNFINISHED, play  # late, as it loads Numba

    task = task_of(replace(settings_of(plan), max_steps=min(plan.max_steps, int(ends[-1]))))
    means = np.array(plan.arms, dtype=float)

    def play_one(seed: int, abandoned: Event) -> tuple[int, Ledger, Ints]:
        keys, rewards = keys_of(seed), reward_key(machine_seed(seed, plan.machine_ids[0]))
        record, timetable = blank_record(len(means)), np.zeros((len(ends), len(means)), np.int64)
        best, ledger = UNFINISHED, Ledger(0, 0, task.eta, 0.0)
        while best == UNFINISHED and not abandoned.is_set():
            best, ledger = play(task, keys, record, ledger, means, rewards, ends, timetable)
        return best, ledger, timetable

    return map_seeds(play_one, seeds, threads, abandoned)
