"""Trials, step by step, with machines whose every reward is known."""

from dataclasses import replace

import pytest

from banditfleet_agent.agent import Agent
from banditfleet_agent.journal import Batch, BatchHeader, MachineBatch
from banditfleet_core.protocol.messages import Policy
from tests.support.scripted import Script, changing, paying, pulls_of, record_of

GOOD = paying(0.9, 0.5, 0.1)
# With five machines and h = 3, a slot has two rounds. So a trial begins every 512 rounds, and arm 1
# first challenges after round 1,024.
SECOND_TRIAL = 1_024


def fleet(*machines, **keys):
    machines = *machines, *[GOOD] * (5 - len(machines))
    keys = {"arms": 3, "h": 3, "allow_drift": True, "trials": True} | keys
    return Script(*machines, **keys)


def forced_rounds(script, checks):
    """How many rounds of each of the next checks are forced."""
    found = []
    for _ in range(checks):
        found.append(max(script.agent.rules.forced_until - script.agent.round, 0))
        script.play(script.agent.round + 64)
    return found


def test_each_arm_challenges_in_turn_and_a_loser_gets_one_slot():
    script, challengers = fleet(), {}
    for check in range(1, 50):
        script.play(64 * check)
        if script.agent.rules.forced_until and check % 8 == 0:
            challengers[check] = script.agent.rules.challenger
            assert script.agent.batch_limit == script.agent.round + 2
    assert challengers == {16: 1, 24: 2, 40: 1, 48: 2}  # arm 0 is everyone's incumbent
    assert not script.events


def test_a_forced_request_has_a_record_of_its_own_and_its_pulls_enter_only_the_totals():
    agent = fleet().play(SECOND_TRIAL).agent
    evidence = agent.evidence
    record, totals = record_of(evidence, 0, SECOND_TRIAL + 3), evidence.counts[0].tolist()
    assert record_of(evidence, 0, SECOND_TRIAL + 1) == ([10**6] * 3, [0, 10**6, 0])
    evidence.add([MachineBatch(0, [SECOND_TRIAL + 1, SECOND_TRIAL + 2], [1, 1], [0.5, None])])
    assert record_of(evidence, 0, SECOND_TRIAL + 2) == (
        [10**6, 10**6 + 1, 10**6],
        [0, 10**6 + 0.5, 0],
    )
    assert record_of(evidence, 0, SECOND_TRIAL + 3) == record
    assert evidence.counts[0].tolist() == [totals[0], totals[1] + 1, totals[2]]
    assert (evidence.failures[0], evidence.new_failures.sum()) == (1, 0)


def test_a_tie_doubles_the_forced_slots_up_to_a_quarter_and_ends_after_16_checks():
    tied = changing(SECOND_TRIAL, GOOD, paying(0.9, 0.9, 0.1))
    script = fleet(*[tied] * 5, policy=Policy(name="ct-ucb", exploration=1)).play(SECOND_TRIAL)
    assert forced_rounds(script, 16) == [2, 4, 8, *[16] * 13]
    assert script.agent.rules.challenger == 2
    assert not script.of_kind("switched")


@pytest.mark.parametrize("dead", [0.0, None], ids=["earns nothing", "fails"])
def test_a_winner_takes_the_incumbents_place_in_the_record(dead):
    age = SECOND_TRIAL + 20 * 1_536
    dying = changing(age, GOOD, paying(dead, 0.5, 0.1))
    script = fleet(*[dying] * 5)
    script.agent = Agent(replace(script.agent.settings, rounds=10**6))
    script.play(age + 64 * 6)
    assert sorted((e.machine, e.old, e.new) for e in script.events) == [
        (f"m{machine}", 0, 1) for machine in range(5)
    ]
    evidence = script.agent.evidence
    assert (evidence.record_counts[:, 1] > 15_000).all()
    assert (evidence.counts[:, 1] < 1_000).all()


def test_a_forced_command_other_than_the_challenger_is_wasteful():
    script = fleet()
    obedient = script.choosers[0]
    script.choosers[4] = lambda counts, sums: 0 if counts[0] >= 10**6 else obedient(counts, sums)
    (verdict,) = script.play(2_000).of_kind("excluded")
    assert (verdict.machine, verdict.rule) == ("m4", "wasteful")
    assert SECOND_TRIAL < verdict.round <= SECOND_TRIAL + 128
    assert "it gave command 0, which its policy cannot have picked" in verdict.text


def test_a_policy_of_ones_own_takes_no_part():
    script = fleet(policy=Policy(name="custom", exploration=0))
    assert forced_rounds(script, 40) == [0] * 40


def test_a_dead_machine_holds_up_no_trial():
    script = fleet().play(SECOND_TRIAL)
    script.machines[4] = None
    assert sum(map(bool, forced_rounds(script, 8))) <= 2


@pytest.mark.parametrize("change", [{"rounds": 30_000}, {"machines": ("m0", "m1", "m2", "m3")}])
def test_a_change_ends_the_trial(change):
    agent = fleet().play(SECOND_TRIAL).agent
    changed = agent.with_settings(replace(agent.settings, **change))
    assert changed.batch_limit == SECOND_TRIAL + 64
    assert not changed.evidence.forced_until.any()


def test_a_forced_reply_that_comes_after_its_check_enters_only_the_totals():
    script = fleet().play(SECOND_TRIAL)
    agent, first = script.agent, SECOND_TRIAL + 1
    record, pulls = record_of(agent.evidence, 0, first + 9), pulls_of(agent.evidence, 0)
    agent.replay(Batch(BatchHeader(first, first), [MachineBatch(0, [first])], excused=(0,)))
    agent.replay(Batch(BatchHeader(first + 1, first + 63, busy=(0,)), []))
    late = MachineBatch(0, [first], [1], [0.5])
    agent.replay(Batch(BatchHeader(first + 64, first + 64, busy=(0,)), [], late=(late,)))
    assert record_of(agent.evidence, 0, first + 99) == record
    assert pulls_of(agent.evidence, 0) == pulls + 1
