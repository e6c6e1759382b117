"""One check under the calibrated rules: judge each span, then pass sentence.

Most checks convict nobody, and solving for every interval would be most of a run's work. But
narrower intervals can only convict more. So a span is first heard on cheap intervals that lie
inside the true ones, and the true ones are solved only if that hearing charges someone.
"""

from typing import NamedTuple

import numpy as np

from banditfleet_agent.evidence import mean_reward
from banditfleet_agent.rules import charges, witnesses
from banditfleet_agent.rules.charges import INNOCENT, UNSTAMPED, Docket
from banditfleet_agent.rules.spans import START, WINDOW, Ledger, levels_due, since, snapshot_at
from banditfleet_agent.rules.votes import smallest
from banditfleet_agent.rules.witnesses import Panel
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.arrays import Flags, Floats, Ints
from banditfleet_core.indices import POLICIES
from banditfleet_core.intervals import inner_interval, interval, surely_contains

NO_POLICY = -1  # a user's own, which `wasteful` cannot judge


class Terms(NamedTuple):
    h: int
    tolerance: float
    policy: int
    exploration: float
    allow_drift: bool


class Bench(NamedTuple):
    """Working space, so that a check allocates nothing."""

    lo: Floats
    hi: Floats
    contested: Flags
    ballots: Floats
    draft: Docket


def terms_of(settings: AgentSettings) -> Terms:
    policy = POLICIES.get(settings.policy.name, NO_POLICY)
    exclusion, exploration = settings.exclusion, float(settings.policy.exploration)
    tolerance = float(exclusion.tolerance)
    return Terms(settings.h, tolerance, policy, exploration, exclusion.allow_drift)


def open_bench(machines: int, arms: int) -> Bench:
    lo, hi = np.zeros((2, machines, arms))
    return Bench(
        lo, hi, np.zeros(arms, np.bool_), np.zeros(machines), charges.open_docket(machines)
    )


def try_fleet(
    check: int,
    terms: Terms,
    levels: Floats,
    ledger: Ledger,
    panel: Panel,
    active: Ints,
    bench: Bench,
    docket: Docket,
) -> int:
    """File the charges of check number `check`, and return the number of machines convicted."""
    if terms.allow_drift:
        witnesses.sit(panel, check, ledger, active)
    for span in range(1 + levels_due(check, len(levels) - 1)):
        if span > 0 and check <= WINDOW << (span - 1):
            break
        snapshot = snapshot_at(check, span - 1) if span > 0 else START
        charged = screen(terms, levels[span], ledger, snapshot, active, bench, docket)
        if charged and terms.allow_drift:
            charged = corroborate(terms, panel, active, bench.draft)
        if charged:
            solve(levels[span], ledger, snapshot, active, bench)
            hear(terms, active, bench, docket)
            if terms.allow_drift:
                corroborate(terms, panel, active, docket)
            for machine in active:
                if docket[machine]["span"] == UNSTAMPED:
                    docket[machine]["span"] = span

    last_check = snapshot_at(check - 1, 0)
    convicted = 0
    for machine in active:
        if terms.policy != NO_POLICY:
            charges.wasteful(
                ledger,
                last_check,
                machine,
                terms.policy,
                terms.exploration,
                terms.tolerance,
                docket,
            )
        if _is_convicted(docket, machine):
            convicted += 1
    if convicted > 0:
        sentence(ledger, active, len(active) - terms.h, bench.ballots, docket)
    return convicted


def hear(terms: Terms, active: Ints, bench: Bench, docket: Docket) -> None:
    """Apply the two rules that vote to the intervals on the bench."""
    lo, hi, contested, ballots, _ = bench
    reference = charges.fleet_reference(lo, active, ballots, terms.h, terms.tolerance)
    charges.trailing(hi, active, reference, docket)
    if terms.tolerance == 0.0:
        for command in range(len(contested)):
            if contested[command]:
                charges.outvoted(lo, hi, command, active, ballots, terms.h, docket)


def corroborate(terms: Terms, panel: Panel, active: Ints, docket: Docket) -> bool:
    """Drop the charges that drift could explain. True if any is left."""
    needed, left = witnesses.votes_needed(panel, active, terms.h), False
    for machine in active:
        if _is_convicted(docket, machine):
            if witnesses.uphold(panel, machine, len(active) - 1, needed):
                left = True
            else:
                docket[machine]["rule"] = INNOCENT
    return left


def solve(level: float, ledger: Ledger, snapshot: int, active: Ints, bench: Bench) -> None:
    """Put the true intervals on the bench."""
    for command in range(len(bench.contested)):
        bench.contested[command] = True
        for place in range(len(active)):
            total, count = since(ledger, snapshot, active[place], command)
            bench.lo[place, command], bench.hi[place, command] = interval(total, count, level)


def screen(
    terms: Terms,
    level: float,
    ledger: Ledger,
    snapshot: int,
    active: Ints,
    bench: Bench,
    docket: Docket,
) -> bool:
    """False only if the span's true intervals would convict nobody."""
    lo, hi, contested, _, draft = bench
    any_contested = False
    for command in range(len(contested)):
        # If every interval holds the pooled mean, that one point can stand for them all.
        pooled_total, pooled_count = 0.0, 0
        for machine in active:
            total, count = since(ledger, snapshot, machine, command)
            pooled_total += total
            pooled_count += count
        pooled = min(pooled_total / pooled_count, 1.0) if pooled_count > 0 else 1.0
        agreed = True
        if pooled_count > level:  # the machines' χ² values add up to this count at most
            for machine in active:
                total, count = since(ledger, snapshot, machine, command)
                agreed &= surely_contains(total, count, level, pooled)
        contested[command] = not agreed
        any_contested |= not agreed
        lo[0, command] = pooled
    if not any_contested:
        return False

    for command in range(len(contested)):
        ends = lo[0, command], lo[0, command]
        for place in range(len(active)):
            if contested[command]:
                total, count = since(ledger, snapshot, active[place], command)
                ends = inner_interval(total, count, level)
            lo[place, command], hi[place, command] = ends
    for machine in active:
        draft[machine]["rule"], draft[machine]["immune"] = INNOCENT, docket[machine]["immune"]
    hear(terms, active, bench, draft)
    charged = False
    for machine in active:
        charged |= _is_convicted(draft, machine)
    return charged


def sentence(ledger: Ledger, active: Ints, room: int, ballots: Floats, docket: Docket) -> None:
    """Exclude up to `room` of the convicted, lowest mean reward first. The rest are suspects."""
    convicted = 0
    for machine in active:
        if _is_convicted(docket, machine):
            ballots[convicted] = _overall_mean(ledger, machine)
            convicted += 1
    if room <= 0:
        return
    cut = smallest(ballots, convicted, min(room, convicted))
    for at_cut in range(2):  # ties at the cut come last, in the machines' order
        for machine in active:
            if room > 0 and _is_convicted(docket, machine):
                mean = _overall_mean(ledger, machine)
                if mean == cut if at_cut else mean < cut:
                    docket[machine]["excluded"] = True
                    room -= 1


def _is_convicted(docket: Docket, machine: int) -> bool:
    return bool(docket[machine]["rule"] != INNOCENT and not docket[machine]["immune"])


def _overall_mean(ledger: Ledger, machine: int) -> float:
    total, count = 0.0, 0
    for command in range(ledger.counts.shape[1]):
        total += ledger.sums[machine, command]
        count += ledger.counts[machine, command]
    return mean_reward(total, count)
