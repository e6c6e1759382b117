"""A real broker of either kind, in a process group of its own."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

from banditfleet.endpoints import endpoint
from banditfleet_broker.credentials import new_secret

_PROGRAM = """
import asyncio, json, os, sys, threading
from banditfleet_broker.serving import BrokerSettings, serve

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


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
