"""The covert task: its errors, its exponent, what each mode spends, and what a warden can see."""

import math
from functools import cache
from pathlib import Path

from banditfleet.scenario.loading import load
from banditfleet.simulation.estimates import Estimate, mean, share
from banditfleet.tasks.covert.simulation import simulate_seeds
from banditfleet.tasks.covert.summary import aggregate
from banditfleet.tasks.covert.warden import warden_floor, watch_modes
from banditfleet_agent.covert.strategy import MODES
from benchmarks.results.figures import curve, figure, table

INSTANCES = {
    "A": {"arms": [1, 0], "warden": [0.3, 1], "eta": 0.1},
    "B": {"arms": [1, 0.5, 0], "warden": [0.4, 0.6, -0.5], "eta": 0.05},
    "C": {"arms": [2, 1.25, 1, 0.5, 0], "warden": [0.5, 0.8, 0.3, 1, 0.6], "eta": 0.02},
}
DIGITS = [2, 4, 8, 16, 32, 64]  # of 1/δ
LOOSE_DELTAS = [0.01, 0.03, 0.1, 0.2]
NEAR_TIE = {"arms": [1e-9, 0], "max_pulls": 1_000}


def section(folder: Path, quick: bool) -> str:
    runs = 4 if quick else 1_000
    rows = [
        [name, str(keys["arms"]), str(keys["warden"]), keys["eta"]]
        for name, keys in INSTANCES.items()
    ]
    return f"""
## Covert best-arm identification

[The three modes](../guides/covert.md) play these instances of the task:

{table(["Instance", "`arms`", "`warden`", "η"], rows)}

{_errors(folder, 2 * runs)}

{_exponents(folder, runs)}

{_spending(folder, runs)}

{_wardens(folder, 2 * runs, "A" if quick else "ABC")}
"""


def _plan(instance, **keys):
    return load({"task": "covert", "seed": 1, **INSTANCES[instance], **keys})


@cache
def _measure(instance, runs, mode, delta, near_tie=False):
    """The summaries and their aggregate."""
    plan = _plan(instance, mode=mode, delta=delta, **(NEAR_TIE if near_tie else {}))
    summaries = simulate_seeds(plan, range(1, runs + 1))
    return summaries, aggregate(plan, summaries)


def _errors(folder, runs):
    cases = {"instance A": False, "a near tie": True}
    wrong = {
        name: [_measure("A", runs, "budgeted", delta, near_tie)[1].wrong for delta in LOOSE_DELTAS]
        for name, near_tie in cases.items()
    }
    with figure(folder, "covert-errors") as axes:
        axes.plot(LOOSE_DELTAS, LOOSE_DELTAS, "k--", label="the guarantee, δ")
        for name, counts in wrong.items():
            curve(axes, LOOSE_DELTAS, [share(count, runs) for count in counts], name)
        axes.set(xlabel="δ", ylabel="share of runs with a wrong answer")
        axes.legend()
    rows = [[name, *counts] for name, counts in wrong.items()]
    rows.append(["the guarantee", *(f"{delta * runs:.0f}" for delta in LOOSE_DELTAS)])
    return f"""### Wrong answers against δ

Wrong answers in {runs:,} `budgeted` runs. The near tie is instance A with a gap of 10⁻⁹,
so that any answer is as likely wrong as right. Most of its runs give no answer, and are cut off
after {NEAR_TIE["max_pulls"]:,} pulls.

{table(["Arms", *(f"δ = {delta}" for delta in LOOSE_DELTAS)], rows)}

![The share of wrong answers against δ](../images/results/covert-errors.svg)"""


def _exponents(folder, runs):
    rows = []
    with figure(folder, "covert-exponent") as axes:
        axes.axhline(1, color="k", linestyle="--", label="γ*")
        for name in INSTANCES:
            cells = [_measure(name, runs, "budgeted", 10.0**-digits) for digits in DIGITS]
            gamma = cells[0][1].gamma
            steps = [mean([run.steps for run in summaries]) for summaries, _ in cells]
            ratios = [_ratio(*pair, gamma) for pair in zip(steps, DIGITS, strict=True)]
            curve(axes, DIGITS, ratios, f"instance {name}")
            rows.append([f"{name}: mean τ", "", *(f"{each.value:.3g}" for each in steps)])
            rows.append(
                [f"{name}: exponent/γ\\*", f"{gamma:.6g}", *(f"{r.value:.3f}" for r in ratios)]
            )
        _label_deltas(axes)
        axes.set(ylabel="measured exponent / γ*", ylim=(0, 1.05))
        axes.legend(loc="lower right")
    header = ["Instance", "γ\\*", *(f"δ = 1e-{digits}" for digits in DIGITS)]
    return f"""### The exponent approaches γ\\*

The measured exponent is ln(1/δ)/√(mean τ), over {runs:,} `budgeted` runs. Theorem 2 says that γ\\*
can be reached as δ → 0.

{table(header, rows)}

![The measured exponent over γ* as δ falls](../images/results/covert-exponent.svg)"""


def _ratio(steps, digits, gamma):
    value, low, high = (
        digits * math.log(10) / math.sqrt(max(tau, 1)) / gamma
        for tau in (steps.value, steps.high, steps.low)
    )
    return Estimate(value=value, low=low, high=high)


def _spending(folder, runs):
    rows = []
    for name, keys in INSTANCES.items():
        for mode in MODES:
            figures = _measure(name, runs, mode, 10.0**-4)[1]
            spent = [
                f"{each / keys['eta']:,.2f}" for each in (figures.mean_spent, figures.max_spent)
            ]
            counts = [f"{each:,.0f}" for each in (figures.mean_steps, figures.mean_pulls)]
            rows.append([f"{name}, `{mode}`", *counts, *spent])
    with figure(folder, "covert-spent") as axes:
        axes.axhline(1, color="k", linestyle="--", label="η")
        for mode in MODES:
            cells = [_measure("A", runs, mode, 10.0**-digits)[0] for digits in DIGITS]
            spent = [mean([run.spent / INSTANCES["A"]["eta"] for run in cell]) for cell in cells]
            curve(axes, DIGITS, spent, mode)
        _label_deltas(axes)
        axes.set(ylabel="mean spent / η, instance A", yscale="log")
        axes.legend()
    header = ["Instance and mode", "mean τ", "mean pulls", "mean spent/η", "most spent/η"]
    return f"""### Budget spent by mode

The table has {runs:,} runs a row at δ = 1e-4. `paper` nears its budget only as δ → 0.

{table(header, rows)}

![Divergence spent by each mode as δ falls](../images/results/covert-spent.svg)"""


def _wardens(folder, trials, names):
    rows = []
    with figure(folder, "covert-roc", columns=len(INSTANCES)) as panels:
        for name, axes in zip(names, panels, strict=False):
            watches = watch_modes(_plan(name, delta=1e-2), trials)
            floor = warden_floor(INSTANCES[name]["eta"])
            for mode, watch in watches.items():
                axes.plot(*zip(*watch.roc, strict=True), label=mode)
            axes.plot([0, floor], [1 - floor, 1], "k--", label="the limit within η")
            axes.plot([0, 1], [0, 1], ":", color="0.5", label="guessing")
            axes.set(title=f"instance {name}", xlabel="false alarms", ylabel="detections")
            errors = (f"{w.error:.3f} ± {1.96 * w.standard_error:.3f}" for w in watches.values())
            rows.append([name, f"{floor:.3f}", *errors])
        panels[0].legend(loc="lower right")
    return f"""### What the warden sees

The warden's false alarms plus misses at δ = 0.01, over {trials:,} runs and as many stretches with
no pull. Guessing scores 1. The *floor* is the least that any warden can score against an agent
that keeps within η.

{table(["Instance", "floor", *(f"`{mode}`" for mode in MODES)], rows)}

![The warden's ROC curve against each mode](../images/results/covert-roc.svg)"""


def _label_deltas(axes):
    axes.set_xscale("log", base=2)
    axes.set_xticks(DIGITS, [f"1e-{digits}" for digits in DIGITS])
    axes.set_xlabel("δ")
