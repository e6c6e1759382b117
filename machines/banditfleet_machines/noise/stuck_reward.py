"""Pull no arm, and always report `value`."""

from banditfleet_core.protocol.messages import NO_ARM
from banditfleet_core.registry import Setting
from banditfleet_machines.noise_types import Fraction, NoiseParams, Pull

SETTINGS = {"value": Setting(Fraction, 1.0, "the reward that it reports.")}


def pulled_arm(noise: NoiseParams, pull: Pull) -> int:
    return NO_ARM


def reported(noise: NoiseParams, pull: Pull, reading: float) -> float:
    return float(noise.value)
