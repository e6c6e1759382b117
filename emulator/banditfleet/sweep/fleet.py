"""What a fleet's runs come to: regret, who was caught, and who was wronged."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

from banditfleet.summary import Summary
from banditfleet.sweep.estimates import Estimate, largest_mean, mean, median, share
from banditfleet.sweep.grid import Grid, Variant

SUMMARY = Summary


class Catches(BaseModel):
    model_config = ConfigDict(frozen=True)

    caught: Estimate
    caught_at: Estimate | None


class FleetFigures(BaseModel):
    model_config = ConfigDict(frozen=True)

    regret: Estimate
    caught: Estimate | None  # the share of faulty machines excluded; None if there are none
    caught_at: Estimate | None  # their median round; None if none was
    wronged: Estimate  # the share of runs that convicted a machine while it was honest
    universal_regret: Estimate | None  # None unless all placements are alike or were played
    worst_placement: list[str] | None  # the faulty machines that gave it, if they were played
    machines: dict[str, Catches]  # the faulty ones

    def columns(self) -> dict[str, tuple[Estimate | None, str]]:
        """The table's headings, each with its figure and format."""
        universal = {"universal regret": (self.universal_regret, ",.0f")}
        return {
            "regret": (self.regret, ",.0f"),
            **(universal if self.worst_placement is not None else {}),
            "faulty caught": (self.caught, ".1%"),
            "median round": (self.caught_at, ",.0f"),
            "runs wronging": (self.wronged, ".1%"),
        }


def row(variant: Variant, run: Summary) -> dict[str, Any]:
    caught = _caught(variant, run)
    middle = median([list(caught.values())])
    return {
        "seed": run.seed,
        "outcome": run.outcome,
        "rounds_played": run.rounds,
        "pulls": run.pulls,
        "missed": run.missed,
        "reward": run.reward,
        "regret": run.regret,
        "best_arm": run.best_arm,
        "faulty": len(variant.faulty),
        "caught": len(caught),
        "caught_at": middle.value if middle else None,
        "wronged": _wronged(variant, run),
        "excluded": "; ".join(run.excluded),
    }


def figures(grid: Grid, placed: Sequence[tuple[Variant, Iterable[Summary]]]) -> FleetFigures:
    """One cell's figures, from the runs of each of its placements. The first has some."""
    variant, runs = placed[0]
    regrets, catches, wronged = [], [], 0
    for run in runs:
        regrets.append(_regret(run))
        catches.append(_caught(variant, run))
        wronged += _wronged(variant, run) > 0
    regret = mean(regrets)
    universal, worst = (regret if variant.interchangeable else None), None
    samples = [regrets, *([_regret(run) for run in others] for _, others in placed[1:])]
    if grid.universal and all(samples):
        universal = largest_mean(samples)
        means = [sum(sample) / len(sample) for sample in samples]
        worst = list(placed[means.index(max(means))][0].faulty)
    overall = _catches(catches, list(variant.faulty)) if variant.faulty else None
    return FleetFigures(
        regret=regret,
        caught=overall.caught if overall else None,
        caught_at=overall.caught_at if overall else None,
        wronged=share(wronged, len(regrets)),
        universal_regret=universal,
        worst_placement=worst,
        machines={id: _catches(catches, [id]) for id in variant.faulty},
    )


def _regret(run: Summary) -> float:
    assert run.regret is not None  # only a device has no ground truth, and none is simulated
    return run.regret


def _caught(variant: Variant, run: Summary) -> dict[str, int]:
    rounds = {id: run.machines[id].excluded_at or 0 for id in variant.faulty}
    return {id: round for id, round in rounds.items() if round > variant.faulty[id]}


def _wronged(variant: Variant, run: Summary) -> int:
    """Honest machines that were convicted, and faulty ones excluded before they had turned."""
    return sum(
        machine.rule is not None
        if id not in variant.faulty
        else machine.excluded_at is not None and machine.excluded_at <= variant.faulty[id]
        for id, machine in run.machines.items()
    )


def _catches(catches: list[dict[str, int]], machines: list[str]) -> Catches:
    rounds = [[caught[id] for id in machines if id in caught] for caught in catches]
    hits = sum(map(len, rounds)) / len(machines)
    return Catches(caught=share(hits, len(rounds)), caught_at=median(rounds))
