"""What theory says: the best exponent that an agent can reach, and the least error of a warden."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from banditfleet_agent.covert.divergence import chi_square, overlaps
from banditfleet_agent.covert.planner import information, proportions
from banditfleet_agent.covert.settings import check_instance
from banditfleet_core.errors import InputError


class Exponent(NamedTuple):
    gamma: float | None
    """γ*. It is 0 if the best arms tie, and None (no limit) if every warden mean is 0."""
    proportions: tuple[float, ...]
    """P̄*: each arm's share of the pulls."""


def exponent(arms: Iterable[float], warden: Iterable[float], eta: float) -> Exponent:
    """Theorem 2: γ* = √(2η)·max over P of g(P)/√χ²(P), and the P that reaches it.

    As δ → 0, a covert agent needs about (ln(1/δ)/γ*)² steps. With a warden mean of 0 the maximum
    may be only a supremum, and the result is its limit.

    >>> round(exponent([1, 0], [0.3, 1], eta=0.1).gamma, 7)
    0.0798024
    """
    means, side_means = [float(mean) for mean in arms], [float(mean) for mean in warden]
    try:
        check_instance(means, side_means, eta)
    except ValueError as error:
        raise InputError(str(error)) from None
    overlap = overlaps(side_means)
    # Against a warden who sees nothing, the pulls themselves are all that costs time.
    mix = proportions(overlap, 0.0 if overlap.any() else 1.0, np.array(means))
    gain, chi2 = float(information(mix, np.array(means))), chi_square(overlap, mix)
    if gain == 0:
        return Exponent(0.0, tuple(mix.tolist()))
    gamma = math.sqrt(2) * math.sqrt(eta) * gain / math.sqrt(chi2) if chi2 else math.inf
    return Exponent(gamma if math.isfinite(gamma) else None, tuple(mix.tolist()))


def warden_floor(eta: float) -> float:
    """No warden's false alarms plus misses go below this if the KL is within η (Pinsker)."""
    return max(0.0, 1 - math.sqrt(eta / 2))
