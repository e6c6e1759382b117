"""A device that floods its broker, on loopback."""

import sys

from tests.support.devices import EXAMPLES, Device, _password

_FLOODER = """
import json, os, runpy, time
paho = runpy.run_path({script!r})
machine = paho["Machine"](paho["read"], 1)
client = paho["client_for"](machine, {id!r}, {fleet!r}, os.environ["BANDITFLEET_PASSWORD"])
client.max_queued_messages_set(100)
client.connect("127.0.0.1", {port})
client.loop_start()
print("ready", flush=True)
while not os.path.exists("flood"):
    time.sleep(0.01)
payload = json.dumps(machine.presence(padding=" " * {padding}))
stop_at = time.monotonic() + 120
while time.monotonic() < stop_at:
    for _ in range(20):
        sent = client.publish({topic!r}, payload, qos={qos})
    if sent.rc:
        time.sleep(0.001)
    else:
        sent.wait_for_publish(1)
"""


def flooder(broker, id, folder, *, fleet="default", padding=0, qos=0):
    """The paho machine. Once `folder` holds a file `flood`, it also repeats its presence."""
    program = _FLOODER.format(
        script=str(EXAMPLES / "paho_machine.py"),
        topic=f"banditfleet/{fleet}/{id}/report",
        id=id,
        fleet=fleet,
        port=broker.port,
        padding=padding,
        qos=qos,
    )
    command = [sys.executable, "-c", program]
    return Device(command, folder / "flooder.log", BANDITFLEET_PASSWORD=_password(broker, id))
