"""Pull the next arm: W = 1."""

from banditfleet_machines.noise_types import NoiseParams, Pull

ATTACK = True


def pulled_arm(noise: NoiseParams, pull: Pull) -> int:
    return (pull.command + 1) % len(pull.counts)
