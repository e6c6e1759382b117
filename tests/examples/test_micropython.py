"""The board's file, under the real MicroPython with a heap of 96 kB."""

import json
import os
import re
import runpy
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import banditfleet
from banditfleet.conformance import check_device
from banditfleet_agent.settings import Timing
from banditfleet_broker.certificates import issue
from banditfleet_core.policies import ct_ucb
from banditfleet_core.protocol import MAX_ROUNDS, MAX_SLEEP_S
from banditfleet_core.protocol.messages import Decoder, Presence, Reply
from banditfleet_core.protocol.topics import machine_topic, machine_user
from tests.support.brokers import Broker
from tests.support.clients import client, next_payload, packet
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
@pytest.mark.parametrize("stage", ["handshake", "message"])
def test_it_reconnects_when_a_link_with_tls_goes_dead(stage, tmp_path):
    issue(["127.0.0.1"], tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "broker.crt", tmp_path / "broker.key")
    timeout_s = 0.2 if stage == "handshake" else 2
    hasty = f"banditfleet_device.TIMEOUT_S = {timeout_s}\n{SENSOR}"
    with socket.create_server(("127.0.0.1", 0)) as server, ExitStack() as stack:
        server.settimeout(60)
        broker = SimpleNamespace(port=server.getsockname()[1], secret="0" * 64)
        ca = (tmp_path / "ca.crt").read_text()
        device = stack.enter_context(board(broker, "board", tmp_path, hasty, ca=ca))
        first = stack.enter_context(server.accept()[0])
        if stage == "message":
            first = stack.enter_context(tls.wrap_socket(first, server_side=True))
            first.sendall(packet(0x20, b"\0\0") + packet(0x90, b"\0\1\0") + packet(0x30, length=9))
        server.accept()[0].close()
    assert ("Connected" in device.output) == (stage == "message")


@pytest.mark.device
def test_a_bad_reading_fails_and_one_out_of_range_is_clamped():
    lines = run_program(f"""
readings = [-60, float("nan"), None, float("-inf"), -29, -101]
machine = Machine(lambda arm: readings.pop(0), (-90, -30), 32, 2**30 - 1)
machine.receive({hello()!r})
print(machine.receive({request([0, 0, 0], [0, 0, 0], [1, 2, 3, 4, 5, 6, 7])!r}))
""")
    reply = decode(lines[-1].encode())
    assert (reply.rewards, reply.clamped) == ([0.5, None, None, None, 1, 0, None], 2)
    assert reply.commands == [0, 1, 1, 1, 1, 2, 1]
    assert sum(line.startswith("Missed a pull of arm") for line in lines) == 4
    assert "Clamped a reading of arm 2 - -101 is out of range (2 so far)" in lines


@pytest.mark.device
@pytest.mark.parametrize(("reading", "clamped"), [(None, None), (7, 30)])
def test_a_broken_sensor_does_not_flood_the_console(reading, clamped):
    requests = [request([0], [0], list(range(first, first + 30))) for first in (1, 31, 61, 91)]
    joined, *warnings, reply = run_program(f"""
machine = Machine(lambda arm: {reading}, (0, 1), 32, 2**30 - 1)
machine.receive({hello(arms=1)!r})
print([machine.receive(request) for request in {requests}][-1])
""")
    assert (joined, len(warnings), decode(reply.encode()).clamped) == ("Joined run r", 21, clamped)
    assert warnings[-1].endswith("(100 so far)")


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
        indices = [ct_ucb.index(s, t, exploration) for s, t in zip(sums, counts, strict=True)]
        assert indices[arm] > max(indices) - 0.001
        counts[arm] += 1
        sums[arm] += reward


@pytest.mark.device
@pytest.mark.parametrize("length", [122, 123, 400])
async def test_a_long_topic_works(length, tmp_path):
    id = "温" * 40 if length == 400 else "x" * 60
    fleet = "f" * (length - len(f"banditfleet//{quote(id)}/request"))
    with Broker() as broker, board(broker, id, tmp_path, fleet=fleet) as device:
        device.wait_for("Connected")
        async with client(broker, "agent") as agent:
            await agent.publish(machine_topic(fleet, id, "request"), hello(), qos=1)
        device.wait_for("Joined run r")


@pytest.mark.device
def test_it_pings_between_the_readings_of_a_long_request(tmp_path):
    slow = "import time\ndef read(arm): return time.sleep(0.6) or 1"
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        broker = SimpleNamespace(port=server.getsockname()[1], secret="0" * 64)
        known = f"banditfleet_device._LAST_SESSION = -1\n{slow}"  # so its session is 0
        with board(broker, "b", tmp_path, known, keepalive_s=1), server.accept()[0] as wire:
            wire.settimeout(60)
            work = hello(), request([0] * 3, [0] * 3, [1, 2, 3])
            publishes = b"".join(packet(0x30, b"\0\1t" + each.encode()) for each in work)
            wire.sendall(packet(0x20, b"\0\0") + packet(0x90, b"\0\1\0") + publishes)
            heard = b""
            while b'"reply"' not in heard:
                heard += wire.recv(4096) or pytest.fail("it hung up")
    assert heard.rpartition(b'"presence"')[2].count(packet(0xC0)) >= 2


# As a Pico W's driver: a join that finds no router is never repeated.
ROUTER_BOOTS_LATER = """
import sys
class network:
    STA_IF = joins = 0
    class WLAN:
        def __init__(self, interface): pass
        def active(self, on): pass
        def disconnect(self): pass
        def isconnected(self): return network.joins >= 3
        def connect(self, *login):
            network.joins += 1
            print("Joining", login)
sys.modules["network"] = network
banditfleet_device.WIFI_MS = 0
read = None
"""


@pytest.mark.device
def test_it_joins_wifi_again_until_the_router_is_up(tmp_path):
    with (
        Broker() as broker,
        board(broker, "b", tmp_path, ROUTER_BOOTS_LATER, wifi=("shed", "key")) as device,
    ):
        device.wait_for("Connected")
    assert device.output.count("Joining ('shed', 'key')") == 3
    assert device.output.count("cannot join the Wi-Fi network shed") == 2


@pytest.mark.device
def test_a_sleeper_that_finds_no_network_turns_its_radio_off_until_the_next_wake(tmp_path):
    program = ROUTER_BOOTS_LATER.replace("on): pass", 'on): print("Radio", on)')
    with (
        Broker() as broker,
        board(broker, "b", tmp_path, program, wifi=("shed", "key"), sleep_s=0.05) as device,
    ):
        device.wait_for("Connected")
    assert device.output.split("Connected")[0].count("Radio False\nRadio True\n") == 2


# The rp2 port's two sleeps, which take no time here. A deep one ends in a reset.
PICO = """
import sys
class machine:
    def lightsleep(ms):
        if ms >= 2**32 // 1000:
            raise ValueError("sleep too long")
        print("Slept", ms)
    def deepsleep(ms):
        machine.lightsleep(ms)
        print("Reset")
        sys.exit()
sys.modules["machine"] = machine
def serve(read, serve=banditfleet_device.serve, **options):
    serve(read, sleep=machine.deepsleep, **options)
banditfleet_device.serve = serve
def read(arm):
    return 1
"""


@pytest.mark.device
@pytest.mark.parametrize("sleep_s", [290, 4_294, 4_295, 8_400, 86_400, MAX_SLEEP_S])
async def test_a_pico_sleeps_for_as_long_as_it_says_and_resets_once(sleep_s, tmp_path):
    with Broker() as broker:
        async with client(broker, "agent") as agent:
            await agent.subscribe(machine_topic("default", "b", "report"), 1)
            with board(broker, "b", tmp_path, PICO, sleep_s=sleep_s) as device:
                await next_payload(agent)
                brief = json.dumps(json.loads(hello()) | {"wait_s": 0.01})
                await agent.publish(machine_topic("default", "b", "request"), brief, 1)
                while not (said := decode(await next_payload(agent)).sleep_s):
                    pass
                device.wait_for("Reset")
    slept_ms = sum(map(int, re.findall(r"Slept (\d+)", device.output)))
    assert (said, slept_ms) == (sleep_s, 1000 * sleep_s)
    assert device.output.count("Connected") == 1
