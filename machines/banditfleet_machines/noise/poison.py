"""Pull the worst arm for the first `commands` commands of the best, and obey from then on."""

from banditfleet_core.arrays import Floats
from banditfleet_core.registry import Setting
from banditfleet_machines.noise import suppress_best
from banditfleet_machines.noise_types import Count, NoiseParams

ATTACK = True
SETTINGS = {"commands": Setting(Count, 200, "how many commands it spoils.")}

pulled_arm = suppress_best.pulled_arm


def harmless(noise: NoiseParams) -> bool:
    return not noise.commands


def prepare(noise: NoiseParams, table: Floats, rounds: int) -> None:
    noise.budget = min(noise.budget, noise.commands)
