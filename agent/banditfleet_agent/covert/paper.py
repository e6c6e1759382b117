"""`paper` mode: Algorithm 1 with the least repair that makes it run.

It is covert only in the limit δ → 0. At any δ that one would use, it spends several times η.
"""

import math

from banditfleet_agent.covert.ledger import chi_square
from banditfleet_agent.covert.planner import information, proportions
from banditfleet_agent.covert.state import (
    Constants,
    Observations,
    all_seen,
    copy_into,
    explore_or_follow,
    plan_is_due,
)


def level(arms: int, delta: float) -> float:
    """f⁻¹(δ) on the branch x ≥ K, where f(x) = e^(K − x)·(x/K)^K. By Newton's method on ln f."""
    x = 2.0 * arms
    for _ in range(30):
        x -= (arms - x + arms * math.log(x / arms) - math.log(delta)) / (arms / x - 1)
    return x


def contest(constants: Constants, seen: Observations, steps: int) -> tuple[float, float]:
    """Line 1: the evidence L_t and its threshold β_t(δ) = K·ln(t² + t) + f⁻¹(δ)."""
    threshold = len(seen.counts) * math.log(steps * (steps + 1.0)) + constants.level
    return information(seen.counts, seen.means), threshold


def propose(constants: Constants, seen: Observations, pulls: int, ties: int) -> float:
    """Lines 2 to 6: set the mix P_t, and return α_t = 2η·ĝ / (χ²(P_t)·|ln 4δ|).

    As printed, ĝ is g(P_t). That is 0 when P_t is one arm, so nothing would ever be pulled. Here
    it is g of the plan, and at least 1/(s + 1), or a near tie would make the mean of τ infinite.
    """
    if plan_is_due(seen, pulls):
        copy_into(seen.plan, proportions(constants.overlap, 0.0, seen.means))
    explore_or_follow(seen, pulls, ties)
    gain = 1 / (pulls + 1)
    if all_seen(seen, pulls):
        gain = max(gain, information(seen.plan, seen.means))
    exposure = chi_square(constants.overlap, seen.mix) * max(1.0, constants.surprise - math.log(4))
    return 1.0 if constants.eta >= exposure / (2 * gain) else 2 * constants.eta * gain / exposure
