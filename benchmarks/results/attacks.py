"""What each fault costs under each rule set."""

import math
from pathlib import Path

from banditfleet import simulate
from benchmarks.results.figures import figure, table
from benchmarks.results.fleets import ARMS, corrupted, defective, fleet, stuck

FAULTS = {
    "no fault": {},
    **{f"defective {rate}": defective(rate) for rate in (0.3, 0.1, 0.03, 0.01)},
    "worst-arm": corrupted("worst-arm"),
    "worst-arm after 50,000": corrupted("worst-arm", after=50_000),
    "shift": corrupted("shift"),
    "suppress-best": corrupted("suppress-best"),
    "mimic 0.9": corrupted("mimic", rate=0.9),
    "poison 200": corrupted("poison", commands=200),
    "stuck-reward 1": stuck(1),
    "stuck-command 4": {"kind": "stuck-command", "arm": 4},
    "demote-leader": corrupted("demote-leader"),
    "stealth 0.4": corrupted("stealth", beta=0.4),
}
AGENTS = {
    "paper": {"exclusion.rules": "paper"},
    "none": {"exclusion.rules": "none"},
    "calibrated": {},
    "calibrated, kl-ucb": {"policy.name": "kl-ucb"},
}


def section(folder: Path, quick: bool) -> str:
    rounds, runs = (1_000, 2) if quick else (100_000, 60)
    vary = {"machines.faulty.noise": FAULTS.values()}
    found = {
        agent: [
            cell.figures
            for cell in simulate(fleet(rounds, {}), runs=runs, vary=vary, overrides=keys).cells
        ]
        for agent, keys in AGENTS.items()
    }
    # kl-ucb explores according to N/δ, which this keeps as it is with five machines.
    honest = fleet(rounds, None, exclusion={"delta": 0.01 * 3 / 5})
    told = simulate(honest, runs=runs, vary={"policy.name": ["ct-ucb", "kl-ucb"]})
    told_ct, told_kl = (cell.figures.regret.value for cell in told.cells)
    _plot(folder, found)

    header = ["Fault", *AGENTS, "Caught by calibrated, median round"]
    rows = [
        [fault, *(f"{each.regret.value:,.0f}" for each in cells), _caught(cells[2])]
        for fault, *cells in zip(FAULTS, *found.values(), strict=True)
    ]
    margins = [each.regret.high / each.regret.value - 1 for a in AGENTS for each in found[a]]
    widest = math.ceil(100 * max(margins))
    calibrated = found["calibrated"] + found["calibrated, kl-ucb"]
    wronged = round(sum(each.wronged.value for each in calibrated) * runs)
    return f"""
## What each fault costs

Three honest machines and two with the fault share the arms {", ".join(map(str, ARMS))}, with h = 3
and n = {rounds:,}. Each figure is the mean regret of {runs} runs, with an interval of at most
±{widest}%. Earning nothing has a regret of {3 * rounds * ARMS[0]:,.0f}.
An agent that is told which machines are honest has
{told_ct:,.0f} with `ct-ucb` and {told_kl:,.0f} with `kl-ucb`.

{table(header, rows)}

![Regret by fault and rule set](../images/results/attacks.svg)

The `paper` rules [exclude every machine](../reference/rules.md#why-they-exclude-everyone), honest
ones too.
In {len(calibrated) * runs:,} runs, the `calibrated` rules convicted an honest machine
in {wronged}.
"""


def _caught(figures) -> str:
    if figures.caught is None:
        return ""
    if figures.caught_at is None:
        return "never"
    part = f"{figures.caught.value:.0%} of them, " if figures.caught.value < 1 else ""
    return f"{part}{figures.caught_at.value:,.0f}"


def _plot(folder: Path, found) -> None:
    with figure(folder, "attacks") as axes:
        axes.figure.set_size_inches(7, 4.2)
        for (agent, cells), marker in zip(found.items(), "xsoD", strict=True):
            axes.plot([each.regret.value for each in cells], list(FAULTS), marker, label=agent)
        axes.set(xscale="log", xlabel="mean regret")
        axes.invert_yaxis()
        axes.figure.legend(loc="outside upper right", ncols=len(found))
