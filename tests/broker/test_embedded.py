"""The bounds that the embedded broker adds to amqtt."""

import asyncio
import socket
import time
from types import SimpleNamespace

import aiomqtt
import pytest

from banditfleet_broker import embedded
from banditfleet_broker.passwords import Passwords
from banditfleet_core.mqtt.credentials import new_secret
from banditfleet_core.protocol import quota
from banditfleet_core.protocol.topics import agent_topic, fleet_topic, machine_topic
from tests.support.clients import client, log_in, next_payload, packet, text, wait_for_hang_up

REPORT = machine_topic("f", "a", "report")


@pytest.fixture
async def broker():
    """It runs in this process, so that a test can lower its limits and look inside."""
    secret = new_secret()
    inside = embedded.FleetBroker(Passwords(secret))
    await inside.start()
    server = await asyncio.start_server(inside.accept, "127.0.0.1", 0)
    yield SimpleNamespace(secret=secret, port=server.sockets[0].getsockname()[1], inside=inside)
    server.close()
    await inside.hang_up()
    assert not inside.sessions
    assert not inside.subscriptions
    await inside.shutdown()


async def test_a_client_that_never_logs_in_is_dropped(broker, monkeypatch):
    monkeypatch.setattr(embedded, "LOGIN_TIMEOUT_S", 0.05)
    wire = socket.create_connection(("127.0.0.1", broker.port), timeout=60)
    await asyncio.to_thread(wait_for_hang_up, wire)


async def test_a_subscription_does_no_work_for_each_earlier_one(broker, monkeypatch):
    described = []
    monkeypatch.setattr(embedded.Session, "__repr__", lambda _: described.append(1) or "")
    async with client(broker, "agent") as agent:
        for id in "abc":
            await agent.subscribe(machine_topic("f", id, "report"), 1)
    assert not described


async def test_a_client_that_does_not_read_is_dropped(broker, monkeypatch):
    monkeypatch.setattr(embedded, "MAX_BACKLOG_BYTES", 1_000_000)
    requests = machine_topic("f", "a", "request")
    wire = await asyncio.to_thread(log_in, broker, "machine.a", will=(REPORT, "dropped"))
    wire.sendall(packet(0x82, b"\0\1" + text(requests) + b"\1"))
    await asyncio.to_thread(wire.recv, 5)
    with wire:
        async with client(broker, "agent") as agent:
            await agent.subscribe(REPORT, 1)
            for _ in range(60):
                await agent.publish(requests, b"x" * 500_000, 1)
            assert await next_payload(agent) == b"dropped"


@pytest.mark.parametrize("first_byte", [0x30, 0x32], ids=["qos-0", "qos-1"])
async def test_a_flood_is_slowed_to_twice_the_rate_limit(broker, first_byte):
    flood = packet(first_byte, text(REPORT) + b"\0\1")
    burst, per_s = 2 * quota.BURST_MESSAGES, 2 * quota.MESSAGES_PER_S
    async with client(broker, "agent") as agent, client(broker, "machine.b") as other:
        await agent.subscribe(machine_topic("f", None, "report"), 0)
        began = time.monotonic()
        with await asyncio.to_thread(log_in, broker, "machine.a") as wire:
            await asyncio.to_thread(wire.sendall, flood * (burst + 60 * per_s))
            for _ in range(burst + 100):
                await next_payload(agent)
            await other.publish(machine_topic("f", "b", "report"), b"other", 1)
            heard = burst + 100
            while await next_payload(agent) != b"other":
                heard += 1
    assert heard <= burst + per_s * (time.monotonic() - began)


async def test_a_client_id_evicts_the_same_user_and_no_other(broker):
    async with client(broker, "machine.a", identifier="same") as first:
        await first.subscribe(REPORT, 1)
        async with client(broker, "machine.b", identifier="same"):
            await first.publish(REPORT, b"still here", 1)
            assert await next_payload(first) == b"still here"
        async with client(broker, "machine.a", identifier="same"):
            with pytest.raises(aiomqtt.MqttError, match="Disconnected"):
                await next_payload(first)


async def test_subscriptions_and_retained_messages_are_bounded(broker):
    topics = [machine_topic(f"fleet-{number}", "a", "report") for number in range(110)]
    async with client(broker, "machine.a") as machine:
        for topic in topics:
            await machine.publish(topic, b"x", 1, retain=True)
        granted = await machine.subscribe([(topic, 1) for topic in topics])
    assert sum(not code.is_failure for code in granted) == embedded.MAX_SUBSCRIPTIONS
    assert len(broker.inside.retained_messages) == embedded.MAX_RETAINED


@pytest.mark.parametrize(
    "unfinished",
    [
        lambda number: packet(0x34, text(REPORT) + number),
        lambda number: packet(0x82, number + text(REPORT) + b"\1"),
        lambda number: packet(0xA2, number + text(REPORT)),
    ],
    ids=["qos-2", "subscribe", "unsubscribe"],
)
async def test_a_client_that_piles_up_work_is_dropped(broker, unfinished):
    wire = await asyncio.to_thread(log_in, broker, "machine.a")
    wire.sendall(b"".join(unfinished(number.to_bytes(2)) for number in range(1, 300)))
    await asyncio.to_thread(wait_for_hang_up, wire)


@pytest.mark.parametrize("version", [aiomqtt.ProtocolVersion.V31, aiomqtt.ProtocolVersion.V5])
async def test_another_version_of_mqtt_is_told_so(broker, version):
    with pytest.raises(aiomqtt.MqttError, match="Unsupported protocol version"):
        async with client(broker, "agent", protocol=version):
            pass


async def test_subscribing_again_takes_the_new_qos(broker):
    async with client(broker, "machine.a") as machine:
        for qos in 0, 1, 0:
            await machine.subscribe(REPORT, qos)
            await machine.publish(REPORT, str(qos), qos=1)
            message = await anext(machine.messages)
            assert (message.payload, message.qos) == (b"%d" % qos, qos)


async def test_every_will_reaches_every_subscriber_when_many_clients_die_together(broker):
    topic = fleet_topic("f", "status")
    async with client(broker, "viewer") as one, client(broker, "viewer") as other:
        await one.subscribe(topic, 1)
        await other.subscribe(fleet_topic(None, "status"), 1)
        wires = []
        for number in range(20):
            wires.append(await asyncio.to_thread(log_in, broker, "agent", will=(topic, "gone")))
            wires[-1].sendall(packet(0x82, b"\0\1" + text(agent_topic(str(number))) + b"\1"))
            await asyncio.to_thread(wires[-1].recv, 5)
        for wire in wires:
            wire.close()
        for viewer in one, other:
            assert [await next_payload(viewer) for _ in wires] == [b"gone"] * len(wires)
