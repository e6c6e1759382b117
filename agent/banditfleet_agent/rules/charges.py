"""The three calibrated rules, and the docket where they file their charges."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditfleet_agent.rules.spans import Ledger
from banditfleet_agent.rules.votes import largest, quorum, reference_rank, smallest
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.indices import index

RULES = ("trailing", "outvoted", "wasteful")
TRAILING, OUTVOTED, WASTEFUL, INNOCENT = range(4)  # the first that convicts is the one recorded

UNSTAMPED = -1  # the span of a charge that was just filed
ROUNDING_SLACK = 0.01  # covers a device that computes its indices in single precision

Docket = NDArray[Any]
"""One `CHARGE` for each machine."""

CHARGE = np.dtype(
    [
        ("rule", np.int64),
        ("command", np.int64),
        ("bound", np.float64),  # the machine's own number,
        ("reference", np.float64),  # and the one that it should have reached
        ("span", np.int64),  # 0 for the whole history, 1 + j for the window of level j
        ("immune", np.bool_),  # already a suspect, or silent
        ("excluded", np.bool_),
    ],
    align=True,
)


def open_docket(machines: int) -> Docket:
    docket = np.zeros(machines, dtype=CHARGE)
    docket["rule"] = INNOCENT
    return docket


def file_charge(
    docket: Docket, machine: int, rule: int, command: int, bound: float, reference: float
) -> None:
    charge = docket[machine]
    if rule < charge["rule"] and not charge["immune"]:
        charge["rule"], charge["command"], charge["span"] = rule, command, UNSTAMPED
        charge["bound"], charge["reference"] = bound, reference


def fleet_reference(lo: Floats, active: Ints, ballots: Floats, h: int, tolerance: float) -> float:
    """The min(v, h)-th largest of the machines' highest lower ends, minus the tolerance."""
    size = len(active)
    for place in range(size):
        ballots[place] = lo[place, _highest(lo, place)]
    return largest(ballots, size, reference_rank(size, h)) - tolerance


def trailing(hi: Floats, active: Ints, reference: float, docket: Docket) -> None:
    """After line 12: even a machine's best command earns less than the fleet's.

    Here and below, row i of `lo` and `hi` holds the intervals of machine `active[i]`.
    """
    for place in range(len(active)):
        command = _highest(hi, place)
        if hi[place, command] < reference:
            file_charge(docket, active[place], TRAILING, command, hi[place, command], reference)


def outvoted(
    lo: Floats, hi: Floats, command: int, active: Ints, ballots: Floats, h: int, docket: Docket
) -> None:
    """After lines 15 and 18: v machines agree that a command earns more, or less, than here."""
    size = len(active)
    for place in range(size):
        ballots[place] = lo[place, command]
    floor = largest(ballots, size, quorum(size, h))
    for place in range(size):
        ballots[place] = hi[place, command]
    ceiling = smallest(ballots, size, quorum(size, h))
    for place in range(size):
        if hi[place, command] < floor:
            file_charge(docket, active[place], OUTVOTED, command, hi[place, command], floor)
        elif lo[place, command] > ceiling:
            file_charge(docket, active[place], OUTVOTED, command, lo[place, command], ceiling)


def wasteful(
    ledger: Ledger,
    last_check: int,
    machine: int,
    policy: int,
    exploration: float,
    tolerance: float,
    docket: Docket,
) -> None:
    """After line 13: since the snapshot `last_check` it gave a command that its policy cannot have.

    index(S, T − 1) is the most that the command's index was when last given, and index(S′, T) the
    least that any index has been since the last check.
    """
    counts, sums, past_counts, past_sums = ledger
    rival = -math.inf
    for command in range(counts.shape[1]):
        total = past_sums[last_check, machine, command]
        rival = max(rival, index(policy, exploration, total, counts[machine, command]))
    for command in range(counts.shape[1]):
        count = counts[machine, command]
        if count > past_counts[last_check, machine, command]:
            own = index(policy, exploration, sums[machine, command], count - 1)
            if own + ROUNDING_SLACK + tolerance < rival:
                file_charge(docket, machine, WASTEFUL, command, own, rival)


def _highest(ends: Floats, place: int) -> int:
    highest = 0
    for command in range(1, ends.shape[1]):
        if ends[place, command] > ends[place, highest]:
            highest = command
    return highest
