import random
from itertools import pairwise

import pytest

from banditfleet_agent.roster import finish_check, mark_silent, may_return, new_roster, take_back
from banditfleet_core.protocol.messages import Policy
from tests.support.scripted import Script, changing, paying, pulls_of

GOOD = paying(0.8, 0.5, 0.1)


def checks_sat_out(roster, machine):
    mark_silent(roster, machine)
    finish_check(roster)
    waited = 0
    while not may_return(roster, machine):
        finish_check(roster)
        waited += 1
    take_back(roster, machine, after_round=0)
    return waited


def test_a_silent_machine_stays_in_the_pool_until_the_next_check():
    roster = new_roster(3)
    mark_silent(roster, 1)
    assert (roster.pool, roster.status(1)) == ([0, 1, 2], "unreachable")
    assert not may_return(roster, 1)
    finish_check(roster)
    assert roster.pool == [0, 2]


def test_each_return_to_silence_doubles_the_wait_up_to_a_limit():
    roster = new_roster(3)
    waits = [checks_sat_out(roster, 1) for _ in range(12)]
    assert waits == [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 1023, 1023]


def test_a_long_clean_spell_is_forgiven():
    roster = new_roster(3)
    for _ in range(3):
        checks_sat_out(roster, 1)
    for _ in range(3 * 1_024):
        finish_check(roster)
    assert checks_sat_out(roster, 1) == 0


def test_each_miss_makes_the_next_pause_longer_with_good_checks_between():
    roster, waits = new_roster(3), []
    for _ in range(6):
        waits.append(checks_sat_out(roster, 1))
        for _ in range(100):
            finish_check(roster)
    assert waits == [0, 1, 3, 7, 15, 31]


def test_an_excluded_machine_never_returns():
    roster = new_roster(3)
    mark_silent(roster, 1)
    roster.excluded[1] = True
    finish_check(roster)
    assert (may_return(roster, 1), roster.status(1)) == (False, "excluded")


def failing(share):
    chance = random.Random(1)
    return lambda round, arm: None if chance.random() < share else GOOD(round, arm)


def beside_two_good(machine, rounds=15_000):
    return Script(GOOD, GOOD, machine, arms=3).play(rounds)


@pytest.mark.parametrize("since", [0, 5_000])
@pytest.mark.parametrize("dead", range(3))
def test_a_dead_arm_does_not_stop_a_machine(dead, since):
    broken = paying(*(None if arm == dead else GOOD(1, arm) for arm in range(3)))
    script = beside_two_good(changing(since, GOOD, broken))
    assert (script.verdicts, script.of_kind("unreachable")) == ({}, [])
    assert 0 < script.agent.evidence.failures[2] < 0.25 * pulls_of(script.agent.evidence, 2)


def test_nor_does_a_best_arm_that_dies_late_under_a_policy_that_is_slow_to_move_on():
    dying = changing(10_000, GOOD, paying(None, 0.5, 0.1))
    policy = Policy(name="kl-ucb", exploration=8.0)
    script = Script(GOOD, GOOD, dying, arms=3, policy=policy).play(20_000)
    assert (script.verdicts, script.of_kind("unreachable")) == ({}, [])
    assert script.agent.evidence.counts[2, 1] > 1_000


@pytest.mark.parametrize("share", [0.7, 1.0])
@pytest.mark.parametrize("since", [0, 5_000])
def test_a_machine_whose_reads_mostly_fail_sits_out_longer_and_longer(share, since):
    script = beside_two_good(changing(since, GOOD, failing(share)))
    rounds = [event.round for event in script.of_kind("unreachable")]
    pauses = [later - earlier for earlier, later in pairwise(rounds)]
    assert script.verdicts == {}
    assert since < rounds[0] <= since + 1_000
    assert pauses[-1] >= 32 * 64


def test_one_whose_reads_mostly_work_stays():
    assert not beside_two_good(failing(0.35)).of_kind("unreachable")
