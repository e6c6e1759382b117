"""One machine, or the broker, holds back a real run."""

import json
import math
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from banditfleet import verify
from banditfleet.record.folder import read
from banditfleet_broker.mosquitto import find_program
from banditfleet_core.mqtt.credentials import new_secret
from tests.support.brokers import Broker, free_port, is_open
from tests.support.commands import small, wait_until
from tests.support.devices import on_a_thread, paho, pi, scenario
from tests.support.fleets import finish_as_if_nothing_happened, happenings, log, until
from tests.support.floods import flooder

LOGINS = ["device", "stranger", "good-1", "good-2", "good-3", "good-4"]


@contextmanager
def stock_mosquitto():
    """With none of our settings, as a user's own."""
    port = free_port()
    with subprocess.Popen([find_program(), "-p", str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_open(port))
            yield SimpleNamespace(port=port, url=f"mqtt://127.0.0.1:{port}", secret=new_secret())
        finally:
            process.kill()


@pytest.fixture(
    params=[
        "embedded",
        *(pytest.param(kind, marks=pytest.mark.mosquitto) for kind in ("mosquitto", "stock")),
    ]
)
def broker(request):
    with stock_mosquitto() if request.param == "stock" else Broker(request.param, LOGINS) as broker:
        yield broker


@pytest.mark.parametrize("padding", [0, 480_000])
async def test_a_flooder_is_named_and_set_aside(start_fleet, broker, padding, tmp_path):
    plan = scenario(["device"], 4, h=3, rounds=320, expect={"active": LOGINS[2:]})
    fleet = await start_fleet(plan, broker=broker.url)
    with flooder(broker, "device", tmp_path, fleet=fleet.name, padding=padding):
        await fleet.advance(to=128)
        (tmp_path / "flood").touch()
        await until(lambda: happenings(fleet, "device"))
        summary = (await fleet.finish()).summary
    assert happenings(fleet, "device") == [(128, "flooding"), (128, "unreachable")]
    assert [event.machine for event in fleet.events] == ["device"] * 2
    assert fleet.events[1].text == "it is set aside"
    assert summary.machines["device"].status == "unreachable"
    assert 0 < summary.missed <= 64  # its own, up to the next check
    assert verify(fleet.folder)


async def test_a_flooder_outside_the_fleet_is_named_and_changes_nothing(start_fleet, tmp_path):
    with Broker("embedded") as broker:
        fleet = await start_fleet(small(rounds=256), broker=broker.url)
        await fleet.advance(to=64)
        (tmp_path / "flood").touch()
        with flooder(broker, "stranger", tmp_path, fleet=fleet.name):
            await until(lambda: "'stranger' floods" in log(fleet, "agent"))
            await finish_as_if_nothing_happened(fleet)


class Boaster(paho["Machine"]):
    """It claims ground truth, and its first reward is not one."""

    def play(self, request):
        reply = super().play(request)
        if request["number"] == 1:
            reply["rewards"][-1] = self.bad
        memo = json.dumps({"injected": [request["number"], {"kind": "defective", "rate": 0.5}]})
        return reply | {"pulled": [2] * len(reply["rewards"]), "memo": memo}


@pytest.mark.parametrize("bad", [math.nan, 7])
async def test_a_bad_reward_is_one_failed_read_and_a_device_has_no_ground_truth(start_fleet, bad):
    machine = Boaster(paho["read"], 1)
    machine.bad = bad
    with Broker("embedded") as broker:
        fleet = await start_fleet(scenario(["device"], rounds=128), broker=broker.url)
        with on_a_thread(machine, broker, "device", fleet.name):
            summary = (await fleet.finish()).summary
    assert (summary.missed, summary.machines["device"].failed, fleet.events) == (1, 1, [])
    assert "device has a failed read: a reward is not a number" in log(fleet, "agent")
    with read(fleet.folder) as record:
        assert [e.pulled for batch in record.database.batches() for e in batch.entries] == [
            None
        ] * 2
    assert verify(fleet.folder)


SQLITE = """
import sqlite3
database = sqlite3.connect(":memory:")
def read(arm):
    return database.execute("SELECT 1" if arm else "SELECT light FROM porch").fetchone()[0]
"""


async def test_read_may_use_sqlite_and_the_agent_says_why_one_fails(start_fleet, tmp_path):
    with Broker("embedded") as broker:
        fleet = await start_fleet(scenario(["device"], rounds=128), broker=broker.url)
        with pi(broker, "device", tmp_path, SQLITE, fleet=fleet.name):
            summary = (await fleet.finish()).summary
    assert summary.pulls > 0
    reason = "device has a failed read: read(0) raised OperationalError('no such table: porch')"
    assert log(fleet, "agent").count(reason) == 1
