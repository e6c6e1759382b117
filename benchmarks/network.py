"""Speed over MQTT, and a large fleet's cost: `python -m benchmarks.network`. Needs Mosquitto."""

import asyncio
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from banditfleet.launcher.launch import Launch
from banditfleet.scenario import FleetPlan, load
from banditfleet.simulator import simulate_seeds
from banditfleet_broker.credentials import password
from banditfleet_core.topics import AGENT_USER, machine_user
from benchmarks import bare_mqtt
from benchmarks.targets import at_least, at_most
from tests.support.brokers import Broker

LOCKSTEP_ROUNDS = 2_000


def large_fleet(machines: int) -> FleetPlan:
    """A tenth of the machines are faulty, and h is four fifths."""
    flaky = {"id": "flaky", "count": machines // 10, "noise": {"kind": "defective", "rate": 0.3}}
    good = {"id": "good", "count": machines - machines // 10}
    return load(overrides={"rounds": 10_000, "h": machines * 4 // 5, "machines": [good, flaky]})


async def play(plan: FleetPlan, broker: str, processes: int | None = None):
    """The summary, and the seconds from when all are online to the last round."""
    with TemporaryDirectory() as folder:
        async with Launch(plan, broker=broker, out=Path(folder), processes=processes) as launch:
            await launch.advance(0)
            began = time.perf_counter()
            await launch.advance(plan.agent.rounds - 1)
            seconds = time.perf_counter() - began
            return (await launch.finish()).summary, seconds


def passwords(broker: Broker, ids) -> dict[str, str]:
    return {id: password(broker.secret, machine_user(id)) for id in ids}


async def speed(kind: str) -> None:
    lockstep, batched = load(overrides={"rounds": LOCKSTEP_ROUNDS, "batch": 1}), load()
    ids = list(batched.machine_ids)
    ours, bare = [], []
    with Broker(kind, machines=tuple(ids)) as broker:
        for _ in range(3):
            with bare_mqtt.spawned(broker.port, passwords(broker, ids)):
                agent = password(broker.secret, AGENT_USER)
                bare.append(
                    await bare_mqtt.rounds_per_s(broker.port, agent, ids, 3, LOCKSTEP_ROUNDS)
                )
            ours.append(LOCKSTEP_ROUNDS / (await play(lockstep, broker.url))[1])
        fast = batched.agent.rounds / (await play(batched, broker.url))[1]
    detail = f"{median(ours):,.0f} and {median(bare):,.0f} rounds/s"
    at_least(f"{kind}: lockstep against a bare echo", median(ours) / median(bare), 0.8, detail)
    detail = f"{3 * fast:,.0f} pulls/s"
    at_least(f"{kind}: default batch against lockstep", fast / median(ours), 20, detail)


async def two_hundred_processes() -> None:
    plan = large_fleet(200)
    with Broker("mosquitto", machines=plan.machine_ids) as broker, TemporaryDirectory() as folder:
        began = time.perf_counter()
        with bare_mqtt.spawned(broker.port, passwords(broker, plan.machine_ids)):
            spawn_s = time.perf_counter() - began
        began = time.perf_counter()
        async with Launch(plan, broker=broker.url, out=Path(folder)) as launch:
            await launch.advance(0)
            ours_s = time.perf_counter() - began
            await launch.advance(1_000)
            hosts = [psutil.Process(host.pid) for host in launch.crew.hosts.values()]
            megabytes = sum(host.memory_full_info().pss for host in hosts) / len(hosts) / 1e6
    at_most("200 processes: MB each (PSS), after 1,000 rounds", megabytes, 12)
    detail = f"{ours_s:.1f} and {spawn_s:.1f} s"
    at_most("200 processes: time until online against plain spawn", ours_s / spawn_s, 0.2, detail)


async def a_thousand_machines() -> None:
    per_pull_s = {}
    for machines in 100, 1_000:
        plan = large_fleet(machines)
        summary, seconds = await play(plan, "mosquitto", processes=4)
        assert summary.missed == 0
        assert summary == simulate_seeds(plan, [plan.seed])[0]
        per_pull_s[machines] = seconds / summary.pulls
    detail = f"{seconds:.0f} s, no missed pull, the simulator's summary"
    ratio = per_pull_s[1_000] / per_pull_s[100]
    at_most("1,000 machines: time per pull against 100", ratio, 2, detail)


async def main() -> None:
    await speed("embedded")
    await speed("mosquitto")
    await two_hundred_processes()
    await a_thousand_machines()


if __name__ == "__main__":
    asyncio.run(main())
