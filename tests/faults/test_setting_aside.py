"""A flood that ends. The agent is in this process, so that its pause can be cut short."""

import asyncio
from contextlib import AsyncExitStack

from banditfleet import load as load_run
from banditfleet import verify
from banditfleet.record.folder import claim
from banditfleet.runtime.agent import AgentHost
from banditfleet.scenario.loading import load
from banditfleet.tasks.covert.simulation import simulate_seeds
from banditfleet_agent.coordinator import RunUntil
from banditfleet_core.mqtt.endpoint import endpoint
from banditfleet_core.protocol.topics import machine_topic, machine_user
from tests.support import covert
from tests.support.brokers import Broker
from tests.support.clients import log_in, packet, text
from tests.support.commands import small, started, write
from tests.support.fleets import until


async def play_with_a_flood(keys, folder, *, at, returns=True):
    """The first machine floods while the run holds. Its pause ends once it has been missed."""
    plan, held = load(keys), asyncio.Event()
    id, ids = plan.machine_ids[0], [f"--id={each}" for each in plan.machine_ids]
    async with AsyncExitStack() as stack:
        broker = stack.enter_context(Broker("embedded"))
        arguments = write(folder, keys), *ids, "--broker", broker.url
        stack.enter_context(started("machine", *arguments, cwd=folder))
        record = stack.enter_context(claim(folder / "run", plan))
        as_agent = endpoint(broker.url, "agent", broker.secret)
        host = AgentHost(record, as_agent, "default", lambda update: None, timeout_s=60)
        coordinator, host.on_hold = host._hosted.coordinator, lambda round: held.set()
        host.run_until(RunUntil(at, started=set(plan.machine_ids)))
        running = asyncio.create_task(host.run())
        await held.wait()
        with log_in(broker, machine_user(id)) as wire:  # just as many as the broker passes at once
            wire.sendall(packet(0x30, text(machine_topic("default", id, "report"))) * 3_900)
            await until(lambda: coordinator.dispatcher.aside)
        host.run_until(RunUntil(at + 64 if plan.task_name == "fleet" else 10**12))
        await until(lambda: any(e.kind == "unreachable" for e in record.database.events()))
        if returns:
            coordinator.dispatcher.aside[0] = coordinator.dispatcher.wake_at = 0.0
            await until(lambda: coordinator.dispatcher.is_present(0) or coordinator.finished)
        else:
            coordinator._asked_at -= plan.timing.start_timeout_s
        host.run_until(RunUntil())
        ending = await running
    assert verify(folder / "run")
    return ending, [(event.kind, event.machine) for event in load_run(folder / "run").events]


async def test_a_machine_is_taken_back_after_its_flood(tmp_path):
    keys = small(rounds=512, machines=[{"id": "good", "count": 3}])
    ending, events = await play_with_a_flood(keys, tmp_path, at=64)
    assert events == [(kind, "good-1") for kind in ("flooding", "unreachable", "back")]
    machine = ending.summary.machines["good-1"]
    assert (machine.status, ending.summary.outcome) == ("active", "completed")
    assert machine.pulls > 200


async def test_a_covert_run_waits_out_a_flood_and_gives_up_no_pull(tmp_path):
    plan = load(keys := covert.scenario("A", mode="paper"))
    ending, events = await play_with_a_flood(keys, tmp_path, at=5_000)
    assert [kind for kind, _ in events] == ["flooding", "unreachable", "back"]
    assert ending.summary == simulate_seeds(plan, [plan.seed])[0]


async def test_a_covert_run_that_gives_up_names_the_flood(tmp_path):
    keys = covert.scenario("A", mode="paper")
    ending, _ = await play_with_a_flood(keys, tmp_path, at=5_000, returns=False)
    assert ending.summary.outcome == "failed"
    assert "set aside for flooding" in ending.problem
