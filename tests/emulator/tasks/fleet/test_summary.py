import tracemalloc

import numpy as np
import pytest

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from banditfleet.tasks.fleet.summary import Tally, summarize
from banditfleet.tasks.fleet.views import display
from banditfleet_agent.agent import Agent
from tests.support.numerics import set_totals

STUCK = {"id": "stuck", "noise": {"kind": "stuck-reward", "value": 1.0}}
FLEET = {"rounds": 10, "h": 1, "seed": 1, "arms": [0.2, 0.8], "machines": [{"id": "good"}, STUCK]}


def tally(outcome="completed", rounds=10, verdicts=None, pulled=([[1, 3, 0]], [[0, 0, 5]])):
    """`good` pulled the arms once and three times, and `stuck` reported five times from no arm."""
    agent, verdicts = Agent(load(FLEET).agent), verdicts or {}
    set_totals(agent, [(0, 1), (2, 3)], [(5, 5), (0, 0)])
    for machine, (_, _, excluded) in verdicts.items():
        (agent.roster.excluded if excluded else agent.roster.suspect)[machine] = True
    verdicts = {machine: verdict[:2] for machine, verdict in verdicts.items()}
    return Tally(
        outcome, rounds, agent.evidence, agent.roster, [*map(np.array, pulled)], verdicts, {}
    )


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


@pytest.mark.parametrize(
    ("arms", "words"),
    [
        ([0.8, 0.2, 0.8], "It is a tie between arms 0 and 2. The fleet earned"),
        ([0.0, 0.0], "It is a tie between arms 0 and 1. The fleet earned 0.000"),
        ([0.5] * 9, "It is a tie between 9 arms."),
        ([0.2, 0.2, 0.8], "The fleet favoured arm 2 and earned"),
    ],
)
def test_arms_that_tie_are_said_to(arms, words):
    plan = load(
        {"rounds": 500, "h": 2, "seed": 1, "machines": [{"id": "m", "count": 3}], "arms": arms}
    )
    assert words in " ".join(display.answer(plan, inprocess.play(plan), []))


def test_machines_that_share_means_share_a_table(monkeypatch):
    drift = [{"at": at, "arms": [at % 7 / 7] * 49 + [0.5]} for at in range(1, 200)]
    scenario = {"rounds": 200, "h": 2, "seed": 1, "arms": [0.5] * 50}
    scenario["machines"] = [{"id": "m", "count": 300}]
    plan = load(scenario | {"drift": drift, "exclusion": {"rules": "none"}})
    [shared] = simulate_seeds(plan, [1])
    assert shared == inprocess.play(plan)
    tracemalloc.start()
    simulate_seeds(plan, [1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * 200 * 50 * 8 / 2
    monkeypatch.setattr("banditfleet.tasks.fleet.summary._MOST_CELLS_UNSHARED", 10**9)
    assert simulate_seeds(plan, [1])[0].regret == pytest.approx(shared.regret, rel=1e-12)
