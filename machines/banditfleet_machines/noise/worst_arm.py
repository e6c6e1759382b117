"""Pull the worst arm, whatever the command."""

from banditfleet_machines.noise_types import NoiseParams, Pull

ATTACK = True


def pulled_arm(noise: NoiseParams, pull: Pull) -> int:
    return pull.worst
