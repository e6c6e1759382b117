"""Which machines can be selected. This changes with rounds and checks, never with the clock.

A machine that goes silent is marked unreachable at once, but stays selectable until the next check
and misses its pulls. That way the selections up to a check do not depend on the size of a batch.

It is then *paused*. The first time, it may return straight after that check. Each later time it
first sits out 1, 3, 7, … checks, up to 1,023. A machine whose reads keep failing is paused in the
same way. A batch's header can end a pause early, which is how a device's is kept under an hour.

The simulator compiles most of these functions, so they are plain loops over arrays.
"""

from typing import NamedTuple

import numpy as np

from banditfleet_agent.events import Status
from banditfleet_agent.evidence import Evidence, new_rewards
from banditfleet_core.arrays import Flags, Ints

_MOST_STRIKES = 10
_MOST_DOUBLINGS = 30  # of the wait for readmission; by then it is longer than any run

# One strike is forgiven for every so many checks that pass between a pause and the next. A silence
# makes the whole fleet wait for a deadline, so it is remembered for as long as the longest pause.
_CHECKS_TO_FORGIVE_SILENCE = 1 << _MOST_STRIKES
_CHECKS_TO_FORGIVE_FAILURES = 8

_DEFICIT_TO_SIT_OUT = 48
_MOST_DEFICIT_IN_A_CHECK = 16  # so that it takes three bad checks to pause a machine


class Roster(NamedTuple):
    """Each array has one entry for each machine, except `checks`.

    Snapshots store the arrays under these names, and users' rules may read them.
    """

    selectable: Flags
    excluded: Flags
    suspect: Flags  # convicted, but kept because the fleet needs h machines
    unreachable: Flags
    sleeps: Flags  # it has slept at least once
    # The last round in which its chance of being selected differed from the others', because it was
    # asleep, just woken or late with a reply. 0 if there was none.
    uneven_at: Ints
    returned_at: Ints  # the round after which it last became selectable
    strikes: Ints  # its pauses that are not yet forgiven; each doubles the next pause
    paused_until: Ints  # it may return once `checks` has reached this
    deficit: Ints  # its failed reads less its good ones, never below 0; see `pause_failing`
    dead_arm: Ints  # a command that gave only failed reads in the last check that had any, or -1
    readmit_at: Ints  # the round from which `readmit_after` readmits it, or 0
    readmissions: Ints  # how often it has been readmitted
    checks: Ints  # a single number: the checks so far

    @property
    def pool(self) -> list[int]:
        """The selectable machines."""
        return flagged(self.selectable)

    @property
    def missing(self) -> list[int]:
        """The machines that are unreachable but not excluded."""
        return flagged(self.unreachable & ~self.excluded)

    def status(self, machine: int) -> Status:
        if self.excluded[machine]:
            return "excluded"
        if self.suspect[machine]:
            return "suspect"
        return "unreachable" if self.unreachable[machine] else "active"


def flagged(flags: Flags) -> list[int]:
    """The numbers of the machines whose flag is set."""
    machines: list[int] = flags.nonzero()[0].tolist()
    return machines


def new_roster(machines: int) -> Roster:
    flags = np.zeros((5, machines), np.bool_)
    numbers = np.zeros((8, machines), np.int64)
    roster = Roster._make([*flags, *numbers, np.zeros(1, np.int64)])
    roster.selectable[:], roster.dead_arm[:] = True, -1
    return roster


def mark_silent(roster: Roster, machine: int) -> None:
    """Pause a machine that has missed its deadline."""
    _pause(roster, machine, _CHECKS_TO_FORGIVE_SILENCE)


def _pause(roster: Roster, machine: int, checks_to_forgive: int) -> None:
    checks_since_last_pause = roster.checks[0] - roster.paused_until[machine]
    forgiven = checks_since_last_pause // checks_to_forgive
    strikes = max(roster.strikes[machine] - forgiven, 0)
    roster.strikes[machine] = min(strikes + 1, _MOST_STRIKES)
    roster.paused_until[machine] = roster.checks[0] + (1 << strikes)
    roster.unreachable[machine] = True


def longest_pause(silences: int) -> int:
    """The most checks that a machine can be paused for when it has gone silent this many times."""
    return 1 << min(silences - 1, _MOST_STRIKES)


def mark_absent(roster: Roster, machine: int) -> None:
    """Stop selecting a machine that did not show up or wake. It may return as soon as it does."""
    roster.paused_until[machine] = roster.checks[0]
    roster.unreachable[machine], roster.selectable[machine] = True, False


def may_return(roster: Roster, machine: int) -> bool:
    """Whether it is unreachable but not excluded, and its pause is over."""
    missing = roster.unreachable[machine] and not roster.excluded[machine]
    return bool(missing and roster.checks[0] >= roster.paused_until[machine])


def take_back(roster: Roster, machine: int, after_round: int) -> None:
    """Make the machine selectable again, and end its pause."""
    if not roster.selectable[machine]:
        roster.returned_at[machine] = after_round
    roster.unreachable[machine], roster.selectable[machine] = False, True
    roster.paused_until[machine] = min(roster.paused_until[machine], roster.checks[0])


def is_convicted(roster: Roster, machine: int) -> bool:
    return bool(roster.excluded[machine] or roster.suspect[machine])


def readmit(roster: Roster, machine: int, after_round: int) -> None:
    """Lift a verdict. If the machine is also unreachable, it is selected only once it answers."""
    if roster.excluded[machine] and not roster.unreachable[machine]:
        take_back(roster, machine, after_round)
    roster.excluded[machine] = roster.suspect[machine] = False
    roster.strikes[machine] = roster.deficit[machine] = roster.readmit_at[machine] = 0
    roster.paused_until[machine], roster.dead_arm[machine] = roster.checks[0], -1
    roster.readmissions[machine] += 1


def readmission_is_due(roster: Roster, machine: int, round: int, readmit_after: int) -> bool:
    """Whether a convicted machine has waited long enough to be readmitted automatically.

    Call this at every check, because the first call after the verdict starts the wait. The wait is
    `readmit_after` rounds, doubled for each earlier readmission. If that is 0, it never ends.
    """
    if readmit_after == 0 or not is_convicted(roster, machine):
        return False
    if roster.readmit_at[machine] == 0:
        doublings = min(roster.readmissions[machine], _MOST_DOUBLINGS)
        roster.readmit_at[machine] = round + (readmit_after << doublings)
    return bool(round >= roster.readmit_at[machine])


def finish_check(roster: Roster) -> None:
    """Count a check, and stop selecting the machines that are now excluded or unreachable."""
    roster.checks[0] += 1
    for machine in range(len(roster.selectable)):
        roster.selectable[machine] = not (roster.excluded[machine] or roster.unreachable[machine])


def forgive_all(roster: Roster) -> None:
    """Call this at every check, and no pause lasts beyond the next one."""
    for machine in range(len(roster.strikes)):
        roster.strikes[machine] = roster.deficit[machine] = 0


def pause_failing(roster: Roster, evidence: Evidence) -> None:
    """Pause each machine whose reads have failed more often than not, for several checks.

    One dead arm should not pause a machine whose other arms work. But a policy learns of failures
    only at a check, and tries a dead arm for many checks in a row before it gives up. So after the
    first such check, the deficit does not grow while that same command gives nothing.
    """
    arms = evidence.counts.shape[1]
    for machine in range(len(roster.deficit)):
        failed = good = 0
        for command in range(arms):
            failed += evidence.new_failures[machine, command]
            good += new_rewards(evidence, machine, command)
        most_growth = _MOST_DEFICIT_IN_A_CHECK
        if failed > 0:
            worst = 0  # the command with the most failed reads
            for command in range(arms):
                if evidence.new_failures[machine, command] > evidence.new_failures[machine, worst]:
                    worst = command
            is_dead = arms > 1 and new_rewards(evidence, machine, worst) == 0
            if is_dead and worst == roster.dead_arm[machine]:
                most_growth = 0
            roster.dead_arm[machine] = worst if is_dead else -1
        growth = min(failed - good, most_growth)
        roster.deficit[machine] = max(roster.deficit[machine] + growth, 0)
        if roster.deficit[machine] >= _DEFICIT_TO_SIT_OUT:
            # When it returns, a single bad check is enough to pause it again.
            roster.deficit[machine] = _DEFICIT_TO_SIT_OUT - 1
            roster.dead_arm[machine] = -1
            if not (roster.unreachable[machine] or roster.excluded[machine]):
                _pause(roster, machine, _CHECKS_TO_FORGIVE_FAILURES)
