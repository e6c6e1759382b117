"""Runs and commands behind the limits of AWS IoT Core and EMQX Serverless."""

import asyncio
import json
import os
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from banditfleet import InputError, RunError, verify
from banditfleet.runtime import operating
from banditfleet.runtime.operating import read_status
from banditfleet_core.mqtt.credentials import password
from banditfleet_core.mqtt.link import connected
from banditfleet_core.protocol.messages import Announcement
from banditfleet_core.protocol.status import Status
from banditfleet_core.protocol.topics import agent_topic, fleet_topic, machine_topic
from tests.support.brokers import Broker
from tests.support.clients import client
from tests.support.commands import banditfleet, small
from tests.support.devices import scenario
from tests.support.fleets import finish_as_if_nothing_happened, happenings, log, until
from tests.support.floods import flooder
from tests.support.hosted import AWS, EMQX, Limits, hosted

DISCARDS = "does not take a subscription for each"
SLOWS_DOWN = "The run slows down to its pace"


@pytest.fixture
def broker():
    with Broker("embedded") as broker:
        yield broker


@pytest.mark.parametrize(
    ("limits", "others", "discards"),
    [(AWS, 11, False), (AWS, 60, True), (EMQX, 11, True)],
    ids=["aws-12", "aws-61", "emqx-12"],
)
async def test_a_flooder_costs_the_others_no_pull(
    start_fleet, broker, tmp_path, limits, others, discards
):
    ids = [f"good-{number + 1}" for number in range(others)]
    plan = scenario(["device"], others, h=others, rounds=320, expect={"active": ids})
    async with hosted(broker, limits) as site:
        fleet = await start_fleet(plan, broker=site.url)
        with flooder(site, "device", tmp_path, fleet=fleet.name):
            await fleet.advance(to=128)
            (tmp_path / "flood").touch()
            await until(lambda: happenings(fleet, "device"))
            result = await fleet.finish()
    assert [(event.kind, event.machine) for event in fleet.events] == [
        ("flooding", "device"),
        ("unreachable", "device"),
    ]
    missed = result.columns["machine"][result.columns["arm"] < 0]
    assert {result.machines[place] for place in missed} == {"device"}
    assert log(fleet, "agent").count(DISCARDS) == discards
    assert verify(fleet.folder)


@pytest.mark.mosquitto
async def test_a_flood_that_fills_the_agents_bandwidth_costs_the_others_no_pull(
    start_fleet, tmp_path
):
    """Their replies would queue behind it for ever longer, and in the end past the deadline."""
    ids = [f"good-{number + 1}" for number in range(11)]
    plan = scenario(["device"], 11, h=11, rounds=20, batch=1, expect={"active": ids})
    with Broker("mosquitto", ["device", *ids]) as broker:
        async with (
            hosted(broker, replace(EMQX, bytes_per_s=500_000)) as site,
            hosted(broker, replace(EMQX, bytes_per_s=800_000)) as faster,
        ):
            fleet = await start_fleet(plan, broker=site.url, deadline_s=3)
            with flooder(faster, "device", tmp_path, fleet=fleet.name):
                await fleet.advance(to=1)
                (tmp_path / "flood").touch()
                await until(lambda: DISCARDS in log(fleet, "agent"))
                await fleet.finish()
    assert {event.machine for event in fleet.events if event.kind == "unreachable"} == {"device"}


async def test_a_flooder_outside_the_fleet_is_named_once(start_fleet, broker, tmp_path):
    async with hosted(broker, EMQX) as site:
        plan = small(rounds=256, machines=[{"id": "good", "count": 12}])
        fleet = await start_fleet(plan, broker=site.url)
        await fleet.advance(to=64)
        (tmp_path / "flood").touch()
        with flooder(site, "stranger", tmp_path, fleet=fleet.name, padding=100_000):
            await until(lambda: DISCARDS in log(fleet, "agent"))
            await finish_as_if_nothing_happened(fleet)
    assert log(fleet, "agent").count("'stranger' floods") == 1


def reports(count):
    return [machine_topic("lab", str(number), "report") for number in range(count)]


async def test_a_flood_that_still_arrives_pushes_no_other_message_out(broker):
    *wanted, flooded = reports(12)
    everything = [machine_topic("lab", None, "report")]
    async with (
        hosted(broker, EMQX) as site,
        connected(site.endpoint("agent"), everything, 60) as link,
        client(broker, "machine.0") as sound,
        client(broker, "machine.11") as flooding,
        asyncio.timeout(60),
    ):
        for topics, payload in (wanted, b"discarded"), ([*wanted, flooded], b"taken back"):
            link.listen_only_to(topics)
            await until(lambda: link.up)
            await flooding.publish(flooded, payload, qos=1)
            await sound.publish(wanted[0], b"sound", qos=1)
        heard = []
        while heard.count(b"sound") < 2:
            heard += (payload for _, payload in await link.receive(60))
        assert heard == [b"sound", b"taken back", b"sound"]
        assert link.connections == 2  # a limit that is known costs no further connection


async def test_many_filters_are_all_subscribed_to(broker):
    async with (
        hosted(broker, AWS) as site,
        connected(site.endpoint("agent"), topics := reports(50), 60) as link,
        client(broker, "machine.49") as machine,
    ):
        await machine.publish(topics[-1], b"last")
        assert await link.receive(60) == [(topics[-1], b"last")]


@pytest.mark.parametrize("limits", [AWS, EMQX], ids=["aws", "emqx"])
async def test_too_many_filters_are_named_as_a_possible_cause(broker, limits):
    async with hosted(broker, limits) as site:
        with pytest.raises(RunError, match="this one asks for 51"):
            async with connected(site.endpoint("agent"), reports(51), 60):
                pass


def lockstep(rounds):
    return small(rounds=rounds, h=8, batch=1, machines=[{"id": "good", "count": 8}])


async def test_acknowledgements_out_of_order_are_no_rate_limit(start_fleet, broker):
    async with hosted(broker, AWS) as site:
        fleet = await start_fleet(lockstep(200), broker=site.url)
        await finish_as_if_nothing_happened(fleet)
    assert SLOWS_DOWN not in log(fleet, "agent")


@pytest.mark.parametrize("limits", [Limits(), AWS], ids=["in-order", "out-of-order"])
async def test_a_run_goes_on_at_the_pace_of_a_broker_that_drops_publishes(
    start_fleet, broker, limits
):
    async with hosted(broker, replace(limits, publishes_per_s=100, burst=5)) as site:
        fleet = await start_fleet(lockstep(20), broker=site.url)
        await finish_as_if_nothing_happened(fleet)
    assert SLOWS_DOWN in log(fleet, "agent")


@pytest.mark.parametrize("option", [[], ["--fleet=greenhouse"]])
async def test_status_finds_a_sound_agent(start_fleet, broker, tmp_path, option):
    async with hosted(broker, AWS) as site:
        await start_fleet(small(fleet="greenhouse"), broker=site.url)
        login = {"USERNAME": "operator", "PASSWORD": password(site.secret, "operator")}
        env = os.environ | {f"BANDITFLEET_{name}": value for name, value in login.items()}
        arguments = "status", "--json", "--broker", site.url, *option
        done = await asyncio.to_thread(banditfleet, *arguments, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["fleet"] == "greenhouse"


def status_of(fleet, agent="running"):
    status = Status(fleet=fleet, run="r", agent=agent, time=datetime.now(UTC))
    return fleet_topic(fleet, "status"), status.encode()


def announcement_of(fleet):
    return agent_topic(fleet), Announcement(run="r", session=1).encode()


async def found(broker, limits, *, retained, repeated=()):
    """What `status` makes of these messages, with no --fleet."""
    async with hosted(broker, limits) as site, client(broker, "agent") as agent:
        for message in retained:
            await agent.publish(*message, qos=1, retain=True)
        reading = asyncio.create_task(read_status(site.endpoint("operator"), None))
        while not (await asyncio.wait([reading], timeout=0.05))[0]:
            for message in repeated:
                await agent.publish(*message)
    return reading.result().fleet, reading.result().agent


async def test_status_does_not_wait_for_the_next_one(broker):
    retained = [status_of("default", "ended"), status_of("lab")]
    repeated = [announcement_of("lab"), announcement_of("covert")]
    assert await found(broker, AWS, retained=retained, repeated=repeated) == ("lab", "running")


async def test_status_names_all_running_fleets(broker):
    retained, repeated = map(status_of, "ab"), [*map(announcement_of, "ab")]
    with pytest.raises(InputError, match="several fleets: a, b"):
        await found(broker, AWS, retained=retained, repeated=repeated)


async def test_status_waits_for_the_next_one_if_it_may_not_read_announcements(broker):
    async with (
        hosted(broker, replace(AWS, forbidden=agent_topic(None))) as site,
        client(broker, "agent") as agent,
    ):
        await agent.publish(*status_of("default", "ended"), qos=1, retain=True)
        reading = asyncio.create_task(read_status(site.endpoint("viewer"), None))
        while not (await asyncio.wait([reading], timeout=3))[0]:
            await agent.publish(*status_of("lab"), retain=True)
    assert reading.result().fleet == "lab"


async def test_status_finds_a_stopped_default_fleet_and_asks_for_any_others_name(
    broker, monkeypatch
):
    monkeypatch.setattr(operating, "STATUS_EVERY_S", 0)
    with pytest.raises(RunError, match="--fleet"):
        await found(broker, AWS, retained=[status_of("lab", "stopped")])
    retained = [status_of("default", "stopped")]
    assert await found(broker, AWS, retained=retained) == ("default", "stopped")
