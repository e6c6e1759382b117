"""Who can be selected. It changes with rounds and checks, never with the clock.

A machine that goes silent stays selectable, missing its pulls, until the next check. That way the
selections up to a check do not depend on the size of a batch. It may come back at once the first
time. After that it sits out 1, 3, 7, … checks, up to 1,023. So does one whose reads keep failing.
A batch's header may take a machine back sooner, which is how a device's pause ends within an hour.
"""

from typing import NamedTuple

import numpy as np

from banditfleet_agent.events import Status
from banditfleet_agent.evidence import Evidence, new_rewards
from banditfleet_core.arrays import Flags, Ints

_MOST_STRIKES = 10
_MOST_DOUBLINGS = 30  # by then the wait outlasts any run
# A miss costs the whole fleet a deadline, so it is remembered for as long as the longest pause.
_CHECKS_TO_FORGIVE_SILENCE = 1 << _MOST_STRIKES
_CHECKS_TO_FORGIVE_FAILURES = 8

# A machine's deficit is the number of its failed reads less the number of its good ones.
_DEFICIT_TO_SIT_OUT = 48
_MOST_DEFICIT_IN_A_CHECK = 16


class Roster(NamedTuple):
    """By machine, but for `checks`, which is one number: the checks so far."""

    selectable: Flags
    excluded: Flags
    suspect: Flags
    unreachable: Flags
    sleeps: Flags  # it has slept at some time
    uneven_at: Ints  # the last round in which its chance of selection was not the others', or 0
    returned_at: Ints  # the last round before it became selectable again
    strikes: Ints
    paused_until: Ints  # a check's number
    deficit: Ints
    dead_arm: Ints  # the command that gave nothing but failed reads when last any failed, or -1
    readmit_at: Ints  # the round from which it is readmitted unasked, or 0
    readmissions: Ints
    checks: Ints

    @property
    def pool(self) -> list[int]:
        return listed(self.selectable)

    @property
    def missing(self) -> list[int]:
        """The machines that are unreachable, and would be welcome back."""
        return listed(self.unreachable & ~self.excluded)

    def status(self, machine: int) -> Status:
        if self.excluded[machine]:
            return "excluded"
        if self.suspect[machine]:
            return "suspect"
        return "unreachable" if self.unreachable[machine] else "active"


def listed(flags: Flags) -> list[int]:
    machines: list[int] = flags.nonzero()[0].tolist()
    return machines


def new_roster(machines: int) -> Roster:
    flags = np.zeros((5, machines), np.bool_)
    numbers = np.zeros((8, machines), np.int64)
    roster = Roster._make([*flags, *numbers, np.zeros(1, np.int64)])
    roster.selectable[:], roster.dead_arm[:] = True, -1
    return roster


def lose(roster: Roster, machine: int) -> None:
    """The machine has gone silent."""
    _pause(roster, machine, _CHECKS_TO_FORGIVE_SILENCE)


def _pause(roster: Roster, machine: int, checks_to_forgive: int) -> None:
    served = roster.checks[0] - roster.paused_until[machine]
    strikes = max(roster.strikes[machine] - served // checks_to_forgive, 0)
    roster.strikes[machine] = min(strikes + 1, _MOST_STRIKES)
    roster.paused_until[machine] = roster.checks[0] + (1 << strikes)
    roster.unreachable[machine] = True


def longest_pause(losses: int) -> int:
    """The most checks that pass before a machine may return, once it was lost that many times."""
    return 1 << min(losses - 1, _MOST_STRIKES)


def mark_absent(roster: Roster, machine: int) -> None:
    """The machine never showed up. It may come at any time."""
    roster.paused_until[machine] = roster.checks[0]
    roster.unreachable[machine], roster.selectable[machine] = True, False


def may_return(roster: Roster, machine: int) -> bool:
    missing = roster.unreachable[machine] and not roster.excluded[machine]
    return bool(missing and roster.checks[0] >= roster.paused_until[machine])


def take_back(roster: Roster, machine: int, after_round: int) -> None:
    if not roster.selectable[machine]:
        roster.returned_at[machine] = after_round
    roster.unreachable[machine], roster.selectable[machine] = False, True
    roster.paused_until[machine] = min(roster.paused_until[machine], roster.checks[0])


def is_convicted(roster: Roster, machine: int) -> bool:
    return bool(roster.excluded[machine] or roster.suspect[machine])


def readmit(roster: Roster, machine: int, after_round: int) -> None:
    """Lift a verdict. A machine that is unreachable as well returns once it answers."""
    if roster.excluded[machine] and not roster.unreachable[machine]:
        take_back(roster, machine, after_round)
    roster.excluded[machine] = roster.suspect[machine] = False
    roster.strikes[machine] = roster.deficit[machine] = roster.readmit_at[machine] = 0
    roster.paused_until[machine], roster.dead_arm[machine] = roster.checks[0], -1
    roster.readmissions[machine] += 1


def has_served(roster: Roster, machine: int, round: int, readmit_after: int) -> bool:
    """Whether to readmit it unasked. Ask at each check: the first after a verdict starts the wait.

    The wait is `readmit_after` rounds, doubled for each earlier readmission. 0 is for ever.
    """
    if readmit_after == 0 or not is_convicted(roster, machine):
        return False
    if roster.readmit_at[machine] == 0:
        doublings = min(roster.readmissions[machine], _MOST_DOUBLINGS)
        roster.readmit_at[machine] = round + (readmit_after << doublings)
    return bool(round >= roster.readmit_at[machine])


def pass_check(roster: Roster) -> None:
    roster.checks[0] += 1
    for machine in range(len(roster.selectable)):
        roster.selectable[machine] = not (roster.excluded[machine] or roster.unreachable[machine])


def pause_failing(roster: Roster, evidence: Evidence) -> None:
    """Make each machine sit out whose reads have failed more often than not, check after check.

    A policy stays on a dead arm until the next check, and tries it for many checks in a row before
    it gives up. So further checks in which that one command gives nothing do not count.
    """
    arms = evidence.counts.shape[1]
    for machine in range(len(roster.deficit)):
        failed = good = worst = 0
        for command in range(arms):
            failed += evidence.new_failures[machine, command]
            good += new_rewards(evidence, machine, command)
        most = _MOST_DEFICIT_IN_A_CHECK
        if failed > 0:
            for command in range(arms):
                if evidence.new_failures[machine, command] > evidence.new_failures[machine, worst]:
                    worst = command
            dead = arms > 1 and new_rewards(evidence, machine, worst) == 0
            if dead and worst == roster.dead_arm[machine]:
                most = 0
            roster.dead_arm[machine] = worst if dead else -1
        roster.deficit[machine] = max(roster.deficit[machine] + min(failed - good, most), 0)
        if roster.deficit[machine] >= _DEFICIT_TO_SIT_OUT:
            roster.deficit[machine] = _DEFICIT_TO_SIT_OUT - 1  # one more bad check sends it out
            roster.dead_arm[machine] = -1
            if not (roster.unreachable[machine] or roster.excluded[machine]):
                _pause(roster, machine, _CHECKS_TO_FORGIVE_FAILURES)
