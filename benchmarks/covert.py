"""The covert simulator against plain Python with SLSQP, and the planner's growth with the arms.

Times are CPU seconds on one thread, after compiling.
"""

import time
from unittest.mock import patch

import numpy as np
from scipy.optimize import minimize

from banditfleet.scenario.loading import load
from banditfleet.tasks.covert.simulation import simulate_seeds
from banditfleet.tasks.covert.summary import settings_of
from banditfleet_agent.covert import planner, strategy
from banditfleet_agent.covert.ledger import overlaps
from banditfleet_agent.jit.compiling import compiled
from banditfleet_core.streams import machine_seed
from banditfleet_machines.covert import gaussian_reward, reward_key
from benchmarks.targets import at_least, at_most

INSTANCE_B = {
    "task": "covert",
    "arms": [1.0, 0.5, 0.0],
    "warden": [0.4, 0.6, -0.5],
    "eta": 0.05,
    "delta": 1e-4,
}
RUNS, BASELINE_RUNS = 1_000, 20


def slsqp_plan(overlap, price, counts, leader, bounds):
    """`planner.plan` by SLSQP, well scaled, with exact gradients and a feasible start."""
    rivals = np.delete(np.arange(len(counts)), leader)
    unit = 2 / bounds[rivals].min()
    scale = unit**2 * overlap.trace() / 2 + price * unit * len(counts)

    def cost(x):
        slopes = overlap @ (unit * x)
        return unit * x @ (slopes / 2 + price) / scale, unit * (slopes + price) / scale

    def slack(x):
        inverse = 1 / (counts + unit * x)
        return 1 - (inverse[leader] + inverse[rivals]) / bounds[rivals]

    def slack_gradient(x):
        falls = np.diag(unit / (counts + unit * x) ** 2)
        return (falls[leader] + falls[rivals]) / bounds[rivals, None]

    found = minimize(
        cost,
        np.ones(len(counts)),
        jac=True,
        method="SLSQP",
        bounds=[(0, None)] * len(counts),
        constraints={"type": "ineq", "fun": slack, "jac": slack_gradient},
    )
    return unit * found.x


def baseline_pulls(plan):
    agent, key = strategy.Strategy(settings_of(plan)), reward_key(machine_seed(plan.seed, "sensor"))
    with patch.object(strategy, "plan", slsqp_plan):
        while agent.outcome is None:
            agent.observe(gaussian_reward(plan.arms[agent.arm], key, agent.ledger.pulls))
    return agent.ledger.pulls


def timed(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def one_plan(overlap, price, counts, leader, bounds):
    return planner.plan(overlap, price, counts, leader, bounds)


def seconds_per_plan(solve, arms):
    """The warden's means have both signs, so some arms are pulled as cover: the costly case."""
    random, problems = np.random.default_rng(arms), []
    for _ in range(40):
        counts = random.integers(5, 200, arms).astype(float)
        bounds = (1 / counts[0] + 1 / counts) * random.uniform(0.05, 1, arms)
        problems.append((overlaps(random.uniform(-1, 1, arms)), 0.03, counts, 0, bounds))
    solve(*problems[0])
    return timed(lambda: [solve(*problem) for problem in problems])[0] / len(problems)


def main():
    plan = load(INSTANCE_B)
    simulate_seeds(plan, [0])
    ours_s, runs = timed(lambda: simulate_seeds(plan, range(RUNS), threads=1))
    theirs_s, pulls = timed(
        lambda: [baseline_pulls(plan.with_seed(seed)) for seed in range(BASELINE_RUNS)]
    )
    ours_ms, theirs_ms = 1e3 * ours_s / RUNS, 1e3 * theirs_s / BASELINE_RUNS
    detail = (
        f"{ours_ms:.2f} ms for {np.mean([run.pulls for run in runs]):.0f} pulls, "
        f"against {theirs_ms:.0f} ms for {np.mean(pulls):.0f}"
    )
    at_least("Runs/s of instance B against Python with SLSQP", theirs_ms / ours_ms, 10, detail)
    for name, solve in ("compiled", compiled(one_plan)), ("uncompiled", planner.plan):
        few_ms, many_ms = (1e3 * seconds_per_plan(solve, arms) for arms in (5, 50))
        detail = f"{many_ms:.3g} and {few_ms:.3g} ms"
        at_most(f"A plan for 50 arms against 5, {name}", many_ms / few_ms, 1_000, detail)


if __name__ == "__main__":
    main()
