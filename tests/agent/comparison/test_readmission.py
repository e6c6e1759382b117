import pytest

from banditfleet_agent.comparison.readmission import PROBATION_CHECKS
from tests.support.scripted import Script, changing, paying

GOOD, POOR, RICH = paying(0.2, 0.6), paying(0.0, 0.1), paying(0.7, 1.0)
BROKEN_UNTIL = 1_280
REPAIRED = changing(BROKEN_UNTIL, POOR, GOOD)


def story(script, machine):
    events = script.of_kind("excluded", "suspect", "readmitted")
    return [(event.kind, event.round) for event in events if event.machine == machine]


def kinds(script, machine):
    return [kind for kind, _ in story(script, machine)]


@pytest.mark.parametrize("drift", [False, True])
def test_a_repaired_machine_stays_and_is_a_peer_after_its_probation(drift):
    script = Script(GOOD, GOOD, GOOD, REPAIRED, allow_drift=drift).play(BROKEN_UNTIL)
    state, end = script.agent.rules.state, BROKEN_UNTIL + 64 * PROBATION_CHECKS
    quorum, deposits = state.quorum[["outvoted", "trailing"]].tolist(), state.scores["u"][3].copy()
    script.play(end - 64, readmit=[3])
    assert 3 not in state.peers
    assert state.quorum[["outvoted", "trailing"]].tolist() == quorum
    assert (state.scores["u"][3] >= deposits).all()
    assert 3 in script.play(end).agent.rules.state.peers
    assert kinds(script.play(5_000), "m3") == ["excluded", "readmitted"]
    assert script.agent.roster.status(3) == "active"


@pytest.mark.parametrize("fault", [POOR, RICH])
def test_one_that_is_still_faulty_is_caught_on_probation(fault):
    script = Script(GOOD, GOOD, GOOD, fault).play(BROKEN_UNTIL)
    script.play(BROKEN_UNTIL + 64 * (PROBATION_CHECKS - 1), readmit=[3])
    assert kinds(script, "m3") == ["excluded", "readmitted", "excluded"]
    assert list(script.verdicts) == ["m3"]


def test_liars_that_are_readmitted_together_cannot_outvote_the_honest():
    liars = [changing(at, GOOD, RICH) for at in (0, 1_000, 2_000)]
    script = Script(GOOD, GOOD, GOOD, *liars, honest=3).play(3_200)
    assert sorted(script.verdicts) == ["m3", "m4", "m5"]
    script.play(6_000, readmit=[3, 4, 5])
    assert sorted(script.agent.verdicts) == [3, 4, 5]
    assert sorted(script.verdicts) == ["m3", "m4", "m5"]


def test_each_wait_is_twice_the_last():
    rounds = [at for _, at in story(Script(GOOD, GOOD, POOR, readmit_after=128).play(6_000), "m2")]
    waits = [back - out for out, back in zip(rounds[::2], rounds[1::2], strict=False)]
    assert waits[:3] == [128, 256, 512]


def test_a_suspect_is_cleared_too():
    script = Script(GOOD, GOOD, REPAIRED, h=3, honest=2).play(BROKEN_UNTIL).play(3_000, readmit=[2])
    assert kinds(script, "m2") == ["suspect", "readmitted"]


def test_a_suspect_is_excluded_once_a_repaired_machine_can_take_its_place():
    script = Script(GOOD, GOOD, GOOD, REPAIRED, changing(500, GOOD, POOR), h=4, honest=3)
    script.play(1_920).play(4_000, readmit=[3])
    assert kinds(script, "m4") == ["suspect", "excluded"]
    assert story(script, "m4")[1][1] == 1_920 + 64 * PROBATION_CHECKS


def test_on_a_panel_it_takes_nobody_s_seat():
    script = Script(*[GOOD] * 66, h=33, honest=50)
    state = script.agent.rules.state
    seated = int(state.peers[0])
    script.machines[seated] = changing(BROKEN_UNTIL, POOR, GOOD)
    assert list(script.play(BROKEN_UNTIL).verdicts) == [f"m{seated}"]
    script.play(BROKEN_UNTIL + 64, readmit=[seated])
    assert script.agent.rules.probation(seated) == PROBATION_CHECKS - 1
    script.play(BROKEN_UNTIL + 64 * (PROBATION_CHECKS + 1))
    assert script.agent.rules.probation(seated) == 0
    assert (seated in state.peers, state.waiting[seated]) == (False, True)
