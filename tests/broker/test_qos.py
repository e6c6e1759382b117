"""A message arrives at the lower of its own QoS and the subscription's (MQTT-3.8.4-6)."""

import asyncio
from itertools import product

import pytest

from banditfleet_broker.access import Access
from banditfleet_broker.listeners import BrokerSettings
from banditfleet_broker.serving import serve
from banditfleet_core.mqtt.credentials import new_secret
from tests.support.clients import client, leave, log_in

GRANTS = {"agent": Access(reads=("home/#",), writes=("home/#",))}


@pytest.fixture
async def broker(broker_kind):
    settings = BrokerSettings(kind=broker_kind, secret=new_secret(), grants=GRANTS)
    port = asyncio.Future()
    serving = asyncio.create_task(serve(settings, port.set_result))
    yield BrokerSettings(port=await port, secret=settings.secret)
    serving.cancel()
    await asyncio.wait([serving])


@pytest.mark.parametrize("retain", [False, True], ids=["live", "retained"])
@pytest.mark.parametrize("kind", ["message", "will"])
@pytest.mark.parametrize("root", ["banditfleet", "home"])
async def test_each_path_delivers_at_the_lower_qos(broker, root, kind, retain):
    async def send(topic, qos):
        if kind == "will":
            will = {"will": (topic, "x"), "will_qos": qos, "will_retain": retain}
            await asyncio.to_thread(lambda: leave(log_in(broker, "agent", **will)))
        else:
            await sender.publish(topic, "x", qos, retain)

    async def receive(listener):
        return await asyncio.wait_for(anext(listener.messages), 60)

    for published, asked in product(range(3), repeat=2):
        topic = f"{root}/{published}-{asked}/status"
        async with client(broker, "agent") as sender, client(broker, "agent") as early:
            [granted] = await early.subscribe(topic, asked)
            await send(topic, published)
            expected, message = min(published, granted.value), await receive(early)
            assert (message.qos, message.retain) == (expected, False), topic
            if retain:
                await sender.subscribe(topic, asked)
                message = await receive(sender)
                assert (message.qos, message.retain) == (expected, True), topic
