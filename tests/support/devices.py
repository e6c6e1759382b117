"""The three kinds of device as real processes, and the paho one on a thread."""

import asyncio
import os
import runpy
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from banditfleet.runtime.operating import read_status
from banditfleet_core.errors import RunError
from banditfleet_core.mqtt.credentials import password
from banditfleet_core.protocol.topics import machine_user
from tests.support.commands import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
ARMS = [0.9, 0.5, 0.1]  # those of the paho machine's stand-in sensor

SENSOR = f"""
import random
random.seed(1)
def read(arm):
    return float(random.random() < {ARMS}[arm])
"""
MISWIRED = SENSOR.replace("[arm]", "[2]")  # every channel leads to the worst arm

paho = runpy.run_path(EXAMPLES / "paho_machine.py")


class Device:
    """A process that `power_on` starts afresh each time. Its output goes to one file."""

    def __init__(self, command, log, **environment):
        self._command, self._log = command, log
        self._environment = os.environ | environment

    def power_on(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, cwd=self._log.parent
            )

    def power_off(self):
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text(encoding="utf-8")

    def wait_for(self, text, times=1):
        wait_until(lambda: self.output.count(text) >= times or self.process.poll() is not None)
        assert self.output.count(text) >= times, self.output

    def __enter__(self):
        self.power_on()
        return self

    def __exit__(self, *_):
        self.power_off()
        print(self.output[-2_000:])  # pytest shows it on a failure


def pi(broker, id, folder, sensor=SENSOR, **options):
    options = {"id": id, "broker": broker.url} | options
    program = (
        f"{sensor}\nimport banditfleet\nbanditfleet.serve(read, **{options!r})\nprint('after')"
    )
    command = [sys.executable, "-c", program]
    return Device(command, folder / "pi.log", BANDITFLEET_PASSWORD=_password(broker, id))


def bare_paho(broker, id, folder, *options):
    script = str(EXAMPLES / "paho_machine.py")
    program = f"import random, runpy; random.seed(2); runpy.run_path({script!r}, None, '__main__')"
    command = [sys.executable, "-uc", program, id, "--port", str(broker.port), *options]
    return Device(command, folder / "paho.log", BANDITFLEET_PASSWORD=_password(broker, id))


def board(broker, id, folder, sensor=SENSOR, *, file_in=EXAMPLES / "micropython", **options):
    login = {"id": id, "host": "127.0.0.1", "port": broker.port, "password": _password(broker, id)}
    call = f"banditfleet_device.serve(read, **{login | options!r})"
    command, environment = micropython(f"import banditfleet_device\n{sensor}\n{call}", file_in)
    return Device(command, folder / f"{machine_user(id)[:99]}.log", **environment)


KINDS = ("pi", "paho", "board")


def enrolled(kind, file, prefix=()):
    """A device that has its device file and nothing else, not even this account's state."""
    environment = {"XDG_STATE_HOME": str(file.with_suffix(".state"))}
    if kind == "pi":
        call = f"import banditfleet\nbanditfleet.serve(read, device_file={file.name!r})"
        command = [sys.executable, "-c", SENSOR + call]
    elif kind == "paho":
        command = [sys.executable, "-u", EXAMPLES / "paho_machine.py", "--device-file", file.name]
    else:
        call = f"banditfleet_device.serve(read, **json.load(open({file.name!r})))"
        command, environment = micropython(f"import json, banditfleet_device\n{SENSOR}\n{call}")
    return Device([*prefix, *command], file.with_suffix(".log"), **environment)


def micropython(program, file_in=EXAMPLES / "micropython"):
    """The command and the environment that run it with a board's heap."""
    if not shutil.which("micropython") or "MICROPYPATH" not in os.environ:
        pytest.skip("MicroPython or umqtt.simple is not installed; see .ci/micropython-prepare")
    modules = f"{file_in}:{os.environ['MICROPYPATH']}:.frozen"
    return ["micropython", "-X", "heapsize=96k", "-c", program], {"MICROPYPATH": modules}


@contextmanager
def on_a_thread(machine, broker, id, fleet="default"):
    """Connects a machine of the paho example's kind."""
    client = paho["client_for"](machine, id, fleet, _password(broker, id))
    client.connect("127.0.0.1", broker.port)
    client.loop_start()
    try:
        wait_until(client.is_connected)
        yield
    finally:
        client.disconnect()
        client.loop_stop()


def status_when(broker, condition):
    def read():
        try:
            status = asyncio.run(read_status(broker.endpoint("viewer"), "default"))
        except RunError:
            return None
        return condition(status) and status

    return wait_until(read)


def scenario(devices, emulated=0, **changes):
    machines = [{"id": id, "device": True} for id in devices]
    machines += [{"id": "good", "count": emulated}] if emulated else []
    arms = ARMS if emulated else len(ARMS)
    return {"rounds": 640, "h": 1, "seed": 3, "arms": arms, "machines": machines} | changes


def _password(broker, id):
    return password(broker.secret, machine_user(id))
