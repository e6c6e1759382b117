"""A scenario with telemetry, and a backend for it that owes nothing to banditfleet."""

import json
import sys

BACKEND = """
import os, sys
from paho.mqtt.client import CallbackAPIVersion, Client

bug, seen = sys.argv[3], set()

def on_connect(client, *_):
    if "HELLO" in os.environ:
        client.publish(os.environ["HELLO"])
    if bug == "never-subscribes-again" and seen:
        client.subscribe("alarms/#")
    elif os.environ["TOPIC"]:
        client.subscribe(os.environ["TOPIC"], qos=1)
    seen.add(True)

def on_message(client, _, message):
    print("got", message.topic, message.payload.decode(), flush=True)
    if bug == "crashes" and b'"round": 20,' in message.payload:
        raise ZeroDivisionError

options = {"speaks-mqtt-5": {"protocol": 5}, "keeps-its-session": {"clean_session": False}}
client = Client(CallbackAPIVersion.VERSION2, os.environ["BANDITFLEET_ID"], **options.get(bug, {}))
client.username_pw_set(os.environ["BANDITFLEET_USERNAME"], os.environ["SECRET"])
client.on_connect, client.on_message = on_connect, on_message
client.reconnect_delay_set(0.05, 0.2)
client.connect(sys.argv[1], int(sys.argv[2]))
client.loop_forever()
"""


def backend(bug="none", topic="{topic}", python=sys.executable, **keys):
    command = [python, "-c", BACKEND, "{host}", "{port}", bug]
    env = {"TOPIC": topic, "SECRET": "{password}"}
    return {"id": "backend", "command": command, "env": env} | keys


def greenhouse(**changes):
    payload = '{"id": "{id}", "round": {round}, "t": {value}, "time": "{time}"}'
    return {
        "rounds": 60,
        "seed": 5,
        "arms": [0.6],
        "reward_sd": 0.01,
        "telemetry": {"topic": "greenhouse/{id}/status", "payload": payload, "range": [-10, 40]},
        "machines": [{"id": "bench", "count": 3}],
        "clients": [backend()],
    } | changes


def received(text):
    """The payloads in the backend's output, each with its topic."""
    lines = (line.split(" ", 2) for line in text.splitlines() if line.startswith("got "))
    return [{"topic": topic, **json.loads(payload)} for _, topic, payload in lines]


def received_in(folder):
    return received((folder / "logs/client.backend.log").read_text(encoding="utf-8"))


def rounds_of(messages, id):
    return [each["round"] for each in messages if each["id"] == id]
