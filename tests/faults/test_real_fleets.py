"""Ten things that go wrong in real MQTT fleets, and what happens here."""

import asyncio
import itertools
import math
import resource
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest

import banditfleet
from banditfleet import RunError
from banditfleet.record.folder import claim, hosting_of
from banditfleet.runtime.children import allow_open_files
from banditfleet.scenario.loading import load
from banditfleet_agent.service import AgentService
from banditfleet_core.mqtt.endpoint import local_secret
from banditfleet_core.protocol.messages import End, Injection, Reply
from banditfleet_core.protocol.topics import AGENT_USER, OPERATOR_USER, machine_topic, machine_user
from banditfleet_machines.emulated import EmulatedBandit
from banditfleet_machines.service import MachineService
from tests.support import commands
from tests.support.brokers import Broker
from tests.support.clients import log_in, wait_for_hang_up
from tests.support.commands import small
from tests.support.fleets import (
    finish_as_if_nothing_happened,
    happenings,
    health,
    log,
    meddler,
    overhear,
    run_id,
    until,
)


@asynccontextmanager
async def alongside(work):
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def sensor(fleet, read):
    url = fleet.endpoint(AGENT_USER).url
    return alongside(banditfleet.serve_async(read, id="sensor", broker=url, fleet=fleet.name))


def one_sensor(**changes):
    machines = [{"id": "sensor", "device": True}]
    return {"rounds": 40, "h": 1, "seed": 1, "arms": 2, "machines": machines} | changes


async def test_two_devices_with_one_id_do_not_evict_each_other(start_fleet, broker_kind):
    fleet = await start_fleet(small(), broker=broker_kind)
    player = EmulatedBandit(fleet.plan.machines["good-1"].bandit)
    twin = MachineService("good-1", player, fleet.endpoint(machine_user("good-1")), fleet.name)
    async with alongside(twin.run()):
        await until(lambda: twin.link.up)
        while "Two machines answer to the id good-1" not in log(fleet, "agent"):
            await fleet.advance(to=fleet.round + 1)
        await finish_as_if_nothing_happened(fleet)
    assert twin.link.connections == log(fleet, "machines").count("good-1: Connected") == 1


async def test_every_subscription_works_after_the_broker_restarts(start_fleet, broker_kind):
    fleet = await start_fleet(small(), broker=broker_kind)
    await fleet.advance(to=100)
    await fleet.kill("broker", for_s=0)
    await fleet.inject("good-1", kind="honest")
    await finish_as_if_nothing_happened(fleet)
    assert log(fleet, "machines").count("Connected") == 2 * len(fleet.plan.machines)


async def test_retained_commands_and_an_earlier_runs_leftovers_do_nothing(start_fleet, broker_kind):
    fleet = await start_fleet(small(), broker=broker_kind)
    topic, run = partial(machine_topic, fleet.name, "good-1"), run_id(fleet)
    stuck = Injection(token="t", run=run, noise={"kind": "stuck-command", "arm": 2})
    leftover = Reply(run="earlier", session=1, number=101, commands=[2], rewards=[0.0])
    await fleet.advance(to=100)
    await fleet.partition("good-1")
    async with meddler(fleet, AGENT_USER) as agent, meddler(fleet, OPERATOR_USER) as operator:
        await agent.publish(topic("request"), End(run=run).encode(), qos=1, retain=True)
        await operator.publish(topic("inject"), stuck.encode(), qos=1, retain=True)
        await fleet.heal("good-1")
        await agent.publish(topic("request"), End(run="earlier").encode(), qos=1)
    async with meddler(fleet, machine_user("good-1")) as machine:
        await machine.publish(topic("report"), leftover.encode(), qos=1)
    await finish_as_if_nothing_happened(fleet)
    assert "earlier is another run" in log(fleet, "agent")


async def test_a_will_that_arrives_after_its_machine_is_back_is_ignored(start_fleet):
    fleet = await start_fleet(small())
    reports = machine_topic(fleet.name, "good-1", "report")
    async with meddler(fleet, machine_user("good-1"), reports) as client:
        await fleet.kill("good-1")
        will = await overhear(client, b'"online":false')
        await fleet.restart("good-1")
        for round in 64, 128, 192:
            await client.publish(reports, will, qos=1)
            await fleet.advance(to=round)
    await finish_as_if_nothing_happened(fleet)
    assert happenings(fleet, "good-1") == [(0, "fault"), (0, "fault")]


async def test_wildcards_and_slashes_in_names_stay_text(start_fleet, broker_kind):
    names = ["#", "+", "a/b", "a%2Fb", "$SYS é %s"]
    machines = [{"id": name} for name in names]
    fleet = await start_fleet(small(rounds=200), machines=machines, fleet="#/+", broker=broker_kind)
    await fleet.inject("+", kind="stuck-command", arm=2)
    summary = (await fleet.finish()).summary
    assert (list(summary.machines), summary.missed, summary.excluded) == (names, 0, ["+"])
    assert not any(counts.dropped for counts in health(fleet).values())


async def test_a_sensors_nan_is_a_missed_pull(start_fleet):
    fleet = await start_fleet(one_sensor())
    readings = itertools.cycle([0.5, math.nan, 0.5, math.inf])
    async with sensor(fleet, lambda arm: next(readings)):
        summary = (await fleet.finish()).summary
    assert (summary.pulls, summary.missed, summary.reward) == (20, 20, 10.0)
    assert health(fleet)["sensor"].dropped == 0


async def test_a_slow_subscriber_and_a_backlog_of_repeats_cost_no_pull(start_fleet, broker_kind):
    fleet = await start_fleet(small(), broker=broker_kind)
    requests = machine_topic(fleet.name, "good-1", "request")
    async with meddler(fleet, machine_user("good-1"), requests) as listener:
        await fleet.advance(to=128)
        repeats = [await overhear(listener, b'"number":%d,' % number) for number in (1, 65)]
    await fleet.freeze("good-1")
    async with meddler(fleet, AGENT_USER) as agent:
        for request in repeats * 300:  # more than a machine's inbox holds
            await agent.publish(requests, request, qos=1)
    await fleet.thaw("good-1")
    await finish_as_if_nothing_happened(fleet)
    assert health(fleet)["good-1"].repeats > 100


async def test_a_denied_publish_is_found_out_at_the_start(broker_kind, tmp_path):
    """The agent is given a login that may not use its topics, which Mosquitto never admits."""
    plan = load(small())
    with claim(tmp_path / "out", plan) as record, Broker(broker_kind) as broker:
        coordinator = hosting_of(plan).open_run(record).coordinator
        way_in = broker.endpoint(OPERATOR_USER)
        service = AgentService(coordinator, way_in, "default", deadline_s=10, timeout_s=600)
        with pytest.raises(RunError, match=r"banditfleet/default/.*access list"):
            await service.run(lambda: None)


async def test_a_read_that_outlasts_the_keepalive_keeps_its_connection(
    start_fleet, monkeypatch, caplog
):
    monkeypatch.setenv("BANDITFLEET_KEEPALIVE_S", "3")
    fleet = await start_fleet(one_sensor(rounds=1), deadline_s=60)
    way_in = fleet.endpoint(OPERATOR_USER)
    broker = SimpleNamespace(port=way_in.port, secret=local_secret(way_in.url))

    def read(arm):
        """It lasts until the broker has dropped a client that fell silent when it began."""
        wait_for_hang_up(log_in(broker, OPERATOR_USER, keepalive_s=3))
        return 1.0

    with caplog.at_level("INFO", "banditfleet"):
        async with sensor(fleet, read):
            summary = (await fleet.finish()).summary
    assert (summary.pulls, caplog.text.count("Connected to")) == (1, 1)


def test_more_machines_than_file_descriptors_raise_the_limit_or_say_how(tmp_path):
    scenario = commands.write(tmp_path, small(rounds=64, machines=[{"id": "node", "count": 80}]))
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (64, 1_000))
    arguments = "run", scenario, "--processes", 1, "--json"
    done = commands.banditfleet(*arguments, cwd=tmp_path, preexec_fn=limit)
    assert commands.summary_of(done)["pulls"] == 128
    with pytest.raises(RunError, match="ulimit -n"):
        allow_open_files(2**40)  # more than even root may have
