"""Pull the best arm with chance `rate`, so that bad commands look good."""

from banditfleet_core.registry import Setting
from banditfleet_core.streams import uniform
from banditfleet_machines.noise_types import Fraction, NoiseParams, Pull

ATTACK = True
SETTINGS = {"rate": Setting(Fraction, 0.3, "the chance of the best arm.")}


def harmless(noise: NoiseParams) -> bool:
    return not noise.rate


def pulled_arm(noise: NoiseParams, pull: Pull) -> int:
    return pull.best if uniform(pull.key, pull.number) < noise.rate else pull.command
