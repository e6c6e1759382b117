"""Always give the command `arm`, whatever the policy says, and pull that arm."""

from banditfleet_core.registry import Setting
from banditfleet_machines.noise_types import Count, NoiseParams, check_arm

SETTINGS = {"arm": Setting(Count, 0, "the arm that it always commands, from 0.")}

check = check_arm


def forced_command(noise: NoiseParams) -> int:
    return int(noise.arm)
