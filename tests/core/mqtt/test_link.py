import asyncio
import logging
from contextlib import AsyncExitStack

import pytest

from banditfleet_broker.access import MAX_PACKET_BYTES
from banditfleet_core.errors import RunError
from banditfleet_core.mqtt.connection import SAMPLE_EVERY
from banditfleet_core.mqtt.endpoint import endpoint
from banditfleet_core.mqtt.link import Link, connected
from banditfleet_core.protocol.topics import AGENT_USER, agent_topic
from tests.support.brokers import Broker, free_port
from tests.support.clients import client

TOPIC = agent_topic("lab")
log = logging.getLogger("test")


async def echo(link, payload):
    """Post until it comes back, as every user of a link does."""
    async with asyncio.timeout(60):
        while True:
            link.post(TOPIC, payload)
            if (TOPIC, payload) in await link.receive(0.05):
                return


async def test_it_subscribes_again_after_the_broker_restarts(broker_kind):
    with Broker(broker_kind) as broker:
        async with Link(broker.endpoint(AGENT_USER), [TOPIC], log=log) as link:
            await echo(link, b"before")
            broker.kill()
            await asyncio.to_thread(broker.start)
            await echo(link, b"after")
            assert link.connections == 2


async def test_a_cut_link_is_down_until_it_is_healed():
    with Broker("embedded") as broker:
        async with Link(broker.endpoint(AGENT_USER), [TOPIC], log=log) as link:
            await echo(link, b"before")
            link.cut()
            assert not link.up
            link.heal()
            await echo(link, b"after")
            assert link.connections == 2


async def test_it_gives_up_on_an_absent_broker_and_says_where_it_looked():
    url = f"mqtt://127.0.0.1:{free_port()}"
    async with Link(endpoint(url, AGENT_USER), [TOPIC], log=log, timeout_s=0.2) as link:
        with pytest.raises(RunError, match=f"{url} cannot be reached .Connection refused"):
            await echo(link, b"anyone?")


async def test_it_gives_up_on_a_broker_that_hangs_up_at_each_message(monkeypatch):
    monkeypatch.setattr("banditfleet_core.mqtt.link._FLAPS", 3)
    with Broker("embedded") as broker:
        async with Link(broker.endpoint(AGENT_USER), [TOPIC], log=log) as link:
            with pytest.raises(RunError, match="keeps closing the connection"):
                await echo(link, b" " * MAX_PACKET_BYTES)
            assert link.connections >= 3


async def test_only_the_newest_of_too_many_unread_messages_are_kept():
    url = f"mqtt://127.0.0.1:{free_port()}"
    async with Link(endpoint(url, AGENT_USER), [TOPIC], log=log, backlog=2) as link:
        for payload in b"1", b"2", b"3":
            link.deliver(TOPIC, payload)
        assert await link.receive(1) == [(TOPIC, b"2"), (TOPIC, b"3")]


async def test_each_wait_has_its_own_length_whatever_came_before():
    url, clock = f"mqtt://127.0.0.1:{free_port()}", asyncio.get_running_loop().time
    async with Link(endpoint(url, AGENT_USER), [TOPIC], log=log) as link, asyncio.timeout(60):
        for cut_short_s, wait_s in (600, 0.01), (0.05, 0.2):
            asyncio.get_running_loop().call_soon(link.wake)
            await link.receive(cut_short_s)
            began = clock()
            assert await link.receive(wait_s) == []
            assert clock() - began > wait_s - 1e-3


async def test_all_messages_arrive_before_the_goodbye_and_a_sample_at_qos_1(
    broker_kind, monkeypatch
):
    monkeypatch.setattr("banditfleet_core.mqtt.link._GOODBYE_S", 60)
    with Broker(broker_kind) as broker:
        async with client(broker, AGENT_USER) as listener:
            await listener.subscribe(TOPIC, 1)
            async with connected(broker.endpoint(AGENT_USER), [TOPIC], 60) as link:
                for number in range(2 * SAMPLE_EVERY + 1):
                    link.post(TOPIC, b"%d" % number)
            async with asyncio.timeout(60):
                heard = [await anext(listener.messages) for _ in range(2 * SAMPLE_EVERY + 1)]
    assert sorted(int(message.payload) for message in heard) == list(range(len(heard)))
    assert sum(message.qos for message in heard) == 2


async def test_a_burst_that_fills_the_socket_arrives_whole_and_in_order():
    sent, heard = [bytes([n]) * (400_000 if n % 3 else n) for n in range(70)], []
    with Broker("embedded") as broker:
        async with connected(broker.endpoint(AGENT_USER), [TOPIC], 60) as link, asyncio.timeout(60):
            for payload in sent:
                link.post(TOPIC, payload)
            while len(heard) < len(sent):
                heard += (payload for _, payload in await link.receive(60))
            # A socket that is still watched for room would keep the loop spinning.
            socket = link._connection._client.socket()
            assert not asyncio.get_running_loop().remove_writer(socket.fileno())
    assert heard == sent


async def test_a_process_logs_in_only_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr("banditfleet_core.mqtt.link._AT_ONCE", 3)
    opening, crowds, real = set(), [], Link._open

    async def counted(link, connection):
        opening.add(link)
        crowds.append(len(opening))
        await real(link, connection)
        opening.remove(link)

    monkeypatch.setattr(Link, "_open", counted)
    with Broker("embedded") as broker:
        links = [Link(broker.endpoint(AGENT_USER), [TOPIC], log=log) for _ in range(10)]
        async with AsyncExitStack() as stack:
            for link in links:
                await stack.enter_async_context(link)
            for link in links:
                await echo(link, b"here")
    assert max(crowds) == 3
