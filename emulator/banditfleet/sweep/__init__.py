"""Many simulated runs, over seeds and settings. See docs/simulating.md."""

from banditfleet.sweep.api import simulate
from banditfleet.sweep.estimates import Estimate
from banditfleet.sweep.folder import SWEEP_FILE, read_sweep
from banditfleet.sweep.result import Cell, Sweep

__all__ = ["SWEEP_FILE", "Cell", "Estimate", "Sweep", "read_sweep", "simulate"]
