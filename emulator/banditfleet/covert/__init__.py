"""Covert best-arm identification: its bounds, its simulator and its warden. See docs/covert.md."""

from banditfleet.covert.bounds import Exponent, exponent, warden_floor
from banditfleet.covert.simulation import simulate_seeds
from banditfleet.covert.summary import Aggregate, CovertSummary, aggregate
from banditfleet.covert.warden import Watch, watch, watch_modes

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
