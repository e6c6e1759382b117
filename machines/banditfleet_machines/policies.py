"""Picking a command under a built-in policy."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from banditfleet_core.indices import POLICIES, index
from banditfleet_core.limits import MAX_ARMS
from banditfleet_core.messages import Policy

Chooser = Callable[[Sequence[int], Sequence[float]], int]


def chooser(policy: Policy) -> Chooser:
    """A function from a machine's counts and reward sums to its next command."""
    # A pull changes one command's index, so the others need not be solved again.
    index_of = lru_cache(2 * MAX_ARMS)(partial(index, POLICIES[policy.name], policy.exploration))

    def choose(counts: Sequence[int], sums: Sequence[float]) -> int:
        """Algorithm 1, line 3: the highest index, and the first arm on a tie."""
        indices = list(map(index_of, sums, counts))
        return indices.index(max(indices))

    return choose
