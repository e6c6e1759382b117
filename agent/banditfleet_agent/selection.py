"""Selecting h machines uniformly in each round (Algorithm 2, lines 4 and 21)."""

from collections.abc import MutableSequence, Sequence

from banditfleet_core.limits import MAX_MACHINES
from banditfleet_core.streams import uniform


def select(key: int, first: int, last: int, pool: Sequence[int], h: int) -> dict[int, list[int]]:
    """The rounds in `first`..`last` of each machine that is selected at all.

    A round's draw depends on the key, the round and the pool alone, so batches of any size agree.
    """
    machines = sorted(pool)
    rounds = range(first, last + 1)
    size = len(machines)
    drawn: list[list[int]] = [[] for _ in machines]
    picks, last_drawn = [0] * draws_needed(size, h), [0] * size
    for round in rounds:
        draw(key, round, size, len(picks), picks, last_drawn)
        for place in picks:
            drawn[place].append(round)
    if len(picks) != h:
        drawn = [sorted(set(rounds).difference(left_out)) for left_out in drawn]
    return {machine: own for machine, own in zip(machines, drawn, strict=True) if own}


def draws_needed(size: int, h: int) -> int:
    """h, or else the number of machines that sit a round out, where that is fewer."""
    return min(h, max(size - h, 0))


def draw(
    key: int,
    round: int,
    size: int,
    count: int,
    picks: MutableSequence[int],
    last_drawn: MutableSequence[int],
) -> None:
    """Put `count` distinct places below `size` in `picks`, by Floyd's sampling algorithm.

    `last_drawn` holds the last round that drew each place, so it never needs clearing.
    """
    for pick in range(count):
        top = size - count + pick
        place = int(uniform(key, round * MAX_MACHINES + pick) * (top + 1))
        if last_drawn[place] == round:
            place = top
        last_drawn[place] = round
        picks[pick] = place
