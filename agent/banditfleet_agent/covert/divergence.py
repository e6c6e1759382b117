"""How far one step's side signal is from the null one.

The warden sees q₀ = N(0, 1) on a null step and q_a = N(m_a, 1) when arm a is pulled. A step that
pulls with probability α, from the proportions P, shows it the mixture (1 − α)·q₀ + α·Σ P_a·q_a.
"""

import math
from collections.abc import Sequence

import numpy as np

from banditfleet_core.arrays import Floats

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
