"""What a Dask cluster adds to a run. It has three workers on loopback, so no network counts."""

import asyncio
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from banditfleet.runtime.launch import Launch
from banditfleet.scenario.loading import load
from benchmarks.network import cpu_s, large_fleet
from benchmarks.targets import at_most
from tests.support.clusters import Cluster

FLEETS = {
    "The default scenario": (load, None),
    "1,000 machines in 6 processes": (lambda: large_fleet(1_000, 2_000), 6),
}


async def whole_run_s(plan, processes, scheduler=None) -> float:
    """CPU time of all processes, Dask's among them."""
    with TemporaryDirectory() as folder:
        began = cpu_s()
        options = {"broker": "mosquitto", "processes": processes, "scheduler": scheduler}
        async with Launch(plan, out=Path(folder), **options) as launch:
            await launch.finish()
        return cpu_s() - began


async def lose_a_worker(address, worker) -> None:
    """Wall time until the next round has been played, against that from the launch to the first."""
    with TemporaryDirectory() as folder:
        began = time.monotonic()
        plan, options = large_fleet(1_000, 64), {"broker": "mosquitto", "processes": 6}
        async with Launch(plan, out=Path(folder), scheduler=address, **options) as launch:
            await launch.advance(1)
            killed_at = time.monotonic()
            worker.kill()
            await launch.advance(2)
            pause_s = time.monotonic() - killed_at
            summary = (await launch.finish()).summary
    measure = "The pause for a killed worker against the run's start"
    at_most(measure, pause_s / (killed_at - began), 2, f"{pause_s:.1f} s")
    at_most("Pulls missed for that", summary.missed, 0)


async def main() -> None:
    with TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        worker, *_ = cluster.add_workers(3).values()
        for name, (make_plan, processes) in FLEETS.items():
            pairs = [
                [await whole_run_s(make_plan(), processes, at) for at in (cluster.address, None)]
                for _ in range(3)
            ]
            there_s, here_s = map(median, zip(*pairs, strict=True))
            detail = f"{there_s:.1f} s against {here_s:.1f} s"
            at_most(f"{name}: CPU time on a cluster against here", there_s / here_s, 1.5, detail)
        await lose_a_worker(cluster.address, worker)


if __name__ == "__main__":
    asyncio.run(main())
