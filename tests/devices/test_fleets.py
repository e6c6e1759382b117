"""Whole runs with real devices."""

import time
from contextlib import ExitStack

import pytest

import banditfleet
from tests.support.brokers import Broker
from tests.support.commands import recorded_round, started, write
from tests.support.devices import MISWIRED, bare_paho, board, on_a_thread, paho, pi, scenario

# It stops in the middle of a request, and waits there for its power to be cut.
STALLING = """
import os, random, time
random.seed(1)
readings = 0
def read(arm):
    global readings
    readings += 1
    if readings == 300 and not os.path.exists("cycled"):
        print("midway", flush=True)
        time.sleep(999)
    return float(random.random() < [0.9, 0.5, 0.1][arm])
"""

# The time of day is the round of the pull, noted from each request, so that every run is the same.
OUTDOORS = """
import random
from banditfleet_machines.machine import Bandit

def answer(player, request, answer=Bandit.answer):
    global rounds
    rounds = iter(request.rounds)
    return answer(player, request)
Bandit.answer = answer

random.seed({id!r})
def read(arm):
    global last
    round = next(rounds)
    light = 0.6 if round // 360 % 2 else 1
    sense = lambda arm: random.gauss([80, 55, 30][arm] * light * {gain}, 1)
    last = {late} if round > 1_000 else sense(arm)
    return last
"""
GAINS = {"porch": 0.98, "shed": 0.99, "roof": 1.0, "gate": 1.01, "pond": 1.02}
BREAKDOWNS = {
    "stuck": "122",
    "frozen": "last",
    "crossed": "sense((arm + 1) % 3)",
    "dimmed": "0.85 * sense(arm)",
}


@pytest.mark.device
def test_by_default_broken_sensors_are_excluded_and_sound_ones_kept(tmp_path):
    ids = [*GAINS, *BREAKDOWNS]
    with ExitStack() as stack:
        broker = stack.enter_context(Broker())
        for id in ids:
            late = BREAKDOWNS.get(id, "sense(arm)")
            sensor = OUTDOORS.format(id=id, gain=GAINS.get(id, 1), late=late)
            (tmp_path / id).mkdir()
            stack.enter_context(pi(broker, id, tmp_path / id, sensor, reward_range=(0, 100)))
        plan = scenario(ids, h=4, rounds=4_000)
        result = banditfleet.run(plan, broker=broker.url, out=tmp_path / "run")
    machines = result.summary.machines
    assert {id for id, machine in machines.items() if machine.rule} == set(BREAKDOWNS)
    assert all(machines[id].excluded_at > 1_000 for id in BREAKDOWNS)
    assert result.summary.missed == 0


@pytest.mark.device
@pytest.mark.mosquitto
def test_a_mixed_fleet_survives_a_power_cycle_and_loses_only_the_miswired_board(tmp_path):
    devices = "pi", "paho", "board", "miswired"
    path = write(tmp_path, scenario(devices, emulated=2, h=4, rounds=1_500))
    with ExitStack() as stack:
        broker = stack.enter_context(Broker("mosquitto", [*devices, "good-1", "good-2"]))
        cycled = stack.enter_context(pi(broker, "pi", tmp_path, STALLING))
        stack.enter_context(bare_paho(broker, "paho", tmp_path))
        stack.enter_context(board(broker, "board", tmp_path))
        stack.enter_context(board(broker, "miswired", tmp_path, MISWIRED))
        command = "run", path, "--broker", broker.url, "--out", "run"
        run = stack.enter_context(started(*command, cwd=tmp_path))
        cycled.wait_for("midway")
        cycled.power_off()
        (tmp_path / "cycled").touch()
        assert 0 < recorded_round(tmp_path / "run") < 750
        cycled.power_on()
        output, errors = run.communicate(timeout=200)
    assert run.returncode == 0, errors
    assert output.count("banditfleet.serve(read") == 4
    summary = banditfleet.load(tmp_path / "run").summary
    statuses = {id: machine.status for id, machine in summary.machines.items()}
    assert statuses == dict.fromkeys(statuses, "active") | {"miswired": "excluded"}
    assert (summary.outcome, summary.missed, summary.regret) == ("completed", 0, None)
    assert summary.machines["pi"].pulls > 1_000
    assert cycled.output.count("Joined run") == 2


def test_round_s_paces_the_readings(tmp_path):
    times = []
    device = paho["Machine"](lambda arm: times.append(time.monotonic()) or 1, 0)
    with Broker() as broker, on_a_thread(device, broker, "porch"):
        plan = scenario(["porch"], rounds=21, round_s=0.1)
        summary = banditfleet.run(plan, broker=broker.url, out=tmp_path).summary
    assert summary.rounds == 21
    assert summary.pulls <= len(times) <= 21  # a busy computer may make it miss some
    assert times[-1] - times[0] > 1  # 2 s, less however late the first reading was


def test_a_deadline_grows_by_read_s_for_each_pull(tmp_path):
    device = paho["Machine"](lambda arm: time.sleep(0.1) or 1, 0)
    with Broker() as broker, on_a_thread(device, broker, "porch"):
        plan = scenario(["porch"], rounds=20, deadline_s=1)
        summary = banditfleet.run(plan, broker=broker.url, out=tmp_path).summary
    assert (summary.pulls, summary.missed) == (20, 0)


def run_beside_two_emulated(read, folder):
    with Broker() as broker, on_a_thread(paho["Machine"](read, 0), broker, "porch"):
        plan = scenario(["porch"], emulated=2, h=2, rounds=3_000)
        result = banditfleet.run(plan, broker=broker.url, out=folder)
    pauses = [event.round for event in result.events if event.kind == "unreachable"]
    return result.summary.machines["porch"], pauses


def test_a_device_with_a_dead_arm_goes_on_with_the_others(tmp_path):
    porch, pauses = run_beside_two_emulated([0.9, None, 0.1].__getitem__, tmp_path)
    assert (porch.status, pauses, porch.commands[1]) == ("active", [], 0)
    assert 0 < porch.failed < porch.pulls / 5


def test_a_device_whose_reads_all_fail_sits_out_ever_longer(tmp_path):
    porch, pauses = run_beside_two_emulated(lambda arm: None, tmp_path)
    assert (porch.rule, porch.pulls) == (None, 0)
    assert pauses[-1] - pauses[-2] > 4 * (pauses[1] - pauses[0])


def test_a_run_whose_devices_all_refuse_fails_with_their_reason(tmp_path):
    with Broker() as broker, on_a_thread(paho["Machine"](float, 0), broker, "porch"):
        plan = scenario(["porch"], policy={"name": "kl-ucb"}, start_timeout_s=3)
        with pytest.raises(banditfleet.RunError, match=r"porch cannot take part: .* only ct-ucb"):
            banditfleet.run(plan, broker=broker.url, out=tmp_path)
