"""Pull no arm, and repeat the last reward, or the first reading if there was none."""

import math

from banditfleet_core.protocol.messages import NO_ARM
from banditfleet_machines.noise_types import NoiseParams, Pull

NEEDS_LAST = True


def pulled_arm(noise: NoiseParams, pull: Pull) -> int:
    return NO_ARM


def reported(noise: NoiseParams, pull: Pull, reading: float) -> float:
    return reading if math.isnan(pull.last) else pull.last
