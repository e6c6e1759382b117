"""KL-UCB: the index is the upper end of a confidence interval that holds at all times at once.

After T rewards with sum S, the interval at level ℓ is the set of p with

    T·kl(S/T, p) ≤ ℓ + ½·ln(4T).

By Ville's inequality for a Beta(½, ½) mixture, the chance that it ever loses the true mean is at
most exp(−ℓ). Only `math` is used: NumPy's logarithm can differ from the compiled one by a bit.
"""

import math

from banditfleet_core.policies import Run

_PRECISION = 1e-12
_MAX_STEPS = 50  # Newton's method needs about five


def exploration(run: Run) -> float:
    """ℓ = ln(2NK/δ): half of δ, split over every machine's whole history of every command."""
    return math.log(2 * run.machines * run.arms) - math.log(run.delta)


def kl(p: float, q: float) -> float:
    """The divergence of Bernoulli(p) from Bernoulli(q), for 0 < q < 1."""
    divergence = 0.0
    if p > 0.0:
        divergence += p * math.log(p / q)
    if p < 1.0:
        divergence += (1.0 - p) * math.log((1.0 - p) / (1.0 - q))
    return divergence


def index(total: float, count: int, exploration: float) -> float:
    """The upper end of the interval at level ℓ = `exploration`."""
    if total >= count:
        return 1.0
    mean = max(total / count, 0.0)
    radius = (exploration + 0.5 * math.log(4.0 * count)) / count
    # Two lower bounds on kl give a start beyond the root. From there Newton's method cannot
    # overshoot, because kl is convex.
    entropy = -mean * math.log(mean) if mean > 0.0 else 0.0
    end = min(
        mean + math.sqrt(2.0 * radius * (0.25 if mean < 0.5 else mean * (1.0 - mean))),
        1.0 - (1.0 - mean) * math.exp(-(radius + entropy) / (1.0 - mean)),
    )
    if end >= 1.0:
        return 1.0
    for _ in range(_MAX_STEPS):
        step = (kl(mean, end) - radius) * end * (1.0 - end) / (end - mean)
        if step < _PRECISION:
            break
        end -= step
    return end
