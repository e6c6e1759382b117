"""Make a device of a sensor that publishes by itself. Each argument is one arm: TOPIC[#KEY.KEY].

    python published_sensor.py --source mqtt://localhost --device-file porch.json --range 0 40 \\
        zigbee2mqtt/porch#temperature                # Zigbee2MQTT
        tele/porch/SENSOR#AM2301.Temperature         # Tasmota
        porch/sensor/temperature/state               # ESPHome

SOURCE_USERNAME and SOURCE_PASSWORD are the login at the broker that the sensor publishes to.
"""

import argparse
import asyncio
import json
import os
import ssl
import sys
import time
from contextlib import suppress
from urllib.parse import urlsplit

import aiomqtt

import banditfleet

PORTS = {"mqtt": 1883, "mqtts": 8883}
RETRY_S = 2


class Arm:
    """Each reading is used once at most, or the agent would take one reading for many."""

    def __init__(self, name, max_age_s):
        self.topic, _, keys = name.partition("#")
        self.keys = keys.split(".") if keys else []
        self.max_age_s = max_age_s
        self.newest = asyncio.Queue(1)
        self.last = None  # the value in the last message

    def hear(self, payload, *, retained=False):
        try:
            value = message = json.loads(payload)
        except ValueError:
            return
        try:
            for key in self.keys:
                value = value[key]
        except (LookupError, TypeError):
            value = None  # about something else, such as the battery
        is_repeat = value == self.last and self.may_be_cached(message)
        self.last = value
        if value is None or is_repeat or retained:  # nobody knows how old a retained reading is
            return
        if self.newest.full():
            self.newest.get_nowait()
        self.newest.put_nowait((time.monotonic(), value))

    def may_be_cached(self, message):
        """Zigbee2MQTT puts each last value in every message. Only `linkquality` is always new."""
        if [*self.topic.split("/"), *self.keys][-1] == "linkquality":
            return False
        has_link_quality = isinstance(message, dict) and "linkquality" in message
        return has_link_quality or self.topic.startswith("zigbee2mqtt/")

    async def read(self):
        """If no reading comes in time, `serve` cancels this and reports a failed read."""
        while True:
            heard_at, value = await self.newest.get()
            if time.monotonic() - heard_at <= self.max_age_s:
                return value


async def listen(source, arms):
    while True:
        try:
            async with aiomqtt.Client(
                source.hostname,
                source.port or PORTS[source.scheme],
                username=os.environ.get("SOURCE_USERNAME"),
                password=os.environ.get("SOURCE_PASSWORD"),
                tls_context=ssl.create_default_context() if source.scheme == "mqtts" else None,
            ) as client:
                await client.subscribe([(arm.topic, 0) for arm in arms])
                print("Listening to the sensor.", file=sys.stderr)
                async for message in client.messages:
                    for arm in arms:
                        if message.topic.matches(arm.topic):
                            arm.hear(message.payload, retained=message.retain)
        except aiomqtt.MqttError as error:
            print(f"No connection to {source.hostname}: {error}", file=sys.stderr)
            await asyncio.sleep(RETRY_S)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("arms", nargs="+", metavar="TOPIC[#KEY.KEY]")
    parser.add_argument("--source", type=urlsplit, required=True, help="the sensor's broker")
    parser.add_argument("--range", type=float, nargs=2, required=True, metavar=("LO", "HI"))
    parser.add_argument("--device-file", help="from `banditfleet enroll`")
    parser.add_argument("--max-age-s", type=float, default=600, help="drop an older reading")
    parser.add_argument("--no-tls", action="store_true", help="send SOURCE_PASSWORD in the clear")
    options = parser.parse_args()
    source = options.source
    if source.scheme not in PORTS or not source.hostname or source.username:
        parser.error("--source must be mqtt://HOST:PORT or mqtts://HOST:PORT")
    is_safe = source.scheme == "mqtts" or source.hostname in ("localhost", "127.0.0.1", "::1")
    if os.environ.get("SOURCE_PASSWORD") and not (is_safe or options.no_tls):
        parser.error("the password would travel in the clear; write mqtts://, or give --no-tls")
    return options


async def main(options):
    arms = [Arm(name, options.max_age_s) for name in options.arms]
    serving = banditfleet.serve_async(
        lambda arm: arms[arm].read(), device_file=options.device_file, reward_range=options.range
    )
    await asyncio.gather(serving, listen(options.source, arms))


if __name__ == "__main__":
    try:
        with suppress(KeyboardInterrupt):
            asyncio.run(main(parse_options()))
    except banditfleet.InputError as error:
        sys.exit(f"Error: {error}")
