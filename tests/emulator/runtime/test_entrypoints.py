"""The containers of the broker and of a relay stop with the run, however the run ends."""

import asyncio

import pytest

from banditfleet.runtime.entrypoints import wait_for_end_message, wait_for_the_end
from banditfleet_core.errors import RunError
from banditfleet_core.protocol.messages import Announcement, End
from banditfleet_core.protocol.topics import agent_topic, machine_topic
from tests.support.brokers import Broker
from tests.support.clients import client


async def test_it_waits_for_the_end_or_for_silence():
    with Broker() as broker:
        with pytest.raises(RunError, match="No word from the agent"):
            await wait_for_the_end(broker.endpoint("operator"), timeout_s=0.1)

        waiting = asyncio.create_task(wait_for_the_end(broker.endpoint("operator"), timeout_s=60))
        async with client(broker, "agent") as agent:
            for ended in [False] * 10 + [True] * 1_000:
                await agent.publish(agent_topic("f"), b"not a message", 1)
                announcement = Announcement(run="r", session=1, ended=ended)
                await agent.publish(agent_topic("f"), announcement.encode(), 1)
                if (await asyncio.wait([waiting], timeout=0.02))[0]:
                    break
        assert ended
        assert waiting.result() is None


async def test_a_relay_waits_for_the_end_or_for_its_broker_to_be_gone():
    requests = machine_topic("f", "m", "request")
    with Broker("embedded", ["m"]) as broker:
        device = broker.endpoint("machine.m")
        waiting = asyncio.create_task(wait_for_end_message(device, requests, timeout_s=60))
        async with client(broker, "agent") as agent:
            for payload in [b'{"v": 1, "type": "hello"}'] * 10 + [End(run="r").encode()] * 1_000:
                await agent.publish(requests, payload, 1)
                if (await asyncio.wait([waiting], timeout=0.02))[0]:
                    break
        assert payload == End(run="r").encode()
        assert waiting.result() is None
    with pytest.raises(RunError, match=r"broker has been gone for 0\.1 s"):
        await wait_for_end_message(device, requests, timeout_s=0.1)
