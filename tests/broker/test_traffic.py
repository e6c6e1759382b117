"""Both brokers carry a fleet's traffic, and shrug off what is not MQTT."""

import platform
import socket
import struct
from pathlib import Path

import psutil
import pytest

from banditfleet_broker.access import MAX_PACKET_BYTES
from banditfleet_core.protocol import MAX_PAYLOAD_BYTES
from banditfleet_core.protocol.topics import machine_topic
from tests.support.brokers import Broker
from tests.support.clients import (
    client,
    leave,
    log_in,
    next_payload,
    packet,
    text,
    wait_for_hang_up,
)

REPORT = machine_topic("f", "good", "report")


@pytest.fixture
async def agent(broker):
    async with client(broker, "agent") as listener:
        await listener.subscribe(machine_topic("f", None, "report"), 1)
        yield listener


def report(payload, number=1):
    return packet(0x32, text(REPORT) + struct.pack("!H", number) + payload)


async def test_a_burst_arrives_whole_and_in_order(broker, agent):
    payloads = [str(number).encode() for number in range(3_000)]
    with log_in(broker, "machine.good") as wire:
        wire.sendall(b"".join(report(p, number) for number, p in enumerate(payloads, 1)))
        assert [await next_payload(agent) for _ in payloads] == payloads


@pytest.mark.parametrize("qos", [0, 1, 2])
async def test_the_largest_message_arrives_at_any_qos(broker, agent, qos):
    async with client(broker, "machine.good") as machine:
        await machine.publish(REPORT, b"x" * MAX_PAYLOAD_BYTES, qos)
        assert await next_payload(agent) == b"x" * MAX_PAYLOAD_BYTES


@pytest.mark.mosquitto
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")
def test_mosquitto_takes_no_new_memory_for_each_large_message():
    def page_faults(process):
        return int(Path(f"/proc/{process.pid}/stat").read_text().split()[9])

    with Broker("mosquitto", ["good"]) as broker, log_in(broker, "machine.good") as wire:
        (mosquitto,) = psutil.Process(broker.process.pid).children()
        # The gaps that these leave take the small blocks, which would pin the top of the heap.
        for earlier in [log_in(broker, "machine.good") for _ in range(20)]:
            leave(earlier)
        before = page_faults(mosquitto)
        for _ in range(100):
            wire.sendall(report(b"x" * MAX_PAYLOAD_BYTES))
            assert wire.recv(4) == packet(0x40, struct.pack("!H", 1))
        assert page_faults(mosquitto) - before < 10 * MAX_PAYLOAD_BYTES // 4096


async def test_a_last_message_and_a_goodbye_in_one_segment_both_count(broker, agent):
    wire = log_in(broker, "machine.good", will=(REPORT, "will"))
    wire.sendall(report(b"last") + packet(0xE0))
    leave(wire)
    with log_in(broker, "machine.good") as wire:
        wire.sendall(report(b"next"))
        assert [await next_payload(agent), await next_payload(agent)] == [b"last", b"next"]


def test_too_large_a_packet_is_refused_from_its_header(broker):
    wire = log_in(broker, "machine.good")
    wire.sendall(packet(0x32, length=MAX_PACKET_BYTES + 1))
    wait_for_hang_up(wire)


async def test_a_silent_client_is_dropped_and_its_will_is_sent(broker, agent):
    with log_in(broker, "machine.good", keepalive_s=1, will=(REPORT, "gone")):
        assert await next_payload(agent) == b"gone"


@pytest.mark.parametrize("logged_in", [False, True])
async def test_garbage_harms_only_its_sender(broker, agent, logged_in):
    garbage = [
        b"GET / HTTP/1.1\r\n\r\n",
        b"\x10\xff\xff\xff\xff\xff",
        packet(0x10),
        packet(0x10, text("MQTT") + b"\x05\x02\0\0\0\0\0"),
        packet(0x32, text("banditfleet/+/good/report") + b"\0\1"),
        packet(0x36, text(REPORT) + b"\0\1"),
        packet(0x32, b"\xff\xff"),
        packet(0x82, b"\0\1"),
        packet(0xF0),
    ]
    for data in garbage:
        if logged_in:
            wire = log_in(broker, "machine.good")
        else:
            wire = socket.create_connection(("127.0.0.1", broker.port), timeout=60)
        wire.sendall(data)
        leave(wire)
    with log_in(broker, "machine.good") as wire:
        wire.sendall(report(b"fine"))
        assert await next_payload(agent) == b"fine"
