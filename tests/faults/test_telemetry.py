"""Telemetry and clients, over real brokers."""

import asyncio
import os
import signal
import subprocess
from collections import Counter

import pandas as pd
import pytest

import banditfleet
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from tests.support import commands
from tests.support.fleets import happenings, meddler, overhear
from tests.support.telemetry import backend, greenhouse, received_in, rounds_of


def exported(folder):
    done = commands.banditfleet("export", folder, "--out=truth.csv", cwd=folder.parent)
    assert done.returncode == 0, done.stderr
    table = pd.read_csv(folder.parent / "truth.csv", encoding="utf-8-sig", dtype={"fault": str})
    return table.fillna({"fault": ""})


def outage(target, do, undo, first, last):
    return [{"at": first, "do": do, "target": target}, {"at": last, "do": undo, "target": target}]


async def test_the_export_has_what_a_client_got_and_what_was_true(
    start_fleet, broker_kind, tmp_path
):
    odd = 'Küche/"1"+#'
    machines = [
        {"id": "bench", "count": 2},
        {"id": odd, "noise": {"kind": "offset", "by": 0.1, "after": 20}},
        {"id": "roof"},
    ]
    faults = [
        *outage("bench-1", "kill", "restart", 10, 15),
        *outage("bench-1", "freeze", "thaw", 17, 19),
        *outage("bench-1", "partition", "heal", 21, 22),
    ]
    scenario = greenhouse(machines=machines, faults=faults, clients=[backend(topic="#")])
    fleet = await start_fleet(scenario, broker=broker_kind, out=tmp_path / "faulty")
    await fleet.advance(to=30)
    await fleet.inject("roof", kind="frozen")
    await fleet.finish()
    sound = greenhouse(machines=[{"id": id} for id in (odd, "roof")], clients=[])
    await banditfleet.run_async(sound, out=tmp_path / "sound")

    got, table = pd.DataFrame(received_in(fleet.folder)), exported(fleet.folder)
    assert {*got} == {"topic", "id", "round", "t", "time"}
    assert 'greenhouse/Küche%2F"1"%2B%23/status' in {*got.topic}
    published = table.dropna(subset="value").set_index(["machine", "round"]).value
    assert got.set_index(["id", "round"]).t.sort_index().tolist() == published.sort_index().tolist()
    by_fault = table.groupby(["machine", "fault"])["round"].agg(list)
    assert by_fault["bench-1", "kill"] == [11, 12, 13, 14, 15]
    assert (by_fault["bench-1", "freeze"], by_fault["bench-1", "partition"]) == ([18, 19], [22])
    assert len(rounds_of(got.to_dict("records"), "bench-1")) == 60 - 8  # it never sits out
    assert by_fault[odd, "offset"] == [*range(21, 61)]
    assert by_fault["roof", "frozen"] == [*range(31, 61)]
    judged = banditfleet.judge(fleet.folder.parent / "truth.csv", time="round")
    assert judged.columns["value"] == "value"
    noisy = table[table.machine.isin([odd, "roof"])]
    assert noisy.true_value.tolist() == exported(tmp_path / "sound").value.tolist()
    assert ((noisy.value != noisy.true_value) <= (noisy.fault != "")).all()
    assert noisy.value.iloc[-2] == pytest.approx(noisy.true_value.iloc[-2] + 5, abs=0.011)


def test_the_simulator_gives_the_summary_of_a_run(tmp_path):
    faults = [f for at in range(5, 80, 8) for f in outage("bench-1", "kill", "restart", at, at + 2)]
    faults += outage("backend", "freeze", "thaw", 6, 9)
    machines = [
        {"id": "bench", "count": 2},
        {"id": "blind", "noise": {"kind": "dead-arm", "arm": 0}},
    ]
    plan = load(greenhouse(rounds=150, machines=machines, faults=faults))
    summary = banditfleet.run(plan, out=tmp_path).summary
    assert (summary.machines["bench-1"].pulls, summary.machines["blind"].failed) == (130, 150)
    assert summary == inprocess.play(plan)
    simulated = banditfleet.simulate(plan)
    assert summary == simulated.runs[0]
    assert "starts no client" in simulated.warnings[0]


async def test_a_link_loses_and_repeats_readings_and_holds_up_nobody(start_fleet):
    machines = [
        {"id": "lossy", "link": {"loss": 0.5}},
        {"id": "echoing", "link": {"duplicate": 1}},
        {"id": "far", "link": {"delay_ms": [60_000, 60_000]}},
    ]
    fleet = await start_fleet(greenhouse(rounds=200, machines=machines))
    await fleet.advance(to=150)
    await fleet.set_link("far")
    assert (await fleet.finish()).summary.missed == 0
    got = received_in(fleet.folder)
    assert 70 < len(rounds_of(got, "lossy")) < 130
    assert Counter(rounds_of(got, "echoing")) == dict.fromkeys(range(1, 201), 2)
    assert rounds_of(got, "far") == [*range(151, 201)]
    table = exported(fleet.folder)
    assert table[table.machine == "far"].fault.tolist() == ["link"] * 150 + [""] * 50


async def test_a_machine_that_dies_unannounced_holds_up_no_other(start_fleet):
    """The deadline is longer than the test may take."""
    fleet = await start_fleet(greenhouse(round_s=0.01, deadline_s=3_600, rounds=5_000))
    await fleet.advance(to=10)
    stalled = fleet._launch.supervisor.hosts["bench-1"].pid
    os.kill(stalled, signal.SIGSTOP)
    await fleet.advance(to=40)
    os.kill(stalled, signal.SIGCONT)
    while fleet.summary.machines["bench-1"].pulls < 15:
        await fleet.advance(to=fleet.round + 10)
    assert happenings(fleet, "bench-1") == []
    meanwhile = exported(fleet.folder).query("12 <= round <= 40")
    assert {*meanwhile.dropna(subset="value").machine} == {"bench-2", "bench-3"}
    assert meanwhile[meanwhile.machine == "bench-1"].fault.tolist() == ["silent"] * 29


async def test_a_paced_run_does_not_wait_for_a_machine_that_a_fault_holds_down(start_fleet):
    faults = outage("good-1", "freeze", "thaw", 5, 10)
    scenario = commands.small(rounds=70, h=3, round_s=0.001, deadline_s=3_600, faults=faults)
    fleet = await start_fleet(scenario)
    assert (await fleet.finish()).summary == banditfleet.simulate(scenario).runs[0]


async def test_a_client_misses_just_the_rounds_of_its_outages(start_fleet, broker_kind):
    scenario = greenhouse(faults=outage("backend", "kill", "restart", 0, 10))
    fleet = await start_fleet(scenario, broker=broker_kind)

    async def play(to):
        """A fault would otherwise cut off what is still on its way."""
        await fleet.advance(to=to)
        async with asyncio.timeout(60):
            while sum(each["round"] == to for each in received_in(fleet.folder)) < 3:
                await asyncio.sleep(0.01)

    await play(20)
    await fleet.partition("backend")
    await fleet.advance(to=30)
    await fleet.heal("backend")
    await play(35)
    await fleet.disconnect("backend")
    await play(40)
    await fleet.kill("broker", for_s=0)
    await play(45)
    await fleet.freeze("backend")
    await fleet.advance(to=50)
    await fleet.thaw("backend")
    await play(55)
    await fleet.set_link("backend", duplicate=1)
    await fleet.finish()
    got = Counter(rounds_of(received_in(fleet.folder), "bench-2"))
    once, twice = [*range(11, 21), *range(31, 56)], [*range(56, 61)]
    assert got == Counter([*once, *twice, *twice])


@pytest.mark.mosquitto
def test_a_client_that_keeps_its_session_misses_nothing(tmp_path):
    faults = outage("backend", "kill", "restart", 0, 30)
    scenario = greenhouse(clients=[backend("keeps-its-session")], faults=faults)
    banditfleet.run(scenario, broker="mosquitto", out=tmp_path)
    assert rounds_of(received_in(tmp_path), "bench-1") == [*range(1, 61)]


@pytest.mark.parametrize("rounds", [20, 100_000])
def test_a_client_that_crashes_fails_the_run_even_on_the_last_reading(rounds, tmp_path):
    scenario = greenhouse(rounds=rounds, clients=[backend("crashes")])
    with pytest.raises(banditfleet.RunError, match=r"client backend exited with code 1.*ZeroDiv"):
        banditfleet.run(scenario, out=tmp_path)


def test_a_client_that_no_reading_reaches_fails_the_run(tmp_path):
    scenario = greenhouse(clients=[backend(topic="greenhouse/nobody/status")])
    with pytest.raises(banditfleet.RunError, match="No reading reached the client backend"):
        banditfleet.run(scenario, out=tmp_path)


@pytest.mark.parametrize(
    ("client", "notice"),
    [
        (backend(topic="greenhouse/+"), "subscribes to greenhouse/+, which is neither"),
        (backend(topic="$share/a/greenhouse/#"), "was refused a subscription"),
        (backend("speaks-mqtt-5"), "Try --broker mosquitto"),
        (backend(topics=["alarms/#"]), "may not publish to alarm/online"),
    ],
)
def test_what_a_client_does_that_cannot_work_is_named_at_once(client, notice, tmp_path):
    client["env"] |= {"HELLO": "alarm/online"}
    scenario = commands.write(tmp_path, greenhouse(clients=[client], start_timeout_s=600))
    with commands.started("run", scenario, cwd=tmp_path, stderr=subprocess.STDOUT) as run:
        assert any(notice in line for line in run.stdout)


@pytest.mark.mosquitto
def test_clients_may_speak_mqtt_5_share_a_subscription_or_only_publish(tmp_path):
    herald = backend(id="herald", topic="", telemetry=False, topics=["alarms/#"])
    clients = [backend("speaks-mqtt-5", topic="$share/all/{topic}"), herald]
    banditfleet.run(greenhouse(clients=clients), broker="mosquitto", out=tmp_path)
    assert rounds_of(received_in(tmp_path), "bench-1") == [*range(1, 61)]


def test_chaos_finds_a_client_that_never_subscribes_again(tmp_path):
    def chaos(bug, runs):
        scenario = greenhouse(clients=[backend(bug, topics=["alarms/#"])], start_timeout_s=6)
        path = commands.write(tmp_path, scenario)
        return commands.banditfleet("chaos", path, f"--runs={runs}", f"--out={bug}", cwd=tmp_path)

    assert chaos("none", 2).returncode == 0
    failed = chaos("never-subscribes-again", 20)
    assert failed.returncode == 1
    assert "has not subscribed to greenhouse/+/status again" in failed.stdout
    assert "See never-subscribes-again/run/logs/client.backend.log" in failed.stdout


async def test_each_login_has_its_own_topics_and_no_others(start_fleet, broker_kind):
    scenario = greenhouse(clients=[backend(topics=["alarms/#"])])
    fleet = await start_fleet(scenario, broker=broker_kind)
    async with (
        meddler(fleet, "client.backend", "#") as reader,
        meddler(fleet, "client.backend") as client,
        meddler(fleet, "viewer", "greenhouse/#", "alarms/#") as viewer,
        meddler(fleet, "machine.bench-1") as machine,
    ):
        for forger in client, viewer, machine:
            await forger.publish("greenhouse/bench-2/status", "forged", qos=1)
        await viewer.publish("alarms/fire", "forged", qos=1)
        await client.publish("alarms/frost", "cold", qos=1, retain=True)
        await fleet.advance(to=1)
        assert await overhear(reader, b"") == b"cold"
        for each in reader, viewer:
            assert b'"round": 1,' in await overhear(each, b"")
    async with meddler(fleet, "client.backend", "greenhouse/#", "+/frost") as late:
        assert await overhear(late, b"") == b"cold"  # and no reading was retained


async def test_a_client_that_is_started_by_hand_can_get_its_password(start_fleet, tmp_path):
    login = (await start_fleet(greenhouse())).endpoint("client.backend")
    command = "password", "--client=backend", f"--broker={login.url}"
    done = commands.banditfleet(*command, cwd=tmp_path)
    assert (done.stdout.strip(), "client.backend" in done.stderr) == (login.login.password, True)
