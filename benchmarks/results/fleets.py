"""The fleet that most of the page is about."""

from typing import Any

ARMS = [0.9, 0.7, 0.5, 0.3, 0.1]


def fleet(rounds: int, noise: dict[str, Any] | None, **keys: Any) -> dict[str, Any]:
    """Three honest machines, and two with `noise`. With None, those two are left out."""
    faulty = [] if noise is None else [{"id": "faulty", "count": 2, "noise": noise}]
    machines = [{"id": "good", "count": 3}, *faulty]
    return {"rounds": rounds, "h": 3, "seed": 1, "arms": ARMS, "machines": machines, **keys}


def defective(rate: float) -> dict[str, Any]:
    return {"kind": "defective", "rate": rate}


def corrupted(attack: str, **settings: float) -> dict[str, Any]:
    return {"kind": "corrupted", "attack": attack, **settings}
