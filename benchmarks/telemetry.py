"""The pace of 1,000 emulated sensors: `python -m benchmarks.telemetry`. Needs Mosquitto."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import banditfleet
from benchmarks.targets import at_least

SENSORS, ROUNDS = 1_000, 40
WATCH = ["banditfleet", "watch", "{broker}", "{topic}", "--value=t", "--out={folder}/log.csv"]


def measure(broker: str, processes: int | None, round_s: float) -> None:
    """By what a client receives, while one more sensor is dead."""
    scenario = {
        "rounds": ROUNDS,
        "round_s": round_s,
        "seed": 1,
        "arms": [0.6],
        "reward_sd": 0.002,
        "telemetry": {"payload": '{"t": {value}, "time": "{time}"}', "range": [-10, 40]},
        "machines": [{"id": "sensor", "count": SENSORS}, {"id": "dead"}],
        "faults": [{"at": 10, "do": "kill", "target": "dead"}],
        "clients": [{"id": "watch", "command": WATCH}],
    }
    with TemporaryDirectory() as name:
        out = Path(name, "run")
        banditfleet.run(scenario, broker=broker, processes=processes, out=out)
        log = pd.read_csv(out / "clients/watch/log.csv", parse_dates=["time"])
    times = log[log.value.notna() & (log.sensor != "dead")].groupby("sensor").time
    paces = (times.count() - 1) * round_s / (times.max() - times.min()).dt.total_seconds()
    assert len(paces) == SENSORS
    hosts = f"{processes} processes" if processes else "a process each"
    detail = f"{times.count().sum():,} of {SENSORS * ROUNDS:,} readings came"
    at_least(f"slowest pace at {round_s:g} s, {broker}, {hosts}", paces.min(), 0.95, detail)


if __name__ == "__main__":
    measure("embedded", None, 1.0)
    measure("mosquitto", None, 1.0)
    measure("embedded", 2, 1.0)
    measure("mosquitto", 2, 0.25)
