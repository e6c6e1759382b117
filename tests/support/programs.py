"""Device programs for `command`: the sound ones, and the paho example with one bug planted."""

import sys
from pathlib import Path

from tests.support.devices import ARMS, EXAMPLES, SENSOR, micropython

# Each bug is a line of the example, and what takes its place.
BUGS = {
    "never-subscribes-again": (
        'client.subscribe(f"{topic}/request", qos=1)',
        'userdata or client.subscribe(f"{topic}/request", qos=1); client.user_data_set(True)',
    ),
    "exits-when-dropped": (
        "client.reconnect_delay_set(1, 2)",
        "client.on_disconnect = lambda *_: os._exit(1)",
    ),
    "gives-up-when-refused": (
        "client.loop_forever(",
        "client.on_connect_fail = lambda *_: os._exit(1); client.loop_forever(",
    ),
    "fixed-session": ("random.randrange(SESSIONS)", "7"),
    "pulls-again": (
        'request["number"] > self.last_reply["number"]',
        'request["number"] >= self.last_reply["number"]',
    ),
}


def paho_program(folder, bug=None):
    """The command of the example, or of a copy in `folder` that has one of `BUGS`."""
    script = EXAMPLES / "paho_machine.py"
    if bug:
        source, (sound, flawed) = script.read_text(encoding="utf-8"), BUGS[bug]
        assert source.count(sound) == 1
        script = folder / f"{bug}.py"
        script.write_text(source.replace(sound, flawed), encoding="utf-8")
    return [sys.executable, str(script)]


def firmware_program(bug=None):
    """The command of `firmware.py`, which speaks MQTT itself, with one of its bugs."""
    return [
        sys.executable,
        "-S",
        str(Path(__file__).with_name("firmware.py")),
        *filter(None, [bug]),
    ]


def serve_program():
    return [sys.executable, "-c", f"{SENSOR}\nimport banditfleet\nbanditfleet.serve(read)"]


def micropython_program():
    program = f"import banditfleet_device\n{SENSOR}\nbanditfleet_device.serve(read)"
    command, environment = micropython(program)
    return ["env", *(f"{name}={value}" for name, value in environment.items()), *command]


def with_program(command, link=None, **changes):
    """A short scenario in which the program `porch` and two emulated machines play each round."""
    porch = {"id": "porch", "command": command} | ({"link": link} if link else {})
    machines = [{"id": "good", "count": 2}, porch]
    return {"rounds": 640, "h": 3, "seed": 3, "arms": ARMS, "machines": machines} | changes
