"""A plain MQTT client behind a relay, on a real broker."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

import aiomqtt
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet.runtime.relay import Relay
from banditfleet.runtime.traffic import Traffic
from banditfleet_core.mqtt.impairment import Impairment, Wire
from banditfleet_core.mqtt.packets import PacketError
from tests.support.brokers import Broker
from tests.support.clients import client, next_payload, packet

REQUESTS, REPORTS = "banditfleet/f/m/request", "banditfleet/f/m/report"


async def test_messages_of_any_qos_and_size_feel_the_wire(broker_kind):
    wire = Wire(None)
    with Broker(broker_kind, ["m"]) as broker:
        async with Relay(broker.endpoint("machine.m"), wire) as relay:
            near = SimpleNamespace(port=int(relay.url.rpartition(":")[2]), secret=broker.secret)
            async with client(near, "machine.m") as machine, client(broker, "agent") as agent:
                await machine.subscribe(REQUESTS, qos=1)
                await agent.subscribe(REPORTS, qos=1)
                wire.blocked = "to-agent"
                for qos in 0, 1, 2:  # each is acknowledged, though it is lost
                    await machine.publish(REPORTS, b"lost", qos)
                wire.blocked = None
                for wire.impairment, copies in (None, 1), (Impairment(duplicate=1), 2):
                    for qos, size in (0, 0), (1, 200), (1, 300_000):
                        await machine.publish(REPORTS, b"r" * size, qos)
                        await agent.publish(REQUESTS, b"q" * size, qos)
                        for _ in range(copies):
                            assert await next_payload(agent) == b"r" * size
                            assert await next_payload(machine) == b"q" * size

            reader, writer = await asyncio.open_connection("127.0.0.1", near.port)
            writer.write(packet(0x30, length=2**20 + 1)[:4])
            assert await reader.read() == b""  # it hangs up on a packet past the broker's limit
            writer.close()


async def test_only_the_stand_in_is_replaced_by_the_real_password():
    with Broker("embedded", ["m"]) as broker:
        async with Relay(broker.endpoint("machine.m"), Wire(None), stand_in="open") as relay:
            near = SimpleNamespace(port=int(relay.url.rpartition(":")[2]), secret=broker.secret)
            will = aiomqtt.Will(REPORTS, b"gone")
            async with client(near, "machine.m", password="open", will=will) as machine:
                await machine.subscribe(REQUESTS)
            for username, password in ("machine.m", "reopen"), ("agent", "open"):
                with pytest.raises(aiomqtt.MqttError):
                    await client(near, username, password=password).__aenter__()


async def test_a_dead_connection_passes_nothing_and_never_ends():
    with Broker("embedded", ["m"]) as broker:
        async with Relay(broker.endpoint("machine.m"), Wire(None)) as relay:
            near = SimpleNamespace(port=int(relay.url.rpartition(":")[2]), secret=broker.secret)
            async with client(near, "machine.m") as old, client(broker, "agent") as agent:
                await agent.subscribe(REPORTS, qos=1)
                relay.blackhole()
                relay.heal()
                await old.publish(REPORTS, b"lost")
                async with client(near, "machine.m") as new:
                    await new.publish(REPORTS, b"heard", 1)
                assert await next_payload(agent) == b"heard"
                relay.refuse()
                with pytest.raises(ConnectionRefusedError):
                    await asyncio.open_connection("127.0.0.1", near.port)
                assert relay.connections[0].is_open


@given(st.integers(0, 255), st.binary(max_size=40), st.sampled_from(["to-agent", "to-machine"]))
def test_any_packet_is_followed_or_ends_the_connection(first, body, direction):
    traffic = Traffic(None)
    with suppress(PacketError):
        traffic.follow(direction, first, body)
    assert traffic.packets_sent == (direction == "to-agent")
