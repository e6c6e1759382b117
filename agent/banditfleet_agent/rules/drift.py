"""Allowing for when a machine gave a command, in a fleet whose means drift.

A machine that tried the best arm mostly by night has a low mean for it, through no fault of its
own. So each pull has a *par*: what the fleet earned with that command between the same two checks.
Drift that all machines share moves an honest machine's rewards and its pars alike.
"""

from banditfleet_agent.evidence import mean_reward
from banditfleet_agent.rules.spans import Ledger, pooled_since, since
from banditfleet_core.arrays import Floats, Ints


def enter_pars(ledger: Ledger, last_check: int, active: Ints) -> None:
    """Add the pars of the pulls since the snapshot `last_check`.

    A machine's own pulls count towards its par. One that is alone on a command is then at par, and
    the luck of a few pulls elsewhere cannot outweigh many of its own.
    """
    for command in range(ledger.counts.shape[1]):
        total, count = pooled_since(ledger, last_check, active, command)
        if count > 0:
            for machine in active:
                _, pulls = since(ledger, last_check, machine, command)
                ledger.pars[machine, command] += pulls * total / count


def fleet_par(ledger: Ledger, snapshot: int, active: Ints, command: int) -> float:
    """The mean par of the active machines' pulls since a snapshot."""
    pars, pulls = 0.0, 0
    for machine in active:
        pars += ledger.pars[machine, command] - ledger.past_pars[snapshot, machine, command]
        pulls += since(ledger, snapshot, machine, command)[1]
    return mean_reward(pars, pulls)


def handicap(ledger: Ledger, snapshot: int, machine: int, command: int, fleet: float) -> float:
    """Twice the `fleet`'s mean par less the machine's: above 0 for one that pulled in bad times.

    Twice, since faulty machines need not follow the drift. Where they made half of the pulls, the
    pars move half as far as an honest machine's rewards.
    """
    pars = ledger.pars[machine, command] - ledger.past_pars[snapshot, machine, command]
    _, pulls = since(ledger, snapshot, machine, command)
    return 2.0 * float(fleet - pars / pulls) if pulls > 0 else 0.0


def widened(lo: float, hi: float, handicap: float) -> tuple[float, float]:
    """An interval with one end moved out by its handicap.

    It never narrows, so the guarantee for constant means stands. Under shared drift an honest
    machine's interval now reaches the fleet's mean par, so any two of them overlap.
    """
    return max(lo + min(handicap, 0.0), 0.0), min(hi + max(handicap, 0.0), 1.0)


def widen(ledger: Ledger, snapshot: int, active: Ints, lo: Floats, hi: Floats) -> None:
    """Widen a span's intervals, where row i is that of machine `active[i]`."""
    for command in range(lo.shape[1]):
        fleet = fleet_par(ledger, snapshot, active, command)
        for place in range(len(active)):
            lo[place, command], hi[place, command] = widened(
                lo[place, command],
                hi[place, command],
                handicap(ledger, snapshot, active[place], command, fleet),
            )
