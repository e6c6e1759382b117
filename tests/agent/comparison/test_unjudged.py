"""Each reason why a machine cannot be judged, and what the user is told of it."""

import pytest

import banditfleet
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.hosting import FleetProgress
from banditfleet.tasks.fleet.views.display import draw_board, open_board
from tests.support.commands import small
from tests.support.records import forge, recorded
from tests.support.scripted import Script, paying

SOUND, HIGH = paying(0.5), paying(0.9)


def doubts(*machines, rounds=640, h=3, **keys):
    keys = {"honest": len(machines) // 2 + 1, "allow_drift": True} | keys
    agent = Script(*machines, arms=1, h=h, **keys).play(rounds).agent
    return agent.rules.doubts(agent.round)


@pytest.mark.parametrize(("size", "h"), [(3, 2), (5, 3), (30, 3), (70, 40)])
def test_a_sound_fleet_is_judged(size, h):
    assert doubts(*[SOUND] * size, h=h).unjudged == {}


@pytest.mark.parametrize(
    ("reason", "machines", "keys"),
    [
        ("no-rules", [SOUND] * 3, {"rules": "none"}),
        ("too-early", [SOUND] * 3, {"rounds": 0}),
        ("too-early", [SOUND] * 3, {"rules": "paper"}),
        ("too-few-machines", [SOUND], {"h": 1}),
        ("too-few-machines", [SOUND, HIGH], {"h": 1}),
        ("disputed", [SOUND, SOUND, HIGH, HIGH], {}),
    ],
)
def test_a_reason_that_holds_for_all(reason, machines, keys):
    assert doubts(*machines, **keys).unjudged == dict.fromkeys(range(len(machines)), reason)


def test_the_dead_block_a_verdict():
    found = doubts(HIGH, *[SOUND] * 3, *[None] * 3)
    assert found.unjudged == dict.fromkeys(range(4), "peers-silent")
    assert (found.disputed, found.shortfalls[0]) == ({0: [1, 2, 3]}, (3, 4))


def test_a_dispute_stands_while_the_dead_that_return_gather_evidence():
    script = Script(HIGH, *[SOUND] * 3, *[None] * 3, arms=1, h=3, honest=4, allow_drift=True)
    script.play(640).machines[4:] = [SOUND] * 3
    found = script.play(704).agent.rules.doubts(704)
    assert (script.verdicts, found.unjudged, found.disputed) == (
        {},
        {0: "disputed"},
        {0: [1, 2, 3]},
    )


def test_the_dead_block_a_panel():
    found = doubts(HIGH, *[SOUND] * 29, *[None] * 40, h=30)
    assert found.unjudged == dict.fromkeys(range(30), "peers-silent")
    assert found.disputed.keys() == {0}


def test_a_machine_that_is_never_paired():
    now_and_then = lambda round, arm: None if round < 150 else 0.5  # noqa: E731
    assert doubts(now_and_then, *[SOUND] * 4, rounds=128).unjudged == {0: "few-peers-met"}
    assert doubts(now_and_then, *[SOUND] * 4, rounds=192).unjudged == {}


DEAD_AND_STUCK = small(
    rounds=640,
    h=3,
    machines=[
        {"id": "good", "count": 3},
        {"id": "dead", "count": 3},
        {"id": "porch", "noise": {"kind": "stuck-reward", "value": 1.0}},
    ],
    faults=[{"at": 10, "do": "kill", "target": "dead"}],
)
SENTENCE = "judge good-1, good-2, good-3 and porch, since too few peers answer for a verdict"


def test_the_summary_says_so_and_verify_checks_it(tmp_path):
    result = banditfleet.run(DEAD_AND_STUCK | {"deadline_s": 1}, out=tmp_path)
    assert result.summary == banditfleet.simulate(DEAD_AND_STUCK).runs[0]
    reasons = {id: machine.unjudged for id, machine in result.summary.machines.items()}
    assert (reasons["porch"], reasons["dead-1"]) == ("peers-silent", None)
    assert result.answer[3] == f"The agent could not {SENTENCE}."
    assert banditfleet.verify(tmp_path)
    summary = tmp_path / "summary.json"
    summary.write_text(summary.read_text().replace('"peers-silent"', "null"))
    forge(tmp_path, "UPDATE facts SET value = ? WHERE name = 'summary'", summary.read_text())
    assert banditfleet.verify(tmp_path).findings["the summary adds up"]


def test_the_live_view_says_so():
    plan = load(DEAD_AND_STUCK)
    agent = Script(*[SOUND] * 3, *[None] * 3, HIGH, arms=1, honest=4).play(640).agent
    statuses = [agent.roster.status(machine) for machine in range(7)]
    progress = FleetProgress(640, 640, statuses, [9] * 7, agent.rules.standings(640))
    lines = [line.plain for line in draw_board(plan, progress, {}, None, 110, 30)]
    assert lines[1] == f"The agent cannot {SENTENCE}."
    assert [line.split()[0] for line in lines if line.endswith("not judged")][-1] == "porch"
    board = open_board(plan)
    board.advance(progress, 0)
    assert board.line().endswith(SENTENCE)


def test_a_run_that_ends_before_its_first_check_does_not_pass_for_judged(tmp_path):
    result = banditfleet.load(recorded(tmp_path, small(rounds=20)))
    assert "since the rules have made no check yet" in result.answer[1]
