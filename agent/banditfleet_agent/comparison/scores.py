"""A score is a bet that a peer's reward y exceeds a machine's reward x by more than ε.

It is nine stakes w₀ … w₈, and its value is their mean. If both machines are honest, each stake plus
its unpaid deposits is a supermartingale that starts at 1. So by Ville's inequality the chance that
the value ever reaches Θ is at most 1/Θ.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditfleet_agent.jit import lanes
from banditfleet_core.arrays import Floats

STAKES = 9
PRECISE = 8  # this stake bets that y − x exceeds the margin. The others bet on its size.
BITS = 62  # so many rewards of 0 or 1 are paired at once, as the bits of one integer

_DEPOSITS_KEPT = 1_024
MOST_GAIN = 1e150
_ROUND_DOWN = 1.0 - 2.0**-23  # so that storing a stake in single precision never raises it

Score = Any
"""One element of an array that `new_scores` made."""

Gains = lanes.Lanes
"""What some pairs multiply w₀ … w₇ by."""


class Bets(NamedTuple):
    """What all scores share."""

    threshold: float  # Θ
    cap: float  # the most that a stake can be, so that it never overflows
    tolerance: float  # ε
    rates: Floats  # by stake: (0.85 / 2.5ˢ) / (1 + ε)
    powers: Floats  # by y − x + 1, number and stake: the gain from that number of such pairs
    deposits: Floats  # a cache of rows (u, the u-th deposit), since logarithms are slow


def new_bets(threshold: float, tolerance: float) -> Bets:
    tables = *_tables(tolerance), np.zeros((_DEPOSITS_KEPT, 2))
    return Bets(threshold, stake_cap(threshold), tolerance, *tables)


def stake_cap(threshold: float) -> float:
    return max(1e30, 1e6 * threshold)


def new_scores(shape: tuple[int, ...], bets: Bets) -> NDArray[np.void]:
    """40 bytes each, unless δ is so small that single precision cannot hold Θ."""
    stake = np.float32 if bets.cap < 1e38 else np.float64
    return np.zeros(shape, np.dtype([("w", stake, (STAKES,)), ("u", np.int32)], align=True))


@lru_cache(16)
def _tables(tolerance: float) -> tuple[Floats, Floats]:
    rates = np.array([0.85 / 2.5**stake / (1.0 + tolerance) for stake in range(PRECISE)])
    powers = np.ones((3, BITS + 1, PRECISE))
    for difference in -1, 0, 1:
        powers[difference + 1, 1:] = 1.0 + rates * (difference - tolerance)
    return rates, np.cumprod(powers, axis=1, out=powers)


def value(score: Score) -> float:
    stakes, total = score["w"], 0.0
    for stake in range(STAKES):
        total += float(stakes[stake])
    return total / STAKES


def reset(score: Score) -> None:
    """Set the stakes to 0. The deposits go on where they were, so they still add up to 1."""
    for stake in range(STAKES):
        score["w"][stake] = 0.0


def rescaled(stakes: NDArray[Any], before: Bets, bets: Bets) -> Floats:
    """The stakes, scaled by the ratio of the new Θ to the old."""
    factor = bets.threshold / before.threshold * _ROUND_DOWN
    return np.asarray(np.minimum(stakes.astype(np.float64) * factor, bets.cap))


def no_gains(bets: Bets) -> Gains:
    return lanes.load(bets.powers[0, 0])


def with_pair(gains: Gains, bets: Bets, difference: float) -> Gains:
    """One pair multiplies wₛ by 1 + (0.85 / 2.5ˢ)·(y − x − ε)/(1 + ε)."""
    return times(gains, 1.0 + lanes.load(bets.rates) * (difference - bets.tolerance))


def of_counts(bets: Bets, losses: int, ties: int, wins: int) -> Gains:
    """The gains from so many pairs with y − x = −1, 0 and 1, and at most `BITS` in all."""
    lost, tied = lanes.load(bets.powers[0, losses]), lanes.load(bets.powers[1, ties])
    return lost * tied * lanes.load(bets.powers[2, wins])


def times(gains: Gains, more: Gains) -> Gains:
    return lanes.at_most(gains * more, MOST_GAIN)


def precise_factor(won: Any) -> Any:
    """One pair multiplies w₈ by 1.5 if y − x exceeds the margin, and otherwise by 0.5."""
    return 0.5 + won


def nth_deposit(u: int) -> float:
    """1/ln(u + e − 1) − 1/ln(u + e), for the u-th check in which the score has a pair.

    The deposits add up to 1. They let a late fault show quickly, and need no horizon.
    """
    return 1.0 / math.log(u + math.e - 1.0) - 1.0 / math.log(u + math.e)


def next_deposit(bets: Bets, score: Score) -> float:
    u = int(score["u"]) + 1
    score["u"] = u
    row = u & (_DEPOSITS_KEPT - 1)
    if bets.deposits[row, 0] != u:
        bets.deposits[row, 0] = u
        bets.deposits[row, 1] = nth_deposit(u)
    return float(bets.deposits[row, 1])


def pay(bets: Bets, score: Score, gains: Gains, precise_gain: float, deposit: float) -> bool:
    """Add the deposit and multiply by the gains. Returns whether the value may have reached Θ."""
    stakes, cap, high = score["w"], bets.cap, bets.threshold / 2.0
    worth = min((float(stakes[PRECISE]) + deposit) * precise_gain * _ROUND_DOWN, cap)
    others = lanes.at_most((lanes.load(stakes) + deposit) * gains * _ROUND_DOWN, cap)
    stakes[PRECISE] = worth
    lanes.store(stakes, others)
    return (worth >= high) | lanes.any_reaches(others, high)
