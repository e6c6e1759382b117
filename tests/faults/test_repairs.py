"""A machine that is repaired and readmitted, in a real fleet."""

import pytest

from banditfleet import InputError
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from tests.support.fleets import happenings

BROKEN = {"kind": "stuck-reward", "value": 0.0}
FLEET = {
    "seed": 3,
    "rounds": 3_000,
    "h": 2,
    "arms": [0.3, 0.8],
    "machines": [{"id": "good", "count": 3}, {"id": "porch", "noise": BROKEN}],
}


async def test_a_scheduled_repair_gives_one_answer_across_a_crash(start_fleet):
    faults = [
        {"at": 1_001, "do": "set-noise", "target": "porch", "noise": {}},
        {"at": 1_001, "do": "readmit", "target": "porch"},
        {"at": 1_100, "do": "kill", "target": "agent", "for_s": 0},
    ]
    fleet = await start_fleet(FLEET | {"faults": faults, "batch": 50})
    result = await fleet.finish()
    assert result.summary == inprocess.play(fleet.plan)
    assert result.summary.machines["porch"].status == "active"
    assert (1_001, "readmitted") in happenings(fleet, "porch")


async def test_readmit_after_is_in_the_record(start_fleet):
    fleet = await start_fleet(FLEET | {"exclusion": {"readmit_after": 200}})
    result = await fleet.finish()
    assert result.summary == inprocess.play(fleet.plan)
    assert [kind for _, kind in happenings(fleet, "porch")].count("readmitted") >= 2


async def test_a_readmission_by_hand_outlasts_a_crash_and_can_be_replayed(start_fleet):
    fleet = await start_fleet(FLEET)
    first = await fleet.wait_for_exclusion("porch")
    await fleet.advance(to=first.round + 10)
    with pytest.raises(InputError, match="it is not excluded, but active"):
        await fleet.readmit("good-1")
    await fleet.readmit("porch")
    await fleet.kill("agent", for_s=0)
    second = await fleet.wait_for_exclusion("porch")
    await fleet.kill("agent", for_s=0)
    summary = (await fleet.finish()).summary
    story = [each for each in happenings(fleet, "porch") if each[1] != "second-chance"]
    assert story == [
        (first.round, "excluded"),
        (first.round + 10, "readmitted"),
        (second.round, "excluded"),
    ]
    replayed = inprocess.play(load(fleet.folder / "replay.toml"))
    assert summary == replayed


async def test_the_papers_rules_readmit_nobody(start_fleet):
    fleet = await start_fleet(FLEET | {"exclusion": {"rules": "paper"}})
    with pytest.raises(InputError, match='only rules = "calibrated" can readmit'):
        await fleet.readmit("porch")
