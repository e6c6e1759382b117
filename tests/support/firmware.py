"""A device that speaks MQTT on a bare socket, as small firmware does. Its argument plants a bug."""

import json
import math
import os
import random
import select
import socket
import sys
import time
from urllib.parse import quote, urlsplit

BUG = sys.argv[1] if sys.argv[1:] else None
BROKER = urlsplit(os.environ["BANDITFLEET_BROKER"])
KEEPALIVE_S = 0 if BUG == "no-keepalive" else int(os.environ.get("BANDITFLEET_KEEPALIVE_S", "60"))
READ_S = float(os.environ.get("READ_S", "0"))
PLAIN = "!*'()" if BUG == "encodes-too-little" else ""
FLEET, ID = (quote(os.environ[f"BANDITFLEET_{name}"], PLAIN) for name in ("FLEET", "ID"))
TOPIC = f"banditfleet/{FLEET}/{ID}"


def field(text):
    return len(data := text.encode()).to_bytes(2) + data


class Firmware:
    def __init__(self):
        self.session = random.randrange(2**30)
        self.run = self.reply = self.exploration = self.pinged_at = None
        self.connections = self.packet_id = 0
        self.buffer = b""

    def forever(self):
        failing_since, pause_s, tries = time.monotonic(), 0.1, 0
        while True:
            self.is_logged_in = False
            try:
                with socket.create_connection((BROKER.hostname, BROKER.port)) as self.socket:
                    self.attend()
            except OSError as error:
                print("No connection:", type(error).__name__)
            if self.is_logged_in:
                failing_since, pause_s = time.monotonic(), 0.1
            tries += 1
            if (
                (BUG == "gives-up-after-5-s" and time.monotonic() > failing_since + 5)
                or (BUG == "needs-its-broker-at-boot" and not self.connections)
                or (BUG == "ten-tries-in-all" and tries > 10)
            ):
                print("Giving up.")
                time.sleep(600)
            time.sleep(0 if BUG == "no-pause" else pause_s)
            pause_s = 2 * pause_s if BUG == "backs-off-for-ever" else min(2 * pause_s, 1)

    def attend(self):
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.buffer = self.buffer if BUG == "keeps-its-buffer" else b""
        self.pinged_at = self.pinged_at if BUG == "keeps-its-ping" else None
        name = "sensor" if BUG == "fixed-client-id" else os.urandom(8).hex()
        login = (field(os.environ[f"BANDITFLEET_{key}"]) for key in ("USERNAME", "PASSWORD"))
        self.send(0x10, field("MQTT"), b"\x04\xc2", KEEPALIVE_S.to_bytes(2), field(name), *login)
        self.heard_at = began = time.monotonic()
        while True:
            if select.select([self.socket], [], [], 0.1)[0]:
                self.read()
            if self.is_logged_in:
                self.keep_alive()
            elif time.monotonic() > began + 3 and BUG != "no-login-timeout":
                raise TimeoutError

    def keep_alive(self):
        now = time.monotonic()
        if self.pinged_at and now > self.pinged_at + KEEPALIVE_S and BUG != "no-ping-timeout":
            raise TimeoutError
        last = self.heard_at if BUG == "no-ping-while-listening" else self.sent_at
        if KEEPALIVE_S and not self.pinged_at and now > last + KEEPALIVE_S:
            self.pinged_at = now
            self.send(0xC0)

    def read(self):
        if not (data := self.socket.recv(2**20)):
            raise ConnectionResetError
        self.heard_at = time.monotonic()
        self.buffer = data if BUG == "whole-packets-only" else self.buffer + data
        while packet := self.take():
            self.handle(*packet)
            if BUG == "one-packet-a-read":
                self.buffer = b""

    def take(self):
        size = 0
        for place, digit in enumerate(self.buffer[1:5]):
            size |= (digit & 0x7F) << 7 * place
            if digit < 0x80:
                if len(self.buffer) < (end := place + 2 + size):
                    return None
                packet, self.buffer = self.buffer[:end], self.buffer[end:]
                return packet[0], packet[place + 2 :]
        return None

    def handle(self, first, body):
        if first == 0x20:
            if body[1]:
                time.sleep(600 * (BUG == "takes-a-refusal-as-final"))
                raise ConnectionRefusedError
            self.is_logged_in, self.connections = True, self.connections + 1
            if self.connections == 1 or BUG != "subscribes-once":
                self.send(0x82, b"\0\1", field(f"{TOPIC}/request"), b"\1")
        elif first == 0x90:
            self.publish(self.presence())
        elif first == 0xD0:
            self.pinged_at = None
        elif first & 0xF0 == 0x30:
            payload = body[2 + int.from_bytes(body[:2]) :]
            if first & 0x06:
                id, payload = payload[:2], payload[2:]
                self.send(0x40, b"\0\1" if BUG == "wrong-puback" else id)
            if not first & 1 or BUG == "takes-retained":
                for _ in range(self.connections if BUG == "a-handler-a-connection" else 1):
                    self.receive(payload)

    def receive(self, payload):
        try:
            message = json.loads(payload)
            answer = message["v"] == 1 and getattr(self, f"on_{message['type']}")(message)
        except (ValueError, LookupError, TypeError, AttributeError):
            return
        if answer:
            self.publish(answer)

    def presence(self, **fields):
        return {"v": 1, "type": "presence", "run": self.run, "session": self.session, **fields}

    def on_hello(self, hello):
        if hello["policy"]["name"] != "ct-ucb":
            return self.presence(error="it runs only ct-ucb")
        if hello["run"] != self.run:
            self.run, self.exploration = hello["run"], hello["policy"]["exploration"]
            self.session, self.reply = (self.session + 1) % 2**30, None
        return self.presence()

    def on_end(self, end):
        return end["run"] == self.run and self.presence(online=False)

    def on_request(self, request):
        if (request["run"], request["session"]) != (self.run, self.session):
            return self.presence()
        if not self.reply or request["number"] > self.reply["number"]:
            counts, sums, commands, rewards = request["counts"], request["sums"], [], []
            for _ in request["rounds"][: 32 if BUG == "cuts-the-batch" else None]:
                indices = [
                    s / t + math.sqrt(self.exploration / t) if t else math.inf
                    for s, t in zip(sums, counts, strict=True)
                ]
                commands.append(arm := indices.index(max(indices)))
                rewards.append(float(random.random() < 0.9 - 0.4 * arm))
                if READ_S:
                    time.sleep(READ_S)
                counts[arm] += 1
                sums[arm] += rewards[-1]
            self.reply = {key: request[key] for key in ("v", "run", "session", "number")}
            self.reply |= {"type": "reply", "commands": commands, "rewards": rewards}
        return request["number"] == self.reply["number"] and self.reply

    def publish(self, message):
        self.packet_id = (
            self.packet_id + 1 if BUG == "ids-never-wrap" else self.packet_id % 65535 + 1
        )
        topic, payload = field(f"{TOPIC}/report"), json.dumps(message).encode()
        self.send(0x32 | (BUG == "retains"), topic, self.packet_id.to_bytes(2), payload)

    def send(self, first, *parts):
        header, size = [first], sum(map(len, parts))
        while size >= 0x80:
            header.append(size & 0x7F | 0x80)
            size >>= 7
        self.socket.sendall(b"".join([bytes([*header, size]), *parts]))
        self.sent_at = time.monotonic()


if __name__ == "__main__":
    Firmware().forever()
