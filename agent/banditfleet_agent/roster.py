"""Who can be selected. It changes with rounds and checks, never with the clock."""

from collections import Counter
from typing import Literal

Status = Literal["active", "excluded", "suspect", "unreachable"]

_MOST_STRIKES = 10
_CHECKS_TO_FORGIVE = 8


def status(*, excluded: bool, suspect: bool, unreachable: bool) -> Status:
    if excluded:
        return "excluded"
    return "suspect" if suspect else "unreachable" if unreachable else "active"


class Roster:
    """A machine that goes silent stays in the pool, missing its pulls, until the next check.

    That way the selections up to a check do not depend on the size of a batch. It may come back
    at once the first time. After that it sits out 1, 3, 7, … checks, up to 1,023.
    """

    def __init__(self, machines: int) -> None:
        self.pool = list(range(machines))
        self.excluded: set[int] = set()
        self.suspects: set[int] = set()
        self.unreachable: set[int] = set()
        self._checks = 0
        self._strikes: Counter[int] = Counter()
        self._benched_until: dict[int, int] = {}
        self._machines = machines

    def status(self, machine: int) -> Status:
        return status(
            excluded=machine in self.excluded,
            suspect=machine in self.suspects,
            unreachable=machine in self.unreachable,
        )

    def may_return(self, machine: int) -> bool:
        return machine not in self.excluded and self._checks >= self._benched_until[machine]

    def lose(self, machine: int) -> None:
        served = self._checks - self._benched_until.get(machine, 0)
        strikes = max(self._strikes[machine] - served // _CHECKS_TO_FORGIVE, 0)
        self._strikes[machine] = min(strikes + 1, _MOST_STRIKES)
        self._benched_until[machine] = self._checks + 2**strikes
        self.unreachable.add(machine)

    def change(self, absent: tuple[int, ...], returned: tuple[int, ...]) -> None:
        if absent or returned:
            self._benched_until.update(dict.fromkeys(absent, self._checks))
            self.unreachable = self.unreachable.union(absent).difference(returned)
            self.pool = sorted(set(self.pool).union(returned).difference(absent))

    def pass_check(self) -> None:
        self._checks += 1
        out = self.excluded | self.unreachable
        if len(self.pool) + len(out) != self._machines:
            self.pool = [machine for machine in self.pool if machine not in out]
