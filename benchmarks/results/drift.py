"""The guarantee under shared drift, and on readings like those of real sensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist
from typing import Any

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from banditfleet_machines.rewards import Bernoulli, Gaussian, Replay, Rewards, clamped
from benchmarks.results.figures import table
from benchmarks.results.fleets import ARMS, PRECISE_ARMS, Means, dimmed, fleet, in_turn
from benchmarks.results.wrong_exclusions import DELTAS


@dataclass(frozen=True)
class HonestFleet:
    """Five machines, given by their rewards, since a scenario cannot spell all of these."""

    rewards: Sequence[Rewards]
    tolerance: float = 0.0
    rounds: int = 10_000

    def plan(self, **exclusion: Any) -> FleetPlan:
        rules = {"tolerance": self.tolerance, "allow_drift": True, "honest": 3} | exclusion
        arms = self.rewards[0].means[0].tolist()
        plan = load(fleet(self.rounds, {}, arms=arms, exclusion=rules))
        machines = {
            id: replace(machine, bandit=replace(machine.bandit, rewards=rewards))
            for (id, machine), rewards in zip(plan.machines.items(), self.rewards, strict=True)
        }
        return replace(plan, machines=machines)

    def convictions(self, runs: int, **exclusion: Any) -> int:
        """The runs in which any rule convicted any machine."""
        summaries = simulate_seeds(self.plan(**exclusion), range(runs))
        return sum(any(each.rule for each in run.machines.values()) for run in summaries)


def _bernoulli(means: Means) -> Bernoulli:
    return Bernoulli([at + 1 for at in means], list(means.values()))


def _sensor(sd: float, offset: float = 0.0) -> Gaussian:
    centres = [[mean + offset for mean in arms] for arms in _DUSK.values()]
    return Gaussian([at + 1 for at in _DUSK], centres, sd)


def _coarse(step: float) -> Replay:
    """Readings with a scatter of half a step, rounded to whole steps."""
    errors = [NormalDist(0, step / 2).inv_cdf((n + 0.5) / 1_000) for n in range(1_000)]
    return Replay.of(
        [[clamped(step * round((mean + e) / step)) for e in errors] for mean in PRECISE_ARMS]
    )


def _nights(length: int, night: Sequence[float], rounds: int = 10_000) -> HonestFleet:
    return HonestFleet([_bernoulli(in_turn(ARMS, night, length, rounds))] * 5, rounds=rounds)


_DARK = dimmed(ARMS, 0)
_DUSK = in_turn(PRECISE_ARMS, dimmed(PRECISE_ARMS, 0.5), 720, 10_000)
FLEETS = {
    "Dark nights of 1 round": _nights(1, _DARK),
    "Dark nights of 12 rounds": _nights(12, _DARK),
    "Dark nights of 32 rounds": _nights(32, _DARK),
    "Dark nights of 5,000 rounds": _nights(5_000, _DARK, 25_000),
    "The arms' order reverses every 2,500 rounds": _nights(2_500, ARMS[::-1]),
    "Precise sensors, one lower by the tolerance": HonestFleet(
        [*[_sensor(0.01)] * 4, _sensor(0.01, -0.05)], 0.05
    ),
    "Noisy sensors, with a scatter of 0.2": HonestFleet([_sensor(0.2)] * 5),
    "Coarse sensors, in steps of 0.25": HonestFleet([_coarse(0.25)] * 5),
    "Four Bernoulli machines and a precise sensor": HonestFleet(
        [*[_bernoulli(_DUSK)] * 4, _sensor(0.01)], 0.05
    ),
}


def section(folder: Path, quick: bool) -> str:
    runs, fewer = (1, 1) if quick else (1_000, 100)
    rows = [
        [
            name,
            f"{each.rounds:,}",
            each.tolerance or 0,
            *(each.convictions(runs, delta=delta) for delta in DELTAS),
            f"{each.convictions(fewer, allow_drift=False, tolerance=0) / fewer:.0%}",
        ]
        for name, each in FLEETS.items()
    ]
    header = ["Fleet", "Rounds", "`tolerance`", *(f"δ = {delta}" for delta in DELTAS), "Neither"]
    return f"""
## Drift and real sensors

The same test, with [drift](../guides/drift.md) and with readings like those of real sensors.
Each fleet is five honest machines, with h = 3.
The two columns for δ count the runs, of {runs:,}, in which any rule convicted any of them.
The guarantee allows {" and ".join(f"{d * runs:.0f}" for d in DELTAS)}.
"Neither" is the share of {fewer} runs that did so at δ = 0.01 with neither `allow_drift` nor a
tolerance.

{table(header, rows)}

The first five fleets have Bernoulli arms of {", ".join(map(str, ARMS))}. The others have the arms
{", ".join(map(str, PRECISE_ARMS))}, and all but the coarse sensors have nights of 720 rounds that
halve them. A precise sensor has a scatter of 0.01.
"""
