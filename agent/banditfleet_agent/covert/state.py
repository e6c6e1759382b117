"""All that the covert agent is told, and what a strategy works from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from banditfleet_core.arrays import Floats
from banditfleet_core.streams import derive, uniform

Mode = Literal["budgeted", "paper", "open"]
MODES: tuple[Mode, ...] = get_args(Mode)

MAX_COVERT_ARMS = 100  # a pull and a plan each cost K²
MAX_MEAN = 1e6  # in standard deviations; a reward keeps ten digits of its noise
MAX_WARDEN_MEAN = 10.0  # χ² grows as exp(m²), and past this no run ends in 10¹⁸ steps


@dataclass(frozen=True)
class CovertSettings:
    """The agent knows the warden's means. It never learns its own."""

    seed: int
    warden: tuple[float, ...]
    eta: float
    delta: float
    mode: Mode
    max_steps: int
    max_pulls: int


def check_instance(arms: Sequence[float], warden: Sequence[float], eta: float) -> None:
    """Raise `ValueError`, with the key and the cause, unless these make a covert task."""
    if not 2 <= len(arms) <= MAX_COVERT_ARMS:
        raise ValueError(
            f"arms: needs at least two arms and at most {MAX_COVERT_ARMS}, but has {len(arms)}"
        )
    if len(warden) != len(arms):
        raise ValueError(
            f"warden: has {len(warden)} means but arms has {len(arms)}; "
            "give the two lists the same length"
        )
    _check_means("arms", arms, MAX_MEAN)
    _check_means("warden", warden, MAX_WARDEN_MEAN)
    if not 0 < eta < math.inf:
        raise ValueError(f"eta: must be a finite number above 0, not {eta}")


def check_mode(mode: Mode, warden: Sequence[float]) -> None:
    """Raise `ValueError` if `mode` cannot run against this warden."""
    if mode == "paper" and 0 in warden:
        raise ValueError(
            f'warden: the mean of arm {warden.index(0)} is 0, which mode = "paper" rules out '
            '(Theorem 2); use mode = "budgeted"'
        )


def _check_means(key: str, means: Sequence[float], limit: float) -> None:
    for arm, mean in enumerate(means):
        if not abs(mean) <= limit:
            raise ValueError(
                f"{key}: the mean of arm {arm} must be a number from {-limit:,.0f} "
                f"to {limit:,.0f}, not {mean}"
            )


class Constants(NamedTuple):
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


class Observations(NamedTuple):
    """What the pulls so far have shown, and what the agent means to do about it."""

    counts: Floats  # N
    means: Floats
    plan: Floats  # the planner's last answer
    mix: Floats  # P, the proportions of the step at hand
    replan_at: Floats  # one number: the s at which the next plan is due


def keys_of(seed: int) -> Keys:
    return Keys(*(derive(seed, "covert", name) for name in Keys._fields))


def no_observations(arms: int) -> Observations:
    return Observations(np.zeros(arms), np.zeros(arms), np.zeros(arms), np.zeros(arms), np.zeros(1))


def observe(seen: Observations, arm: int, reward: float) -> None:
    seen.counts[arm] += 1
    seen.means[arm] += (reward - seen.means[arm]) / seen.counts[arm]


def all_seen(seen: Observations, pulls: int) -> bool:
    """Every mode spends its first K pulls on K different arms."""
    return pulls >= len(seen.counts)


def plan_is_due(seen: Observations, pulls: int) -> bool:
    """True once all arms are seen, and again ⌈s/50⌉ pulls after each time that it was."""
    if not all_seen(seen, pulls) or pulls < seen.replan_at[0]:
        return False
    seen.replan_at[0] = pulls + (pulls + 49) // 50
    return True


def copy_into(target: Floats, source: Floats) -> None:
    """`target[:] = source`, which Numba takes seconds to compile."""
    for index in range(len(source)):
        target[index] = source[index]


def explore_or_follow(seen: Observations, pulls: int, ties: int) -> None:
    """Algorithm 1, lines 2 to 5: P is a least-pulled arm if min N ≤ √s, and otherwise the plan."""
    fewest, tied = math.inf, 0
    for count in seen.counts:
        if count < fewest:
            fewest, tied = count, 0
        if count == fewest:
            tied += 1
    if fewest > math.sqrt(pulls):
        copy_into(seen.mix, seen.plan)
        return
    chosen = int(uniform(ties, pulls) * tied)
    for arm in range(len(seen.counts)):
        seen.mix[arm] = 0.0
        if seen.counts[arm] == fewest:
            seen.mix[arm] = 1.0 if chosen == 0 else 0.0
            chosen -= 1
