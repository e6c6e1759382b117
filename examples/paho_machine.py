"""A machine written from docs/protocol.md alone, on bare paho-mqtt.

    BANDITFLEET_PASSWORD=... python paho_machine.py ID --host HOST --port 1883

Port it to your language, and put your sensor in `read`.
"""

import argparse
import json
import math
import os
import random
import socket
from contextlib import suppress
from urllib.parse import quote

import paho.mqtt.client as mqtt

SESSIONS = 2**30


def read(arm):
    """A reward in [0, 1], or None if the reading failed. This stand-in pays 0.9, 0.5, 0.1, 0, …"""
    return float(random.random() < 0.9 - 0.4 * arm)


class Machine:
    def __init__(self, read, session):
        self.read = read
        self.session = session
        self.run = self.last_reply = None

    def receive(self, payload):
        """The message to send back, or None."""
        try:
            message = json.loads(payload)
            if message["v"] == 1:
                handlers = {"hello": self.hello, "request": self.request, "end": self.end}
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
            self.run, self.last_reply = hello["run"], None
            self.session = (self.session + 1) % SESSIONS
        return self.presence()

    def request(self, request):
        if (request["run"], request["session"]) != (self.run, self.session):
            return self.presence()
        if self.last_reply is None or request["number"] > self.last_reply["number"]:
            self.last_reply = self.play(request)
        return self.last_reply if request["number"] == self.last_reply["number"] else None

    def end(self, end):
        return self.presence(online=False) if end["run"] == self.run else None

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


def client_for(machine, id, fleet, password):
    name = quote(id, safe="")
    topic = f"banditfleet/{quote(fleet, safe='')}/{name}"

    def send(message):
        if message:
            client.publish(f"{topic}/report", json.dumps(message), qos=1)

    def on_connect(client, userdata, flags, reason, properties):
        print(f"The broker says: {reason}")
        if not reason.is_failure:
            client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.subscribe(f"{topic}/request", qos=1)
            send(machine.presence())

    def on_message(client, userdata, message):
        if not message.retain:
            send(machine.receive(message.payload))

    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, f"paho{os.urandom(8).hex()}")
    client.username_pw_set(f"machine.{name}", password)
    client.reconnect_delay_set(1, 2)
    client.on_connect, client.on_message = on_connect, on_message
    return client


def main():
    parser = argparse.ArgumentParser(description="A banditfleet machine on bare paho-mqtt.")
    parser.add_argument("id")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=1883)
    parser.add_argument("--fleet", default="default")
    options = parser.parse_args()
    machine = Machine(read, random.randrange(SESSIONS))
    client = client_for(machine, options.id, options.fleet, os.environ.get("BANDITFLEET_PASSWORD"))
    # Paho sends no pings while `read` runs, so the keepalive must outlast a whole request.
    client.connect_async(options.host, options.port, keepalive=120)
    with suppress(KeyboardInterrupt):
        client.loop_forever(retry_first_connection=True)


if __name__ == "__main__":
    main()
