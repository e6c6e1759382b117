"""On both brokers, impersonating, eavesdropping and injecting fail.

To show that a message was not delivered, each test then sends a rightful one, which must be the
first to arrive.
"""

import aiomqtt
import pytest

from banditfleet_core.mqtt.credentials import new_secret, password
from banditfleet_core.protocol.topics import agent_topic, machine_topic, machine_user
from tests.support.clients import client, leave, log_in, next_payload

GOOD, EVIL, ODD = map(machine_user, ("good", "evil", "a/+ #é:%u"))
USERS = ("agent", "operator", GOOD, EVIL, ODD)
REPORT = machine_topic("f", "good", "report")

# Each topic, its one writer and its readers.
TOPICS = [
    (machine_topic("f", "good", "request"), "agent", [GOOD]),
    (REPORT, GOOD, ["agent", GOOD]),
    (machine_topic("f", "good", "inject"), "operator", [GOOD]),
    (machine_topic("f", "good", "injected"), GOOD, ["operator"]),
    (machine_topic("f/+", "a/+ #é:%u", "report"), ODD, ["agent", ODD]),
    (agent_topic("f"), "agent", ["agent", "operator"]),
]


@pytest.mark.parametrize(("topic", "writer", "readers"), TOPICS)
async def test_only_its_writer_can_publish_on_a_topic(broker, topic, writer, readers):
    for reader in readers:
        async with client(broker, reader) as listener:
            await listener.subscribe(topic, 1)
            for forger in set(USERS) - {writer}:
                async with client(broker, forger) as sender:
                    for qos in (0, 2, 1):
                        await sender.publish(topic, b"forged", qos)
            async with client(broker, writer) as sender:
                await sender.publish(topic, b"rightful", 1)
            assert await next_payload(listener) == b"rightful"


@pytest.mark.parametrize(
    ("spy", "own_topic", "own_writer"),
    [
        (EVIL, machine_topic("f", "evil", "request"), "agent"),
        ("operator", machine_topic("f", "evil", "injected"), EVIL),
        ("agent", machine_topic("f", "evil", "report"), EVIL),
    ],
)
async def test_no_filter_lets_a_user_overhear(broker, spy, own_topic, own_writer):
    private = [(topic, writer) for topic, writer, readers in TOPICS if spy not in readers]
    wide = ["#", "banditfleet/#", "+/+/+/+", "banditfleet/f/+/+", "banditfleet/f/+/request"]
    async with client(broker, spy) as listener:
        for topic_filter in [*wide, "$SYS/#", *(topic for topic, _ in private), own_topic]:
            await listener.subscribe(topic_filter, 1)
        for topic, writer in [*private, (own_topic, own_writer)]:
            async with client(broker, writer) as sender:
                await sender.publish(topic, topic, 1)
        assert await next_payload(listener) == own_topic.encode()


async def test_a_wrong_login_is_refused(broker):
    logins = [
        (None, None),
        (GOOD, None),
        (GOOD, "é"),
        (GOOD, broker.secret),
        (GOOD, password(broker.secret, EVIL)),
        (GOOD, password(new_secret(), GOOD)),
    ]
    for username, guess in logins:
        with pytest.raises(aiomqtt.MqttCodeError, match="Not authorized"):
            await client(broker, username, password=guess).__aenter__()


async def test_a_refused_login_evicts_nobody(broker):
    async with client(broker, GOOD, identifier="mine") as good:
        await good.subscribe(REPORT, 1)
        with pytest.raises(aiomqtt.MqttCodeError):
            await client(broker, GOOD, password="guess", identifier="mine").__aenter__()
        await good.publish(REPORT, b"still here", 1)
        assert await next_payload(good) == b"still here"


async def test_a_will_cannot_speak_for_another_machine(broker):
    async with client(broker, "agent") as agent:
        await agent.subscribe(REPORT, 1)
        for user, last_word in (EVIL, "forged"), (GOOD, "rightful"):
            wire = log_in(broker, user, will=(REPORT, last_word))
            leave(wire)
        assert await next_payload(agent) == b"rightful"


async def test_a_retained_message_is_neither_forged_nor_overheard(broker):
    goods, evils = (machine_topic("kept", name, "request") for name in ("good", "evil"))
    async with client(broker, "agent") as agent, client(broker, GOOD) as subscriber:
        await subscriber.subscribe(goods, 1)
        await agent.publish(goods, b"for good", 1, retain=True)
        async with client(broker, EVIL) as evil:
            await evil.publish(goods, b"forged", 1, retain=True)
            await evil.subscribe([(goods, 1), (evils, 1)])
            await agent.publish(evils, b"for evil", 1)
            assert await next_payload(evil) == b"for evil"
        async with client(broker, GOOD) as good:
            await good.subscribe(goods, 1)
            assert await next_payload(good) == b"for good"
        await agent.publish(goods, b"", 1, retain=True)
