"""Users' files and classes in the simulator, on the fleet of `simulator.py`. Times are CPU time."""

import shutil
import tempfile
import time
from pathlib import Path

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from banditfleet_core.policies import ct_ucb
from benchmarks.simulator import pulls_per_s, reference_fleet, run_time_s
from benchmarks.targets import at_least, at_most

THOMPSON = Path(__file__).parents[1] / "examples" / "thompson.py"
IDLE = "class Idle:\n    def command(self, history):\n        return 0\n"


def with_policy(folder, name, rounds=10**6):
    return load(reference_fleet(rounds).save(folder), overrides={"policy.name": name})


def pull_ns(plan, runs):
    simulate_seeds(plan, [0])
    return 1e9 * run_time_s(plan, runs) / (plan.agent.rounds * plan.agent.h)


def main(folder):
    shutil.copy(ct_ucb.__file__, folder / "mine.py")
    shutil.copy(THOMPSON, folder)
    (folder / "idle.py").write_text(IDLE)

    built_in, own = pull_ns(reference_fleet(), 5), pull_ns(with_policy(folder, "mine.py"), 5)
    detail = f"{own:.1f} ns against {built_in:.1f} ns a pull"
    at_most("An index file against the built-in CT-UCB", own / built_in, 1.5, detail)

    theirs = 1e9 / pulls_per_s("smpybandits", "thompson")
    ours = pull_ns(with_policy(folder, "thompson.py"), 1)
    detail = f"{ours:.0f} ns against {theirs:,.0f} ns a pull"
    at_least("Thompson sampling as a file against SMPyBandits'", theirs / ours, 100, detail)

    plain, idle = 1e9 / pulls_per_s("plain"), pull_ns(with_policy(folder, "idle:Idle", 10**5), 1)
    detail = f"{idle:,.0f} ns against {plain:,.0f} ns a pull"
    at_most("A class that does nothing against a plain-Python loop", idle / plain, 8, detail)

    with (folder / "mine.py").open("a") as file:
        file.write("# edited\n")
    start = time.process_time()
    simulate_seeds(with_policy(folder, "mine.py", 1_000), [0])
    at_most("Seconds from editing a file to its first result", time.process_time() - start, 2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
