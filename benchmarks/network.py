"""What runs over MQTT cost: `python -m benchmarks.network [PART ...]`. Needs Mosquitto."""

import asyncio
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from banditfleet.runtime.launch import Launch
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from banditfleet.tasks.fleet.summary import Summary
from banditfleet_core.mqtt.credentials import password
from banditfleet_core.protocol.topics import AGENT_USER, machine_user
from benchmarks import bare_mqtt
from benchmarks.targets import at_least, at_most
from tests.support.brokers import Broker

LOCKSTEP_ROUNDS = 2_000


def large_fleet(machines: int, rounds: int) -> FleetPlan:
    """A tenth of the machines are faulty, and h is four fifths."""
    flaky = {"id": "flaky", "count": machines // 10, "noise": {"kind": "defective", "rate": 0.3}}
    good = {"id": "good", "count": machines - machines // 10}
    return load(overrides={"rounds": rounds, "h": machines * 4 // 5, "machines": [good, flaky]})


def cpu_s() -> float:
    """The CPU time of this process and of all its descendants, alive or not."""
    total, own = 0.0, psutil.Process()
    for process in own, *own.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


class Played(NamedTuple):
    summary: Summary
    rounds_s: float  # CPU time from when all are online to the last round
    whole_s: float  # CPU time with the start and the end included
    lost: int  # connections


async def play(plan: FleetPlan, broker: str, processes: int | None = None) -> Played:
    with TemporaryDirectory() as folder:
        launched = cpu_s()
        async with Launch(plan, broker=broker, out=Path(folder), processes=processes) as launch:
            await launch.advance(0)
            began = cpu_s()
            await launch.advance(plan.agent.rounds - 1)
            ended = cpu_s()
            summary = (await launch.finish()).summary
        logs = "".join(log.read_text() for log in Path(folder).glob("logs/*.log"))
        lost = logs.count("Connected to ") - len(plan.machine_ids) - 1
        return Played(summary, ended - began, max(ended, cpu_s()) - launched, lost)


def passwords(broker: Broker, ids) -> dict[str, str]:
    return {id: password(broker.secret, machine_user(id)) for id in ids}


async def speed_on(kind: str) -> None:
    lockstep, batched = load(overrides={"rounds": LOCKSTEP_ROUNDS, "batch": 1}), load()
    ids = list(batched.machine_ids)
    ours, bare = [], []
    with Broker(kind, machines=tuple(ids)) as broker:
        agent = password(broker.secret, AGENT_USER)
        for _ in range(3):
            with bare_mqtt.spawned(broker.port, passwords(broker, ids)):
                began = cpu_s()
                await bare_mqtt.play(broker.port, agent, ids, 3, LOCKSTEP_ROUNDS)
                bare.append((cpu_s() - began) / LOCKSTEP_ROUNDS)
            ours.append((await play(lockstep, broker.url)).rounds_s / LOCKSTEP_ROUNDS)
        batched_s = (await play(batched, broker.url)).rounds_s / batched.agent.rounds
    ours_s, bare_s = median(ours), median(bare)
    detail = f"{1e3 * ours_s:.2f} and {1e3 * bare_s:.2f} ms a round"
    at_least(f"{kind}: lockstep against a bare echo", bare_s / ours_s, 1.4, detail)
    detail = f"{1e6 * batched_s / 3:.1f} µs a pull"
    at_least(f"{kind}: default batch against lockstep", ours_s / batched_s, 20, detail)


async def speed() -> None:
    await speed_on("embedded")
    await speed_on("mosquitto")


async def two_hundred_processes() -> None:
    plan = large_fleet(200, 10_000)
    with Broker("mosquitto", machines=plan.machine_ids) as broker, TemporaryDirectory() as folder:
        began = time.perf_counter()
        with bare_mqtt.spawned(broker.port, passwords(broker, plan.machine_ids)):
            spawn_s = time.perf_counter() - began
        began = time.perf_counter()
        async with Launch(plan, broker=broker.url, out=Path(folder)) as launch:
            await launch.advance(0)
            ours_s = time.perf_counter() - began
            await launch.advance(1_000)
            hosts = [psutil.Process(host.pid) for host in launch.supervisor.hosts.values()]
            megabytes = sum(host.memory_full_info().pss for host in hosts) / len(hosts) / 1e6
    at_most("200 processes: MB each (PSS), after 1,000 rounds", megabytes, 12)
    detail = f"{ours_s:.1f} and {spawn_s:.1f} s"
    at_most("200 processes: time until online against plain spawn", ours_s / spawn_s, 0.2, detail)


async def play_without_a_fault(machines: int, rounds: int) -> Played:
    plan = large_fleet(machines, rounds)
    played = await play(plan, "mosquitto", processes=4)
    same = played.summary == simulate_seeds(plan, [plan.seed])[0]
    name = f"{machines:,} machines"
    at_most(f"{name}: missed pulls", played.summary.missed, 0, f"{played.whole_s:.1f} s of CPU")
    at_most(f"{name}: lost connections", played.lost, 0)
    at_most(f"{name}: summaries that differ from the simulator's", not same, 0)
    return played


async def a_thousand_machines() -> None:
    small, large = [await play_without_a_fault(machines, 2_000) for machines in (100, 1_000)]
    small_s, large_s = (each.rounds_s / each.summary.pulls for each in (small, large))
    detail = f"{1e6 * large_s:.1f} µs"
    at_most("1,000 machines: time per pull against 100", large_s / small_s, 2, detail)


async def a_thousand_logins() -> None:
    """It shows any work that the embedded broker does for all clients at each one's login."""
    plan = large_fleet(1_000, 2)
    embedded_s, mosquitto_s = [
        (await play(plan, broker, processes=4)).whole_s for broker in ("embedded", "mosquitto")
    ]
    measure = "1,000 machines: start and end, embedded against Mosquitto"
    at_most(
        measure, embedded_s / mosquitto_s, 2, f"{embedded_s:.1f} and {mosquitto_s:.1f} s of CPU"
    )


async def ten_thousand_machines() -> None:
    await play_without_a_fault(10_000, 256)


PARTS = {
    "speed": speed,
    "200": two_hundred_processes,
    "1000": a_thousand_machines,
    "logins": a_thousand_logins,
    "10000": ten_thousand_machines,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"There is no part {min(unknown)}. Give any of: {', '.join(PARTS)}")
    for part in sys.argv[1:] or PARTS:
        asyncio.run(PARTS[part]())
