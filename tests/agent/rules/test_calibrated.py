"""Each calibrated rule against values worked out by hand.

A command that always or never pays has an interval in closed form. With x = (2√T·e^ℓ)^(−1/T), it is
[x, 1] when S = T and [0, 1 − x] when S = 0. Three machines and two arms give e^ℓ = 1,200.
"""

import json
import math

import pytest

from banditfleet_agent.rules import make_rules
from banditfleet_agent.rules.spans import span_levels
from banditfleet_agent.rules.votes import quorum
from banditfleet_core.messages import Policy
from tests.support.numerics import agent_settings, evidence_of

X_100 = 24_000 ** (-1 / 100)  # 0.90406
X_25 = 12_000 ** (-1 / 25)  # 0.68680
X_4 = 4_800 ** (-1 / 4)  # 0.12014
GOOD = [(100, 100), (0, 100)]
DEAD = [(0, 100), (0, 100)]


def judge(*machines, h=2, excluded=frozenset(), **settings):
    rules = make_rules(agent_settings(len(machines), len(machines[0]), h, **settings))
    return rules.check(64, evidence_of(*machines), excluded, set())


def charges(verdicts):
    return {verdict.machine: (verdict.rule, verdict.excluded) for verdict in verdicts}


@pytest.mark.parametrize(
    ("active", "h", "v"), [(5, 3, 3), (4, 3, 2), (3, 3, 2), (9, 1, 9), (1, 1, 1)]
)
def test_quorum(active, h, v):
    assert quorum(active, h) == v


def test_levels_by_hand():
    # C = 1,562 checks, so J = ⌊log₂ 195.25⌋ + 1 = 8, and 2NK/δ = 5,000.
    windows = [5_000 * 8 * checks for checks in (1_562, 781, 390, 195, 97, 48, 24, 12)]
    levels = span_levels(agent_settings(5, 5, 3))
    assert levels.tolist() == pytest.approx([math.log(x) for x in [5_000, *windows]])


def test_trailing():
    (verdict,) = judge(GOOD, GOOD, [(0, 4), (0, 25)])
    assert (verdict.machine, verdict.rule, verdict.excluded) == (2, "trailing", True)
    assert verdict.reason == "its best command earns at most 0.88, the fleet's earns at least 0.90"
    assert json.loads(json.dumps(verdict.evidence)) == {
        "span": [1, 64],
        "command": 0,
        "count": 4,
        "mean": 0.0,
        "interval": [0.0, pytest.approx(1 - X_4)],
        "reference": pytest.approx(X_100),
    }
    assert judge(GOOD, GOOD, [(0, 3), (0, 25)]) == []  # its upper end is 0.938


def test_tolerance_lowers_the_reference():
    gap = X_100 - (1 - X_25)
    fleet = GOOD, GOOD, [(0, 25), (0, 25)]
    assert charges(judge(*fleet, tolerance=gap - 1e-6)) == {2: ("trailing", True)}
    assert judge(*fleet, tolerance=gap + 1e-6) == []


def test_with_one_honest_machine_the_best_one_sets_the_reference():
    assert charges(judge(DEAD, GOOD, DEAD, h=1)) == {0: ("trailing", True), 2: ("trailing", True)}


def test_outvoted_from_below():
    (verdict,) = judge(GOOD, GOOD, [(0, 25), (0, 0)])  # an untried command, so it does not trail
    assert verdict.rule == "outvoted"
    assert verdict.reason == "its command 0 earns at most 0.31, the fleet's earns at least 0.90"


def test_outvoted_from_above():
    (verdict,) = judge(GOOD, GOOD, [(100, 100), (4, 4)])
    assert (verdict.machine, verdict.rule, verdict.evidence["command"]) == (2, "outvoted", 1)
    assert verdict.evidence["interval"] == pytest.approx([X_4, 1])
    assert verdict.evidence["reference"] == pytest.approx(1 - X_100)
    assert judge(GOOD, GOOD, [(100, 100), (3, 3)]) == []  # its lower end is 0.062


def test_nobody_is_outvoted_under_a_tolerance():
    assert judge(GOOD, GOOD, [(100, 100), (100, 100)], tolerance=0.01) == []


def test_fewer_than_h_liars_convict_no_honest_machine():
    honest, liar = [(500, 1_000), (100, 1_000)], [(1_000, 1_000), (1_000, 1_000)]
    assert set(charges(judge(liar, honest, liar, honest, honest, h=3))) == {0, 2}


def test_excluded_machines_neither_vote_nor_are_judged():
    assert judge(GOOD, GOOD, DEAD, DEAD, excluded={0, 1}) == []
    assert judge(GOOD, GOOD, DEAD, excluded={2}) == []


def judge_second_check(then, now, *, name="ct-ucb", **settings):
    rules = make_rules(agent_settings(1, 2, 1, policy=Policy(name=name, exploration=4), **settings))
    assert rules.check(64, evidence_of(then), set(), set()) == []
    return rules.check(128, evidence_of(now), set(), set())


def test_wasteful():
    # Command 0 has had an index of at least 90/100 + √(4/100) = 1.1 since the last check.
    # Command 1, when last given, had at most S/16 + √(4/16), and 0.01 of slack.
    then = [(90, 100), (9, 15)]
    assert judge_second_check(then, [(90, 100), (9.45, 17)]) == []  # 1.1006
    (verdict,) = judge_second_check(then, [(90, 100), (9.43, 17)])  # 1.0994
    assert (verdict.rule, verdict.evidence["span"]) == ("wasteful", [65, 128])
    assert verdict.evidence["index"] == pytest.approx(1.089375)
    assert verdict.evidence["rival"] == pytest.approx(1.1)
    assert judge_second_check(then, [(90, 100), (9.43, 17)], tolerance=0.001) == []


def test_repeating_a_command_before_trying_another_is_wasteful():
    (verdict,) = judge_second_check([(1, 1), (0, 0)], [(2, 2), (0, 0)])
    assert "another was untried" in verdict.reason
    assert verdict.evidence["rival"] is None


def test_a_users_own_policy_is_never_wasteful():
    assert judge_second_check([(1, 1), (0, 0)], [(2, 2), (0, 0)], name="custom") == []


def test_the_lowest_mean_goes_first_and_the_rest_are_suspects_once():
    poor = [(10, 100), (0, 100)]
    evidence = evidence_of(poor, DEAD, DEAD, GOOD, GOOD, GOOD, GOOD)
    rules = make_rules(agent_settings(7, 2, 6))
    assert charges(rules.check(64, evidence, set(), set())) == {
        0: ("trailing", False),
        1: ("trailing", True),
        2: ("trailing", False),
    }
    assert rules.check(128, evidence, {1}, set()) == []


@pytest.mark.parametrize(("now", "convicted"), [(DEAD, []), ([(0, 101), (0, 100)], [2])])
def test_an_unreachable_machine_is_convicted_only_if_it_has_reported_since(now, convicted):
    rules = make_rules(agent_settings(3, 2, 2))
    assert rules.check(64, evidence_of([(1, 1), (0, 1)], GOOD, DEAD), set(), set()) == []
    verdicts = rules.check(128, evidence_of(GOOD, GOOD, now), set(), {0, 1, 2})
    assert [verdict.machine for verdict in verdicts] == convicted


def test_a_window_catches_a_machine_that_turns_after_a_long_clean_record():
    rules = make_rules(agent_settings(3, 1, 2))
    for check in range(1, 1_000):
        good, lost = (58 * check, 64 * check), 58 * max(check - 800, 0)
        evidence = evidence_of([good], [good], [(good[0] - lost, good[1])])
        if verdicts := rules.check(64 * check, evidence, set(), set()):
            break
    # Two dead checks of eight make a mean of 0.680 and hi = 0.797. The others have lo = 0.805.
    assert check == 802
    assert verdicts[0].evidence["span"] == [794 * 64 + 1, 802 * 64]
    assert verdicts[0].reason.startswith("over the last 512 rounds its best command earns at most")


@pytest.mark.parametrize(
    ("rules", "reference"), [("calibrated", X_25), ("paper", 1), ("none", None)]
)
def test_standings(rules, reference):
    evidence = evidence_of(GOOD, [(0, 4), (25, 25)], [(0, 0), (0, 0)])
    standings = make_rules(agent_settings(3, 2, 2, rules=rules)).standings(evidence, set())
    assert (standings.commands, standings.means, standings.hi) == ([0, 1, 0], [1, 1, 0], [1, 1, 1])
    assert standings.lo == pytest.approx([X_100, X_25, 0])
    assert standings.reference == pytest.approx(reference)
