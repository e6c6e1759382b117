"""Bad messages from a client that has a true login, sent into a real run."""

import asyncio
import json
from contextlib import suppress
from functools import partial

from banditfleet_agent.coordinator import hello
from banditfleet_core.protocol.messages import Request
from banditfleet_core.protocol.topics import AGENT_USER, OPERATOR_USER, machine_topic, machine_user
from banditfleet_machines.emulated import EmulatedBandit
from banditfleet_machines.machine import Machine
from tests.support.brokers import Broker
from tests.support.chaos import decode_request
from tests.support.clients import log_in, packet, text, wait_for_hang_up
from tests.support.commands import small
from tests.support.fleets import (
    finish_as_if_nothing_happened,
    health,
    log,
    meddler,
    overhear,
    run_id,
)

FLOOD = 1_000
UNREADABLE = [
    (b"", "Invalid JSON"),
    (b"\xff\xfe{", "Invalid JSON"),
    (b"[]", "should be an object"),
    (b'{"v": 1, "type": "reboot\\n\\u001b[2J"}', "reboot??[2J"),
    (b" " * 600_000, "larger than the limit"),
]


def variants(message, changes):
    return [(json.dumps(message | change).encode(), reason) for change, reason in changes]


def bad_replies(request):
    pulls = len(request["rounds"])
    reply = {key: request[key] for key in ("v", "run", "session", "number")}
    reply |= {"type": "reply", "commands": [0] * pulls, "rewards": [1.0] * pulls}
    return UNREADABLE + variants(
        reply,
        [
            ({"rewards": 7}, "rewards: Input should be a valid array"),
            ({"commands": [3] * pulls}, "there is no arm 3"),
            ({"commands": [-1] * pulls}, "commands.0"),
            ({"rewards": [1.0] * (pulls + 1)}, f"{pulls + 1} of them for {pulls} rounds"),
            ({"commands": [], "rewards": []}, f"0 of them for {pulls} rounds"),
            ({"v": 2}, "v: Input should be 1"),
            ({"number": 2}, "request 2 is stale"),
            ({"number": 1_999}, "request 1999 is stale or was never sent"),
            ({"run": "another"}, "another is another run"),
        ],
    )


def bad_requests(presence):
    request = {key: presence[key] for key in ("v", "run", "session")}
    request |= {"type": "request", "number": 1_999, "rounds": [1_999]}
    request |= {"counts": [1, 1, 1], "sums": [1, 1, 1]}
    code = {"injected": [1, {"kind": "corrupted", "attack": "planted:Attack"}]}
    return UNREADABLE + variants(
        request,
        [
            ({"sums": [float("nan"), 0, 0]}, "sums.0: Input should be a finite number"),
            ({"sums": [7, 0, 0]}, "which cannot exceed it"),
            ({"counts": [1], "sums": [1]}, "1 of them for 3 arms"),
            ({"rounds": []}, "rounds: List should have at least 1"),
            ({"rounds": [1]}, "between the number and the run's end"),
            ({"number": 10**6, "rounds": [10**6]}, "between the number and the run's end"),
            ({"number": 1, "rounds": [1]}, "it is stale"),
            ({"type": "end", "run": "another"}, "it is stale"),
            ({"memo": json.dumps(code)}, "the memo was not written by an emulated machine"),
            ({"v": 2}, "v: Input should be 1"),
        ],
    )


def send_ten_megabytes(broker, username, topic):
    """The product's brokers hang up on so large a packet."""
    wire = log_in(broker, username)
    with suppress(ConnectionError):
        wire.sendall(packet(0x30, text(topic) + b" " * 10_000_000))
    wait_for_hang_up(wire)


async def send(client, topic, bad):
    """Each bad payload once, and then a flood."""
    for payload in [payload for payload, _ in bad] + [b"flood"] * FLOOD:
        await client.publish(topic, payload, qos=1)


async def play_in_bad_faith(fleet, id, client):
    """Stand in for a machine: send every bad reply to its first request, and then be truthful."""
    machine, bad = Machine(EmulatedBandit(fleet.plan.machines[id].bandit), 0), None
    reports = machine_topic(fleet.name, id, "report")
    while not machine.ended:
        payload = await overhear(client, b"")
        if isinstance(message := decode_request(payload), Request) and not bad:
            await send(client, reports, bad := bad_replies(json.loads(payload)))
        if response := machine.receive(message):
            await client.publish(reports, response.encode(), qos=1)
    return bad


async def test_each_bad_message_is_dropped_counted_and_named(start_fleet, broker_kind):
    logins = "good-1", "good-2", "good-3", "evil", "stranger"
    with Broker(broker_kind, machines=logins) as broker:
        fleet = await start_fleet(small(), deadline_s=120, broker=broker.url)
        topic = partial(machine_topic, fleet.name)
        greeting = hello(fleet.plan.agent, run_id(fleet), "good-2")
        await fleet.advance(to=128)

        send_ten_megabytes(broker, machine_user("good-1"), topic("good-1", "report"))
        send_ten_megabytes(broker, AGENT_USER, topic("good-2", "request"))
        async with meddler(fleet, machine_user("stranger")) as client:
            await client.publish(topic("stranger", "report"), b'{"v": 1}', qos=1)
        async with meddler(fleet, AGENT_USER, topic("good-2", "report")) as client:
            await client.publish(topic("good-2", "request"), greeting.encode(), qos=1)
            presence = json.loads(await overhear(client, b"presence"))
            await send(client, topic("good-2", "request"), requests := bad_requests(presence))
        async with meddler(fleet, OPERATOR_USER) as client:
            await client.publish(topic("good-3", "inject"), b'{"type": "injection"}', qos=1)

        await fleet.kill("good-1")
        async with meddler(fleet, machine_user("good-1"), topic("good-1", "request")) as client:
            replies, _ = await asyncio.gather(
                play_in_bad_faith(fleet, "good-1", client), finish_as_if_nothing_happened(fleet)
            )

    dropped = {id: counts.dropped for id, counts in health(fleet).items() if counts.dropped}
    assert dropped == {"good-1": len(replies) + FLOOD, "": 1}
    assert "the scenario has no machine 'stranger'" in log(fleet, "agent")
    assert "good-3: Dropped a message" in log(fleet, "machines")
    for name, id, bad in ("agent", "good-1", replies), ("machines", "good-2", requests):
        lines = [line for line in log(fleet, name).splitlines() if id in line and "Dropped" in line]
        for line, (_, reason) in zip(lines, bad, strict=False):
            assert reason in line
        assert len(bad) < len(lines) <= 22
        assert "(100 so far)" in lines[20]
        assert len(log(fleet, name)) < 10_000
