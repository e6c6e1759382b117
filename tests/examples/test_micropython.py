"""The board's file, under the real MicroPython with a heap of 96 kB."""

import json
import os
import runpy
import socket
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import banditfleet
from banditfleet.devices.checkup import check_device
from banditfleet_agent.settings import Timing
from banditfleet_core.indices import ct_ucb
from banditfleet_core.limits import MAX_ROUNDS
from banditfleet_core.messages import Decoder, Presence, Reply
from banditfleet_core.topics import machine_user
from tests.support.brokers import Broker
from tests.support.clients import client, packet
from tests.support.devices import EXAMPLES, MISWIRED, SENSOR, board, micropython, scenario

decode = Decoder.of(Presence, Reply)


def hello(arms=3, name="ct-ucb", exploration=50.0):
    policy = {"name": name, "exploration": exploration}
    return json.dumps({"v": 1, "type": "hello", "run": "r", "arms": arms, "policy": policy})


def request(counts, sums, rounds):
    fields = {"v": 1, "type": "request", "run": "r", "session": 0, "number": rounds[0]}
    return json.dumps(fields | {"rounds": rounds, "counts": counts, "sums": sums})


def run_program(program):
    command, environment = micropython(f"from banditfleet_device import *\n{program}")
    return subprocess.check_output(command, env=os.environ | environment, text=True).splitlines()


@pytest.mark.device
def test_a_miswired_board_is_excluded(broker_kind, tmp_path):
    ids = "attic/é #1", "cellar"
    with (
        Broker(broker_kind, [*ids, "good-1", "good-2"]) as broker,
        board(broker, ids[0], tmp_path, max_batch=8) as sound,
        board(broker, ids[1], tmp_path, MISWIRED),
    ):
        sound.wait_for("Connected")
        broker.kill()
        broker.start()
        sound.wait_for("Connected", times=2)
        plan = scenario(ids, emulated=2, h=3, rounds=1_000)
        summary = banditfleet.run(plan, broker=broker.url, out=tmp_path / "run").summary
    statuses = [machine.status for machine in summary.machines.values()]
    assert statuses == ["active", "excluded", "active", "active"]
    assert (summary.pulls, summary.regret) == (3_000, None)
    assert "Ignored" not in sound.output  # as a batch of more than eight would be


@pytest.mark.device
async def test_it_passes_check_device_after_a_message_larger_than_its_heap(tmp_path):
    sensor = "def read(arm): return 1 / (arm + 3)"
    with Broker() as broker, board(broker, "board", tmp_path, sensor) as device:
        device.wait_for("Connected")
        async with client(broker, "agent") as agent:
            await agent.publish("banditfleet/default/board/request", b" " * 200_000, qos=1)
        device.wait_for("Connected", times=2)
        checkup = await check_device(broker.endpoint("agent"), "default", "board", 100, Timing())
    assert "MemoryError" in device.output
    assert checkup.passed, checkup


@pytest.mark.device
@pytest.mark.parametrize(
    "last_words", [None, b"", packet(0x30, b"\0\1t{", length=99)], ids=["login", "idle", "message"]
)
def test_it_reconnects_when_the_link_goes_dead(last_words, tmp_path):
    hasty = f"banditfleet_device.PING_MS = 200\nbanditfleet_device.TIMEOUT_S = 1\n{SENSOR}"
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        broker = SimpleNamespace(port=server.getsockname()[1], secret="0" * 64)
        with board(broker, "board", tmp_path, hasty) as device, server.accept()[0] as first:
            if last_words is not None:
                first.sendall(packet(0x20, b"\0\0") + packet(0x90, b"\0\1\0") + last_words)
            server.accept()[0].close()
    assert ("Connected" in device.output) == (last_words is not None)


@pytest.mark.device
def test_a_bad_reading_is_a_missed_pull():
    lines = run_program(f"""
readings = [-60, float("nan"), None, -29, -90]
machine = Machine(lambda arm: readings.pop(0), (-90, -30), 32, 2**30 - 1)
machine.receive({hello()!r})
print(machine.receive({request([0, 0, 0], [0, 0, 0], [1, 2, 3, 4, 5, 6])!r}))
""")
    reply = decode(lines[-1].encode())
    assert reply.rewards == [0.5, None, None, None, 0, None]
    assert reply.commands == [0, 1, 1, 1, 1, 2]
    assert sum(line.startswith("Missed a pull of arm") for line in lines) == 4


@pytest.mark.device
def test_it_says_why_it_cannot_join():
    hellos = [hello(name="kl-ucb"), hello(arms=101)]
    lines = run_program(f"for h in {hellos}: print(Machine(None, (0, 1), 32, 0).receive(h))")
    policy, arms = (decode(line.encode()) for line in lines)
    assert (policy.run, arms.run) == (None, None)
    assert "only ct-ucb" in policy.error
    assert "100 arms" in arms.error


@pytest.mark.device
def test_it_spells_names_as_the_agent_does():
    name = "".join(map(chr, range(32, 127))) + "éµ温😀"
    (line,) = run_program(f"from banditfleet_device import _quote\nprint(_quote({name!r}))")
    assert f"machine.{line}" == machine_user(name)


@pytest.fixture(scope="module")
def single_precision():
    """Its `Machine` on NumPy's 32-bit floats, since a desktop's MicroPython has doubles."""
    with pytest.MonkeyPatch.context() as patch:
        umqtt = SimpleNamespace(MQTTClient=object, MQTTException=Exception)
        patch.setitem(sys.modules, "umqtt.simple", umqtt)
        machine = runpy.run_path(EXAMPLES / "micropython" / "banditfleet_device.py")["Machine"]
    machine.receive.__globals__.update(
        array=lambda _, values: np.array(values, np.float32),
        sqrt=lambda value: np.sqrt(np.float32(value)),
    )
    return machine


@given(
    record=st.lists(st.tuples(st.integers(1, MAX_ROUNDS - 32), st.floats(0, 1)), min_size=2),
    exploration=st.floats(0, 1e7),
    reward=st.floats(0, 1),
)
def test_single_precision_stays_within_the_agents_slack(
    single_precision, record, exploration, reward
):
    counts, sums = [count for count, _ in record], [count * mean for count, mean in record]
    machine = single_precision(lambda arm: reward, (0, 1), 32, 2**30 - 1)
    machine.receive(hello(len(record), exploration=exploration))
    reply = decode(machine.receive(request(counts, sums, list(range(1, 33)))).encode())
    for arm in reply.commands:
        indices = [ct_ucb(s, t, exploration) for s, t in zip(sums, counts, strict=True)]
        assert indices[arm] > max(indices) - 0.001
        counts[arm] += 1
        sums[arm] += reward
