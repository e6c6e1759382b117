"""The fast trial against the rules as the manual states them, with every interval solved."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet_agent.evidence import Evidence
from banditfleet_agent.rules import make_rules, trial
from banditfleet_agent.rules.charges import TRAILING
from banditfleet_agent.rules.votes import largest, smallest
from banditfleet_core.intervals import interval
from tests.support.numerics import agent_settings

CHECKS = 40


@st.composite
def fleets(draw):
    """Settings, and the evidence at each check of machines whose means part at some point."""
    machines, arms = draw(st.integers(2, 6)), draw(st.integers(1, 3))
    h, tolerance = draw(st.integers(1, machines)), draw(st.sampled_from([0.0, 0.0, 0.05]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shared = rng.choice([0, 0.02, 0.5, 0.9, 1], arms)
    own = (shared + rng.choice([0, 0, 0.05, -0.1, -0.6], (machines, arms))).clip(0, 1)
    turned = np.arange(CHECKS)[:, None, None] >= rng.integers(0, CHECKS, (machines, 1))
    counts = rng.poisson(rng.choice([0.1, 5, 60, 900], arms), (CHECKS, machines, arms))
    sums = rng.binomial(counts, np.where(turned, own, shared)) * rng.choice([1.0, 0.97])
    if allow_drift := draw(st.booleans()):
        playing, by_day = rng.integers(0, 2, counts.shape), rng.integers(0, 2, (CHECKS, 1, 1))
        counts, sums = counts * playing, sums * playing * by_day
    keys = {"tolerance": tolerance, "allow_drift": allow_drift}
    fleet = agent_settings(machines, arms, h, rounds=64 * CHECKS, **keys)
    return fleet, counts.cumsum(axis=0), sums.cumsum(axis=0)


def verdicts_of(fleet, counts, sums):
    rules, evidence = make_rules(fleet), Evidence(*counts.shape[1:])
    verdicts = []
    for check in range(1, CHECKS + 1):
        evidence.counts[:], evidence.sums[:] = counts[check - 1], sums[check - 1]
        excluded = {verdict.machine for verdict in verdicts if verdict.excluded}
        verdicts += rules.check(64 * check, evidence, excluded, set())
    return verdicts


def stated_spans(check, counts, sums):
    cells, levels = 2 * counts[0].size / 0.01, math.floor(math.log2(max(CHECKS / 8, 1))) + 1
    yield counts[check - 1], sums[check - 1], math.log(cells)
    for j in range(levels):
        if check % 2**j == 0 and check > 8 * 2**j:
            now, then = check - 1, check - 1 - 8 * 2**j
            level = math.log(cells * levels * (CHECKS // 2**j))
            yield counts[now] - counts[then], sums[now] - sums[then], level


def stated_testimony(counts, sums, tolerance):
    """At each check, whether machine j testifies against machine m, at [m, j]."""
    level = math.log(2 * counts[0].size / 0.01)
    sides = np.array([1] if tolerance else [1, -1])[:, None, None, None]
    lead = variance = 0
    for count, total in zip(*np.diff([counts, sums], axis=1, prepend=0), strict=True):
        both, mean = (count[:, None] + count).clip(2), total / count.clip(1)
        weight, pooled = count[:, None] * count / both, (total[:, None] + total) / both
        lead = lead + weight * (sides * (mean - mean[:, None]) - max(tolerance, 0.01))
        variance = variance + weight * pooled * (1 - pooled) * both / (both - 1)
        lead, variance = lead.clip(-32), np.where(lead < -32, 0, variance)
        yield ((lead > 0) & (lead**2 > variance * (2 * level + np.log1p(variance)))).any((0, 3))


def stated_verdicts(fleet, counts, sums):
    h, tolerance = fleet.h, fleet.exclusion.tolerance
    active, verdicts = np.arange(counts.shape[1]), {}
    for check, testimony in enumerate(stated_testimony(counts, sums, tolerance), 1):
        v = max(len(active) - h + 1, math.ceil(len(active) / 2))
        trailing, outvoted = set(), set()
        for count, total, level in stated_spans(check, counts, sums):
            lo, hi = np.vectorize(interval)(total[active], count[active], level)
            trailing.update(active[hi.max(1) < np.sort(lo.max(1))[-min(v, h)] - tolerance])
            apart = (hi < np.sort(lo, axis=0)[-v]) | (lo > np.sort(hi, axis=0)[v - 1])
            outvoted.update(active[apart.any(1) & (tolerance == 0)])
        means = sums[check - 1].sum(1) / counts[check - 1].sum(1).clip(1)
        charged = (trailing | outvoted) - set(verdicts)
        if fleet.exclusion.allow_drift:
            charged = {m for m in charged if testimony[m, active].sum() >= min(v, h)}
        for machine in sorted(charged, key=lambda m: (means[m], m)):
            rule = "trailing" if machine in trailing else "outvoted"
            verdicts[machine] = 64 * check, rule, len(active) > h
            if len(active) > h:
                active = active[active != machine]
    return verdicts


@settings(max_examples=100)
@given(fleets())
def test_the_verdicts_are_those_of_the_rules_as_stated(fleet):
    found = {v.machine: (v.evidence["span"][1], v.rule, v.excluded) for v in verdicts_of(*fleet)}
    assert found == stated_verdicts(*fleet)


@settings(max_examples=100)
@given(fleets())
def test_screening_changes_no_verdict_nor_its_evidence(fleet):
    def charge_all(terms, level, ledger, snapshot, active, bench, docket):
        bench.draft["rule"] = TRAILING
        return True

    screened = verdicts_of(*fleet)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial, "screen", charge_all)
        assert verdicts_of(*fleet) == screened


def test_screening_spares_an_honest_fleet_all_solving(monkeypatch):
    monkeypatch.setattr(trial, "solve", lambda *arguments: pytest.fail("solved for intervals"))
    counts = np.full((CHECKS, 200, 3), [500, 20, 1])
    sums = np.random.default_rng(1).binomial(counts, [0.9, 0.5, 0.1])
    fleet = agent_settings(200, 3, 150, rounds=64 * CHECKS)
    assert verdicts_of(fleet, counts.cumsum(axis=0), sums.cumsum(axis=0)) == []


@given(st.lists(st.floats(0, 1) | st.just(0.5), min_size=1, max_size=30), st.data())
def test_ranks_agree_with_sorting(ballots, data):
    rank = data.draw(st.integers(1, len(ballots)))
    assert smallest(np.array([*ballots, -1]), len(ballots), rank) == sorted(ballots)[rank - 1]
    assert largest(np.array([*ballots, 2]), len(ballots), rank) == sorted(ballots)[-rank]
