"""Fail every read of `arm`."""

import math

from banditfleet_core.registry import Setting
from banditfleet_machines.noise_types import Count, NoiseParams, Pull, check_arm

FALSIFIES = False  # the rewards that it does report are true
SETTINGS = {"arm": Setting(Count, 0, "the arm whose reads fail, from 0.")}

check = check_arm


def reported(noise: NoiseParams, pull: Pull, reading: float) -> float:
    return math.nan if pull.command == noise.arm else reading
