"""Turning many machines' numbers into one that a minority cannot move."""

from banditfleet_core.arrays import Floats


def quorum(active: int, h: int) -> int:
    """v = max(A−h+1, ⌈A/2⌉): any v of the A active machines include an honest one."""
    return max(active - h + 1, (active + 1) // 2)


def reference_rank(active: int, h: int) -> int:
    """min(v, h): the honest machines alone can cast this many votes."""
    return min(quorum(active, h), h)


def largest(ballots: Floats, size: int, rank: int) -> float:
    """The `rank`-th largest of the first `size` ballots, which it reorders."""
    return smallest(ballots, size, size + 1 - rank)


def smallest(ballots: Floats, size: int, rank: int) -> float:
    """The `rank`-th smallest, by Hoare's FIND. Unlike `np.partition` it compiles in no time."""
    wanted, low, high = rank - 1, 0, size - 1
    while low < high:
        pivot = ballots[wanted]
        left, right = low, high
        while left <= right:
            while ballots[left] < pivot:
                left += 1
            while pivot < ballots[right]:
                right -= 1
            if left <= right:
                ballots[left], ballots[right] = ballots[right], ballots[left]
                left, right = left + 1, right - 1
        if right < wanted:
            low = left
        if wanted < left:
            high = right
    return float(ballots[wanted])
