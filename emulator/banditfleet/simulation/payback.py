"""Whether a sweep's runs are worth compiling the simulator for.

They are if they would take longer in plain Python than the compiler does. The time that earlier
sweeps spent in plain Python counts too. So many short sweeps take at most about twice as long as
if the first had compiled, and a single one never waits.

Without Numba only the estimate counts, so that no clock and no earlier sweep can make a sweep fail.
"""

import math
import sys
from collections.abc import Sequence
from functools import cache

from banditfleet.scenario.plans import Plan
from banditfleet.simulation.grid import sweep_of
from banditfleet_agent.jit.kernels import can_compile

_TRUST_S = 0.2  # the estimates weigh as much as runs that were timed for this long


@cache
def announce_compiling() -> None:
    print(
        "Compiling the simulator. Later sweeps load it from a cache.", file=sys.stderr, flush=True
    )


class Payback:
    """Of one sweep. It starts from each task's estimate, and corrects that as runs are timed."""

    def __init__(self, plans: Sequence[Plan], seeds: Sequence[Sequence[int]]) -> None:
        work = [(plan, len(runs)) for plan, runs in zip(plans, seeds, strict=True) if runs]
        needed = (each for plan, _ in work for each in sweep_of(plan.task_name).kernels(plan))
        self._missing = [each for each in dict.fromkeys(needed) if not each.is_at_hand()]
        self._compile_s = sum(each.compile_s for each in self._missing)
        self._lost_before_s = max((each.lost_s() for each in self._missing), default=0.0)
        self._expected_s = sum(_expected_s(*each) for each in work) if self._missing else 0.0
        self._done_s = 0.0  # what was expected of the runs that have been timed,
        self._spent_s = 0.0  # and what they took
        self._compiles = not self._missing
        self._stays_plain = bool(
            self._missing and self._expected_s <= self._compile_s and not can_compile()
        )

    def should_compile(self) -> bool:
        """Once it is true, it stays so."""
        if self._stays_plain:
            return False
        correction = (self._spent_s + _TRUST_S) / (self._done_s + _TRUST_S)
        ahead_s = (self._expected_s - self._done_s) * correction
        self._compiles |= self._lost_before_s + ahead_s > self._compile_s
        return self._compiles

    def patience_s(self, plan: Plan, runs: int) -> float:
        """For how long to try these runs in plain Python. An estimate can be far too low."""
        if self._stays_plain:
            return math.inf
        return 0.0 if self.should_compile() else _expected_s(plan, runs) + self._compile_s

    def is_at_hand(self) -> bool:
        """Whether nothing is left to compile."""
        self._missing = [each for each in self._missing if not each.is_at_hand()]
        return not self._missing

    def count(self, plan: Plan, runs: int, plain_s: float | None) -> None:
        """These runs took so long in plain Python, or with None they were compiled."""
        if plain_s is None:
            self._compiles, self._missing = True, []
        else:
            self._done_s += _expected_s(plan, runs)
            self._spent_s += plain_s

    def close(self) -> None:
        for each in self._missing:
            each.add_loss(self._spent_s)


def _expected_s(plan: Plan, runs: int) -> float:
    return runs * sweep_of(plan.task_name).plain_run_s(plan)
