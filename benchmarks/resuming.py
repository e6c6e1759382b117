"""What a run's age costs: `python -m benchmarks.resuming`."""

import asyncio
import shutil
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from banditfleet.runtime.launch import Launch
from banditfleet.scenario.loading import load
from benchmarks.targets import at_most
from tests.support.records import recorded

SCENARIO = {
    "rounds": 10**9,
    "h": 1,
    "seed": 1,
    "arms": [0.9, 0.5],
    "machines": [{"id": "good", "count": 3}],
    "exclusion": {"check_every": 256},
}
AGES = 10**5, 10**7
CHECKS = 200


async def resume(folder: Path, age: int) -> tuple[float, float, int]:
    """The seconds until a new round is recorded, and the agent's CPU for a check and its memory."""
    began = time.perf_counter()
    async with Launch(load(SCENARIO), out=folder) as launch:
        await launch.advance(age + 1)
        resuming_s = time.perf_counter() - began
        agent = psutil.Process(launch.supervisor.agent.pid)
        before_s = sum(agent.cpu_times()[:2])
        await launch.advance(age + 1 + CHECKS * SCENARIO["exclusion"]["check_every"])
        check_s, memory = (sum(agent.cpu_times()[:2]) - before_s) / CHECKS, agent.memory_info().rss
        launch.supervisor.stop()
        await launch.finish()
    return resuming_s, check_s, memory


def main() -> None:
    with TemporaryDirectory() as name:
        folders = {age: recorded(Path(name, str(age)), SCENARIO, until=age) for age in AGES}
        figures = {age: [] for age in AGES}
        for trial in range(5):
            for age, folder in folders.items():
                copy = shutil.copytree(folder, f"{folder}-{trial}")
                figures[age].append(asyncio.run(resume(Path(copy), age)))
    young, old = (map(median, zip(*figures[age], strict=True)) for age in AGES)
    measures = [
        ("Time to resume", 2, 1, "s"),
        ("The agent's time from one check to the next", 1.2, 1e3, "ms"),
        ("The agent's memory", 1.2, 1e-6, "MB"),
    ]
    for (measure, target, scale, unit), before, after in zip(measures, young, old, strict=True):
        detail = f"{scale * after:.3g} and {scale * before:.3g} {unit}"
        at_most(f"{measure}, 10^7 rounds against 10^5", after / before, target, detail)


if __name__ == "__main__":
    main()
