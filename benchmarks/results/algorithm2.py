"""Algorithm 2, changed just enough to work on the default scenario, beside the calibrated rules."""

from pathlib import Path

from banditfleet import simulate
from benchmarks.results.figures import table
from benchmarks.results.fleets import corrupted, defective

EXAMPLE = Path(__file__).parents[2] / "examples" / "algorithm2.toml"
FIRST_SEED = 10_001  # the changes were chosen on the seeds 1 to 500

RULES = {
    "two lines": {},
    "four lines": {
        "exclusion": {"rules": "paper", "zeta_factor": 0.05},
        "policy": {"lambda": 0, "alpha": 0},
    },
    "`calibrated`": {"exclusion": {"rules": "calibrated"}},
}


def _both(noise: dict[str, object]) -> dict[str, object]:
    return {"machines.flaky.noise": noise, "machines.evil.noise": noise}


FLEETS = {
    "the default scenario": {},
    "two `defective` 0.1": _both(defective(0.1)),
    "two `shift`": _both(corrupted("shift")),
    "two stuck at reward 1": _both({"kind": "stuck-reward", "value": 1}),
    "arms 0.6, 0.55, 0.5": {"arms": [0.6, 0.55, 0.5]},
    "the two best arms tie": {"arms": [0.9, 0.9, 0.5, 0.3, 0.1]},
    "ten machines, h = 3": {"machines.good.count": 8},
}


def section(folder: Path, quick: bool) -> str:
    rounds, runs = (1_000, 2) if quick else (100_000, 60)
    rows = []
    for name, fleet in FLEETS.items():
        for position, (rules, keys) in enumerate(RULES.items()):
            overrides = {"rounds": rounds, **keys, **fleet}
            sweep = simulate(EXAMPLE, runs=runs, seed=FIRST_SEED, overrides=overrides)
            rows.append(["" if position else name, rules, *_figures(sweep.cells[0].figures)])
    header = ["Fleet", "Rules", "False exclusions", "Faulty caught", "Median round", "Regret"]
    return f"""
## Algorithm 2, made to work

Two variants of [Algorithm 2](../reference/rules.md#the-papers-rules) were fitted to the default
scenario, and to no other fleet here. The algorithm has four lines that exclude a machine.
*Two lines* is [the least change](../../examples/algorithm2.toml), which leaves out lines 13 and 15.
*Four lines* keeps them all, with λ = 0, α = 0 and the factor 0.05 in ζ.

Each row is {runs} runs with n = {rounds:,}, on seeds that the fitting did not use. The other fleets
differ from the default scenario only as named.
Its `evil` machine turns faulty after round 20,000.
*False exclusions* is the share of runs that suspect or exclude a machine while it is honest.

{table(header, rows)}
"""


def _figures(figures) -> list[str]:
    return [
        f"{figures.wronged.value:.0%}",
        f"{figures.caught.value:.0%}" if figures.caught else "",
        f"{figures.caught_at.value:,.0f}" if figures.caught_at else "never",
        f"{figures.regret.value:,.0f}",
    ]
