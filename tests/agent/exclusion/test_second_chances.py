from itertools import pairwise

from tests.support.numerics import UCB as NARROW
from tests.support.scripted import Script, changing, paying

GOOD = paying(0.8, 0.5, 0.1)
HIDDEN = paying(0.0, 0.5, 0.1)  # the best arm does not show
DEAD_ARM = paying(None, 0.5, 0.1)


def chances(script):
    return [(event.round, event.detail["command"]) for event in script.of_kind("second-chance")]


def test_a_machine_that_gave_up_on_the_best_arm_finds_it_again():
    script = Script(GOOD, GOOD, changing(64, HIDDEN, GOOD), arms=3, h=3, policy=NARROW).play(2_048)
    evidence = script.agent.evidence
    assert script.verdicts == {}
    assert {event.machine for event in script.of_kind("second-chance")} == {"m2"}
    assert evidence.counts[2, 0] > 1_200
    assert evidence.record_counts[2].sum() < evidence.counts[2].sum() == 2_048


def test_a_fault_that_hid_an_arm_has_to_show_itself():
    script = Script(GOOD, GOOD, HIDDEN, arms=3, policy=NARROW).play(2_000)
    assert list(script.verdicts) == ["m2"]
    assert chances(script)


def test_without_the_same_arms_whole_clearings_grow_four_times_as_rare():
    fleet = GOOD, GOOD, paying(None, 0.5, 0.1)
    rounds, cleared = zip(
        *chances(Script(*fleet, arms=3, same_arms=False).play(20_000)), strict=True
    )
    assert len(rounds) >= 3
    assert set(cleared) == {None}
    assert all(later >= 4 * earlier for earlier, later in pairwise(rounds))


def test_with_the_same_arms_the_whole_record_is_cleared_only_once():
    cleared = [what for _, what in chances(Script(GOOD, GOOD, DEAD_ARM, arms=3).play(10_000))]
    assert cleared.count(None) == 1
    assert set(cleared) == {None, 0}


def test_a_silent_machine_gets_no_second_chance():
    last_is_best = paying(0.1, 0.5, 0.8)
    script = Script(*[last_is_best] * 3, None, arms=3, h=3, policy=NARROW).play(2_048)
    assert [event.machine for event in script.of_kind("unreachable")] == ["m3"]
    assert chances(script) == []


def test_a_straying_leader_is_reminded_after_4_then_16_then_36_checks():
    """Its other command earns as much, so it never lags. A tolerance keeps it from a verdict."""
    script = Script(
        GOOD, GOOD, paying(0.5, 0.8, 0.1), arms=3, h=3, tolerance=0.4, policy=NARROW
    ).play(4_000)
    assert chances(script) == [(64 * 4, 0), (64 * 20, 0), (64 * 56, 0)]
