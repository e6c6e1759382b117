"""Comparing machines at the same time, since drift confounds any longer span.

A machine that tried the best arm mostly by night has a low mean for it, through no fault of its
own. Within one short *bout*, though, honest machines earn alike with the same command. So a charge
stands only if enough juries have out-earned the machine bout by bout. A jury is one machine, or in
a large fleet every eighth one, which keeps the work linear in the fleet's size.
"""

import math
from typing import NamedTuple

import numpy as np

from banditfleet_agent.rules.spans import Ledger
from banditfleet_agent.rules.votes import quorum
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.arrays import Floats, Ints

MOST_JURIES = 8
SHORTEST_BOUT = 16  # in rounds, so that machines meet in it even if h = 1


class Juries(NamedTuple):
    """What each jury holds against each machine. It has no jury unless the means may drift."""

    checks_in_a_bout: int
    most_credit: float
    counts: Ints  # T and S as the bout began
    sums: Floats
    leads: Floats  # by machine, jury, command and side: the jury's lead, then the machine's
    variances: Floats
    members: Ints  # working space, by jury
    pulls: Ints
    rewards: Floats


def open_juries(settings: AgentSettings) -> Juries:
    exclusion, machines, arms = settings.exclusion, len(settings.machines), len(settings.arms)
    size = min(machines, MOST_JURIES) if exclusion.allow_drift else 0
    checks = math.ceil(SHORTEST_BOUT / exclusion.check_every)
    sides = 1 if exclusion.tolerance else 2  # only `outvoted` charges those that earn too much
    leads, variances = np.zeros((2, machines, size, arms, sides))
    members, pulls = np.zeros((2, size), np.int64)
    return Juries(
        checks_in_a_bout=checks,
        most_credit=checks * exclusion.check_every / 2,
        counts=np.zeros((machines, arms), np.int64),
        sums=np.zeros((machines, arms)),
        leads=leads,
        variances=variances,
        members=members,
        pulls=pulls,
        rewards=np.zeros(size),
    )


def sit(juries: Juries, check: int, ledger: Ledger, active: Ints, tolerance: float) -> None:
    """Count each jury's members, and score the bout if one ends at this check."""
    size = len(juries.members)
    for jury in range(size):
        juries.members[jury] = 0
    for machine in active:
        juries.members[machine % size] += 1
    if check % juries.checks_in_a_bout == 0:
        for command in range(ledger.counts.shape[1]):
            _score_bout(juries, ledger, active, command, tolerance)


def _score_bout(
    juries: Juries, ledger: Ledger, active: Ints, command: int, tolerance: float
) -> None:
    size = len(juries.members)
    for jury in range(size):
        juries.rewards[jury], juries.pulls[jury] = 0.0, 0
    for machine in active:
        total, count = _in_bout(juries, ledger, machine, command)
        juries.rewards[machine % size] += total
        juries.pulls[machine % size] += count
    for machine in active:
        total, count = _in_bout(juries, ledger, machine, command)
        if count == 0:
            continue
        juries.sums[machine, command] = ledger.sums[machine, command]
        juries.counts[machine, command] = ledger.counts[machine, command]
        for jury in range(size):
            rewards, pulls = juries.rewards[jury], juries.pulls[jury]
            if jury == machine % size:
                rewards, pulls = rewards - total, pulls - count
            if pulls == 0:
                continue
            weight, gap, variance = _compare(total, count, rewards, pulls)
            for side in range(juries.leads.shape[3]):
                lead = weight * ((-gap if side else gap) - tolerance)
                _enter(juries, (machine, jury, command, side), lead, variance)


def _in_bout(juries: Juries, ledger: Ledger, machine: int, command: int) -> tuple[float, int]:
    return (
        ledger.sums[machine, command] - juries.sums[machine, command],
        ledger.counts[machine, command] - juries.counts[machine, command],
    )


def _compare(total: float, count: int, rewards: float, pulls: int) -> tuple[float, float, float]:
    """One stratum of a Mantel–Haenszel test: its weight, the gap, and their product's variance."""
    both = count + pulls
    weight, mean = count * pulls / both, (total + rewards) / both
    variance = weight * max(mean * (1.0 - mean), 0.0) * both / (both - 1)
    return weight, rewards / pulls - total / count, variance


def _enter(juries: Juries, cell: tuple[int, int, int, int], lead: float, variance: float) -> None:
    """A clean record earns credit, up to the most that one bout can take away.

    With less, a dawn in the middle of a bout would pass for a fault. With more, a machine that
    turns late could live on it.
    """
    juries.leads[cell] += lead
    juries.variances[cell] += variance
    if juries.leads[cell] < -juries.most_credit:
        juries.leads[cell], juries.variances[cell] = -juries.most_credit, 0.0


def uphold(juries: Juries, machine: int, active: int, h: int, level: float) -> bool:
    """Whether min(v, h) machines testify against this one, or that share of the juries."""
    machines, size = juries.leads.shape[:2]
    votes = 0
    for jury in range(size):
        others = juries.members[jury] - (jury == machine % size)
        if others > 0 and _testifies(juries, machine, jury, level):
            votes += 1
    return bool(votes >= max(min(quorum(active, h), h) * size // machines, 1))


def _testifies(juries: Juries, machine: int, jury: int, level: float) -> bool:
    """Whether some lead U > 0, of variance V, has U² > V·(2ℓ + ln(1 + V))."""
    for command in range(juries.leads.shape[2]):
        for side in range(juries.leads.shape[3]):
            cell = machine, jury, command, side
            lead, variance = juries.leads[cell], juries.variances[cell]
            if lead > 0.0 and lead * lead > variance * (2.0 * level + math.log(1.0 + variance)):
                return True
    return False
