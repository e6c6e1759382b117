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
    assert summary.pulls == len(times) == 21
    assert times[-1] - times[0] > 1  # 2 s, less however late the first reading was


def test_a_deadline_grows_by_read_s_for_each_pull(tmp_path):
    device = paho["Machine"](lambda arm: time.sleep(0.1) or 1, 0)
    with Broker() as broker, on_a_thread(device, broker, "porch"):
        plan = scenario(["porch"], rounds=20, deadline_s=1)
        summary = banditfleet.run(plan, broker=broker.url, out=tmp_path).summary
    assert (summary.pulls, summary.missed) == (20, 0)


def test_a_device_with_a_dead_arm_is_unreachable_and_not_excluded(tmp_path):
    device = paho["Machine"](lambda arm: None if arm == 1 else 0.9, 0)
    with Broker() as broker, on_a_thread(device, broker, "porch"):
        plan = scenario(["porch"], emulated=2, h=2)
        result = banditfleet.run(plan, broker=broker.url, out=tmp_path)
    porch = result.summary.machines["porch"]
    assert (porch.commands, porch.excluded_at) == ([1, 0, 0], None)
    assert "the last on arm 1" in next(e.text for e in result.events if e.kind == "unreachable")


def test_a_run_whose_devices_all_refuse_fails_with_their_reason(tmp_path):
    with Broker() as broker, on_a_thread(paho["Machine"](float, 0), broker, "porch"):
        plan = scenario(["porch"], policy={"name": "kl-ucb"}, start_timeout_s=3)
        with pytest.raises(banditfleet.RunError, match=r"porch cannot take part: .* only ct-ucb"):
            banditfleet.run(plan, broker=broker.url, out=tmp_path)
