"""Theorem 2: under a corruption budget of λ·n^α·ln n, CT-UCB's bad commands grow no faster."""

import math
from pathlib import Path

from banditfleet import simulate
from banditfleet.simulation.estimates import Estimate, mean
from banditfleet_core.policies.ct_ucb import c1
from benchmarks.results.figures import curve, figure, power, table
from benchmarks.results.fleets import corrupted

ARMS = [0.9, 0.5, 0.1]
BUDGETS = [(36, 0), (4, 0.25), (0.25, 0.5)]  # λ and α; each is enough to fool plain UCB


def section(folder: Path, quick: bool) -> str:
    horizons, runs = ([10**3, 10**4], 2) if quick else ([10**n for n in range(4, 9)], 4)
    rows = []
    with figure(folder, "corruption-budget", columns=2) as (counted, scaled):
        for lambda_, alpha in BUDGETS:
            tolerant = [
                _bad_commands(n, lambda_ * _growth(n, alpha), lambda_, alpha, runs)
                for n in horizons
            ]
            label = f"λ = {lambda_}, α = {alpha}"
            curve(counted, horizons, tolerant, f"CT-UCB, {label}")
            limit = c1(lambda_) * sum((ARMS[0] - arm) ** -2 for arm in ARMS[1:])
            ratios = [b.value / _growth(n, alpha) for b, n in zip(tolerant, horizons, strict=True)]
            scaled.plot(horizons, [ratio / limit for ratio in ratios], "o-", label=label)
            rows.append([f"CT-UCB, {label}", *(f"{bad.value:,.0f}" for bad in tolerant)])
        least = {
            n: min(lambda_ * _growth(n, alpha) for lambda_, alpha in BUDGETS) for n in horizons
        }
        plain = [_bad_commands(n, least[n], 0, 0, runs) for n in horizons]
        rows.append(["plain UCB, the least of these budgets", *(f"{b.value:,.0f}" for b in plain)])
        curve(counted, horizons, plain, "plain UCB", color="black", linestyle="--", marker="x")
        counted.set(xscale="log", yscale="log", xlabel="rounds n", ylabel="bad commands")
        counted.legend()
        scaled.set(xscale="log", xlabel="rounds n", ylim=(0, 1.1))
        scaled.set_ylabel("bad commands ÷ (c₁·Σ1/Δ² · n^α·ln n)")
    return f"""
## Theorem 2: CT-UCB outlasts a corruption budget

One machine has the arms {", ".join(map(str, ARMS))}, and nobody is excluded. `poison` turns its
first λ·n^α·ln n commands of the best arm into pulls of the worst. A *bad command* names any arm but
the best. Plain UCB is the same index with λ = α = 0, so its bonus is √(4·ln n / T).
Means of {runs} runs:

{table(["Bad commands", *(f"n = {power(n)}" for n in horizons)], rows)}

![Bad commands against the horizon](../images/results/corruption-budget.svg)

Plain UCB gives up on the best arm for good, so its bad commands grow linearly. CT-UCB's stay below
the theorem's bound, c₁·Σ1/Δ²·n^α·ln n. The plot on the right shows them as a share of that bound.
For small n the bound is loose, and can even exceed n, so the share starts low and then rises. It
levels off for α = 0, and is still rising for α = 0.5.
"""


def _growth(rounds: int, alpha: float) -> float:
    return rounds**alpha * math.log(rounds)


def _bad_commands(rounds: int, budget: float, lambda_: float, alpha: float, runs: int) -> Estimate:
    scenario = {
        "rounds": rounds,
        "h": 1,
        "seed": 1,
        "arms": ARMS,
        "policy": {"lambda": lambda_, "alpha": alpha},
        "exclusion": {"rules": "none"},
        "machines": [{"id": "m", "noise": corrupted("poison", commands=int(budget))}],
    }
    played = simulate(scenario, runs=runs).runs
    return mean([rounds - run.machines["m"].commands[0] for run in played])
