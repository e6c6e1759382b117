"""A banditfleet machine for MicroPython boards, on umqtt.simple. See docs/guides/devices.md.

Every integer stays below 2**30, single precision is enough, and it never asks the time of day.
"""

import json
import os
import select
import socket
import time
from array import array
from binascii import a2b_base64
from math import isfinite, sqrt

from umqtt.simple import MQTTClient, MQTTException

MAX_ARMS = 100  # so that a request fits a small heap
MAX_SLEEP_S = 604800
PING_MS = 10000  # after this much silence it pings, and after as much again it reconnects
TIMEOUT_S = 5
WIFI_MS = 15000  # how long joining the network may take

_LAST_SESSION = 0x3FFFFFFF
_PICO_SLEEP_MS = 4200000  # its alarm counts 2**32 microseconds, a little over 71 minutes
_REFUSALS = {
    1: "it does not accept MQTT 3.1.1",
    2: "set client_id or keepalive_s to what it allows",
    3: "it is unavailable",
    4: "check the id and password, and that the id is in the fleet",
    5: "check the id and password, that the id is in the fleet, and that it admits this client_id",
    128: "its access list denies the topic",
}


def serve(
    read,
    *,
    id=None,
    host=None,
    port=1883,
    password=None,
    ca=None,
    no_tls=False,
    fleet=None,
    wifi=None,
    reward_range=(0, 1),
    max_batch=32,
    client_id=None,
    keepalive_s=None,
    sleep_s=None,
    sleep=None,
):
    """Be the machine `id`, run after run. `read(arm)` is clamped to `reward_range`.

    `ca` is the certificate, as PEM, of the authority to trust. `wifi` is (network, key).
    With `sleep_s` it answers one request at each wake, and then calls `sleep(milliseconds)`, such
    as `machine.deepsleep`.
    On MicroPython's Unix port, what is left out comes from the BANDITFLEET_ variables.
    """
    id, password = id or _variable("ID"), password or _variable("PASSWORD")
    fleet = fleet or _variable("FLEET") or "default"
    no_tls = no_tls or _variable("NO_TLS") == "1"
    if keepalive_s is None:
        keepalive_s = int(_variable("KEEPALIVE_S") or 60)
    if not host and (url := _variable("BROKER")):
        scheme, _, address = url.partition("://")
        if scheme == "mqtts" and not ca and (path := _variable("CA_FILE")):
            with open(path) as file:  # noqa: PTH123 (a board has no pathlib)
                ca = file.read()
        if scheme != ("mqtts" if ca else "mqtt"):
            raise ValueError("BANDITFLEET_BROKER must be mqtt://HOST:PORT, or mqtts:// with a ca")
        host, _, number = address.partition(":")
        port = int(number or (8883 if ca else port))
    if not (id and host):
        raise ValueError("serve needs an id and a host")
    if not reward_range[0] < reward_range[1]:
        raise ValueError("reward_range must be (lo, hi) with lo < hi")
    if password and not (ca or no_tls or host in ("localhost", "127.0.0.1")):
        raise ValueError("the password would cross the network in the clear; give ca, or no_tls")
    if sleep_s is not None and not 0 < sleep_s <= MAX_SLEEP_S:
        raise ValueError("sleep_s must be above 0, and a week at most")
    tls = _trusting(ca) if ca else None

    def read_and_ping(arm):
        client.keep_alive()
        return read(arm)

    session = int.from_bytes(os.urandom(3), "big") << 6 | os.urandom(1)[0] >> 2
    machine = Machine(read_and_ping, reward_range, max_batch, session)
    user = "machine." + _quote(id) if password else None
    topic = "banditfleet/" + _quote(fleet) + "/" + _quote(id)
    backoff_ms = 100
    while True:
        name = client_id or "mp" + os.urandom(8).hex()
        client = _Client(name, host, port, user, password, keepalive_s)
        try:
            if wifi:
                _join_wifi(*wifi)
            client.open(topic, tls)
            print("Connected to", host)
            backoff_ms = 100
            client.attend(machine, sleep_s)
        except MQTTException as error:
            code = error.args[0]
            print("The broker refused", user, "with code", code, "-", _REFUSALS.get(code))
        except Exception as error:  # on a closed socket, umqtt raises IndexError among others
            print("No connection to", host, "-", repr(error))
        finally:
            if client.sock:
                client.sock.close()
        if sleep_s:  # after a failure too, or a broker that is down would drain the battery
            if wifi:
                _leave_wifi()
            _sleep(sleep or time.sleep_ms, int(1000 * sleep_s))
        else:
            time.sleep_ms(backoff_ms)
            backoff_ms = min(2 * backoff_ms, 2000)


def _sleep(sleep, ms):
    """A Pico refuses a long sleep, so it takes that in parts, and only the last may reset it.

    Its `deepsleep` is a `lightsleep` and then a reset, so the parts need no more power.
    """
    try:
        sleep(ms)
    except ValueError:
        while ms > _PICO_SLEEP_MS:
            from machine import lightsleep

            lightsleep(_PICO_SLEEP_MS)
            ms -= _PICO_SLEEP_MS
        sleep(ms)


def _variable(name):
    """An environment variable on the Unix port, or None on a board, which has none."""
    return os.getenv("BANDITFLEET_" + name) if hasattr(os, "getenv") else None


def _trusting(ca):
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode = ssl.CERT_REQUIRED
    der = a2b_base64(ca.split("-----")[2])  # not every board reads PEM
    context.load_verify_locations(cadata=der)
    return context


def _join_wifi(name, key):
    """A Pico W's driver never tries again, such as when it boots before its router."""
    import network

    wifi = network.WLAN(network.STA_IF)
    wifi.active(True)
    if not wifi.isconnected():
        wifi.disconnect()  # an ESP32 refuses to connect while it is still trying
        wifi.connect(name, key)
        began = time.ticks_ms()
        while not wifi.isconnected():
            if _ms_since(began) > WIFI_MS:
                raise OSError("cannot join the Wi-Fi network " + name)
            time.sleep_ms(100)


def _leave_wifi():
    import network

    network.WLAN(network.STA_IF).active(False)


def _ms_since(ticks):
    return time.ticks_diff(time.ticks_ms(), ticks)


class Machine:
    """The protocol and CT-UCB: a payload in, and a payload or None out."""

    def __init__(self, read, reward_range, max_batch, session):
        self.read = read
        self.reward_range = reward_range
        self.max_batch = max_batch
        self.session = session
        self.run = self.reply = self.excluded = self.refused_by = None
        self.number = self.arms = self.exploration = 0
        self.failed = self.clamped = 0  # in this run
        self.wait_s = 10  # for a request after waking, until a hello says otherwise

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
            if kind == "refusal" and message["run"] != self.refused_by:
                self.refused_by = message["run"]
                print("Not in the fleet. Check this id, or add it to the scenario.")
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
        self.wait_s = min(hello.get("wait_s") or self.wait_s, MAX_SLEEP_S // 2)
        if hello["run"] != self.run:
            self.exploration = float(hello["policy"]["exploration"])
            self.run, self.arms, self.number, self.reply = hello["run"], hello["arms"], 0, None
            self.session = self.session + 1 if self.session < _LAST_SESSION else 0
            self.failed = self.clamped = 0
            self.excluded = None
            print("Joined run", self.run)
        self._note_exclusion(hello.get("excluded"))
        return self.presence()

    def _note_exclusion(self, reason):
        if bool(reason) != bool(self.excluded):
            print("Excluded from the fleet: " + repr(reason) if reason else "Readmitted.")
        self.excluded = reason

    def _answer(self, request):
        if request["run"] != self.run or request["session"] != self.session:
            return self.presence()
        number = request["number"]
        if number > self.number:
            self._note_exclusion(None)
            self.reply = self._encode("reply", number=number, **self._play(request))
            self.number = number
        return self.reply if number == self.number else None

    def _play(self, request):
        # Each request brings the agent's exact sums, so rounding never builds up.
        counts, sums = request["counts"], array("f", request["sums"])
        pulls = len(request["rounds"])
        if len(counts) != self.arms or len(sums) != self.arms or pulls > self.max_batch:
            raise ValueError("a request of the wrong size")
        commands, rewards, clamped = [], [], self.clamped
        for _ in range(pulls):
            arm = self._choose(counts, sums)
            reward = self._pull(arm)
            if reward is not None:
                counts[arm] += 1
                sums[arm] += reward
            commands.append(arm)
            rewards.append(reward)
        return {"commands": commands, "rewards": rewards, "clamped": self.clamped - clamped or None}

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
            if not isfinite(reading):
                raise ValueError(reading)
        except Exception as error:
            self.failed += 1
            _warn(self.failed, "Missed a pull of arm", arm, "-", repr(error))
            return None
        if not lo <= reading <= hi:
            self.clamped += 1
            _warn(self.clamped, "Clamped a reading of arm", arm, "-", reading, "is out of range")
        return (min(max(lo, reading), hi) - lo) / (hi - lo)


def _warn(count, *words):
    """Print the first few of a kind, and then only the 100th, the 1,000th, and so on."""
    if count <= 20 or str(count).rstrip("0") == "1":
        print(*words, f"({count} so far)")


class _Client(MQTTClient):
    """At QoS 0, since the agent repeats whatever is lost. That needs no queue and no packet ids."""

    @property
    def sock(self):
        return self._sock

    @sock.setter
    def sock(self, tcp):
        """Versions of umqtt differ in TLS and timeouts, but all assign `sock`, so wrap it here."""
        self._sock = tcp and _Socket(tcp, self.tls, self.server)

    def open(self, topic, tls):
        self.tls, self.payload = tls, None
        self.reports = topic + "/report"
        self.ping_ms = min(PING_MS, self.keepalive * 500) or PING_MS
        self.set_callback(self._keep)
        self.connect()
        self._subscribe(topic + "/request")

    def attend(self, machine, sleep_s):
        """Answer until the connection fails, or until it is time to sleep."""
        woke_at = time.ticks_ms()
        self.publish(self.reports, machine.presence())
        poller = select.poll()
        poller.register(self.sock.stream, select.POLLIN)
        while True:
            left_ms = int(1000 * machine.wait_s) - _ms_since(woke_at) if sleep_s else self.ping_ms
            if left_ms <= 0:
                break
            if not poller.poll(min(left_ms, self.ping_ms)):
                self.publish(self.reports, machine.presence())  # a new agent may not know of it
                self.ping()
                if not poller.poll(min(2 * self.ping_ms, PING_MS)):
                    raise OSError("no answer to a ping")
            self.keep_alive()
            self.wait_msg()
            payload, self.payload = self.payload, None
            answer = payload and machine.receive(payload)
            if answer:
                self.publish(self.reports, answer)
                if sleep_s and answer is machine.reply:
                    break
        # At QoS 1, so that the broker has this and the reply before the radio goes off.
        self.publish(self.reports, machine.presence(sleep_s=sleep_s), qos=1)
        self.disconnect()

    def keep_alive(self):
        """Ping if it is due, as during a long request, so that the connection stays up."""
        if _ms_since(self.sock.written_at) > self.ping_ms:
            try:  # noqa: SIM105 (a board has no contextlib)
                self.ping()
            except OSError:
                pass  # no fault of the sensor's; sending the reply will fail too, and reconnect

    def wait_msg(self):
        self.sock.first_byte = None
        return super().wait_msg()

    def _keep(self, topic, payload):
        """umqtt does not say if a message is retained. That is the last bit of its first byte."""
        self.payload = None if self.sock.first_byte & 1 else payload

    def _subscribe(self, topic):
        """Up to 1.7, umqtt's own writes a wrong length for a topic of 123 bytes or more."""
        size = len(topic) + 5
        length = [size] if size < 128 else [size & 127 | 128, size >> 7]
        self.sock.write(bytes([0x82] + length + [0, 1]))  # noqa: RUF005 (not in MicroPython)
        self._send_str(topic)
        self.sock.write(b"\0")
        while self.wait_msg() != 0x90:
            pass
        if self.sock.read(4)[3] == 128:
            raise MQTTException(128)


class _Socket:
    """With TLS if it is given a context, and with a timeout that stays."""

    def __init__(self, tcp, tls, host):
        self.tcp = self.stream = tcp
        self.tls, self.host = tls, host
        self.first_byte = None  # of the packet that is being read

    def connect(self, address):
        self.tcp.settimeout(TIMEOUT_S)
        self.tcp.connect(address)
        try:  # noqa: SIM105
            self.tcp.setsockopt(6, getattr(socket, "TCP_NODELAY", 1), 1)
        except OSError:
            pass  # it only makes replies faster
        if self.tls:
            self.stream = self.tls.wrap_socket(self.tcp, server_hostname=self.host)

    def read(self, size):
        data = self.stream.read(size)
        if data and self.first_byte is None:
            self.first_byte = data[0]
        return data

    def write(self, *data):
        self.written_at = time.ticks_ms()
        return self.stream.write(*data)

    def settimeout(self, _):
        """umqtt would clear the timeout, and wait for ever on a link that died in mid-packet."""

    setblocking = settimeout

    def close(self):
        self.stream.close()


def _quote(name):
    return "".join(
        chr(byte) if byte < 128 and _is_plain(chr(byte)) else f"%{byte:02X}"
        for byte in name.encode()
    )


def _is_plain(character):
    return character.isalpha() or character.isdigit() or character in "-._~"
