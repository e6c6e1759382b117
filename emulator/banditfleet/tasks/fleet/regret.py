"""Regret: what a fleet should have earned, less the true means of the arms that it really pulled.

The summary, a sweep's curves and the report's chart all take it from `regret`. They differ only in
how they add up what was earned. The agent never sees the true means.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet_core.arrays import Floats, Ints

DIGITS = 3
_PLACES = 2.0 ** (-19 * np.arange(1, DIGITS + 1))  # the digits of 10¹³ pulls add up within 2⁶³


def regret(plan: FleetPlan, rounds: ArrayLike, earned: ArrayLike) -> Floats:
    """The regret after each of `rounds`, given the `worth` of all pulls up to each.

    A phase is a stretch of rounds with constant means. Each round of it calls for h ideal pulls.
    """
    starts = next(each.bandit for each in plan.machines.values() if each.bandit).rewards.starts
    phase_bounds = np.minimum([*starts, np.inf], np.asarray(rounds)[..., None] + 1)
    ideal = plan.agent.h * (np.diff(phase_bounds) @ _ideal_means(plan))
    return np.asarray(ideal - earned)


def _ideal_means(plan: FleetPlan) -> Floats:
    """What one pull should earn in each phase.

    That is the mean of a machine's best arm, averaged over the h best machines that are not faulty.
    """
    emulated = [machine for machine in plan.machines.values() if machine.bandit]
    sound = [machine for machine in emulated if not machine.faulty] or emulated
    sources = [machine.bandit.rewards for machine in sound if machine.bandit]
    best_of = {key: each.means.max(axis=1) for key, each in {id(s): s for s in sources}.items()}
    best = np.array([best_of[id(source)] for source in sources])
    means: Floats = np.sort(best, axis=0)[-plan.agent.h :].mean(axis=0)
    return means


def worth(means: Floats) -> Floats:
    """What a pull counts for, by phase and by the arm that was really pulled.

    An added last column is for a reward that came from no arm. It counts as the worst arm.
    """
    return np.column_stack([means, means.min(axis=1)])


def as_digits(worths: Floats) -> NDArray[np.int32]:
    """Numbers from 0 to 1 in base 2¹⁹, with the digits along a new last axis.

    Whole numbers can be added up in any order. So a sweep's curves are the same to the bit,
    however its runs are played.
    """
    digits = np.floor(worths[..., None] / _PLACES)
    digits[..., 1:] %= 1 / _PLACES[0]
    return digits.astype(np.int32)


def from_digits(sums: Ints) -> Floats:
    return np.asarray((sums * _PLACES).sum(axis=-1))
