import asyncio
import json
import re
import signal
import subprocess
import sys
import threading
import tomllib
from contextlib import asynccontextmanager, suppress
from decimal import Decimal

import numpy as np
import pytest
from packaging.requirements import Requirement
from paho.mqtt.client import Client

import banditfleet
from banditfleet.display.report import write_report
from banditfleet.runtime.brokers import directions
from banditfleet.scenario.loading import load
from banditfleet_broker.listeners import BrokerSettings
from banditfleet_core.mqtt.credentials import password
from banditfleet_core.protocol.messages import Hello, Policy, Request
from tests.support import commands
from tests.support.brokers import Broker, free_port
from tests.support.clients import client, next_payload
from tests.support.devices import EXAMPLES, SENSOR, pi, scenario

WITHOUT_HEAVY_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(["isal", "msgspec", "orjson"]))
sys.modules.update(dict.fromkeys(["numba", "scipy", "matplotlib", "amqtt"]))
"""
HELLO = Hello(run="r", arms=2, rounds=9, policy=Policy(name="ct-ucb", exploration=1.0), seed="0")


@asynccontextmanager
async def serving(read, url, **options):
    task = asyncio.create_task(banditfleet.serve_async(read, id="porch", broker=url, **options))
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


@asynccontextmanager
async def agent_of_porch(broker):
    async with client(broker, "agent") as agent:
        await agent.subscribe("banditfleet/default/porch/report", qos=1)
        yield agent


async def ask_for_a_pull(agent, hello=HELLO):
    session = json.loads(await next_payload(agent))["session"] + 1
    record = {"counts": [0, 0], "sums": [0.0, 0.0]}
    for message in hello, Request(run="r", session=session, number=1, rounds=[1], **record):
        await agent.publish("banditfleet/default/porch/request", message.encode(), qos=1)


async def rewards_heard(agent):
    while (report := json.loads(await next_payload(agent)))["type"] != "reply":
        pass
    return report["rewards"]


def test_it_serves_run_after_run_without_heavy_packages(tmp_path):
    broker = Broker(port=free_port())
    path = commands.write(tmp_path, scenario(["porch"], arms=["low", "mid", "high"]))
    agent = "agent", path, "--broker", broker.url, "--json"
    with pi(broker, "porch", tmp_path, WITHOUT_HEAVY_PACKAGES + SENSOR) as device:
        device.wait_for("Waiting for a run")
        for policy in "ct-ucb", "kl-ucb":
            with broker:  # it starts after the device, and dies between the runs
                done = commands.banditfleet(*agent, "--set", f"policy.name={policy}", cwd=tmp_path)
            summary = commands.summary_of(done)
            assert (summary["pulls"], summary["regret"], summary["best_arm"]) == (640, None, "low")
            assert summary["machines"]["porch"]["status"] == "active"
            assert f'banditfleet.serve(read, id="porch", broker="{broker.url}")' in done.stderr
            assert password(broker.secret, "machine.porch") not in done.stderr + device.output


@pytest.mark.parametrize(("processor", "count"), [("armv6l", 0), ("armv7l", 0), ("aarch64", 5)])
def test_a_32_bit_pi_installs_no_heavy_package(processor, count):
    project = tomllib.loads((EXAMPLES.parent / "pyproject.toml").read_text())["project"]
    installed = {
        need.name
        for need in map(Requirement, project["dependencies"])
        if not need.marker or need.marker.evaluate({"platform_machine": processor})
    }
    assert len(installed & {"numba", "scipy", "matplotlib", "isal", "msgspec", "orjson"}) == count


def test_a_command_that_needs_a_heavy_package_names_it():
    program = f"{WITHOUT_HEAVY_PACKAGES}\nfrom banditfleet.cli import main\nmain()"
    command = [sys.executable, "-c", program, "simulate", "--runs", "1000"]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 1
    assert re.fullmatch(rb"Error: This needs (numba|scipy), .*\n", done.stderr)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_stops_it_cleanly_during_a_hung_read(number, tmp_path):
    sensor = """
import time
def read(arm):
    print("reading", flush=True)
    time.sleep(999)
"""
    with Broker() as broker:
        async with agent_of_porch(broker) as agent:
            with pi(broker, "porch", tmp_path, sensor) as device:
                await ask_for_a_pull(agent, HELLO.model_copy(update={"deadline_s": 999.0}))
                device.wait_for("reading")
                device.process.send_signal(number)
                assert device.process.wait(60) == 0
    assert device.output.endswith("porch: Stopped.\nafter\n")
    assert "Traceback" not in device.output


async def test_pings_go_on_while_a_read_blocks(monkeypatch):
    ponged = threading.Event()

    def read(arm):
        ponged.clear()
        return float(ponged.wait(30))

    def handle_pong(self, handle=Client._handle_pingresp):
        ponged.set()
        return handle(self)

    monkeypatch.setenv("BANDITFLEET_KEEPALIVE_S", "2")
    monkeypatch.setattr(Client, "_handle_pingresp", handle_pong)
    with Broker() as broker:
        async with agent_of_porch(broker) as agent, serving(read, broker.url):
            await ask_for_a_pull(agent, HELLO.model_copy(update={"deadline_s": 99.0}))
            assert await rewards_heard(agent) == [1]


async def test_failed_reads_and_clamped_readings_reach_the_run(tmp_path, caplog):
    readings = iter([20, OSError("bus error"), float("nan"), 41, "hang", 30])

    async def read(arm):
        reading = next(readings, 40)
        if isinstance(reading, Exception):
            raise reading
        return await asyncio.Future() if reading == "hang" else reading

    port = free_port()
    plan = scenario(["porch"], rounds=20, deadline_s=2, read_s=1, batch=10)
    async with serving(read, f"mqtt://127.0.0.1:{port}", reward_range=(0, 40)):
        result = await banditfleet.run_async(plan, listen=str(port), out=tmp_path)
    summary = result.summary
    assert (summary.pulls, summary.missed, summary.reward) == (17, 3, 0.5 + 1 + 0.75 + 14)
    assert summary.machines["porch"].status == "active"
    for words in "raised OSError('bus error')", "returned nan", "41.0, outside", "within 2.6 s":
        assert words in caplog.text
    assert "clamped readings" in write_report(tmp_path).read_text(encoding="utf-8")


@pytest.mark.parametrize("kind", [Decimal, np.int8])
async def test_readings_and_their_range_may_be_of_the_sensors_own_type(kind):
    ends = kind(-100), kind(100)
    with Broker() as broker:
        device = serving(lambda arm: kind(50), broker.url, reward_range=ends)
        async with agent_of_porch(broker) as agent, device:
            await ask_for_a_pull(agent)
            assert await rewards_heard(agent) == [0.75]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"read": 0.5}, "read: 0.5 cannot be called with an arm"),
        ({"read": lambda: 1}, "cannot be called with an arm"),
        ({"id": 7}, "id: 7 is not text"),
        ({"fleet": ""}, "fleet: a name cannot be empty"),
        ({"broker": "localhost"}, "write mqtt://HOST:PORT"),
        ({"reward_range": (1, 1)}, "finite lo < hi"),
        ({"reward_range": (0, float("inf"))}, "finite lo < hi"),
        ({"reward_range": 100}, "finite lo < hi"),
    ],
)
def test_a_bad_argument_is_refused_at_once(change, words):
    arguments = {"read": float, "id": "porch", "broker": f"mqtt://127.0.0.1:{free_port()}"}
    with pytest.raises(banditfleet.InputError, match=words):
        banditfleet.serve(**arguments | change)


async def test_inside_an_event_loop_it_names_the_async_form():
    with pytest.raises(banditfleet.InputError, match="serve_async"):
        banditfleet.serve(float, id="porch", broker=f"mqtt://127.0.0.1:{free_port()}")


def test_directions_are_calls_that_work_whatever_the_names():
    id = '-it\'s "é" \\'
    plan = load(scenario([id], emulated=1, fleet="the shed"))
    _, call, login, _ = directions(plan, "mqtt://127.0.0.1:1883", BrokerSettings(secret=""))
    arguments = eval(call.replace("banditfleet.serve(read, ", "dict("))
    assert arguments == {"id": id, "broker": "mqtt://127.0.0.1:1883", "fleet": "the shed"}
    assert login.endswith("""banditfleet password -- '-it'"'"'s "é" \\'""")


def test_directions_stay_short_and_warn_of_loopback():
    plan = load(scenario(map(str, range(99))))
    lines = directions(plan, "mqtt://127.0.0.1:5", BrokerSettings(secret=""))
    assert "and 91 more" in lines[0]
    assert "--listen 0.0.0.0:8883" in lines[-1]
    assert len(lines) < 20
    assert directions(load(), "mqtt://127.0.0.1:5") == []
