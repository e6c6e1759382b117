"""A banditfleet machine for MicroPython boards, on umqtt.simple. See docs/devices.md.

Every integer stays below 2**30, single precision is enough, and it never asks the time of day.
"""

import json
import os
import select
import socket
import time
from array import array
from math import sqrt

from umqtt.simple import MQTTClient, MQTTException

MAX_ARMS = 100  # so that a request fits a small heap
PING_MS = 10000  # after this much silence it pings, and after as much again it reconnects
TIMEOUT_S = 5
KEEPALIVE_S = 600  # no ping goes out while the sensor is read, so this outlasts any request

_LAST_SESSION = 0x3FFFFFFF


def serve(
    read, *, id, host, port=1883, password=None, fleet="default", reward_range=(0, 1), max_batch=32
):
    """Be the machine `id`, run after run. `read(arm)` gives a reading within `reward_range`."""
    if not reward_range[0] < reward_range[1]:
        raise ValueError("reward_range must be (lo, hi) with lo < hi")
    session = int.from_bytes(os.urandom(3), "big") << 6 | os.urandom(1)[0] >> 2
    machine = Machine(read, reward_range, max_batch, session)
    user = "machine." + _quote(id) if password else None
    topic = "banditfleet/" + _quote(fleet) + "/" + _quote(id)
    backoff_ms = 100
    while True:
        client = _Client("mp" + os.urandom(8).hex(), host, port, user, password, KEEPALIVE_S)
        try:
            client.open(topic)
            print("Connected to", host)
            backoff_ms = 100
            client.attend(machine)
        except MQTTException as error:
            print("The broker refused", user, "with code", error, "- check the id and password")
        except Exception as error:  # umqtt meets a closed socket with an IndexError, among others
            print("No connection to", host, "-", repr(error))
        finally:
            if client.sock:
                client.sock.close()
        time.sleep_ms(backoff_ms)
        backoff_ms = min(2 * backoff_ms, 2000)


class Machine:
    """The protocol and CT-UCB: a payload in, and a payload or None out."""

    def __init__(self, read, reward_range, max_batch, session):
        self.read = read
        self.reward_range = reward_range
        self.max_batch = max_batch
        self.session = session
        self.run = self.reply = None
        self.number = self.arms = self.exploration = 0

    def receive(self, payload):
        try:
            message = json.loads(payload)
            kind = message["type"] if message["v"] == 1 else None
            if kind == "hello":
                return self._join(message)
            if kind == "request":
                return self._answer(message)
            if kind == "end" and message["run"] == self.run:
                return self.presence(online=False)
        except Exception as error:
            print("Ignored a message:", repr(error))
        return None

    def presence(self, **fields):
        return self._encode("presence", max_batch=self.max_batch, **fields)

    def _encode(self, kind, **fields):
        fields.update(v=1, type=kind, run=self.run, session=self.session)
        return json.dumps(fields)

    def _join(self, hello):
        if hello["policy"]["name"] != "ct-ucb":
            return self.presence(error='it runs only ct-ucb. Set policy.name to "ct-ucb".')
        if hello["arms"] > MAX_ARMS:
            return self.presence(error=f"it has memory for {MAX_ARMS} arms at most (MAX_ARMS).")
        if hello["run"] != self.run:
            self.exploration = float(hello["policy"]["exploration"])
            self.run, self.arms, self.number, self.reply = hello["run"], hello["arms"], 0, None
            self.session = self.session + 1 if self.session < _LAST_SESSION else 0
            print("Joined run", self.run)
        return self.presence()

    def _answer(self, request):
        if request["run"] != self.run or request["session"] != self.session:
            return self.presence()
        number = request["number"]
        if number > self.number:
            commands, rewards = self._play(request)
            self.reply = self._encode("reply", number=number, commands=commands, rewards=rewards)
            self.number = number
        return self.reply if number == self.number else None

    def _play(self, request):
        # Each request brings the agent's exact sums, so rounding never builds up.
        counts, sums = request["counts"], array("f", request["sums"])
        pulls = len(request["rounds"])
        if len(counts) != self.arms or len(sums) != self.arms or pulls > self.max_batch:
            raise ValueError("a request of the wrong size")
        commands, rewards = [], []
        for _ in range(pulls):
            arm = self._choose(counts, sums)
            reward = self._pull(arm)
            if reward is not None:
                counts[arm] += 1
                sums[arm] += reward
            commands.append(arm)
            rewards.append(reward)
        return commands, rewards

    def _choose(self, counts, sums):
        """CT-UCB: an untried arm, or else the highest S/T + sqrt(exploration / T)."""
        best, highest = 0, -1
        for arm, count in enumerate(counts):
            if count == 0:
                return arm
            index = sums[arm] / count + sqrt(self.exploration / count)
            if index > highest:
                best, highest = arm, index
        return best

    def _pull(self, arm):
        lo, hi = self.reward_range
        try:
            reading = self.read(arm)
            if lo <= reading <= hi:  # NaN is not
                return (reading - lo) / (hi - lo)
            print("Missed a pull of arm", arm, "-", reading, "is outside", self.reward_range)
        except Exception as error:
            print("Missed a pull of arm", arm, "-", repr(error))
        return None


class _Client(MQTTClient):
    """At QoS 0, since the agent repeats whatever is lost. That needs no queue and no packet ids."""

    def open(self, topic):
        self.payload = None
        self.reports = topic + "/report"
        self.set_callback(self._keep)
        self.connect()
        try:  # noqa: SIM105 (a board has no contextlib)
            self.sock.setsockopt(6, getattr(socket, "TCP_NODELAY", 1), 1)
        except OSError:
            pass  # it only makes replies faster
        self.subscribe(topic + "/request")

    def attend(self, machine):
        """Answer until the connection fails."""
        self.publish(self.reports, machine.presence())
        poller = select.poll()
        poller.register(self.sock, select.POLLIN)
        while True:
            if not poller.poll(PING_MS):
                self.ping()
                if not poller.poll(PING_MS):
                    raise OSError("no answer to a ping")
            self.wait_msg()
            payload, self.payload = self.payload, None
            answer = payload and machine.receive(payload)
            if answer:
                self.publish(self.reports, answer)

    def _keep(self, topic, payload):
        self.payload = payload

    # umqtt clears the socket's timeout again and again, and would then wait for ever on a link
    # that died in mid-packet. Whatever it sends or receives passes through one of these two.

    def _send_str(self, text):
        self.sock.settimeout(TIMEOUT_S)
        super()._send_str(text)

    def _recv_len(self):
        self.sock.settimeout(TIMEOUT_S)
        return super()._recv_len()


def _quote(name):
    return "".join(
        chr(byte) if byte < 128 and _is_plain(chr(byte)) else f"%{byte:02X}"
        for byte in name.encode()
    )


def _is_plain(character):
    return character.isalpha() or character.isdigit() or character in "-._~"
