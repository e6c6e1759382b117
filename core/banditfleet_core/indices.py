"""The built-in policies' indices. A machine commands the arm whose index is highest.

Machines use them to pick commands, and the agent to see whether a command could have been picked.
An index must not fall as the reward sum S grows, nor rise as the count T does.
"""

import math

from banditfleet_core.intervals import history_level, upper

CT_UCB, KL_UCB = range(2)
POLICIES = {"ct-ucb": CT_UCB, "kl-ucb": KL_UCB}


def c1(lambda_: float) -> float:
    """Algorithm 1, line 1: c₁ = (2 + √λ)²."""
    return (2.0 + math.sqrt(lambda_)) ** 2


def exploration(
    name: str, *, lambda_: float, alpha: float, rounds: int, machines: int, arms: int, delta: float
) -> float:
    """The one number that a policy's index needs besides S and T."""
    if name == "ct-ucb":
        return c1(lambda_) * math.pow(rounds, alpha) * math.log(rounds)
    if name == "kl-ucb":
        return history_level(machines, arms, delta)
    return 0.0


def ct_ucb(total: float, count: int, exploration: float) -> float:
    """Algorithm 1, line 2 (Chang and Bloch): Λ = S/T + √(c₁·n^α·ln n / T)."""
    return total / count + math.sqrt(exploration / count)


def index(policy: int, exploration: float, total: float, count: int) -> float:
    """A command's index under one of `POLICIES`. It is infinite until the command is tried."""
    if count == 0:
        return math.inf
    if policy == CT_UCB:
        return ct_ucb(total, count, exploration)
    return upper(total, count, exploration)
