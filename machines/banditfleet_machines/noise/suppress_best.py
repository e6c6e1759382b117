"""Pull the worst arm when the best is commanded, and obey otherwise."""

from banditfleet_machines.noise_types import NoiseParams, Pull

ATTACK = True


def pulled_arm(noise: NoiseParams, pull: Pull) -> int:
    return pull.worst if pull.command == pull.best else pull.command
