"""The allowance for drift, against values worked out by hand."""

import numpy as np
import pytest

from banditfleet_agent.evidence import Evidence
from banditfleet_agent.rules import make_rules
from banditfleet_core.intervals import history_level, interval
from tests.support.numerics import agent_settings, evidence_of

LEVEL = history_level(3, 1, 0.01)
DAY = [(900, 900), (900, 900), (100, 100)]
NIGHT = [(0, 100), (0, 100), (0, 900)]


def judge(*checks, **settings):
    """Each check has the (S, T) that three machines added on their one command."""
    rules, evidence = make_rules(agent_settings(3, 1, 2, **settings)), Evidence(3, 1)
    for number, cells in enumerate(checks, 1):
        added = evidence_of(*([cell] for cell in cells))
        evidence.counts += added.counts
        evidence.sums += added.sums
        verdicts = rules.check(64 * number, evidence, set(), set())
    return rules, evidence, verdicts


@pytest.mark.parametrize("tolerance", [0, 0.05])
def test_pulling_mostly_by_night_is_no_fault(tolerance):
    *_, (verdict,) = judge(DAY, NIGHT, tolerance=tolerance)
    assert (verdict.machine, verdict.rule) == (2, "trailing")
    assert judge(DAY, NIGHT, tolerance=tolerance, allow_drift=True)[2] == []


def test_earning_less_at_the_same_time_is_one():
    *_, (verdict,) = judge([(90, 100), (90, 100), (10, 100)], allow_drift=True)
    assert verdict.machine == 2
    assert verdict.evidence["interval"] == pytest.approx(interval(10, 100, LEVEL))


def test_a_verdict_shows_the_widened_interval():
    # The pars are 0.9 and then 0.5. Their mean is 0.62 over all pulls, 0.58 over machine 2's, and
    # 0.66 over those of either other machine.
    first = [(180, 200), (180, 200), (180, 200)]
    second = [(300, 300), (300, 300), (100, 800)]
    *_, (verdict,) = judge(first, second, allow_drift=True)
    lo, hi = interval(280, 1_000, LEVEL)
    assert verdict.evidence["interval"] == pytest.approx([lo, hi + 0.08])
    assert verdict.evidence["reference"] == pytest.approx(interval(480, 500, LEVEL)[0] - 0.08)


def test_standings_show_the_widened_intervals_between_checks_too():
    # The mean par is 0.55 over all pulls, 0.6 over machine 0's or 1's, and 0.45 over machine 2's.
    day, night = [(60, 60), (60, 60), (45, 45)], [(0, 40), (0, 40), (0, 55)]
    rules, evidence, _ = judge(day, night, allow_drift=True)
    evidence.counts += 10
    standings = rules.standings(evidence, set())
    lo, hi = np.transpose([interval(total, 110, LEVEL) for total in (60, 60, 45)])
    assert standings.lo == pytest.approx(lo - [0.1, 0.1, 0])
    assert standings.hi == pytest.approx(hi + np.array([0, 0, 0.2]))
    assert standings.reference == pytest.approx(lo[0] - 0.1)
