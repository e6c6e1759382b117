"""How many rounds a verdict takes under the rules that a fleet of devices gets."""

from pathlib import Path
from statistics import median
from typing import Any

from banditfleet import simulate
from benchmarks.results.figures import table
from benchmarks.results.fleets import (
    ARMS,
    DEVICE_RULES,
    PRECISE_ARMS,
    corrupted,
    defective,
    dimmed,
    drifting,
    fleet,
    in_turn,
    offset,
    stuck,
)

ROUNDS, LATE = 50_000, {"after": 22_000}
FAULTS = {
    "stuck at 0": stuck(0),
    "stuck at 0, late": stuck(0) | LATE,
    "stuck at 1": stuck(1),
    "stuck at 1, late": stuck(1) | LATE,
    "defective 0.5": defective(0.5),
    "suppress-best": corrupted("suppress-best"),
    "suppress-best, late": corrupted("suppress-best") | LATE,
    "shift": corrupted("shift"),
    "shift, late": corrupted("shift") | LATE,
}
DRIFTS = {
    "Steady": {},
    **{
        f"Nights of {length:,}": drifting(in_turn(ARMS, dimmed(ARMS, 0), length, ROUNDS))
        for length in (5_000, 500)
    },
}

PRECISE_ROUNDS, TURN = 20_000, {"after": 5_000}
PRECISE_FAULTS = {
    "offset +0.15": offset(0.15) | TURN,
    "offset −0.15": offset(-0.15) | TURN,
    "offset +0.04": offset(0.04) | TURN,
    "stuck at 1": stuck(1) | TURN,
    "frozen": {"kind": "frozen"} | TURN,
    "shift": corrupted("shift") | TURN,
    "defective 0.3": defective(0.3) | TURN,
}
_DUSK = in_turn(PRECISE_ARMS, dimmed(PRECISE_ARMS, 0.5), 720, PRECISE_ROUNDS)
PRECISE_DRIFTS = {
    "Steady": {"arms": PRECISE_ARMS, "reward_sd": 0.01},
    "Nights of 720": drifting(_DUSK) | {"reward_sd": 0.01},
}


def section(folder: Path, quick: bool) -> str:
    runs = 1 if quick else 200
    bernoulli, wronged = _table(ROUNDS, FAULTS, DRIFTS, runs)
    precise, also_wronged = _table(PRECISE_ROUNDS, PRECISE_FAULTS, PRECISE_DRIFTS, runs)
    return f"""
## Rounds to a verdict

One machine of five has the fault, with h = 3. The rules are those of a fleet with a device:
[`allow_drift`](../guides/drift.md), and a tolerance of {DEVICE_RULES["tolerance"]}.
Each figure is the median, over {runs} runs, of the rounds from the fault's start to the machine's
exclusion. Where some runs did not catch it, the share that did is in brackets.
Runs that convicted an honest machine, in both tables: {wronged + also_wronged}.

### Rewards of 0 or 1

The arms are {", ".join(map(str, ARMS))}, and n = {ROUNDS:,}. Nights are dark, and as long as days.
"Late" is after round {LATE["after"]:,}.

{bernoulli}

### Precise sensors

The arms are {", ".join(map(str, PRECISE_ARMS))} with `reward_sd` = 0.01,
and n = {PRECISE_ROUNDS:,}. Each fault starts after round {TURN["after"]:,}.
Nights halve the means.

{precise}

An offset within the tolerance is no fault. A sensor that freezes at the best arm's true value is
caught once that value moves.
"""


def _table(rounds: int, faults: dict, drifts: dict, runs: int) -> tuple[str, int]:
    """The table, and the number of runs that convicted an honest machine."""
    rows, wronged = {name: [name] for name in faults}, 0
    for keys in drifts.values():
        for name, noise in faults.items():
            machines = [{"id": "good", "count": 4}, {"id": "faulty", "noise": noise}]
            scenario = fleet(rounds, None, machines=machines, exclusion=DEVICE_RULES, **keys)
            sweep = simulate(scenario, runs=runs)
            wronged += round(sweep.cells[0].figures.wronged.value * runs)
            excluded_at = [run.machines["faulty"].excluded_at for run in sweep.runs]
            rows[name].append(_delay(excluded_at, noise))
    return table(["Fault", *drifts], rows.values()), wronged


def _delay(excluded_at: list[int | None], noise: dict[str, Any]) -> str:
    delays = [at - noise.get("after", 0) for at in excluded_at if at]
    if not delays:
        return "stays"
    share = len(delays) / len(excluded_at)
    return f"{median(delays):,.0f}" + (f" ({min(share, 0.99):.0%})" if share < 1 else "")
