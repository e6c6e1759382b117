import asyncio
import logging
import select
import socket
import threading
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from banditfleet_broker.access import MAX_PACKET_BYTES
from banditfleet_core.errors import RunError
from banditfleet_core.mqtt.connection import SAMPLE_EVERY
from banditfleet_core.mqtt.endpoint import endpoint
from banditfleet_core.mqtt.link import Link, connected
from banditfleet_core.protocol.topics import AGENT_USER, agent_topic
from tests.support.brokers import Broker, free_port
from tests.support.clients import client, packet, text

TOPIC = agent_topic("lab")
CONNACK = packet(0x20, b"\0\0")
log = logging.getLogger("test")


async def echo(link, payload):
    """Post until it comes back, as every user of a link does."""
    async with asyncio.timeout(60):
        while True:
            link.post(TOPIC, payload)
            if (TOPIC, payload) in await link.receive(0.05):
                return


@asynccontextmanager
async def fake_broker(logins):
    """It reads each login, and puts the connection's reader and writer into the queue."""

    async def accept(reader, writer):
        stack.callback(writer.close)
        await reader.read(1024)
        logins.put_nowait((reader, writer))

    async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
        with ExitStack() as stack:
            yield endpoint(f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}", AGENT_USER)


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
    monkeypatch.setattr("banditfleet_core.mqtt.link.MAX_FLAPS", 3)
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
    monkeypatch.setattr("banditfleet_core.mqtt.connection.GOODBYE_S", 60)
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


async def test_a_large_burst_has_few_samples():
    with Broker("embedded") as broker:
        async with client(broker, AGENT_USER) as listener, asyncio.timeout(60):
            await listener.subscribe(TOPIC, 1)
            async with connected(broker.endpoint(AGENT_USER), [TOPIC], 60) as link:
                link.post_all([(TOPIC, b"")] * 24 * SAMPLE_EVERY)
                heard = [await anext(listener.messages) for _ in range(24 * SAMPLE_EVERY)]
    assert sum(message.qos for message in heard) == 8


async def test_messages_gather_only_if_none_is_waiting_and_then_all_come(monkeypatch):
    monkeypatch.setattr("banditfleet_core.mqtt.connection.GOODBYE_S", 0)
    logins, message = asyncio.Queue(), packet(0x30, text("t"))
    async with fake_broker(logins) as way_in, Link(way_in, [], log=log) as link:
        async with asyncio.timeout(30):
            _, writer = await logins.get()
            writer.write(CONNACK)
            await link.receive(60)
            began = time.monotonic()
            link.let_gather(0.1)
            writer.write(message * 3)
            assert len(await link.receive(60)) == 3
            assert time.monotonic() - began > 0.099

            writer.write(message)
            assert select.select([link._connection._fd], [], [], 30)[0]
            link.let_gather(600)
            assert len(await link.receive(60)) == 1


async def test_a_burst_that_fills_the_socket_arrives_whole_and_in_order():
    sent, heard = [bytes([n]) * (400_000 if n % 3 else n) for n in range(70)], []
    with Broker("embedded") as broker:
        async with connected(broker.endpoint(AGENT_USER), [TOPIC], 60) as link, asyncio.timeout(60):
            for payload in sent:
                link.post(TOPIC, payload)
            while len(heard) < len(sent):
                heard += (payload for _, payload in await link.receive(60))
            # A socket that is still watched for room would keep the loop spinning.
            began = time.thread_time()
            assert await link.receive(0.2) == []
            assert time.thread_time() - began < 0.02
    assert heard == sent


async def test_a_process_logs_in_only_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr("banditfleet_core.mqtt.link.LOGINS_AT_ONCE", 3)
    waiting = asyncio.Queue()
    async with fake_broker(waiting) as way_in, AsyncExitStack() as stack, asyncio.timeout(60):
        links = [await stack.enter_async_context(Link(way_in, [], log=log)) for _ in range(9)]
        for _ in range(3):
            writers = [(await waiting.get())[1] for _ in range(3)]
            assert await links[-1].receive(0.05) == []
            assert waiting.empty()
            for writer in writers:
                writer.write(CONNACK)
        while not links[-1].up:
            await links[-1].receive(60)
        for link in links:
            link.cut()


async def test_a_link_that_is_closed_while_it_connects_never_logs_in(monkeypatch):
    """Its will would later tell the agent that a device is offline."""
    connecting, closed = threading.Event(), threading.Event()

    def slowly(*arguments, connect=socket.create_connection, **options):
        connecting.set()
        closed.wait(60)
        return connect(*arguments, **options)

    monkeypatch.setattr(socket, "create_connection", slowly)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"mqtt://127.0.0.1:{server.getsockname()[1]}"
        async with Link(endpoint(url, AGENT_USER), [], log=log, will=lambda: (TOPIC, b"gone")):
            await asyncio.to_thread(connecting.wait, 60)
        closed.set()
        server.settimeout(60)
        with server.accept()[0] as accepted:
            accepted.settimeout(60)
            assert accepted.recv(1024) == b""


async def test_a_link_whose_pings_get_no_answer_connects_again():
    logins = asyncio.Queue()
    async with (
        fake_broker(logins) as way_in,
        Link(replace(way_in, keepalive_s=1), [], log=log),
        asyncio.timeout(60),
    ):
        reader, writer = await logins.get()
        writer.write(CONNACK)
        assert await reader.read() == packet(0xC0)  # one ping, and then the end of the stream
        await logins.get()


async def test_dropped_messages_are_counted_and_not_kept_for_ever(monkeypatch):
    monkeypatch.setattr("banditfleet_core.mqtt.connection.MAX_DROPS", 4)
    monkeypatch.setattr("banditfleet_core.mqtt.connection.REORDER_S", 0)
    logins = asyncio.Queue()
    async with (
        fake_broker(logins) as way_in,
        Link(way_in, [], log=log) as link,
        asyncio.timeout(60),
    ):
        reader, writer = await logins.get()
        writer.write(CONNACK)
        await link.receive(60)
        for dropped, watched in (2, True), (4, False):  # after a drop, all go at QoS 1 unasked
            link.post_all([("t", b"")] * 3, watched=watched)
            last_id = (await reader.readexactly(3 * len(packet(0x32, text("t") + b"id"))))[-2:]
            writer.write(packet(0x40, last_id))
            while link.dropped < dropped:
                await link.receive(0.01)
            assert link.dropped == dropped
        assert await reader.read() == b""
        await logins.get()


async def test_a_message_is_dropped_only_once_a_much_later_one_is_acknowledged(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now_s)
    monkeypatch.setattr("banditfleet_core.mqtt.connection.time", clock)
    logins, ids = asyncio.Queue(), []
    async with (
        fake_broker(logins) as way_in,
        Link(way_in, [], log=log) as link,
        asyncio.timeout(60),
    ):
        reader, writer = await logins.get()
        writer.write(CONNACK)
        await link.receive(60)
        for now_s in 0, 0.1, 0.4, 0.8, 1:  # noqa: B007
            link.post_all([("t", b"")], watched=True)
            ids.append((await reader.readexactly(len(packet(0x32, text("t") + b"id"))))[-2:])
        now_s = 600  # how late the acknowledgements are read makes no difference
        for acknowledged, dropped in (2, 0), (0, 0), (4, 1), (3, 1):
            writer.write(packet(0x40, ids[acknowledged]) + packet(0x30, text("t")))
            assert await link.receive(60) == [("t", b"")]
            assert link.dropped == dropped
        link.cut()


@pytest.mark.parametrize(
    "garbage", [packet(0x30, b"\0\1\xff"), packet(0x30, b"\xff"), packet(0x90), packet(0xF0)]
)
async def test_it_connects_again_after_what_is_not_mqtt(garbage):
    logins = asyncio.Queue()
    async with (
        fake_broker(logins) as way_in,
        Link(way_in, [], log=log) as link,
        asyncio.timeout(60),
    ):
        for answer in garbage, packet(0x30, text("t") + b"fine"):
            _, writer = await logins.get()
            writer.write(CONNACK + answer)
        while ("t", b"fine") not in await link.receive(60):
            pass
        link.cut()
