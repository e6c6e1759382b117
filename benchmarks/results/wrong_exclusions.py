"""The guarantee: the chance that any honest machine is ever convicted is at most δ."""

from pathlib import Path

from banditfleet import simulate
from banditfleet.simulation.estimates import share
from benchmarks.results.figures import table
from benchmarks.results.fleets import corrupted, fleet, stuck

FLEETS = {
    "five honest machines": {},
    "h = 1": {"h": 1},
    "the two best arms tie": {"arms": [0.9, 0.9, 0.5, 0.3, 0.1]},
    "all arms tie at 0.5, h = 1": {"arms": [0.5] * 5, "h": 1},
    "two tied arms, two machines, h = 1, a check every 4 rounds": {
        "arms": [0.5, 0.5],
        "machines": [{"id": "good", "count": 2}],
        "h": 1,
        "exclusion.check_every": 4,
    },
    "arms near 0 and 1, `kl-ucb`": {"arms": [0.999, 0.99, 0.01], "policy.name": "kl-ucb"},
    "twenty honest machines, h = 5": {"machines.good.count": 18, "h": 5},
    "two `mimic` machines": {"machines.faulty.noise": corrupted("mimic", rate=0.9)},
    "two machines stuck at reward 1": {"machines.faulty.noise": stuck(1)},
    "one honest machine among four `mimic`, h = 1": {
        "machines.good.count": 1,
        "machines.faulty.count": 4,
        "machines.faulty.noise": corrupted("mimic", rate=1),
        "h": 1,
    },
}
DELTAS = [0.01, 0.9]


def section(folder: Path, quick: bool) -> str:
    rounds, runs = (500, 2) if quick else (10_000, 1_000)
    wronged = {}
    for number, (name, keys) in enumerate(FLEETS.items()):
        scenario = fleet(rounds, {}, seed=number * runs)
        sweep = simulate(scenario, runs=runs, overrides=keys, vary={"exclusion.delta": DELTAS})
        wronged[name] = [round(cell.figures.wronged.value * runs) for cell in sweep.cells]
    totals, all_runs = [*map(sum, zip(*wronged.values(), strict=True))], runs * len(FLEETS)
    rows = [
        *([name, *counts] for name, counts in wronged.items()),
        [f"**all {all_runs:,} runs**", *(f"**{total}**" for total in totals)],
        ["the interval's upper end", *(f"{share(total, all_runs).high:.2%}" for total in totals)],
        ["the guarantee", *(f"{delta:.0%}" for delta in DELTAS)],
    ]
    return f"""
## Honest machines are not excluded

Each row counts the runs, of {runs:,} with n = {rounds:,}, in which the `calibrated` rules excluded
or suspected an honest machine. The second column loosens δ a long way, to show the margin.

{table(["Fleet", *(f"δ = {delta}" for delta in DELTAS)], rows)}
"""
