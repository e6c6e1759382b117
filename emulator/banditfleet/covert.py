"""Covert best-arm identification: bounds, simulator and warden. See docs/reference/covert.md."""

from banditfleet.tasks.covert.simulation import simulate_seeds
from banditfleet.tasks.covert.summary import Aggregate, CovertSummary, Exponent, aggregate, exponent
from banditfleet.tasks.covert.warden import Watch, warden_floor, watch, watch_modes

__all__ = [
    "Aggregate",
    "CovertSummary",
    "Exponent",
    "Watch",
    "aggregate",
    "exponent",
    "simulate_seeds",
    "warden_floor",
    "watch",
    "watch_modes",
]
