import asyncio
import logging

import pytest

from banditfleet.endpoints import endpoint
from banditfleet_broker.settings import MAX_PACKET_BYTES
from banditfleet_core.errors import RunError
from banditfleet_core.link import Link
from banditfleet_core.topics import AGENT_USER, agent_topic
from tests.support.brokers import Broker, free_port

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
    async with Link(endpoint(url, AGENT_USER), [TOPIC], log=log, patience_s=0.2) as link:
        with pytest.raises(RunError, match=f"{url} cannot be reached .Connection refused"):
            await echo(link, b"anyone?")


async def test_it_gives_up_on_a_broker_that_hangs_up_at_each_message(monkeypatch):
    monkeypatch.setattr("banditfleet_core.link._FLAPS", 3)
    with Broker("embedded") as broker:
        async with Link(broker.endpoint(AGENT_USER), [TOPIC], log=log, patience_s=3_600) as link:
            with pytest.raises(RunError, match="keeps closing the connection"):
                await echo(link, b" " * MAX_PACKET_BYTES)
            assert link.connections >= 3


async def test_only_the_newest_of_too_many_unread_messages_are_kept():
    url = f"mqtt://127.0.0.1:{free_port()}"
    async with Link(endpoint(url, AGENT_USER), [TOPIC], log=log, backlog=2) as link:
        for payload in b"1", b"2", b"3":
            link.deliver(TOPIC, payload)
        assert await link.receive(1) == [(TOPIC, b"2"), (TOPIC, b"3")]
