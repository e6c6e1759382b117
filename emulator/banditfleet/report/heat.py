"""Machine-by-command heat maps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from banditfleet.report.scan import Scan
from banditfleet.scenario import FleetPlan
from banditfleet_core.arrays import Floats

_MOST_ARMS = 24
_MOST_CELLS = 16_000


class HeatMap(NamedTuple):
    title: str
    arms: list[str]
    rows: list[tuple[str, list[int | None]]]  # in hundredths; None where there is nothing to tell


def heat_maps(plan: FleetPlan, scan: Scan, rows: Sequence[tuple[str, list[str]]]) -> list[HeatMap]:
    """Each row is a label and the machines that it pools.

    With too many arms, it shows those commanded most; with too many cells, the first rows.
    """
    arms = np.sort(np.argsort(-scan.counts.sum(axis=0), kind="stable")[:_MOST_ARMS])
    labels, groups = zip(*rows[: _MOST_CELLS // len(arms)], strict=True)
    places = {id: place for place, id in enumerate(plan.machine_ids)}
    counts, sums = (
        np.array([table[[places[id] for id in group]].sum(axis=0) for group in groups])
        for table in (scan.counts, scan.sums)
    )
    with np.errstate(invalid="ignore"):
        tables = {
            "mean reward": sums / counts,
            "share of the machine's commands": counts / counts.sum(axis=1, keepdims=True),
        }
    names = [plan.agent.arms[arm] for arm in arms]
    return [
        HeatMap(title, names, list(zip(labels, map(_hundredths, table[:, arms]), strict=True)))
        for title, table in tables.items()
    ]


def _hundredths(values: Floats) -> list[int | None]:
    return [None if math.isnan(value) else round(100 * value) for value in values.tolist()]
