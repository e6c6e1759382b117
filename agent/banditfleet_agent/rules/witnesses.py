"""Comparing machines at the same time, since drift confounds any longer span.

A machine that tried the best arm mostly by night has a low mean for it, through no fault of its
own. Within one short *bout*, though, honest machines earn alike with the same command. So a charge
stands only if enough witnesses have out-earned the machine bout by bout.
"""

import math
from typing import NamedTuple

import numpy as np

from banditfleet_agent.rules.spans import Ledger
from banditfleet_agent.rules.votes import reference_rank
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.arrays import Flags, Floats, Ints
from banditfleet_core.intervals import history_level

MOST_WITNESSES = 64  # keeps the work linear in the size of a larger fleet
SHORTEST_BOUT = 16  # in rounds, so that machines meet in it even if h = 1
LEAST_MARGIN = 0.01  # with none, a clean record would earn no credit


class Panel(NamedTuple):
    """The witnesses, and what each holds against each machine. No seats unless means may drift."""

    checks_in_a_bout: int
    most_credit: float
    margin: float
    level: float
    witnesses: Ints  # the machine in each seat
    counts: Ints  # T and S as the bout began
    sums: Floats
    leads: Floats  # by machine, seat, command and side: the witness's lead, then the machine's
    variances: Floats
    active: Flags  # by machine
    unreachable: Flags


def open_panel(settings: AgentSettings) -> Panel:
    exclusion, machines, arms = settings.exclusion, len(settings.machines), len(settings.arms)
    seats = min(machines, MOST_WITNESSES) if exclusion.allow_drift else 0
    checks = math.ceil(SHORTEST_BOUT / exclusion.check_every)
    sides = 1 if exclusion.tolerance else 2  # only `outvoted` charges those that earn too much
    leads, variances = np.zeros((2, machines, seats, arms, sides))
    active, unreachable = np.zeros((2, machines), np.bool_)
    return Panel(
        checks_in_a_bout=checks,
        most_credit=checks * exclusion.check_every / 2,
        margin=max(float(exclusion.tolerance), LEAST_MARGIN),
        level=history_level(machines, arms, exclusion.delta),
        witnesses=np.array([seat * machines // seats for seat in range(seats)], np.int64),
        counts=np.zeros((machines, arms), np.int64),
        sums=np.zeros((machines, arms)),
        leads=leads,
        variances=variances,
        active=active,
        unreachable=unreachable,
    )


def sit(panel: Panel, check: int, ledger: Ledger, active: Ints) -> None:
    """Note who is not excluded, and score the bout if one ends at this check."""
    for machine in range(len(panel.active)):
        panel.active[machine] = False
    for machine in active:
        panel.active[machine] = True
    if check % panel.checks_in_a_bout != 0:
        return
    for command in range(ledger.counts.shape[1]):
        for machine in active:
            _score(panel, ledger, machine, command)
        for machine in active:
            panel.sums[machine, command] = ledger.sums[machine, command]
            panel.counts[machine, command] = ledger.counts[machine, command]


def _score(panel: Panel, ledger: Ledger, machine: int, command: int) -> None:
    """Each bout is one stratum of a Mantel–Haenszel test between a machine and a witness."""
    total, count = _in_bout(panel, ledger, machine, command)
    if count == 0:
        return
    for seat in range(len(panel.witnesses)):
        rewards, pulls = _in_bout(panel, ledger, panel.witnesses[seat], command)
        if pulls == 0 or panel.witnesses[seat] == machine:
            continue
        both = count + pulls
        weight, mean = count * pulls / both, (total + rewards) / both
        variance = weight * max(mean * (1.0 - mean), 0.0) * both / (both - 1)
        gap = rewards / pulls - total / count
        for side in range(panel.leads.shape[3]):
            lead = weight * ((-gap if side else gap) - panel.margin)
            _enter(panel, (machine, seat, command, side), lead, variance)


def _in_bout(panel: Panel, ledger: Ledger, machine: int, command: int) -> tuple[float, int]:
    return (
        ledger.sums[machine, command] - panel.sums[machine, command],
        ledger.counts[machine, command] - panel.counts[machine, command],
    )


def _enter(panel: Panel, cell: tuple[int, int, int, int], lead: float, variance: float) -> None:
    """A clean record earns credit, up to the most that one bout can take away.

    With less, a dawn in the middle of a bout would pass for a fault. With more, a machine that
    turns late could live on it.
    """
    panel.leads[cell] += lead
    panel.variances[cell] += variance
    if panel.leads[cell] < -panel.most_credit:
        panel.leads[cell], panel.variances[cell] = -panel.most_credit, 0.0


def votes_needed(panel: Panel, active: Ints, h: int) -> int:
    """min(v, h), or fewer where so many machines are down that the rest could not muster it."""
    down = 0
    for machine in active:
        down += panel.unreachable[machine]
    within_reach = max(h - down, (len(active) - down) // 2, 1)
    return int(min(reference_rank(len(active), h), within_reach))


def uphold(panel: Panel, machine: int, others: int, needed: int) -> bool:
    """Whether `needed` of the `others` testify against a machine, or that share of those seated."""
    seated, votes = 0, 0
    for seat in range(len(panel.witnesses)):
        if panel.active[panel.witnesses[seat]] and panel.witnesses[seat] != machine:
            seated += 1
            votes += _testifies(panel, machine, seat)
    return votes >= max(needed * seated // max(others, 1), min(needed, 2))


def _testifies(panel: Panel, machine: int, seat: int) -> bool:
    """Whether some lead U > 0, of variance V, has U² > V·(2ℓ + ln(1 + V))."""
    for command in range(panel.leads.shape[2]):
        for side in range(panel.leads.shape[3]):
            cell = machine, seat, command, side
            lead, variance = panel.leads[cell], panel.variances[cell]
            if lead > 0.0 and lead * lead > variance * (2 * panel.level + math.log(1 + variance)):
                return True
    return False
