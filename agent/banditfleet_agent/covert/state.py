"""What a strategy works from: the task's constants, its random streams, and its record."""

import math
from typing import NamedTuple

import numpy as np

from banditfleet_core.arrays import Floats
from banditfleet_core.streams import derive, uniform


class Task(NamedTuple):
    """The settings, in the form that compiled code can take."""

    mode: int  # a position in MODES
    eta: float
    surprise: float  # ln(1/δ)
    level: float  # the constant term of the mode's stopping threshold
    max_steps: int
    max_pulls: int
    overlap: Floats
    nodes: Floats


class Keys(NamedTuple):
    """The agent's random streams. A warden who knows them knows when to look."""

    waits: int
    arms: int
    ties: int


class Record(NamedTuple):
    """What the pulls so far have shown, and what the agent means to do about it."""

    counts: Floats  # N
    means: Floats
    plan: Floats  # the planner's last answer
    mix: Floats  # P, the proportions of the step at hand
    replan_at: Floats  # one number: the s at which the next plan is due


def keys_of(seed: int) -> Keys:
    return Keys(*(derive(seed, "covert", name) for name in Keys._fields))


def blank_record(arms: int) -> Record:
    return Record(np.zeros(arms), np.zeros(arms), np.zeros(arms), np.zeros(arms), np.zeros(1))


def observe(record: Record, arm: int, reward: float) -> None:
    record.counts[arm] += 1
    record.means[arm] += (reward - record.means[arm]) / record.counts[arm]


def all_seen(record: Record, pulls: int) -> bool:
    """Every mode spends its first K pulls on K different arms."""
    return pulls >= len(record.counts)


def plan_is_due(record: Record, pulls: int) -> bool:
    """True once all arms are seen, and again ⌈s/50⌉ pulls after each time that it was."""
    if not all_seen(record, pulls) or pulls < record.replan_at[0]:
        return False
    record.replan_at[0] = pulls + (pulls + 49) // 50
    return True


def copy_into(target: Floats, source: Floats) -> None:
    """`target[:] = source`, which Numba takes seconds to compile."""
    for index in range(len(source)):
        target[index] = source[index]


def explore_or_follow(record: Record, pulls: int, ties: int) -> None:
    """Algorithm 1, lines 2 to 5: P is a least-pulled arm if min N ≤ √s, and otherwise the plan."""
    fewest, tied = math.inf, 0
    for count in record.counts:
        if count < fewest:
            fewest, tied = count, 0
        if count == fewest:
            tied += 1
    if fewest > math.sqrt(pulls):
        copy_into(record.mix, record.plan)
        return
    chosen = int(uniform(ties, pulls) * tied)
    for arm in range(len(record.counts)):
        record.mix[arm] = 0.0
        if record.counts[arm] == fewest:
            record.mix[arm] = 1.0 if chosen == 0 else 0.0
            chosen -= 1
