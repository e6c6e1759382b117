"""Each feature of the simulator against the reference fleet of `simulator.py`, in CPU time a pull.

Policies, noise models and outages come from their registries, so a new one is measured unasked.
Arguments pick the rows whose names contain them.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from banditfleet.scenario.faults import OUTAGES
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from banditfleet_core.policies import POLICIES
from banditfleet_machines.noise import ATTACKS, MODELS
from benchmarks.simulator import ARMS, reference_fleet, run_time_s
from benchmarks.targets import at_most

ROUNDS = 10**6
STEPS, SENSORS = 100_000, 9
GOOD = {"id": "good", "count": 3}
MEANS = [[mean / 2 for mean in ARMS], ARMS]
DRIFT = [{"at": at, "arms": MEANS[n % 2]} for n, at in enumerate(range(5_000, ROUNDS, 5_000))]


def changed(**keys):
    return load(reference_fleet(ROUNDS), overrides=keys)


def faults() -> Iterator[tuple[str, dict]]:
    """Fifty of each. A machine that is down misses its pulls, so these compare whole runs."""
    starts = range(10_000, ROUNDS, ROUNDS // 50)
    for down, up in OUTAGES.items():
        verbs = [(at + wait, do) for at in starts for wait, do in ((0, down), (2_000, up))]
        yield down, {"faults": [{"at": at, "do": do, "target": "good-1"} for at, do in verbs]}
    stuck = [{"at": 1, "do": "set-noise", "target": "flaky-1", "noise": example("worst-arm")}]
    readmit = [{"at": at, "do": "readmit", "target": "flaky-1"} for at in starts]
    yield "readmit", {"faults": stuck + readmit}
    yield "readmit_after", {"faults": stuck, "exclusion.readmit_after": 100}


def example(name):
    settings = getattr(MODELS[name], "SETTINGS", {})
    needed = {key: setting.example for key, setting in settings.items() if setting.required}
    return ({"kind": "corrupted", "attack": name} if name in ATTACKS else {"kind": name}) | needed


def features(folder):
    for name in POLICIES:
        yield f"policy {name}", lambda name=name: changed(**{"policy.name": name})
    for name in MODELS:  # With h = N a convicted machine stays, so its noise is timed to the end.
        machines = [GOOD, {"id": "bad", "count": 2, "noise": example(name)}]
        keys = {"machines": machines, "h": 5, "exclusion.honest": 3}
        yield f"noise {name}", lambda keys=keys: changed(**keys)
    yield "drift", lambda: changed(drift=DRIFT)
    yield "reward_sd", lambda: changed(reward_sd=0.05)
    yield "trace", lambda: traced(folder / "trace.csv")
    yield "trace in order", lambda: in_order(folder / "log.csv")


def traced(path):
    rng = np.random.default_rng(1)
    rows = [
        (f"m{machine}", arm, reward)
        for machine in range(5)
        for arm, mean in enumerate(ARMS)
        for reward in rng.normal(mean, 0.03, 1_000).clip(0, 1).round(3)
    ]
    pd.DataFrame(rows, columns=["machine", "arm", "reward"]).to_csv(path, index=False)
    return load({"trace": path, "rounds": ROUNDS, "h": 3, "seed": 1})


def in_order(path):
    """Nine sound sensors, with one reading in twenty lost."""
    rng = np.random.default_rng(1)
    air = 20 + 5 * np.sin(np.arange(STEPS) / 115)
    readings = (air[:, None] + rng.normal(0, 0.2, (STEPS, SENSORS))).round(2)
    readings[rng.random(readings.shape) < 0.05] = np.nan
    times = pd.date_range("2026-01-01", periods=STEPS, freq="2min", name="time")
    pd.DataFrame(readings, times).add_prefix("s").to_csv(path)
    return load({"trace": path, "reward_range": [-40, 125], "in_order": True, "h": 5, "seed": 1})


def pull_ns(plan):
    return 1e9 * run_time_s(plan, runs=3) / (plan.agent.rounds * plan.agent.h)


def compare(name, plan, baseline, target):
    ours, theirs = pull_ns(plan), pull_ns(baseline)
    at_most(name, ours / theirs, target, f"{ours:.1f} ns against {theirs:.1f}")


def main(folder, wanted):
    simulate_seeds(reference_fleet(100), [0])
    for name, keys in faults():
        if any(word in name for word in wanted):
            compare(f"With {name} against without", changed(**keys), changed(), 1.5)
    for name, plan in features(folder):
        if any(word in name for word in wanted):
            compare(f"With {name} against the reference fleet", plan(), changed(), 5)
    if any(word in "drift and trials" for word in wanted):
        without = changed(drift=DRIFT, **{"exclusion.trials": False})
        compare("With drift and trials against drift alone", changed(drift=DRIFT), without, 1.2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), sys.argv[1:] or [""])
