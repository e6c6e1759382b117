"""A device that floods its broker, and a proxy that limits a broker's rate. Both on loopback."""

import asyncio
import sys
import time
from contextlib import asynccontextmanager, closing, suppress

from banditfleet_core.mqtt.credentials import shared_secret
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


async def _next_packet(reader):
    header, length = await reader.readexactly(1), 0
    for shift in range(0, 28, 7):
        header += await reader.readexactly(1)
        length |= (header[-1] & 127) << shift
        if header[-1] < 128:
            break
    return header + await reader.readexactly(length)


@asynccontextmanager
async def rate_limited(broker, per_s, burst):
    """The URL of a proxy that discards a connection's publishes above a rate, unacknowledged."""

    async def carry(reader, writer, limited):
        tokens, filled_at = burst, time.monotonic()
        with suppress(asyncio.IncompleteReadError, OSError), closing(writer):
            while packet := await _next_packet(reader):
                if limited and packet[0] >> 4 == 3:
                    now = time.monotonic()
                    tokens, filled_at = min(tokens + per_s * (now - filled_at), burst), now
                    if tokens < 1:
                        continue
                    tokens -= 1
                writer.write(packet)

    async def relay(reader, writer):
        broker_reader, broker_writer = await asyncio.open_connection("127.0.0.1", broker.port)
        await asyncio.gather(
            carry(reader, broker_writer, True), carry(broker_reader, writer, False)
        )

    with closing(await asyncio.start_server(relay, "127.0.0.1", 0)) as server:
        port = server.sockets[0].getsockname()[1]
        with shared_secret("127.0.0.1", port, broker.secret):
            yield f"mqtt://127.0.0.1:{port}"
