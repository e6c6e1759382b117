"""Theorem 9's attack: be defective at rate n^(β−1), so that about n^β pulls of n change."""

import math

from banditfleet_core.arrays import Floats
from banditfleet_core.registry import Setting
from banditfleet_machines.noise import defective
from banditfleet_machines.noise_types import Fraction, NoiseParams

ATTACK = True
SETTINGS = {"beta": Setting(Fraction, 0.4, "it is defective at rate n^(β−1).")}

pulled_arm, leaves_alone = defective.pulled_arm, defective.leaves_alone


def prepare(noise: NoiseParams, table: Floats, rounds: int) -> None:
    noise.rate = math.pow(rounds, noise.beta - 1.0)
    defective.prepare(noise, table, rounds)
