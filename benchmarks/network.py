"""What runs over MQTT cost: `python -m benchmarks.network [PART ...]`. Needs Mosquitto."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from banditfleet.runtime.children import allow_open_files
from banditfleet.runtime.launch import Launch
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from banditfleet.tasks.fleet.summary import Summary
from banditfleet_broker.mosquitto import SETTINGS
from banditfleet_core.mqtt.credentials import password
from banditfleet_core.protocol import MAX_MACHINES
from banditfleet_core.protocol.topics import AGENT_USER, machine_topic, machine_user
from benchmarks import bare_mqtt
from benchmarks.reading import cpu_s as command_cpu_s
from benchmarks.targets import at_least, at_most
from tests.support.brokers import Broker, free_port, mosquitto
from tests.support.commands import COMMAND

LOCKSTEP_ROUNDS = 2_000
BRIDGED_BROKERS = 4


def large_fleet(machines: int, rounds: int, stuck: int = 0) -> FleetPlan:
    """A tenth of the machines are faulty, and h is four fifths. The `stuck` are excluded soon."""
    faulty = machines // 10
    groups = [
        {"id": "good", "count": machines - faulty},
        {"id": "flaky", "count": faulty - stuck, "noise": {"kind": "defective", "rate": 0.3}},
        {"id": "stuck", "count": stuck, "noise": {"kind": "stuck-command", "arm": 4}},
    ]
    groups = [group for group in groups if group["count"]]
    return load(overrides={"rounds": rounds, "h": machines * 4 // 5, "machines": groups})


def cpu_s() -> float:
    """The CPU time of this process and of all its descendants, alive or not."""
    total, own = 0.0, psutil.Process()
    for process in own, *own.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def own_cpu_s(*processes: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


class Played(NamedTuple):
    summary: Summary
    rounds_s: float  # CPU time from when all are online to the last round
    agent_s: float  # the agent's part of that
    mosquitto_s: float  # and Mosquitto's
    whole_s: float  # CPU time with the start and the end included
    agent_bytes: int
    lost: int  # connections


async def play(plan: FleetPlan, broker: str, processes: int | None = None) -> Played:
    with TemporaryDirectory() as folder:
        return await measure(Launch(plan, broker=broker, out=Path(folder), processes=processes))


async def measure(launch: Launch) -> Played:
    launched = cpu_s()
    async with launch:
        await launch.advance(0)
        agent = psutil.Process(launch.supervisor.agent.pid)
        children = psutil.Process().children(recursive=True)
        brokers = [child for child in children if child.name() == "mosquitto"]
        began = cpu_s(), own_cpu_s(agent), own_cpu_s(*brokers)
        await launch.advance(launch.plan.agent.rounds - 1)
        ended = cpu_s(), own_cpu_s(agent), own_cpu_s(*brokers)
        agent_bytes = agent.memory_info().rss
        summary = (await launch.finish()).summary
    logs = "".join(log.read_text() for log in launch.folder.glob("logs/*.log"))
    lost = logs.count("Connected to ") - len(launch.plan.machine_ids) - 1
    spent = (end - start for start, end in zip(began, ended, strict=True))
    return Played(summary, *spent, max(ended[0], cpu_s()) - launched, agent_bytes, lost)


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


def report_faults(plan: FleetPlan, played: Played) -> None:
    same = played.summary == simulate_seeds(plan, [plan.seed])[0]
    name = f"{len(plan.machine_ids):,} machines"
    at_most(f"{name}: missed pulls", played.summary.missed, 0, f"{played.whole_s:.1f} s of CPU")
    at_most(f"{name}: lost connections", played.lost, 0)
    at_most(f"{name}: summaries that differ from the simulator's", not same, 0)


def report_agent(played: Played, most: float) -> None:
    """The baseline is the CPU time in which Mosquitto carries the same messages."""
    detail = (
        f"{1e6 * played.agent_s / played.summary.pulls:.2f} µs a pull, "
        f"{played.agent_s / played.rounds_s:.0%} of all, {played.agent_bytes / 1e6:,.0f} MB"
    )
    measure = f"{len(played.summary.machines):,} machines: the agent's time against Mosquitto's"
    at_most(measure, played.agent_s / played.mosquitto_s, most, detail)


async def play_without_a_fault(machines: int, rounds: int) -> Played:
    plan = large_fleet(machines, rounds)
    played = await play(plan, "mosquitto", processes=4)
    report_faults(plan, played)
    return played


async def a_thousand_machines() -> None:
    small, large = [await play_without_a_fault(machines, 2_000) for machines in (100, 1_000)]
    small_s, large_s = (each.rounds_s / each.summary.pulls for each in (small, large))
    detail = f"{1e6 * large_s:.1f} µs"
    at_most("1,000 machines: time per pull against 100", large_s / small_s, 2, detail)
    report_agent(large, 2)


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
    report_agent(await play_without_a_fault(10_000, 256), 2)


@contextmanager
def bridged_brokers(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """The URLs of a Mosquitto for the agent, and of those that it is bridged to.

    One broker would need more open files and more ports than many computers allow.
    """
    allow_open_files(MAX_MACHINES // BRIDGED_BROKERS + 1)
    with ExitStack() as stack:

        def start(more: str = "") -> int:
            (own := folder / str(port := free_port())).mkdir()
            settings = f"{SETTINGS}allow_anonymous true\nlistener {port} 127.0.0.1\n{more}"
            stack.enter_context(mosquitto(own, settings))
            return port

        ports = [start() for _ in range(BRIDGED_BROKERS)]
        bridges = "".join(
            f"connection to-{port}\naddress 127.0.0.1:{port}\ncleansession true\n"
            f"topic {machine_topic(None, None, 'request')} out 0\n"
            f"topic {machine_topic(None, None, 'report')} in 0\n"
            for port in ports
        )
        hub, *others = (f"mqtt://127.0.0.1:{port}" for port in (start(bridges), *ports))
        yield hub, others


class BridgedLaunch(Launch):
    """Each process of machines connects to the next of these brokers."""

    def __init__(self, plan: FleetPlan, hub: str, brokers: list[str], out: Path) -> None:
        super().__init__(plan, broker=hub, out=out, processes=len(brokers))
        self._hub, self._brokers = hub, cycle(brokers)

    def _make_room(self) -> None:
        """`bridged_brokers` has done that, and each broker has ports of its own."""

    async def _start_machines(self, ids: list[str]) -> None:
        self._inner_url = next(self._brokers)
        await super()._start_machines(ids)
        self._inner_url = self._hub


async def the_most_machines() -> None:
    plan = large_fleet(MAX_MACHINES, 256, stuck=1_000)
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with bridged_brokers(folder) as urls:
            played = await measure(BridgedLaunch(plan, *urls, folder / "run"))
        report_faults(plan, played)
        report_agent(played, 2)
        for command in "verify", "report":
            spent_s = command_cpu_s(*COMMAND, command, "run", cwd=folder)
            name = f"{MAX_MACHINES:,} machines: {command} against the run"
            at_most(name, spent_s / played.whole_s, 0.5, f"{spent_s:.0f} s of CPU")


PARTS = {
    "speed": speed,
    "200": two_hundred_processes,
    "1000": a_thousand_machines,
    "logins": a_thousand_logins,
    "10000": ten_thousand_machines,
    "most": the_most_machines,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"There is no part {min(unknown)}. Give any of: {', '.join(PARTS)}")
    for part in sys.argv[1:] or PARTS:
        asyncio.run(PARTS[part]())
