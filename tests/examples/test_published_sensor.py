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


@pytest.mark.parametrize("max_age_s", [600, -1])
async def test_no_reading_is_used_twice_or_when_it_is_old(max_age_s):
    arm = runpy.run_path(SCRIPT)["Arm"]("topic", max_age_s)
    for payload in b"1", b"2", b"nan":
        arm.hear(payload)
    if max_age_s > 0:
        assert await arm.read() == 2
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(arm.read(), 0.01)
