import numpy as np
import pytest

from banditfleet.scenario import load
from banditfleet.scoring import Tally, summarize

STUCK = {"id": "stuck", "noise": {"kind": "stuck-reward", "value": 1.0}}
FLEET = {"rounds": 10, "h": 1, "seed": 1, "arms": [0.2, 0.8], "machines": [{"id": "good"}, STUCK]}


def tally(outcome="completed", rounds=10, verdicts=None, pulled=([[1, 3, 0]], [[0, 0, 5]])):
    """`good` pulled the arms once and three times, and `stuck` reported five times from no arm."""
    counts, sums = np.array([[1, 3], [5, 0]]), np.array([[0.0, 2.0], [5.0, 0.0]])
    return Tally(outcome, rounds, counts, sums, [*map(np.array, pulled)], verdicts or {}, set())


def test_a_missed_pull_is_worth_nothing_and_a_stuck_reward_the_worst_arm():
    summary = summarize(load(FLEET), tally())
    assert (summary.pulls, summary.missed, summary.reward) == (9, 1, 7.0)
    assert summary.regret == pytest.approx(10 * 0.8 - (0.2 + 3 * 0.8 + 5 * 0.2))


def test_the_best_arm_is_the_choice_of_those_not_excluded():
    assert summarize(load(FLEET), tally()).best_arm == "0"
    assert summarize(load(FLEET), tally(verdicts={1: (8, "outvoted", True)})).best_arm == "1"


@pytest.mark.parametrize(("outcome", "charged"), [("all-excluded", 10), ("interrupted", 9)])
def test_unplayed_rounds_are_charged_only_when_everyone_was_excluded(outcome, charged):
    summary = summarize(load(FLEET), tally(outcome, rounds=9))
    assert summary.regret == pytest.approx(charged * 0.8 - 3.6)
    assert summary.missed == 0


def test_the_ideal_follows_drift():
    plan = load(FLEET | {"drift": [{"at": 4, "arms": [0.5, 0.1]}]})
    first = plan.machines["good"].bandit.rewards.starts[1] - 1
    pulled = [[1, 0, 0], [0, 3, 0]], [[0, 0, 2], [0, 0, 3]]
    earned = 0.2 + 3 * 0.1 + 2 * 0.2 + 3 * 0.1
    assert first == 4
    assert summarize(plan, tally(pulled=pulled)).regret == pytest.approx(4 * 0.8 + 6 * 0.5 - earned)


def test_a_suspect_has_its_rule_and_no_round():
    stuck = summarize(load(FLEET), tally(verdicts={1: (8, "trailing", False)})).machines["stuck"]
    assert (stuck.status, stuck.rule, stuck.excluded_at) == ("suspect", "trailing", None)
