"""Looking after a fleet as its owner would: `status`, `readmit`, and the devices' own logs."""

import asyncio
import json
import os
import re
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import jinja2
import jsonschema
import psutil
import pytest

from banditfleet import InputError, run, serve_async, verify
from banditfleet.runtime import operating
from banditfleet.runtime.operating import read_status
from banditfleet_agent.dispatcher import log
from banditfleet_broker.mosquitto import write_files
from banditfleet_core.mqtt.credentials import password
from banditfleet_core.mqtt.endpoint import endpoint
from banditfleet_core.mqtt.link import Link
from banditfleet_core.protocol.status import Status
from banditfleet_machines import service
from tests.support import devices
from tests.support.brokers import Broker, free_port, mosquitto
from tests.support.clients import client, next_payload
from tests.support.commands import banditfleet, small, started, write
from tests.support.devices import status_when
from tests.support.fleets import meddler, overhear, until
from tests.support.protocol_schemas import FOLDER, published

PAGE = (FOLDER.parent / "guides/dashboards.md").read_text(encoding="utf-8")
# It reads 0 until there is a file called `repaired`.
BROKEN = f"""{devices.SENSOR}
sound = read
def read(arm):
    try:
        open("repaired").close()
    except OSError:
        return 0.0
    return sound(arm)
"""


def on_paho(broker, id, folder, sensor):
    script = (devices.EXAMPLES / "paho_machine.py").read_text(encoding="utf-8")
    (folder / "porch.py").write_text(script.replace("\ndef main():", f"{sensor}\ndef main():"))
    command = [sys.executable, "-u", "porch.py", id, f"--port={broker.port}", "--keepalive-s=2"]
    secret = password(broker.secret, f"machine.{id}")
    return devices.Device(command, folder / "paho.log", BANDITFLEET_PASSWORD=secret)


KINDS = [on_paho, pytest.param(devices.board, marks=pytest.mark.device)]


@contextmanager
def agent(broker, folder, scenario):
    path = write(folder, scenario)
    with started("run", path, "--broker", broker.url, "--out=run", cwd=folder) as process:
        yield process


def porch(status):
    return next((row for row in status.machines if row.id == "porch"), None)


def porch_is(word):
    return lambda status: status.agent == "running" and porch(status).status == word


def greenhouse(**keys):
    return devices.scenario(["porch"], emulated=3, rounds=150_000, h=3, **keys)


PACED = greenhouse(round_s=0.002, batch=32, exclusion={"check_every": 32})


@pytest.mark.mosquitto
def test_a_device_breaks_is_repaired_and_readmitted(tmp_path):
    ids = "porch", "good-1", "good-2", "good-3"
    with Broker("mosquitto", ids) as broker, devices.pi(broker, "porch", tmp_path, BROKEN) as pi:

        def command(*arguments, **variables):
            env = os.environ | variables
            return banditfleet(*arguments, "--broker", broker.url, cwd=tmp_path, env=env)

        with agent(broker, tmp_path, PACED) as process:
            excluded = porch(status_when(broker, porch_is("excluded")))
            pi.wait_for(f"Excluded from the fleet: {excluded.reason}")
            shown = command("status")
            assert shown.returncode == 0
            assert re.search(rf"porch +excluded .* before +{excluded.reason[:20]}", shown.stdout)
            for each in reversed(psutil.Process(process.pid).children(recursive=True)):
                each.kill()
        status_when(broker, lambda status: status.agent == "gone")
        gone = command("status", "--json")
        jsonschema.validate(json.loads(gone.stdout), published("status"))
        assert gone.returncode == 1

        with agent(broker, tmp_path, PACED) as process:
            again = porch(status_when(broker, porch_is("excluded")))
            assert again.reason == excluded.reason
            assert abs(again.since - excluded.since) <= timedelta(seconds=1)
            (tmp_path / "repaired").touch()
            typo = command("readmit", "proch")
            assert (typo.returncode, 'did you mean "porch"?' in typo.stderr) == (2, True)
            assert command("readmit", "porch").returncode == 0
            pi.wait_for("Readmitted")
            status_when(broker, lambda s: porch_is("active")(s) and not porch(s).probation)
            process.terminate()
            process.communicate()
        stopped = status_when(broker, lambda status: status.agent == "stopped")
        assert (stopped.best_arm, stopped.counts["active"]) == ("0", 4)
        assert stopped.recent_reward == pytest.approx(0.9, abs=0.15)
        assert [pi.output.count(line) for line in ("Excluded from", "Readmitted")] == [1, 1]
    assert verify(tmp_path / "run")


@pytest.mark.parametrize("kind", KINDS)
async def test_the_other_devices_log_their_exclusion_too(kind, start_fleet, tmp_path):
    with Broker() as broker, kind(broker, "porch", tmp_path, BROKEN) as device:
        fleet = await start_fleet(greenhouse(), broker=broker.url)
        await fleet.wait_for_exclusion("porch")
        device.wait_for("Excluded from the fleet")
        device.power_off()
        device.power_on()
        device.wait_for("Excluded from the fleet", times=2)
        await fleet.readmit("porch")
        await fleet.advance(to=fleet.round + 8)
        device.wait_for("Readmitted")
        assert re.findall("Excluded|Readmitted", device.output) == ["Excluded"] * 2 + ["Readmitted"]


async def test_a_sleeper_is_shown_asleep(start_fleet, tmp_path):
    with Broker() as broker:
        fleet = await start_fleet(greenhouse(round_s=0.01), broker=broker.url)
        with devices.pi(broker, "porch", tmp_path, sleep_s=600):
            await fleet.advance(to=20)
            status = await asyncio.to_thread(status_when, broker, porch_is("sleeping"))
            assert status.counts["sleeping"] == 1


@pytest.mark.parametrize("kind", KINDS)
async def test_a_stranger_that_came_before_the_agent_is_told(kind, start_fleet, tmp_path):
    options = {"keepalive_s": 2} if kind is devices.board else {}
    with Broker() as broker, kind(broker, "shed", tmp_path, devices.SENSOR, **options) as device:
        await until(lambda: re.search("Connected|Success", device.output))
        await start_fleet(small(fleet="default"), broker=broker.url)
        await until(lambda: "Not in the fleet" in device.output)


async def test_serve_is_told_once_that_it_is_a_stranger(start_fleet, monkeypatch, caplog):
    monkeypatch.setattr(service, "REMIND_S", 0.05)
    caplog.set_level("INFO")
    with Broker() as broker:
        async with client(broker, "agent") as listener:
            await listener.subscribe("banditfleet/default/shed/report")
            serving = asyncio.create_task(serve_async(lambda arm: 0, id="shed", broker=broker.url))
            await next_payload(listener)
        await start_fleet(small(fleet="default"), broker=broker.url)
        async with client(broker, "machine.shed") as listener:
            await listener.subscribe("banditfleet/default/shed/request")
            for _ in range(4):
                assert b"refusal" in await next_payload(listener)
        serving.cancel()
        await asyncio.wait([serving])
    assert caplog.text.count('Not in the fleet "default"') == 1


async def test_neither_a_device_nor_the_viewer_can_readmit(start_fleet, broker_kind):
    fleet = await start_fleet(small(), broker=broker_kind)
    await fleet.wait_for_exclusion("evil")
    status = await read_status(fleet.endpoint("viewer"), None)
    request = {"v": 1, "type": "readmission", "token": "t", "run": status.run, "machine": "evil"}
    for user in "machine.evil", "viewer":
        async with meddler(fleet, user) as outsider:
            await outsider.publish("banditfleet/default/readmit", json.dumps(request), qos=1)
    with pytest.raises(InputError):  # this answer comes after any to those
        await fleet.readmit("good-1")
    await fleet.finish()
    assert "readmitted" not in [event.kind for event in fleet.events]


async def test_a_late_will_is_put_right_and_a_stale_status_is_not_believed(
    start_fleet, monkeypatch
):
    monkeypatch.setattr(operating, "STATUS_EVERY_S", 0.05)
    old = Status(fleet="old", run="r", agent="running", time=datetime.now(UTC) - timedelta(hours=1))
    fleet, topic = await start_fleet(small()), "banditfleet/default/status"
    async with meddler(fleet, "agent", topic) as earlier:
        await overhear(earlier, b'"running"')
        await earlier.publish(topic, b'{"agent":"gone"}', qos=1, retain=True)
        await overhear(earlier, b'"gone"')
        await overhear(earlier, b'"running"')
        await earlier.publish("banditfleet/old/status", old.encode(), qos=1, retain=True)
    assert (await read_status(fleet.endpoint("viewer"), "old")).agent == "gone"
    with pytest.raises(InputError, match="several fleets: default, old"):
        await read_status(fleet.endpoint("viewer"), None)


def test_the_embedded_broker_retains_the_will_too():
    gone = Status(fleet="default", run="r", agent="gone")
    with Broker() as broker:
        will = "banditfleet/default/status", gone.encode()

        async def crash():
            async with Link(broker.endpoint("agent"), [], log=log, will=lambda: will) as link:
                await until(lambda: link.up)
                link.cut()

        asyncio.run(crash())
        assert [status_when(broker, bool), status_when(broker, bool)] == [gone, gone]


def test_a_fleet_with_a_drawn_name_leaves_no_status_behind(tmp_path):
    with Broker() as broker:
        run(small(rounds=200), broker=broker.url, out=tmp_path / "drawn")
        run(small(rounds=200, fleet="named"), broker=broker.url, out=tmp_path / "named")
        status = asyncio.run(read_status(broker.endpoint("viewer"), None))
    assert (status.fleet, status.agent, status.round) == ("named", "ended", 200)


@pytest.mark.mosquitto
def test_a_run_needs_none_of_these_topics(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text(secret := "s" * 32)
    monkeypatch.setenv("BANDITFLEET_SECRET_FILE", str(tmp_path / "secret"))
    settings = write_files(tmp_path, secret, ("good-1", "good-2", "good-3", "evil")).read_text()
    acl, port = tmp_path / "banditfleet.acl", free_port()
    acl.write_text(re.sub(r".*/(status|readmit|readmitted)\n", "", acl.read_text()))
    with mosquitto(tmp_path, f"listener {port} 127.0.0.1\n{settings}"):
        result = run(small(), broker=f"mqtt://127.0.0.1:{port}", out=tmp_path / "run")
    assert result.summary.excluded == ["evil"]


@pytest.mark.mosquitto
async def test_the_recipe_for_home_assistant(start_fleet, broker_kind, tmp_path):
    machines = [{"id": "porch"}, {"id": "roof"}]
    fleet = await start_fleet(small(fleet="greenhouse", machines=machines), broker=broker_kind)
    viewer, port = fleet.endpoint("viewer"), free_port()
    bridge = re.search(r"```text\n(connection .*?)```", PAGE, re.DOTALL)[1]
    bridge = re.sub("address .*\nbridge_cafile .*", f"address 127.0.0.1:{viewer.port}", bridge)
    bridge = bridge.replace("PASSWORD", viewer.find_login().password)
    with mosquitto(tmp_path, f"listener {port} 127.0.0.1\nallow_anonymous true\n{bridge}"):
        status = await read_status(endpoint(f"mqtt://127.0.0.1:{port}", "anyone"), "greenhouse")
    templates = re.findall(r">-\n(.*?\}\})\n", PAGE, re.DOTALL)
    gone = Status(fleet="greenhouse", run="r", agent="gone")

    def shown(status, after_s):
        """With Home Assistant's two functions of time."""
        names = {
            "value_json": json.loads(status.encode()),
            "now": lambda: sent_at + timedelta(seconds=after_s),
            "as_timestamp": lambda time: datetime.fromisoformat(str(time)).timestamp(),
        }
        return [jinja2.Template(template).render(names).strip() for template in templates]

    sent_at = status.time
    assert shown(status, after_s=10) == ["unjudged", "online"]  # it has made no check yet
    judged = [row.model_copy(update={"unjudged": None}) for row in status.machines]
    status = status.model_copy(update={"machines": judged})
    assert shown(status, after_s=10) == ["active", "online"]
    assert shown(status, after_s=61) == ["active", "offline"]  # the bridge's retained copy
    assert shown(gone, after_s=0) == ["unknown", "offline"]


def test_the_viewers_password(tmp_path):
    with Broker() as broker:
        done = banditfleet("password", "--user=viewer", "--broker", broker.url, cwd=tmp_path)
    assert done.stdout.strip() == password(broker.secret, "viewer")
    assert banditfleet("password", cwd=tmp_path).returncode == 2
