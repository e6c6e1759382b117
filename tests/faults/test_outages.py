"""Real signals and real cuts, on both brokers. The fixture verifies each record."""

import asyncio

import pytest

import banditfleet
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from tests.support import commands
from tests.support.commands import small, write
from tests.support.fleets import finish_as_if_nothing_happened, happenings, health, log

BUDGETED = {"kind": "corrupted", "attack": "worst-arm", "budget": 40}


async def test_the_agent_killed_three_times_loses_nothing(start_fleet, broker_kind):
    scenario = small()
    scenario["machines"].append({"id": "thrifty", "noise": BUDGETED})
    fleet = await start_fleet(scenario, broker=broker_kind)
    await fleet.advance(to=30)
    await fleet.kill("agent", for_s=0, mid_batch=True)
    assert fleet.round == 64
    await fleet.advance(to=700)
    await fleet.kill("agent", for_s=0.1)
    await fleet.kill("agent", for_s=0, mid_batch=True)
    summary = await finish_as_if_nothing_happened(fleet)
    assert summary.resumed_at == [30, 700, 700]
    assert summary.machines["evil"].status == "excluded"


async def test_a_broker_that_is_killed_loses_nothing(start_fleet, broker_kind):
    fleet = await start_fleet(small(), broker=broker_kind)
    await fleet.advance(to=100)
    await fleet.kill("broker", for_s=0.1, mid_batch=True)
    await finish_as_if_nothing_happened(fleet)
    assert log(fleet, "agent").count("Lost the broker") == 1
    assert any(machine.resends for machine in health(fleet).values())


def test_nobody_is_told_to_start_a_broker_that_the_schedule_has_killed(tmp_path):
    faults = [{"at": 1, "do": "kill", "target": "broker", "for_s": 2}]
    scenario = write(tmp_path, small(rounds=2, faults=faults))
    done = commands.banditfleet("run", scenario, "--out=run", cwd=tmp_path)
    assert done.returncode == 0
    assert "Start it" not in done.stdout + done.stderr


@pytest.mark.parametrize("service", ["agent", "broker"])
async def test_no_machine_is_blamed_for_a_service_frozen_past_the_deadline(start_fleet, service):
    fleet = await start_fleet(small(), deadline_s=3)
    await fleet.freeze(service, for_s=3.5, mid_batch=True)
    await finish_as_if_nothing_happened(fleet)


async def test_loss_and_duplicates_on_every_link_change_nothing(start_fleet, broker_kind):
    link = {"loss": 0.1, "duplicate": 0.05, "delay_ms": [0, 5]}
    machines = [machine | {"link": link} for machine in small()["machines"]]
    fleet = await start_fleet(small(machines=machines, rounds=640, batch=16), broker=broker_kind)
    summary = await finish_as_if_nothing_happened(fleet)
    assert summary == inprocess.play(load(small(rounds=640)))
    total = sum(health(fleet).values(), start=health(fleet)[""])
    assert total.resends >= 5  # of about 130 requests, 19% need one
    assert total.repeats >= 1
    assert total.dropped == 0


async def test_a_machine_that_is_down_costs_one_deadline_and_is_taken_back(
    start_fleet, broker_kind
):
    machines = ["node-1", "node-2", "node-3"]
    fleet = await start_fleet(small(), machines=5, deadline_s=3, broker=broker_kind)
    await fleet.advance(to=128)
    await asyncio.gather(fleet.kill("node-1"), fleet.freeze("node-2"), fleet.partition("node-3"))
    await fleet.advance(to=1_280)
    down = fleet.summary
    await asyncio.gather(fleet.restart("node-1"), fleet.thaw("node-2"), fleet.heal("node-3"))
    summary = (await fleet.finish()).summary

    assert 0 < summary.missed == down.missed <= 2 * 64
    for id in machines:
        story = [(128, "fault"), (128, "unreachable"), (1_280, "fault"), (1_280, "back")]
        assert happenings(fleet, id) == story
        # Two batches before, the one that it missed, and twelve after its return.
        assert health(fleet)[id].requests == 2 + 1 + 12
        assert (down.machines[id].status, summary.machines[id].status) == ("unreachable", "active")
        assert summary.machines[id].pulls > down.machines[id].pulls + 200


def outage(target, down, up, since, until):
    return [{"at": since, "do": down, "target": target}, {"at": until, "do": up, "target": target}]


async def test_simulate_gives_the_summary_of_a_run_with_scheduled_faults(start_fleet):
    turn = {"at": 150, "do": "set-noise", "target": "good-3", "noise": BUDGETED | {"budget": 90}}
    scenario = small(rounds=600, deadline_s=3)
    scenario["faults"] = [
        *outage("good-1", "kill", "restart", 100, 300),
        *outage("good-2", "freeze", "thaw", 100, 110),
        *outage("good-2", "partition", "heal", 400, 530),
        *outage("good-3", "kill", "restart", 200, 200),
        {"at": 333, "do": "kill", "target": "agent", "for_s": 0.1},
        {"at": 444, "do": "freeze", "target": "broker", "for_s": 0.1},
        turn,
    ]
    fleets = await asyncio.gather(*(start_fleet(scenario, batch=batch) for batch in (1, 7, 64)))
    results = await asyncio.gather(*(fleet.finish() for fleet in fleets))

    [simulated] = banditfleet.simulate(scenario).runs
    assert [result.summary for result in results] == [simulated] * 3
    assert simulated.missed > 0
    assert simulated.resumed_at == [333]
    scheduled = sorted((fault["at"], fault["target"], fault["do"]) for fault in scenario["faults"])
    for result in results:
        faults = [event for event in result.events if event.kind == "fault"]
        assert sorted((e.round, e.machine, e.detail["do"]) for e in faults) == scheduled


@pytest.mark.parametrize("every", [1, 10, 64])
def test_restarting_often_shields_nobody(every):
    faults = [f for at in range(1, 600, every) for f in outage("evil", "kill", "restart", at, at)]
    summary = inprocess.play(load(small(rounds=600, faults=faults)))
    assert summary == inprocess.play(load(small(rounds=600)))
    assert summary.excluded == ["evil"]


def test_being_down_half_the_time_shields_nobody():
    spans = [(at, at + 100) for at in range(50, 3_900, 200)]
    faults = [f for since, until in spans for f in outage("evil", "kill", "restart", since, until)]
    assert inprocess.play(load(small(rounds=4_000, faults=faults))).excluded == ["evil"]


async def test_a_tests_faults_are_written_as_a_scenario_that_replays_them(start_fleet):
    fleet = await start_fleet(small(rounds=600), deadline_s=3, machines=5)
    await fleet.kill("node-1")
    await fleet.inject("node-2", kind="defective", rate=0.9)
    await fleet.advance(to=100)
    await fleet.restart("node-1")
    await fleet.kill("agent", for_s=0)
    summary = (await fleet.finish()).summary
    replay = fleet.folder / "replay.toml"
    again = await banditfleet.run_async(replay, out=fleet.folder / "again")

    assert (summary.excluded, summary.resumed_at) == (["node-2"], [100])
    assert summary.missed > 0
    assert again.summary == summary == banditfleet.simulate(replay).runs[0]
