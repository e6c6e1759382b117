"""Counts a covert run's steps, and the KL divergence that they show the warden.

The warden sees q₀ = N(0, 1) on a null step and q_a = N(m_a, 1) when arm a is pulled. A step that
pulls with probability α, from the proportions P, shows it the mixture (1 − α)·q₀ + α·Σ P_a·q_a.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from banditfleet_core.arrays import Floats

_TAIL = 8.0  # how many standard deviations the numerical integral covers on each side


def overlaps(warden: Sequence[float]) -> Floats:
    """The matrix M, with M_ab = ∫ q_a·q_b/q₀ − 1 = exp(m_a·m_b) − 1.

    M_ab is negative if arms a and b move the warden's signal in opposite directions.
    """
    return np.array([[math.expm1(a * b) for b in warden] for a in warden])


def chi_square(overlap: Floats, mix: Floats) -> float:
    """χ²(Σ P_a·q_a ‖ q₀) = PᵀMP."""
    total = 0.0
    for a in range(len(mix)):
        for b in range(len(mix)):
            total += mix[a] * overlap[a, b] * mix[b]
    return max(total, 0.0)


def quadrature(warden: Sequence[float]) -> Floats:
    """The table with which `step_divergence` integrates over the signal z, by the trapezoid rule.

    It has a row for each node z. The row holds q_a(z)/q₀(z) − 1 for each arm, and then the node's
    weight. The nodes cover 0 to 2·m_a, where the integrand has its mass. The integrand is analytic
    within π/(range of the means) of the real line, so this spacing gives about nine digits.
    """
    low, high = min(0.0, *warden), max(0.0, *warden)
    spacing = 1 / max(high - low, 1.5)
    nodes = np.arange(2 * low - _TAIL, 2 * high + _TAIL, spacing).tolist()
    scale = spacing / math.sqrt(2 * math.pi)
    return np.array(
        [
            [*(math.expm1(m * z - m * m / 2) for m in warden), scale * math.exp(-z * z / 2)]
            for z in nodes
        ]
    )


def step_divergence(nodes: Floats, mix: Floats, alpha: float) -> float:
    """The KL of one step's mixture from q₀, in nats. `nodes` comes from `quadrature`."""
    total = 0.0
    for node in range(len(nodes)):
        excess = 0.0
        for arm in range(len(mix)):
            excess += mix[arm] * nodes[node, arm]
        total += nodes[node, len(mix)] * _entropy_term(alpha * excess)
    return total


def _entropy_term(x: float) -> float:
    """(1 + x)·ln(1 + x) − x. The −x integrates to 0, and is there to keep each term ≥ 0."""
    # Covert steps have a tiny x. There the formula loses its digits, so use its Taylor series.
    if abs(x) < 0.01:
        return x * x * (1 / 2 - x * (1 / 6 - x * (1 / 12 - x * (1 / 20 - x / 30))))
    if x <= -1:
        return 1.0
    return (1 + x) * math.log1p(x) - x


class Ledger(NamedTuple):
    """A run's totals so far."""

    steps: int  # t, null steps included
    pulls: int  # s
    remaining: float  # B, which is η less the cost of each step. Only `budgeted` has costs.
    spent: float  # the sum of the steps' exact KL


def advance(
    ledger: Ledger, alpha: float, cost: float, divergence: float, draw: float, max_steps: int
) -> Ledger:
    """Take steps until one pulls, which each does with probability `alpha`. `draw` is uniform.

    Each step adds `divergence` to what is spent, and takes `cost` from the remaining budget. This
    stops early, with no pull, at `max_steps` or once half of the remaining budget is gone. The
    caller then picks a lower `alpha`, so the budget stays positive however long the wait is.
    """
    most_steps = max_steps - ledger.steps
    if 2 * cost * most_steps > ledger.remaining:
        most_steps = min(most_steps, int(ledger.remaining / (2 * cost)))
    steps_to_pull = geometric(alpha, draw, most_steps)
    steps = min(steps_to_pull, most_steps)
    return Ledger(
        ledger.steps + steps,
        ledger.pulls + int(steps_to_pull <= most_steps),
        ledger.remaining - steps * cost,
        ledger.spent + steps * divergence,
    )


def geometric(alpha: float, draw: float, limit: int) -> int:
    """G ~ Geometric(α) on 1, 2, …, from a uniform draw. Returns `limit` + 1 for any larger G."""
    if alpha >= 1:
        return 1
    exponential, rate = -math.log1p(-draw), -math.log1p(-alpha)
    if exponential >= rate * limit:  # compared before dividing, as G may not fit in 64 bits
        return limit + 1
    return min(int(exponential / rate) + 1, limit)
