"""A machine written from docs/reference/protocol.md alone, on bare paho-mqtt.

    python paho_machine.py --device-file porch.json     # from `banditfleet enroll porch`
    BANDITFLEET_PASSWORD=... python paho_machine.py ID --host HOST --port 8883 --ca-file ca.crt

As a scenario's `command` it needs no arguments, since the environment has them.
Port it to your language, and put your sensor in `read`.
"""

import argparse
import json
import math
import os
import random
import socket
import ssl
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

import paho.mqtt.client as mqtt

SESSIONS = 2**30
PORTS = {"mqtt": 1883, "mqtts": 8883}


def read(arm):
    """A reward in [0, 1], or None if the read failed. Clamp a reading that is out of range.

    This stand-in pays 0.9, 0.5, 0.1, 0, …
    """
    return float(random.random() < 0.9 - 0.4 * arm)


class Machine:
    def __init__(self, read, session):
        self.read = read
        self.session = session
        self.run = self.last_reply = self.excluded = self.refused_by = None

    def receive(self, payload):
        """The message to send back, or None."""
        try:
            message = json.loads(payload)
            if message["v"] == 1:
                handlers = {"hello": self.hello, "request": self.request, "end": self.end}
                handlers["refusal"] = self.refusal
                return handlers[message["type"]](message)
        except (ValueError, LookupError, TypeError) as error:
            print(f"Ignored a message: {error!r}")
        return None

    def presence(self, **fields):
        return {"v": 1, "type": "presence", "run": self.run, "session": self.session, **fields}

    def hello(self, hello):
        if hello["policy"]["name"] != "ct-ucb":
            return self.presence(error="this machine runs only ct-ucb")
        if hello["run"] != self.run:
            self.exploration = hello["policy"]["exploration"]
            self.run, self.last_reply, self.excluded = hello["run"], None, None
            self.session = (self.session + 1) % SESSIONS
        self.note_exclusion(hello.get("excluded"))
        return self.presence()

    def request(self, request):
        if (request["run"], request["session"]) != (self.run, self.session):
            return self.presence()
        if self.last_reply is None or request["number"] > self.last_reply["number"]:
            self.note_exclusion(None)
            self.last_reply = self.play(request)
        return self.last_reply if request["number"] == self.last_reply["number"] else None

    def end(self, end):
        return self.presence(online=False) if end["run"] == self.run else None

    def refusal(self, refusal):
        if refusal["run"] != self.refused_by:
            self.refused_by = refusal["run"]
            print("Not in the fleet. Check this id, or add it to the scenario.")

    def note_exclusion(self, reason):
        if bool(reason) != bool(self.excluded):
            print(f"Excluded from the fleet: {reason!r}" if reason else "Readmitted.")
        self.excluded = reason

    def play(self, request):
        counts, sums = request["counts"], request["sums"]
        commands, rewards = [], []
        for _ in request["rounds"]:
            command = max(range(len(counts)), key=lambda arm: self.index(sums[arm], counts[arm]))
            reward = self.read(command)
            if reward is not None:
                counts[command] += 1
                sums[command] += reward
            commands.append(command)
            rewards.append(reward)
        echo = {key: request[key] for key in ("v", "run", "session", "number")}
        return {**echo, "type": "reply", "commands": commands, "rewards": rewards}

    def index(self, total, count):
        return total / count + math.sqrt(self.exploration / count) if count else math.inf


def client_for(machine, id, fleet, password, client_id=None):
    name = quote(id, safe="")
    topic = f"banditfleet/{quote(fleet, safe='')}/{name}"

    def send(message):
        if message:
            client.publish(f"{topic}/report", json.dumps(message))  # QoS 0 suits every broker

    def on_connect(client, userdata, flags, reason, properties):
        print(f"The broker says: {reason}")
        if reason.is_failure:
            print("Check the password, and that this id is in the fleet.")
        else:
            client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.subscribe(f"{topic}/request", qos=1)
            send(machine.presence())

    def on_message(client, userdata, message):
        if not message.retain:
            send(machine.receive(message.payload))

    def on_log(client, userdata, level, text):
        if text == "Received PINGRESP":  # a whole keepalive of silence: remind any new agent
            send(machine.presence())

    def on_connect_fail(client, userdata):
        print(f"No connection: {sys.exception()}")

    client = mqtt.Client(
        mqtt.CallbackAPIVersion.VERSION2, client_id or f"paho{os.urandom(8).hex()}"
    )
    client.username_pw_set(f"machine.{name}", password)
    client.reconnect_delay_set(1, 2)
    client.on_connect, client.on_message = on_connect, on_message
    client.on_connect_fail, client.on_log = on_connect_fail, on_log
    return client


def parse_options():
    parser = argparse.ArgumentParser(description="A banditfleet machine on bare paho-mqtt.")
    broker = urlsplit(variable("BROKER") or "mqtt://127.0.0.1")
    parser.add_argument("id", nargs="?", default=variable("ID"))
    parser.add_argument("--device-file", type=Path, default=variable("DEVICE_FILE"))
    parser.add_argument("--host", default=broker.hostname)
    parser.add_argument("--port", type=int, default=broker.port or PORTS.get(broker.scheme))
    parser.add_argument("--fleet", default=variable("FLEET") or "default")
    parser.add_argument("--ca-file", default=variable("CA_FILE"), help="use TLS, and trust this")
    parser.add_argument("--no-tls", action="store_true", default=variable("NO_TLS") == "1")
    parser.add_argument("--client-id")
    # Paho sends no pings while `read` runs, so the keepalive should outlast a whole request.
    parser.add_argument("--keepalive-s", type=int, default=variable("KEEPALIVE_S") or 60)
    parser.set_defaults(password=variable("PASSWORD"), ca=None)
    if path := parser.parse_args().device_file:
        try:
            parser.set_defaults(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            parser.error(f"{path} is not a device file: {error}")
    options = parser.parse_args()
    if not options.id:
        parser.error("give an id, or --device-file")
    if broker.scheme not in PORTS:
        parser.error("BANDITFLEET_BROKER must be mqtt://HOST:PORT or mqtts://HOST:PORT")
    options.tls = bool(options.ca or options.ca_file or broker.scheme == "mqtts")
    is_local = options.host in ("localhost", "127.0.0.1", "::1")
    if options.password and not (options.tls or is_local or options.no_tls):
        parser.error("the password would travel in the clear; give --ca-file, or --no-tls")
    return options


def variable(name):
    return os.environ.get(f"BANDITFLEET_{name}") or None


def main():
    options = parse_options()
    machine = Machine(read, random.randrange(SESSIONS))
    client = client_for(machine, options.id, options.fleet, options.password, options.client_id)
    if options.tls:
        trust = ssl.create_default_context(cafile=options.ca_file, cadata=options.ca)
        client.tls_set_context(trust)
    client.connect_async(options.host, options.port, options.keepalive_s)
    with suppress(KeyboardInterrupt):
        client.loop_forever(retry_first_connection=True)


if __name__ == "__main__":
    main()
