import asyncio
import json
import runpy
import sys

import aiomqtt
import pytest

from tests.support.brokers import free_port, mosquitto
from tests.support.devices import EXAMPLES
from tests.support.fleets import until

SCRIPT = EXAMPLES / "published_sensor.py"
ARMS = {
    "zigbee2mqtt/porch#humidity": json.dumps({"battery": 90, "humidity": 20}),
    "tele/porch/SENSOR#AM2301.Humidity": json.dumps({"AM2301": {"Humidity": 50.0}}),
    "porch/sensor/humidity/state": "80.0",
}


@pytest.mark.mosquitto
async def test_each_fresh_reading_is_one_reward(start_fleet, tmp_path):
    port = free_port()
    options = f"--source=mqtt://127.0.0.1:{port}", "--range", "0", "100", *ARMS
    porch = {"id": "porch", "command": [sys.executable, str(SCRIPT), *options]}
    with mosquitto(tmp_path, f"listener {port} 127.0.0.1\nallow_anonymous true"):
        async with aiomqtt.Client("127.0.0.1", port) as sensor:
            await sensor.publish("zigbee2mqtt/porch", '{"humidity": 99}', qos=1, retain=True)
            fleet = await start_fleet(rounds=4, h=1, arms=3, machines=[porch], deadline_s=60)
            logs = fleet.folder / "logs"
            await until(lambda: any("Listening to" in log.read_text() for log in logs.iterdir()))
            playing = asyncio.create_task(fleet.advance(to=3))
            await sensor.publish("zigbee2mqtt/porch", '{"battery": 89}', qos=1)
            for arm, payload in ARMS.items():
                await sensor.publish(arm.partition("#")[0], payload, qos=1)
            await playing
            playing = asyncio.create_task(fleet.finish())
            await sensor.publish("porch/sensor/humidity/state", "70", qos=1)
            machine = (await playing).summary.machines["porch"]
    assert (machine.pulls, machine.reward) == (4, pytest.approx(0.2 + 0.5 + 0.8 + 0.7))


@pytest.mark.mosquitto
async def test_a_value_that_zigbee2mqtt_repeats_is_one_reward(start_fleet, tmp_path):
    async def report(humidity, linkquality, **options):
        state = {"humidity": humidity, "battery": 90, "linkquality": linkquality}
        await sensor.publish("zigbee2mqtt/porch", json.dumps(state), qos=1, **options)

    port, arms = free_port(), ["zigbee2mqtt/porch#humidity", "zigbee2mqtt/porch#linkquality"]
    options = f"--source=mqtt://127.0.0.1:{port}", "--range", "0", "100", *arms
    porch = {"id": "porch", "command": [sys.executable, str(SCRIPT), *options]}
    with mosquitto(tmp_path, f"listener {port} 127.0.0.1\nallow_anonymous true"):
        async with aiomqtt.Client("127.0.0.1", port) as sensor:
            await report(99, 0, retain=True)
            fleet = await start_fleet(rounds=3, h=1, arms=2, machines=[porch], deadline_s=60)
            logs = fleet.folder / "logs"
            await until(lambda: any("Listening to" in log.read_text() for log in logs.iterdir()))
            await report(99, 0)
            await report(80, 0)
            await fleet.advance(to=2)
            playing = asyncio.create_task(fleet.advance(to=3))
            for _ in range(7):
                await report(80, 0)
            assert not (await asyncio.wait([playing], timeout=0.5))[0]
            await report(70, 0)
            await playing
            machine = (await fleet.finish()).summary.machines["porch"]
    assert (machine.pulls, machine.reward) == (3, pytest.approx(0.8 + 0 + 0.7))


ZIGBEE = {"humidity": 20, "linkquality": 90}


@pytest.mark.parametrize(
    ("name", "messages", "readings"),
    [
        ("zigbee2mqtt/a#humidity", [{"humidity": 20, "battery": n} for n in range(8)], [20]),
        ("zigbee2mqtt/a#humidity", [{"humidity": n} for n in (0, 0, 1, 1, 0)], [0, 1, 0]),
        ("another-base/a#humidity", [ZIGBEE] * 8, [20]),
        ("zigbee2mqtt/a/humidity", [20] * 8, [20]),
        ("zigbee2mqtt/a#humidity", [ZIGBEE, {"battery": 90}, ZIGBEE], [20, 20]),
        ("zigbee2mqtt/a#humidity", [ZIGBEE, {"humidity": None}, ZIGBEE], [20, 20]),
        ("zigbee2mqtt/a#linkquality", [ZIGBEE] * 2, [90, 90]),
        ("tele/a/SENSOR#AM2301.Humidity", [{"AM2301": {"Humidity": 20}}] * 2, [20, 20]),
        ("a/sensor/humidity/state", [20] * 2, [20, 20]),
    ],
)
def test_an_equal_value_is_a_new_reading_unless_it_may_be_cached(name, messages, readings):
    arm, heard = runpy.run_path(SCRIPT)["Arm"](name, 600), []
    for message in messages:
        arm.hear(json.dumps(message))
        if arm.newest.full():
            heard.append(arm.newest.get_nowait()[1])
    assert heard == readings


@pytest.mark.parametrize("max_age_s", [600, -1])
async def test_no_reading_is_used_twice_or_when_it_is_old(max_age_s):
    arm = runpy.run_path(SCRIPT)["Arm"]("topic", max_age_s)
    for payload in b"1", b"2", b"nan":
        arm.hear(payload)
    if max_age_s > 0:
        assert await arm.read() == 2
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(arm.read(), 0.01)
