"""`watch` against a bare subscriber: `python -m benchmarks.watch`. Needs Mosquitto."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from banditfleet.sensors.watching.alerts import Alerts
from banditfleet.sensors.watching.logbook import MAX_READINGS, Logbook
from banditfleet_core.mqtt import packets
from benchmarks.targets import at_most
from tests.support.brokers import free_port, mosquitto
from tests.support.clients import packet, text
from tests.support.commands import COMMAND
from tests.support.watching import verdicts_of

SENSORS, WARM_UP_S, MEASURED_S = 1_000, 10, 60
BARE = """
import asyncio, json, sys, aiomqtt

async def main():
    latest = {}
    async with aiomqtt.Client("127.0.0.1", int(sys.argv[1])) as client:
        await client.subscribe("zigbee2mqtt/+")
        async for message in client.messages:
            latest[message.topic.value] = json.loads(message.payload)["temperature"]

asyncio.run(main())
"""

random = np.random.default_rng(1)


def temperatures(time_s: float) -> list[float]:
    values = 20 + 5 * np.sin(time_s / 600) + random.normal(0, 0.1, SENSORS)
    return values.round(2).tolist()


def fill(path: Path) -> None:
    """A log whose latest part is full, so that each judgement costs what it would after months."""
    now_s = int(time.time())
    with Logbook(path) as logbook:
        for second in range(now_s - MAX_READINGS // SENSORS, now_s):
            readings = [(f"s{n}", value) for n, value in enumerate(temperatures(second))]
            logbook.add_readings(1000 * second + 500, readings)


def publish(wire: socket.socket, seconds: int, *, together: bool) -> None:
    """Each sensor reads once a second: on a clock of its own, or all at the same moment."""
    began = time.monotonic()
    for second in range(seconds):
        for n, value in enumerate(temperatures(time.time())):
            payload = {"battery": 97, "humidity": 54.2, "linkquality": 120, "temperature": value}
            due = began + second + (0 if together else n / SENSORS)
            time.sleep(max(due - time.monotonic(), 0))
            wire.sendall(packets.publish(f"zigbee2mqtt/s{n}", json.dumps(payload).encode()))
    time.sleep(max(began + seconds - time.monotonic(), 0))


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def measure(folder: Path, port: int, *, together: bool) -> None:
    fill(log := folder / f"{together}.csv")
    watch = "watch", f"mqtt://127.0.0.1:{port}", "zigbee2mqtt/+", "--value=temperature"
    commands = [*COMMAND, *watch, f"--out={log}"], [sys.executable, "-c", BARE, str(port)]
    with ExitStack() as stack:
        both = [psutil.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
        for process in both:
            stack.callback(process.wait)
            stack.callback(process.kill)
        wire = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        wire.sendall(packet(0x10, text("MQTT") + b"\x04\x02\x00\x00" + text("sensors")))
        publish(wire, WARM_UP_S, together=together)
        before, rows = [*map(cpu_s, both)], log.read_bytes().count(b",\n")
        publish(wire, MEASURED_S, together=together)
        ours, bare = (cpu_s(each) - start for each, start in zip(both, before, strict=True))
        logged = (log.read_bytes().count(b",\n") - rows) / (SENSORS * MEASURED_S)
        memory_mb = both[0].memory_info().rss / 1e6
    assert logged > 0.999, f"only {logged:.1%} of the readings were logged"
    clocks = "all at once" if together else "each on its own clock"
    shares = f"{ours / MEASURED_S:.1%} of a core against {bare / MEASURED_S:.1%}"
    detail = f"{shares}; {memory_mb:.0f} MB"
    at_most(f"CPU time against aiomqtt, {clocks}", ours / bare, 2, detail)


def measure_memory(folder: Path) -> None:
    """A year of 100 sensors that read each minute, with no broker, and judged once a day."""
    sizes_mb, names = [], [f"s{n}" for n in range(100)]
    with Logbook(folder / "year.csv") as logbook:
        alerts = Alerts(logbook.alerts)
        for minute in range(1, 365 * 1_440 + 1):
            time_ms = 1_800_000_000_000 + 60_000 * minute
            values = 20 + 5 * np.sin(minute / 229) + random.normal(0, 0.1, len(names))
            logbook.add_readings(time_ms, [*zip(names, values.round(2).tolist(), strict=True)])
            if minute % 1_440 == 0:
                logbook.add_alerts(time_ms, (a[:2] for a in alerts.after(verdicts_of(logbook))))
                sizes_mb.append(psutil.Process().memory_info().rss / 1e6)
                os.truncate(logbook.path, 0)  # as logrotate would
                logbook.follow_rotation(time_ms)
    early, late = max(sizes_mb[:30]), max(sizes_mb)
    at_most("memory after a year against a month", late / early, 1.2, f"{late:.0f} MB")


if __name__ == "__main__":
    port = free_port()
    settings = f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true"
    with TemporaryDirectory() as name, mosquitto(Path(name), settings):
        measure(Path(name), port, together=False)
        measure(Path(name), port, together=True)
        measure_memory(Path(name))
