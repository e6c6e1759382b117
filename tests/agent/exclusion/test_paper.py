"""Each line of Algorithm 2 on its own.

No horizon that can be run brings ζ below 1, so the tests of single lines lower it to 0.5.
At round 10,000, line 13 asks for 10,000/√9.21 = 3,295.05 commands, and a leading
command given 4,000 times makes η = 4·√(8.294/4,000) = 0.18214.
"""

import math
import re

import pytest

from banditfleet_agent.agent import Agent
from banditfleet_agent.exclusion import paper
from banditfleet_core.policies.ct_ucb import c1
from tests.support.numerics import agent_settings, set_totals

SOUND = [(3_600, 4_000), (100, 1_000)]
ROUNDS = 569_000  # which ends the warm-up just before round 10,000
HALF = 0.499_999 * math.sqrt(math.log(ROUNDS)) / (2 + math.sqrt(2))  # ζ's factor, with c₁ = 4


def agent_for(size, **keys):
    keys = {"rules": "paper", "zeta_factor": HALF} | keys
    return Agent(agent_settings(size, 2, 1, rounds=ROUNDS, **keys))


def judge(*machines, before=None, excluded=(), **keys):
    agent = agent_for(len(machines), **keys)
    agent.roster.excluded[list(excluded)] = True
    assert check(agent, 9_000, *before or machines) == []
    return check(agent, 10_000, *machines)


def check(agent, round, *machines):
    set_totals(agent, *machines)
    return agent.rules.check(round)


def lines(verdicts):
    return {int(verdict.machine[1:]): verdict.detail["rule"] for verdict in verdicts}


def test_line_12_excludes_a_best_mean_eta_below_the_fleets():
    assert judge(SOUND, [(2_872, 4_000), (100, 1_000)]) == []  # 0.18200 below
    (verdict,) = judge(SOUND, [(2_871, 4_000), (100, 1_000)])  # 0.18225 below
    assert (lines([verdict]), verdict.kind) == ({1: "line-12"}, "excluded")
    assert verdict.detail["evidence"]["threshold"] == pytest.approx(0.18214, abs=1e-5)


def test_eta_is_the_largest_over_the_active_machines():
    trailing = [(2_871, 4_000), (100, 1_000)]
    newer = [(2_970, 3_300), (100, 1_000)]  # its η is 0.198
    assert judge(SOUND, trailing, newer) == []
    assert lines(judge(SOUND, trailing, newer, excluded={2})) == {1: "line-12"}


def test_line_7_looks_only_at_active_machines():
    assert judge(SOUND, [(2_871, 4_000), (100, 1_000)], excluded={0}) == []


def test_line_13_excludes_a_leading_command_given_too_seldom():
    assert judge(SOUND, [(2_966, 3_296), (500, 5_000)]) == []
    assert lines(judge(SOUND, [(2_966, 3_295), (500, 5_000)])) == {1: "line-13"}


def test_line_15_excludes_a_lead_below_zeta():
    assert judge(SOUND, [(3_500, 4_000), (375, 1_000)]) == []  # a lead of exactly 0.5
    assert lines(judge(SOUND, [(3_500, 4_000), (376, 1_000)])) == {1: "line-15"}


def test_line_18_excludes_a_change_of_leading_command():
    (verdict,) = judge(SOUND, SOUND, before=[SOUND, SOUND[::-1]])
    assert lines([verdict]) == {1: "line-18"}
    assert verdict.text == "its leading command changed from 1 to 0"


def test_the_factor_scales_eta():
    assert judge(SOUND, [(3_236, 4_000), (100, 1_000)], eta_factor=2) == []  # 0.09100 below
    (verdict,) = judge(SOUND, [(3_235, 4_000), (100, 1_000)], eta_factor=2)
    assert verdict.detail["evidence"]["threshold"] == pytest.approx(0.09107, abs=1e-5)


@pytest.mark.parametrize("applied", [[12, 13, 15, 18], [18, 15, 13], [15, 18], [18], []])
def test_the_first_line_that_applies_is_recorded(applied):
    breaks_all = [(600, 3_000), (100, 1_000)]
    verdicts = judge(SOUND, breaks_all, before=[SOUND, SOUND[::-1]], lines=applied)
    assert lines(verdicts) == ({1: f"line-{min(applied)}"} if applied else {})


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"zeta_factor": 4, "lines": [18, 15, 13, 12]}, "as printed"),
        ({"zeta_factor": 4, "lines": [12, 18]}, "without line 13 or line 15"),
        ({"eta_factor": 2, "zeta_factor": 0.5}, "with the factor 2 in η and the factor 0.5 in ζ"),
        ({"zeta_factor": 1, "lines": [12, 13, 15]}, "with the factor 1 in ζ and without line 18"),
    ],
)
def test_a_variant_is_named_by_its_changes(keys, words):
    assert paper.variant(agent_settings(2, 2, 1, rules="paper", **keys).exclusion) == words


@pytest.mark.parametrize(
    ("keys", "blamed"),
    [
        ({"zeta_factor": 4}, ["13", "15"]),
        ({"zeta_factor": 4, "lines": [12, 13]}, ["13"]),
        ({}, ["13"]),
        ({"zeta_factor": 1, "lines": [15]}, ["15"]),
    ],
)
def test_only_the_lines_at_fault_are_blamed_for_excluding_everyone(keys, blamed):
    agent, seldom = agent_for(2, **keys), [(2_700, 3_000), (100, 1_000)]
    assert len(check(agent, 10_000, seldom, seldom)) == 2
    words = agent.rules.explain_all_excluded()
    assert re.findall(r"line (\d+) (?:asks|allows)", words) == blamed
    assert "lie in [0, 1]" not in words or keys["zeta_factor"] == 4


def test_zeta_by_hand():
    assert paper.zeta(4, c1(2), 10**5) == pytest.approx(5.69, abs=0.005)
    assert paper.zeta(4, c1(2), 10**162) > 1 > paper.zeta(4, c1(2), 10**163)


def test_line_2_judges_every_round_once_the_warm_up_is_over():
    agent = Agent(agent_settings(2, 2, 1, rules="paper", c1=c1(2)))
    rounds = [3_520]
    while not (verdicts := check(agent, rounds[-1], SOUND, SOUND)):
        rounds.append(agent.rules.next_check(agent.settings, rounds[-1]))
    assert rounds == [3_520, 3_584, 3_639, 3_640]
    assert agent.rules.next_check(agent.settings, 3_640) == 3_641
    assert lines(verdicts) == {0: "line-15", 1: "line-15"}
    assert "ζ = 5.69" in agent.rules.explain_all_excluded()


@pytest.mark.parametrize("rounds", [1, 2, 100])
def test_line_1_judges_nobody_after_the_last_round(rounds):
    agent = Agent(agent_settings(2, 2, 1, rounds=rounds, rules="paper"))
    assert check(agent, rounds, SOUND, SOUND) == []
