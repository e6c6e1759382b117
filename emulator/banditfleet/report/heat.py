"""Machine-by-command heat maps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from banditfleet.report.scan import Scan
from banditfleet.scenario import FleetPlan

_MOST_ARMS = 24
_MOST_CELLS = 16_000


class HeatMap(NamedTuple):
    title: str
    arms: list[str]
    rows: list[tuple[str, list[int | None]]]  # in hundredths; None where there is nothing to tell


def heat_maps(plan: FleetPlan, scan: Scan, ids: Sequence[str]) -> list[HeatMap]:
    """With too many arms, those commanded most; with too many cells, the first of `ids`."""
    arms = np.sort(np.argsort(-scan.counts.sum(axis=0), kind="stable")[:_MOST_ARMS])
    ids = ids[: _MOST_CELLS // len(arms)]
    places = {id: place for place, id in enumerate(plan.machine_ids)}
    machines = np.array([places[id] for id in ids])
    cells = np.ix_(machines, arms)
    with np.errstate(invalid="ignore"):
        tables = {
            "Mean reward": scan.sums[cells] / scan.counts[cells],
            "Share of the machine's commands": scan.counts[cells]
            / scan.counts[machines].sum(axis=1, keepdims=True),
        }
    names = [plan.agent.arms[arm] for arm in arms]
    return [
        HeatMap(title, names, list(zip(ids, map(_hundredths, table.tolist()), strict=True)))
        for title, table in tables.items()
    ]


def _hundredths(values: list[float]) -> list[int | None]:
    return [None if np.isnan(value) else round(100 * value) for value in values]
