"""The account of steps taken and divergence spent, null steps included."""

import math
from typing import NamedTuple

from banditfleet_agent.covert.divergence import step_divergence
from banditfleet_agent.covert.state import Task
from banditfleet_core.arrays import Floats
from banditfleet_core.streams import uniform


class Ledger(NamedTuple):
    steps: int  # t
    pulls: int  # s
    remaining: float  # B: η less a bound on each step's KL; only `budgeted` draws on it
    spent: float  # the sum of the steps' exact KL


def advance(
    task: Task, ledger: Ledger, waits: int, mix: Floats, alpha: float, cost: float
) -> Ledger:
    """Go to the next step that pulls, each step doing so with probability `alpha`.

    Stops short, with no pull, at `max_steps` or once the steps, at `cost` each, have taken half of
    the remaining budget. So the budget stays positive on every path.
    """
    block = task.max_steps - ledger.steps
    if 2 * cost * block > ledger.remaining:
        block = min(block, int(ledger.remaining / (2 * cost)))
    wait = geometric(alpha, uniform(waits, ledger.steps), block)
    steps = min(wait, block)
    return Ledger(
        ledger.steps + steps,
        ledger.pulls + int(wait <= block),
        ledger.remaining - steps * cost,
        ledger.spent + steps * step_divergence(task.nodes, mix, alpha),
    )


def geometric(alpha: float, draw: float, limit: int) -> int:
    """G ~ Geometric(α) on 1, 2, …, from a uniform draw. Any G above `limit` is `limit` + 1."""
    if alpha >= 1:
        return 1
    exponential, rate = -math.log1p(-draw), -math.log1p(-alpha)
    if exponential >= rate * limit:  # compared before dividing, as G may not fit in 64 bits
        return limit + 1
    return min(int(exponential / rate) + 1, limit)
