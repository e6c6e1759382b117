"""The stretches of history that a check judges: all of it, and windows that end at the check.

The window of level j is the last 8·2ʲ checks, and is judged at every 2ʲ-th check. It starts at one
of that level's last eight snapshots of (T, S), so memory grows only as the logarithm of the run.
"""

import math
from typing import NamedTuple

import numpy as np

from banditfleet_agent.evidence import Evidence
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.intervals import history_level

WINDOW = 8
START = 0
"""The snapshot that stays empty, where the whole history starts."""


class Ledger(NamedTuple):
    """T and S by machine and command, now and at each snapshot."""

    counts: Ints
    sums: Floats
    past_counts: Ints
    past_sums: Floats


def span_levels(settings: AgentSettings) -> Floats:
    """ℓ for the whole history, then for the window of each level j: ln(2NK·J·⌊C/2ʲ⌋/δ)."""
    exclusion = settings.exclusion
    whole = history_level(len(settings.machines), len(settings.arms), exclusion.delta)
    checks = max(settings.rounds // exclusion.check_every, 1)
    windows = max(checks // WINDOW, 1).bit_length()
    return np.array([whole, *(whole + math.log(windows * (checks >> j)) for j in range(windows))])


def open_ledger(evidence: Evidence, windows: int) -> Ledger:
    shape = (1 + WINDOW * windows, *evidence.counts.shape)
    return Ledger(evidence.counts, evidence.sums, np.zeros(shape, np.int64), np.zeros(shape))


def levels_due(check: int, windows: int) -> int:
    """How many levels j, from 0 up, have 2ʲ dividing the check's number."""
    due = 1
    while due < windows and check % (1 << due) == 0:
        due += 1
    return due


def snapshot_at(check: int, level: int) -> int:
    """Where a level keeps the snapshot of this check. Until then it holds its window's start."""
    return 1 + WINDOW * level + (check >> level) % WINDOW


def since(ledger: Ledger, snapshot: int, machine: int, command: int) -> tuple[float, int]:
    """S and T since a snapshot."""
    return (
        ledger.sums[machine, command] - ledger.past_sums[snapshot, machine, command],
        ledger.counts[machine, command] - ledger.past_counts[snapshot, machine, command],
    )


def take_snapshots(ledger: Ledger, check: int, windows: int) -> None:
    machines, arms = ledger.counts.shape
    for level in range(levels_due(check, windows)):
        snapshot = snapshot_at(check, level)
        for machine in range(machines):
            for command in range(arms):
                ledger.past_counts[snapshot, machine, command] = ledger.counts[machine, command]
                ledger.past_sums[snapshot, machine, command] = ledger.sums[machine, command]
