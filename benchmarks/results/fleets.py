"""The fleets, faults and drifts that the tables are about."""

from collections.abc import Sequence
from typing import Any

ARMS = [0.9, 0.7, 0.5, 0.3, 0.1]
PRECISE_ARMS = [0.7, 0.5, 0.3]
DEVICE_RULES = {"tolerance": 0.05, "allow_drift": True}  # the defaults of a fleet with a device

Means = dict[int, Sequence[float]]
"""The arms' means after each of some rounds, from round 0 on."""


def fleet(rounds: int, noise: dict[str, Any] | None, **keys: Any) -> dict[str, Any]:
    """Three honest machines, and two with `noise`. With None, those two are left out."""
    faulty = [] if noise is None else [{"id": "faulty", "count": 2, "noise": noise}]
    machines = [{"id": "good", "count": 3}, *faulty]
    return {"rounds": rounds, "h": 3, "seed": 1, "arms": ARMS, "machines": machines, **keys}


def defective(rate: float) -> dict[str, Any]:
    return {"kind": "defective", "rate": rate}


def corrupted(attack: str, **settings: float) -> dict[str, Any]:
    return {"kind": "corrupted", "attack": attack, **settings}


def stuck(value: float) -> dict[str, Any]:
    return {"kind": "stuck-reward", "value": value}


def offset(by: float) -> dict[str, Any]:
    return {"kind": "offset", "by": by}


def dimmed(arms: Sequence[float], light: float) -> list[float]:
    return [mean * light for mean in arms]


def in_turn(day: Sequence[float], night: Sequence[float], length: int, rounds: int) -> Means:
    """Days and nights of `length` rounds each."""
    return {at: night if at // length % 2 else day for at in range(0, rounds, length)}


def drifting(means: Means) -> dict[str, Any]:
    """The scenario's keys for these means."""
    drift = [{"at": at, "arms": arms} for at, arms in means.items() if at]
    return {"arms": means[0], "drift": drift}
