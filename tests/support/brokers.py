"""A real broker of either kind, in a process group of its own."""

import getpass
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path

from banditfleet_broker.mosquitto import find_program
from banditfleet_core.mqtt.credentials import new_secret
from banditfleet_core.mqtt.endpoint import endpoint

_PORTS_OF_A_WORKER = 200
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_FIRST_PORT = 20_000 + _WORKER * _PORTS_OF_A_WORKER
_PORTS = cycle(range(_FIRST_PORT, _FIRST_PORT + _PORTS_OF_A_WORKER))

_PROGRAM = """
import asyncio, json, os, sys, threading
from banditfleet_broker.listeners import BrokerSettings
from banditfleet_broker.serving import serve

settings = BrokerSettings(**json.loads(input()))
# Standard input closes when the tests end, however they end.
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
asyncio.run(serve(settings, lambda port: print(port, flush=True)))
"""


class Broker:
    """`with Broker(kind, machines=("a", "b")) as broker:`. Mosquitto admits only `machines`."""

    def __init__(self, kind="embedded", machines=(), *, port=0):
        self.kind = kind
        self.machines = tuple(machines)
        self.port = port
        self.secret = new_secret()
        self.process = None

    @property
    def url(self):
        return f"mqtt://127.0.0.1:{self.port}"

    def endpoint(self, username):
        return endpoint(self.url, username, self.secret)

    def start(self):
        """Start it, on the same port and with the same secret as before."""
        self.process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        settings = {key: getattr(self, key) for key in ("kind", "machines", "port", "secret")}
        print(json.dumps(settings), file=self.process.stdin, flush=True)
        port = self.process.stdout.readline()
        assert port, "the broker did not start"
        self.port = int(port)

    def signal(self, number):
        """SIGSTOP freezes it, and SIGCONT thaws it."""
        os.killpg(self.process.pid, number)

    def kill(self):
        """`kill -9`. Returns once the port is closed."""
        if self.process.returncode is None:
            self.signal(signal.SIGKILL)
            self.process.communicate()
            while is_open(self.port):  # Mosquitto is not our child, so there is none to wait for
                time.sleep(0.01)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


@contextmanager
def running_mosquitto(*arguments, cwd, prefix=()):
    command = [*prefix, find_program(), *arguments]
    with subprocess.Popen(command, cwd=cwd, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not said.endswith(" running\n"):
                line = process.stderr.readline()
                assert line, said
                said += line
            yield process
        finally:
            process.kill()


def mosquitto(folder, settings, prefix=()):
    """A user's own, with these lines for its configuration."""
    quiet = "log_type error\nlog_type information\nconnection_messages false"
    (folder / "mosquitto.conf").write_text(f"user {getpass.getuser()}\n{quiet}\n{settings}\n")
    return running_mosquitto("-c", "mosquitto.conf", cwd=folder, prefix=prefix)


def by_the_manual(folder):
    """ca.crt, and broker.crt and broker.key for localhost, as in docs/guides/brokers.md."""
    page = (Path(__file__).parents[2] / "docs/guides/brokers.md").read_text(encoding="utf-8")
    recipe = re.search(r"```sh\n(openssl .*?)```", page, re.DOTALL)[1]
    recipe = recipe.replace("broker.example.org", "localhost")
    subprocess.run(["sh", "-ec", recipe], cwd=folder, check=True, capture_output=True)


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_port():
    """It stays free until the test uses it.

    The kernel could give a port of its own choosing to any outgoing connection meanwhile. So these
    lie below its range, and each of pytest's workers has its own.
    """
    for port in islice(_PORTS, _PORTS_OF_A_WORKER):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("every port of this worker is taken")
