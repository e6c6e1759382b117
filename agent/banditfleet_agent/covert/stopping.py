"""The stopping rule of `budgeted` and `open`.

For each rival, a normal mixture of likelihood ratios with prior variance 1/10 is a martingale.
Ville's inequality bounds the chance that it ever reaches (K − 1)/δ, and a union bound over the
K − 1 rivals gives an error below δ, however the arms are chosen.
"""

import math

import numpy as np

from banditfleet_agent.covert.state import Record, Task

_PRIOR_PULLS = 10.0


def level(arms: int, delta: float) -> float:
    """L = ln((K − 1)/δ)."""
    return math.log(arms - 1) - math.log(delta)


def contest(task: Task, record: Record, leader: int, rival: int) -> tuple[float, float]:
    """Z_b, the evidence that the leader beats this rival, and β_b, the threshold that settles it.

    Z_b = Δ_b² / (2·(u_* + u_b)) with u = (N + 10)/N², and β_b = L + ½·ln((1 + N_*/10)(1 + N_b/10)).
    """
    ours, theirs = record.counts[leader], record.counts[rival]
    gap = record.means[leader] - record.means[rival]
    variance = (ours + _PRIOR_PULLS) / (ours * ours) + (theirs + _PRIOR_PULLS) / (theirs * theirs)
    growth = (1 + ours / _PRIOR_PULLS) * (1 + theirs / _PRIOR_PULLS)
    return gap * gap / (2 * variance), task.level + math.log(growth) / 2


def closest_contest(task: Task, record: Record) -> tuple[float, float]:
    """Z_b and β_b for the rival with the least Z_b − β_b. Once it is settled, all are."""
    leader = int(np.argmax(record.means))
    closest = math.inf, 0.0
    for rival in range(len(record.counts)):
        if rival != leader:
            evidence, threshold = contest(task, record, leader, rival)
            if evidence - threshold < closest[0] - closest[1]:
                closest = evidence, threshold
    return closest
