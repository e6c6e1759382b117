"""The compiled simulator against other UCB loops, and its growth with cores, rounds and machines.

The work is three honest machines and two defective at rate 0.01, for a million rounds of ct-ucb
under the calibrated rules. Times leave compilation out, and are CPU time unless they compare cores.
The first run gives SMPyBandits and river an environment each, in the user's cache folder.
"""

import os
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.scenario.planning import MAX_MACHINE_ARMS
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from banditfleet_agent.comparison.state import new_state
from banditfleet_agent.evidence import new_evidence
from banditfleet_agent.roster import new_roster
from banditfleet_core.protocol import MAX_ARMS, MAX_MACHINES
from benchmarks.targets import at_least, at_most

ARMS = [0.9, 0.7, 0.5, 0.3, 0.1]
RIVALS = Path(__file__).with_name("ucb_rivals.py")
REQUIREMENTS = {"smpybandits": ["SMPyBandits==0.9.7", "scipy==1.13.1"], "river": ["river"]}
SPEED_TARGETS = [
    ("smpybandits", "SMPyBandits' UCB", 700),
    ("river", "river's bandit.UCB", 230),
    ("plain", "a plain-Python loop", 15),
    ("limit", "a bare Numba loop", 0.25),
]


def reference_fleet(rounds=10**6, scale=1):
    flaky = {"id": "flaky", "count": 2 * scale, "noise": {"kind": "defective", "rate": 0.01}}
    machines = [{"id": "good", "count": 3 * scale}, flaky]
    return load({"rounds": rounds, "h": 3 * scale, "seed": 1, "arms": ARMS, "machines": machines})


def best_time_s(job, clock=time.process_time, repeats=5):
    times_s = []
    for _ in range(repeats):
        start = clock()
        job()
        times_s.append(clock() - start)
    return min(times_s)


def run_time_s(plan, runs, repeats=5):
    return best_time_s(lambda: simulate_seeds(plan, range(runs), threads=1), repeats=repeats) / runs


def python_for(rival):
    if rival not in REQUIREMENTS:
        return sys.executable
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "banditfleet" / "benchmarks" / rival
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*install, *REQUIREMENTS[rival]], check=True)
        (folder / "ready").touch()
    return python


def pulls_per_s(rival, loop=None):
    printed = subprocess.check_output([python_for(rival), RIVALS, loop or rival], text=True)
    return float(printed.splitlines()[-1])


def peak_memory_mb(rounds):
    """That of a fresh process. It reads its own, since a child's rusage starts at its parent's."""
    script = (
        "from benchmarks.simulator import *;"
        f"simulate_seeds(reference_fleet({rounds}), [1]);"
        "print(Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
    )
    return int(subprocess.check_output([sys.executable, "-c", script])) / 1024


def largest_scores_gb():
    """Over the shapes of fleet that reach the limit on machines times arms. None is filled."""
    sizes = []
    for machines in 64, MAX_MACHINE_ARMS // MAX_ARMS, MAX_MACHINES:
        arms = [0.5] * min(MAX_MACHINE_ARMS // machines, MAX_ARMS)
        fleet = [{"id": "m", "count": machines}]
        agent = load({"rounds": 10**9, "h": 1, "arms": arms, "machines": fleet}).agent
        sizes.append(new_state(agent, new_evidence(agent), new_roster(machines)).scores.nbytes)
    return max(sizes) / 1e9


def command_time_s(*arguments):
    def command():
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)

    return best_time_s(command, time.perf_counter, repeats=3)


def main():
    plan = reference_fleet()
    simulate_seeds(plan, [0])

    for rival, name, target in SPEED_TARGETS:
        theirs, ours = pulls_per_s(rival), 3 * 10**6 / run_time_s(plan, runs=5)
        detail = f"{ours:,.0f} against {theirs:,.0f}"
        at_least(f"Pulls/s against {name}", ours / theirs, target, detail)

    one_s, two_s = (
        best_time_s(lambda n=threads: simulate_seeds(plan, range(20), n), time.perf_counter)
        for threads in (1, 2)
    )
    at_least("Two cores against one", one_s / two_s, 1.7)

    base_s = run_time_s(plan, runs=10)
    at_most("Time for ten times the rounds", run_time_s(reference_fleet(10**7), 1) / base_s, 12)
    for scale in 10, 200:  # with every machine a peer, and with a panel
        large_s = run_time_s(reference_fleet(scale=scale), runs=1, repeats=1) / scale
        at_most(f"Time per pull at {5 * scale:,} machines against 5", large_s / base_s, 4)
    at_most("Gigabytes of scores at the limits", largest_scores_gb(), 4)

    short_mb, long_mb = peak_memory_mb(10**6), peak_memory_mb(10**8)
    at_most("Peak memory at 10^8 rounds against 10^6", long_mb / short_mb, 1.2, f"{long_mb:.0f} MB")

    with tempfile.TemporaryDirectory() as folder:
        scenario = load().save(Path(folder))
        simulate_s = command_time_s("-m", "banditfleet", "simulate", scenario)
    import_s = command_time_s("-c", "import numba")
    detail = f"{simulate_s:.2f} s against {import_s:.2f} s"
    at_most("A second simulate against importing Numba", simulate_s / import_s, 4, detail)


if __name__ == "__main__":
    main()
