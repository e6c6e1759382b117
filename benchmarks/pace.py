"""The pace that a fleet keeps beside odd devices: `python -m benchmarks.pace`. Needs Mosquitto."""

import asyncio
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import banditfleet
from banditfleet.runtime.launch import Launch
from banditfleet.scenario.loading import load
from benchmarks.targets import at_least
from tests.support.brokers import Broker
from tests.support.devices import SENSOR, pi, scenario

ROUND_S, WARM_UP, ROUNDS = 0.1, 20, 600
SLOW = (
    f"{SENSOR}import time\nread = lambda arm, read=read: time.sleep({3.5 * ROUND_S}) or read(arm)"
)
DEVICES = {
    "sound-1": {},
    "sound-2": {},
    "sound-3": {},
    "sleeper": {"sleep_s": 10 * ROUND_S},
    "slow": {"sensor": SLOW},
    "silent": {},  # it loses power after the warm-up
}


async def main() -> None:
    plan = load(scenario(DEVICES, h=3, rounds=WARM_UP + ROUNDS + 1, round_s=ROUND_S))
    with Broker("mosquitto", plan.machine_ids) as broker, TemporaryDirectory() as name:
        folder, devices = Path(name), {}
        with ExitStack() as stack:
            for id, options in DEVICES.items():
                (folder / id).mkdir()
                devices[id] = pi(broker, id, folder / id, **options)
                devices[id].power_on()
                stack.callback(devices[id].power_off)
            async with Launch(plan, broker=broker.url, out=folder / "run") as launch:
                await launch.advance(WARM_UP)
                devices["silent"].power_off()
                began, wakes = time.perf_counter(), devices["sleeper"].output.count("Connected")
                await launch.advance(WARM_UP + ROUNDS)
                seconds = time.perf_counter() - began
                wakes = devices["sleeper"].output.count("Connected") - wakes
                result = await launch.finish()
        assert banditfleet.verify(folder / "run")
        pulls = result.columns
    measured = (pulls["reward"] >= 0) & (pulls["round"] > WARM_UP)
    read = {id: int((measured & (pulls["machine"] == m)).sum()) for m, id in enumerate(DEVICES)}
    measure = "pace beside a sleeper, a slow and a silent device against round_s"
    at_least(measure, ROUNDS * ROUND_S / seconds, 0.95, f"{seconds:.2f} s; readings: {read}")
    at_least(
        "the sleeper's readings for each wake", read["sleeper"] / wakes, 0.95, f"{wakes} wakes"
    )


if __name__ == "__main__":
    asyncio.run(main())
