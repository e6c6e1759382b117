"""Scenarios and the pytest fixture take the same faults."""

import math

import pytest

import banditfleet
from banditfleet import InputError
from banditfleet.scenario.faults import OUTAGES, UNDOES, VERBS
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from tests.support.commands import small


async def test_the_fixture_applies_every_verb_as_a_scenario_does(start_fleet):
    fleet = await start_fleet(small(rounds=400))
    examples = {"noise": {"kind": "defective", "rate": 0.1}, "link": {"duplicate": 0.5}}
    for do, verb in VERBS.items():
        if do not in UNDOES and verb.acts_on != "verdict":  # nobody has a verdict to lift
            await fleet.advance(to=fleet.round + 10)
            await fleet.apply(do, "good-1", **{key: examples[key] for key in [verb.needs] if key})
            if verb.undone_by:
                await fleet.apply(verb.undone_by, "good-1")
    with pytest.raises(InputError, match='no fault "frieze"; did you mean "freeze"'):
        await fleet.apply("frieze", "good-1")
    with pytest.raises(InputError, match='no key "for"; did you mean "for_s"'):
        await fleet.apply("kill", "broker", **{"for": 1})
    replay = load(fleet.folder / "replay.toml")
    assert {fault.do for fault in replay.faults} == VERBS.keys() - {"readmit"}
    assert (await fleet.finish()).summary == inprocess.play(replay)


def test_a_run_applies_every_outage_as_the_simulator_does(tmp_path):
    faults = []
    for number, (do, undo) in enumerate(OUTAGES.items(), 1):
        faults += [{"at": 10 * number, "do": each, "target": "good-1"} for each in (do, undo)]
        if VERBS[do].services:
            faults.append({"at": 60 * number, "do": do, "target": "broker", "for_s": 0})
    scenario = small(rounds=400, faults=faults)
    assert banditfleet.run(scenario, out=tmp_path).summary == inprocess.play(load(scenario))


async def test_a_bad_fault_gets_the_same_words_from_both(start_fleet):
    fleet = await start_fleet(small())
    for do, target, keys in [
        ("kill", "agent", {}),
        *(("freeze", "broker", {"for_s": s}) for s in (-1, 86_401)),
        ("kill", "good-1", {"for_s": 0}),
        ("partition", "agent", {}),
        ("stall", "agent", {"for_s": 1}),
        ("refuse", "good-1", {"code": 6}),
        ("thaw", "good-1", {}),
        ("kill", "brokr", {}),
    ]:
        with pytest.raises(InputError, match=r"faults\.0\.") as scenario:
            load(small(faults=[{"at": 1, "do": do, "target": target, **keys}]))
        with pytest.raises(InputError) as fixture:
            await getattr(fleet, do)(target, **keys)
        assert str(fixture.value).endswith(str(scenario.value).rpartition(": ")[2])
    with pytest.raises(InputError, match="from 0 to 86,400, not nan"):
        await fleet.kill("agent", for_s=math.nan)


async def test_a_test_can_take_down_a_machine_that_has_a_services_name(start_fleet):
    fleet = await start_fleet(small(machines=[{"id": "good", "count": 2}, {"id": "agent"}]))
    machine, agent = fleet._launch.supervisor.hosts["agent"], fleet._launch.supervisor.agent
    await fleet.kill("agent")
    assert (machine.gone, agent.gone) == (True, False)
