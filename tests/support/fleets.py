"""What the fault tests compare a run with, and a client that meddles in it."""

import asyncio
from contextlib import asynccontextmanager

import aiomqtt

from banditfleet.record.folder import read
from banditfleet.tasks.fleet.simulator import inprocess


async def finish_as_if_nothing_happened(fleet):
    """Play to the end, which must be that of the same scenario with no network at all."""
    summary = (await fleet.finish()).summary
    assert summary.model_copy(update={"resumed_at": []}) == inprocess.play(fleet.plan)
    assert (summary.outcome, summary.missed) == ("completed", 0)
    return summary


def health(fleet):
    with read(fleet.folder) as record:
        return record.database.health()


def log(fleet, name):
    return (fleet.folder / "logs" / f"{name}.log").read_text(encoding="utf-8")


def happenings(fleet, machine):
    return [(event.round, event.kind) for event in fleet.events if event.machine == machine]


def run_id(fleet):
    with read(fleet.folder) as record:
        return record.database.get("run")


@asynccontextmanager
async def meddler(fleet, username, *topics):
    """A plain client with one of the fleet's own logins, subscribed to `topics`."""
    way_in = fleet.endpoint(username)
    login = vars(way_in.find_login())
    async with aiomqtt.Client(way_in.host, way_in.port, timeout=60, **login) as client:
        for topic in topics:
            await client.subscribe(topic, qos=1)
        yield client


async def overhear(client, containing):
    """The next payload with these bytes in it."""
    async with asyncio.timeout(60):
        async for message in client.messages:
            if containing in message.payload:
                return message.payload
    raise AssertionError("the client was disconnected")


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.02)
