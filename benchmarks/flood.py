"""The fleet's pace beside one flooding device: `python -m benchmarks.flood`. Needs Mosquitto."""

import asyncio
import io
import time
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from banditfleet.runtime.launch import Launch
from banditfleet.scenario.loading import load
from benchmarks.targets import at_least
from tests.support.brokers import Broker
from tests.support.devices import scenario
from tests.support.floods import flooder

ROUNDS = 40_000


async def rounds_per_s(kind: str, padding: int | None) -> float:
    """Of four emulated machines and a device, which floods from the first check on, or never."""
    plan = load(scenario(["device"], 4, h=3, rounds=ROUNDS))
    with Broker(kind, plan.machine_ids) as broker, TemporaryDirectory() as name:
        folder = Path(name)
        device = flooder(broker, "device", folder, padding=padding or 0)
        with redirect_stdout(io.StringIO()), device:
            async with Launch(plan, broker=broker.url, out=folder / "run") as launch:
                await launch.advance(64)
                if padding is not None:
                    (folder / "flood").touch()
                began = time.perf_counter()
                await launch.advance(ROUNDS - 1)
                seconds = time.perf_counter() - began
                events = (await launch.finish()).events
    away = {event.machine for event in events if event.kind == "unreachable"}
    assert away == (set() if padding is None else {"device"}), away
    return (ROUNDS - 65) / seconds


async def main() -> None:
    for kind in "embedded", "mosquitto":
        clean = await rounds_per_s(kind, None)
        for size, padding in ("small", 0), ("480 kB", 480_000):
            flooded = await rounds_per_s(kind, padding)
            measure = f"{kind}: pace under a flood of {size} messages against none"
            at_least(measure, flooded / clean, 0.5, f"{flooded:,.0f} and {clean:,.0f} rounds/s")


if __name__ == "__main__":
    asyncio.run(main())
