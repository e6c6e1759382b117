"""Theorems 8 and 9: a fault too slight to detect costs about √n, and none costs much more."""

import math
from pathlib import Path

import numpy as np

from banditfleet import simulate
from benchmarks.results.figures import curve, figure, power, table
from benchmarks.results.fleets import corrupted, defective, fleet

RUNS = {10**4: 100, 10**5: 50, 10**6: 20, 10**7: 8}
SCALED_RATES = [3, 5, 7, 9, 11, 14, 20, 40]  # rate·√n
BETAS = [0.2, 0.3, 0.4, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.9]


def section(folder: Path, quick: bool) -> str:
    runs = {2_000: 2, 4_000: 2} if quick else RUNS
    return _most_harmful(folder, runs) + _stealth(folder, list(runs)[:3], 2 if quick else 30)


def _most_harmful(folder: Path, runs: dict[int, int]) -> str:
    horizons, worst, extra, rows = list(runs), [], [], []
    with figure(folder, "most-harmful", columns=2) as (by_rate, by_horizon):
        for n in horizons:
            rates = [scaled / math.sqrt(n) for scaled in SCALED_RATES]
            vary = {"machines.faulty.noise": [defective(rate) for rate in rates]}
            regrets = [
                c.figures.regret for c in simulate(fleet(n, {}), runs=runs[n], vary=vary).cells
            ]
            curve(by_rate, rates, regrets, f"n = {power(n)}")
            rate = rates[np.argmax([regret.value for regret in regrets])]
            # Fresh seeds, because the highest of several noisy means is too high.
            worst.append(_regret(fleet(n, defective(rate), seed=1_000), runs[n]))
            sound = _regret(fleet(n, {}), runs[n]).value
            extra.append(worst[-1].value - sound)
            regret = f"{worst[-1].value:,.0f} ± {worst[-1].high - worst[-1].value:,.0f}"
            rows.append(
                [power(n), runs[n], f"{rate:.2g}", regret, f"{sound:,.0f}", f"{extra[-1]:,.0f}"]
            )
        by_rate.set(xscale="log", yscale="log", xlabel="defect rate", ylabel="mean regret")
        by_rate.legend()
        total_slope = _slope(horizons, [regret.value for regret in worst])
        extra_slope = _slope(horizons, extra)
        curve(by_horizon, horizons, worst, f"regret: slope {total_slope:.2f}")
        by_horizon.plot(horizons, extra, "s-", label=f"the faults' part: slope {extra_slope:.2f}")
        root = [extra[-1] * math.sqrt(n / horizons[-1]) for n in horizons]
        by_horizon.plot(horizons, root, ":", color="black", label="√n")
        by_horizon.set(xscale="log", yscale="log", xlabel="rounds n")
        by_horizon.set_ylabel("at the most harmful rate")
        by_horizon.legend()
    header = ["n", "Runs", "Most harmful rate", "Regret", "With no fault", "The faults' part"]
    last_slope = _slope(horizons[-2:], [regret.value for regret in worst[-2:]])
    return f"""
## Theorems 8 and 9: the worst fault costs about √n

Three honest machines and two defective ones, under the `calibrated` rules. A high rate is caught
soon and a low one does little harm, so the most harmful rate lies between.
The table takes the worst of
{len(SCALED_RATES)} rates from {SCALED_RATES[0]}/√n to {SCALED_RATES[-1]}/√n,
and measures it again on fresh seeds.

{table(header, rows)}

![Regret by defect rate and by horizon](../images/results/most-harmful.svg)

The fitted slope of ln(regret) on ln n is **{total_slope:.2f}**, and {last_slope:.2f} between the
last two horizons. Regret includes the cost of exploring, which grows only as ln n and pulls the
slope down. The part that the faults add has slope **{extra_slope:.2f}**; √n has 0.5.
"""


def _stealth(folder: Path, horizons: list[int], runs: int) -> str:
    vary = {"machines.faulty.noise": [corrupted("stealth", beta=beta) for beta in BETAS]}
    rows = []
    with figure(folder, "stealth") as axes:
        for n in horizons:
            caught = [c.figures.caught for c in simulate(fleet(n, {}), runs=runs, vary=vary).cells]
            curve(axes, BETAS, caught, f"n = {power(n)}")
            rows.append([f"n = {power(n)}", *(f"{share.value:.0%}" for share in caught)])
        axes.axvline(0.5, color="black", linestyle=":")
        axes.set(xlabel="β", ylabel="share of stealthy machines caught")
        axes.legend()
    return f"""
Theorem 9's `stealth` attack is defective at rate n^(β−1). The theorem says that, as n grows, no
rule notices it for β < ½. The table has the share caught in {runs} runs.
The rules catch any rate above about 7/√n. So as n grows, the lowest β that they catch falls
towards ½.

{table(["β", *map(str, BETAS)], rows)}

![The share of stealthy machines caught](../images/results/stealth.svg)
"""


def _regret(scenario, runs: int):
    return simulate(scenario, runs=runs).cells[0].figures.regret


def _slope(horizons: list[int], values: list[float]) -> float:
    return np.polyfit(np.log(horizons), np.log(values), 1)[0]
