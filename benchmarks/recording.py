"""What the run folder costs: `python -m benchmarks.recording`."""

import asyncio
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from banditfleet.record.folder import DATABASE_FILE, claim, read
from banditfleet.runtime.launch import Launch
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.hosting import SqliteJournal
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from benchmarks.targets import at_most


async def play(plan: FleetPlan, folder: Path) -> tuple[float, list[int]]:
    """The run's seconds, and its agent's resident memory after a tenth of it and at its end."""
    began, memory = time.perf_counter(), []
    async with Launch(plan, out=folder) as launch:
        for round in plan.agent.rounds // 10, plan.agent.rounds - 1:
            await launch.advance(round)
            memory.append(psutil.Process(launch.supervisor.agent.pid).memory_info().rss)
        await launch.finish()
    return time.perf_counter() - began, memory


def record_again(source: Path, folder: Path) -> float:
    """The seconds that it takes to make a folder and commit a run's batches as the agent does."""
    with read(source) as record:
        plan = record.plan
        batches = list(record.database.batches())
    began = time.perf_counter()
    with claim(folder, plan) as record:
        record.database.begin_recording()
        journal = SqliteJournal(record.database, plan.machine_ids)
        for batch in batches:
            journal.write_header(batch.header)
            journal.write_batch(batch, {})
            journal.commit()
    return time.perf_counter() - began


def main() -> None:
    plan, longer = load(), load(overrides={"rounds": 1_000_000})
    with TemporaryDirectory(dir=".") as name:  # on a real disk, which /tmp may not be
        folder = Path(name)
        run_s, _ = asyncio.run(play(plan, folder / "default"))
        recording_s = record_again(folder / "default", folder / "again")
        size = (folder / "default" / DATABASE_FILE).stat().st_size
        _, (memory, longer_memory) = asyncio.run(play(longer, folder / "longer"))
    detail = f"{recording_s:.2f} of {run_s:.1f} s"
    at_most("Recording's share of the default run's time", recording_s / run_s, 0.2, detail)
    at_most("Bytes for each pull", size / (plan.agent.rounds * plan.agent.h), 16)
    detail = f"{longer_memory / 1e6:.0f} and {memory / 1e6:.0f} MB"
    at_most("The agent's memory at ten times the rounds", longer_memory / memory, 1.2, detail)


if __name__ == "__main__":
    main()
