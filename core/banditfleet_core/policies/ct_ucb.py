"""Corruption-tolerant UCB: Algorithm 1 of Chang and Bloch."""

import math

from banditfleet_core.policies import Run


def c1(lambda_: float) -> float:
    """Line 1: c₁ = (2 + √λ)²."""
    return (2.0 + math.sqrt(lambda_)) ** 2


def exploration(run: Run) -> float:
    """c₁·n^α·ln n."""
    return c1(run.lambda_) * math.pow(run.rounds, run.alpha) * math.log(run.rounds)


def index(total: float, count: int, exploration: float) -> float:
    """Line 2: Λ = S/T + √(c₁·n^α·ln n / T)."""
    return total / count + math.sqrt(exploration / count)
