"""Each line of Algorithm 2 on its own.

No horizon that can be run brings ζ below 1, so the tests of single lines set it to 0.5.
At round 10,000, line 13 asks for 10,000/√9.21 = 3,295.05 commands, and a leading
command given 4,000 times makes η = 4·√(8.294/4,000) = 0.18214.
"""

import pytest

from banditfleet_agent.rules import algorithm2, make_rules
from banditfleet_core.indices import c1
from tests.support.numerics import agent_settings, evidence_of

SOUND = [(3_600, 4_000), (100, 1_000)]


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setattr(algorithm2, "zeta", lambda c1, rounds: 0.5)

    def judge(*machines, before=None, excluded=frozenset()):
        # This n ends the warm-up just before round 10,000.
        rules = make_rules(agent_settings(len(machines), 2, 1, rounds=569_000, rules="paper"))
        assert rules.check(9_000, evidence_of(*before or machines), excluded, set()) == []
        return rules.check(10_000, evidence_of(*machines), excluded, set())

    return judge


def lines(verdicts):
    return {verdict.machine: verdict.rule for verdict in verdicts}


def test_line_12_excludes_a_best_mean_eta_below_the_fleets(judge):
    assert judge(SOUND, [(2_872, 4_000), (100, 1_000)]) == []  # 0.18200 below
    (verdict,) = judge(SOUND, [(2_871, 4_000), (100, 1_000)])  # 0.18225 below
    assert (verdict.machine, verdict.rule, verdict.excluded) == (1, "line-12", True)
    assert verdict.evidence["threshold"] == pytest.approx(0.18214, abs=1e-5)


def test_eta_is_the_largest_over_the_active_machines(judge):
    trailing = [(2_871, 4_000), (100, 1_000)]
    newer = [(2_970, 3_300), (100, 1_000)]  # its η is 0.198
    assert judge(SOUND, trailing, newer) == []
    assert lines(judge(SOUND, trailing, newer, excluded={2})) == {1: "line-12"}


def test_line_7_looks_only_at_active_machines(judge):
    assert judge(SOUND, [(2_871, 4_000), (100, 1_000)], excluded={0}) == []


def test_line_13_excludes_a_leading_command_given_too_seldom(judge):
    assert judge(SOUND, [(2_966, 3_296), (500, 5_000)]) == []
    assert lines(judge(SOUND, [(2_966, 3_295), (500, 5_000)])) == {1: "line-13"}


def test_line_15_excludes_a_lead_below_zeta(judge):
    assert judge(SOUND, [(3_500, 4_000), (375, 1_000)]) == []  # a lead of exactly 0.5
    assert lines(judge(SOUND, [(3_500, 4_000), (376, 1_000)])) == {1: "line-15"}


def test_line_18_excludes_a_change_of_leading_command(judge):
    (verdict,) = judge(SOUND, SOUND, before=[SOUND, SOUND[::-1]])
    assert (verdict.machine, verdict.rule) == (1, "line-18")
    assert verdict.reason == "its leading command changed from 1 to 0"


def test_zeta_by_hand():
    assert algorithm2.zeta(c1(2), 10**5) == pytest.approx(5.69, abs=0.005)
    assert algorithm2.zeta(c1(2), 10**162) > 1 > algorithm2.zeta(c1(2), 10**163)


def test_line_2_judges_every_round_once_the_warm_up_is_over():
    rules = make_rules(agent_settings(2, 2, 1, rules="paper", c1=c1(2)))
    rounds = [3_520]
    while not (verdicts := rules.check(rounds[-1], evidence_of(SOUND, SOUND), set(), set())):
        rounds.append(rules.next_check(rounds[-1]))
    assert rounds == [3_520, 3_584, 3_639, 3_640]
    assert rules.next_check(3_640) == 3_641
    assert lines(verdicts) == {0: "line-15", 1: "line-15"}
    assert "ζ = 5.69" in rules.explain_all_excluded()


@pytest.mark.parametrize("rounds", [1, 2, 100])
def test_line_1_judges_nobody_after_the_last_round(rounds):
    rules = make_rules(agent_settings(2, 2, 1, rounds=rounds, rules="paper"))
    assert rules.check(rounds, evidence_of(SOUND, SOUND), set(), set()) == []
