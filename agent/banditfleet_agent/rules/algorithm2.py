"""Algorithm 2 of Chang and Bloch as printed, under its own line numbers.

The paper judges before round t on the data up to t−1. Here `round` is that t−1.
Lines 4 and 21 are `selection.select`, and lines 5 and 22 are `indices.ct_ucb`.
"""

import math

from banditfleet_agent.evidence import leading_command, mean_reward
from banditfleet_agent.rules.base import next_multiple
from banditfleet_core.arrays import Floats, Ints


def warm_up(rounds: int) -> int:
    """Line 2: nobody is judged while t ≤ √n·ln n. Line 13 needs two rounds in any case."""
    return max(2, int(math.sqrt(rounds) * math.log(rounds)))


def next_judged_round(after_round: int, warm_up_rounds: int, check_every: int) -> int:
    """Every round from the last but one of the warm-up on, since line 18 looks one round back."""
    start = max(warm_up_rounds - 1, after_round + 1)
    return min(next_multiple(after_round, check_every), start)


def fleet_best(counts: Ints, sums: Floats, active: Ints, leaders: Ints) -> float:
    """Line 7: the highest mean of any active machine's any command."""
    best = 0.0
    for machine in active:
        leader = leaders[machine]
        best = max(best, mean_reward(sums[machine, leader], counts[machine, leader]))
    return best


def eta(counts: Ints, active: Ints, leaders: Ints) -> float:
    """Equations 7 and 8: η, the largest 4·√(ln T / T) over the leading commands."""
    largest = 0.0
    for machine in active:
        count = counts[machine, leaders[machine]]
        largest = max(largest, 4.0 * math.sqrt(math.log(count) / count) if count else math.inf)
    return largest


def zeta(c1: float, rounds: int) -> float:
    """Equation 9: ζ = 4(√c₁ + √2)/√ln n."""
    if rounds == 1:
        return math.inf
    return 4.0 * (math.sqrt(c1) + math.sqrt(2.0)) / math.sqrt(math.log(rounds))


def least_count(round: int) -> float:
    """The right side of line 13: (t−1)/√ln(t−1)."""
    return round / math.sqrt(math.log(round))


def lead(counts: Ints, sums: Floats, machine: int, leader: int) -> float:
    """The left side of line 15, for the command that comes closest to the leading one."""
    second = -math.inf
    for command in range(counts.shape[1]):
        if command != leader:
            second = max(second, mean_reward(sums[machine, command], counts[machine, command]))
    return mean_reward(sums[machine, leader], counts[machine, leader]) - second


def judge_round(
    round: int,
    rounds: int,
    c1: float,
    counts: Ints,
    sums: Floats,
    active: Ints,
    leaders: Ints,
    former_leaders: Ints,
    lines: Ints,
) -> int:
    """Lines 6 to 19. Write in `lines` the first line that puts a machine in J, and return |J|."""
    for machine in active:
        former_leaders[machine] = leaders[machine]
        leaders[machine] = leading_command(counts, sums, machine)  # line 9
    if round < warm_up(rounds) or round >= rounds:  # lines 2 and 1
        return 0

    best = fleet_best(counts, sums, active, leaders)  # line 7
    widest_gap = eta(counts, active, leaders)
    convicted = 0  # line 10
    for machine in active:  # line 11
        leader = leaders[machine]
        own_best = mean_reward(sums[machine, leader], counts[machine, leader])  # line 8
        if best - own_best >= widest_gap:
            lines[machine] = 12
        elif counts[machine, leader] < least_count(round):
            lines[machine] = 13
        elif lead(counts, sums, machine, leader) < zeta(c1, rounds):
            lines[machine] = 15
        elif leader != former_leaders[machine]:
            lines[machine] = 18
        else:
            continue
        convicted += 1
    return convicted
