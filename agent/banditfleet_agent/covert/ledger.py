"""The account of steps taken and divergence spent, null steps included.

The warden sees q₀ = N(0, 1) on a null step and q_a = N(m_a, 1) when arm a is pulled. A step that
pulls with probability α, from the proportions P, shows it the mixture (1 − α)·q₀ + α·Σ P_a·q_a.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from banditfleet_core.arrays import Floats
from banditfleet_core.streams import uniform

_TAIL = 8.0  # standard deviations


def overlaps(warden: Sequence[float]) -> Floats:
    """M, with M_ab = ∫ q_a·q_b/q₀ − 1 = exp(m_a·m_b) − 1."""
    return np.array([[math.expm1(a * b) for b in warden] for a in warden])


def chi_square(overlap: Floats, mix: Floats) -> float:
    """χ²(Σ P_a·q_a ‖ q₀) = PᵀMP."""
    total = 0.0
    for a in range(len(mix)):
        for b in range(len(mix)):
            total += mix[a] * overlap[a, b] * mix[b]
    return max(total, 0.0)


def quadrature(warden: Sequence[float]) -> Floats:
    """A row for each node z of a trapezoid rule: q_a(z)/q₀(z) − 1 by arm, and last its weight.

    The integrand has its mass between 0 and 2·m_a. It is analytic within π/(range of the means) of
    the real line, so this spacing gives about nine digits.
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
    """(1 + x)·ln(1 + x) − x. The −x integrates to 0, and leaves no term negative."""
    if abs(x) < 0.01:  # the closed form cancels to nothing, and covert steps live here
        return x * x * (1 / 2 - x * (1 / 6 - x * (1 / 12 - x * (1 / 20 - x / 30))))
    if x <= -1:
        return 1.0
    return (1 + x) * math.log1p(x) - x


class Ledger(NamedTuple):
    steps: int  # t
    pulls: int  # s
    remaining: float  # B: η less a bound on each step's KL; only `budgeted` draws on it
    spent: float  # the sum of the steps' exact KL


def advance(
    ledger: Ledger,
    mix: Floats,
    alpha: float,
    cost: float,
    waits: int,
    max_steps: int,
    nodes: Floats,
) -> Ledger:
    """Go to the next step that pulls, each step doing so with probability `alpha`.

    Stops short, with no pull, at `max_steps` or once the steps, at `cost` each, have taken half of
    the remaining budget. So the budget stays positive on every path.
    """
    block = max_steps - ledger.steps
    if 2 * cost * block > ledger.remaining:
        block = min(block, int(ledger.remaining / (2 * cost)))
    wait = geometric(alpha, uniform(waits, ledger.steps), block)
    steps = min(wait, block)
    return Ledger(
        ledger.steps + steps,
        ledger.pulls + int(wait <= block),
        ledger.remaining - steps * cost,
        ledger.spent + steps * step_divergence(nodes, mix, alpha),
    )


def geometric(alpha: float, draw: float, limit: int) -> int:
    """G ~ Geometric(α) on 1, 2, …, from a uniform draw. Any G above `limit` is `limit` + 1."""
    if alpha >= 1:
        return 1
    exponential, rate = -math.log1p(-draw), -math.log1p(-alpha)
    if exponential >= rate * limit:  # compared before dividing, as G may not fit in 64 bits
        return limit + 1
    return min(int(exponential / rate) + 1, limit)
