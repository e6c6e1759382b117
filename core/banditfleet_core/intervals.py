"""Confidence intervals for a mean in [0, 1] that hold at all times at once.

After T rewards with sum S, the interval at level ℓ is the set of p with

    T·kl(S/T, p) ≤ ℓ + ½·ln(4T).

By Ville's inequality for a Beta(½, ½) mixture, the chance that it ever loses the true mean is at
most exp(−ℓ). Only `math` is used: NumPy's logarithm can differ from the compiled one by a bit.
"""

import math

_PRECISION = 1e-12
_MAX_STEPS = 50  # Newton's method needs about five
_SAFETY = 0.999  # keeps an inner end inside the solved one, whatever the rounding


def history_level(machines: int, arms: int, delta: float) -> float:
    """ℓ = ln(2NK/δ): half of δ, split over every machine's whole history of every command."""
    return math.log(2 * machines * arms) - math.log(delta)


def kl(p: float, q: float) -> float:
    """The divergence of Bernoulli(p) from Bernoulli(q), for 0 < q < 1."""
    divergence = 0.0
    if p > 0.0:
        divergence += p * math.log(p / q)
    if p < 1.0:
        divergence += (1.0 - p) * math.log((1.0 - p) / (1.0 - q))
    return divergence


def interval(total: float, count: int, level: float) -> tuple[float, float]:
    """The interval's two ends, [0, 1] while there is no reward."""
    return 1.0 - upper(count - total, count, level), upper(total, count, level)


def upper(total: float, count: int, level: float) -> float:
    """The interval's upper end."""
    if count == 0 or total >= count:
        return 1.0
    mean = max(total / count, 0.0)
    radius = _radius(count, level)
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


def inner_interval(total: float, count: int, level: float) -> tuple[float, float]:
    """An interval inside the true one, in closed form. The two meet as T grows."""
    if count == 0:
        return 0.0, 1.0
    mean = min(max(total / count, 0.0), 1.0)
    radius = _SAFETY * _radius(count, level)
    return mean - _inner_reach(1.0 - mean, radius), mean + _inner_reach(mean, radius)


def surely_contains(total: float, count: int, level: float, p: float) -> bool:
    """True only if the interval contains p. It needs no logarithm, since kl ≤ χ²."""
    excess = total - count * p
    return excess * excess <= count * level * p * (1.0 - p)


def _radius(count: int, level: float) -> float:
    return (level + 0.5 * math.log(4.0 * count)) / count


def _inner_reach(mean: float, radius: float) -> float:
    """A distance d with kl(mean, mean + d) ≤ radius."""
    # kl ≤ d² / (2·the least variance on the way), and the least is at one end of the way.
    variance = mean * (1.0 - mean)
    far = min(mean + math.sqrt(2.0 * radius * variance), 1.0)
    by_variance = math.sqrt(2.0 * radius * min(variance, far * (1.0 - far)))
    # That is 0 near the edges, where kl ≤ χ² still gives this much.
    by_chi_square = (1.0 - mean) * radius / (1.0 + radius)
    return max(by_variance, by_chi_square)
