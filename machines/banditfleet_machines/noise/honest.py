"""No noise: W = 0. Other models fall back on these steps for those that they leave out."""

from banditfleet_core.protocol.messages import NO_ARM
from banditfleet_machines.noise_types import NoiseParams, Pull

ORDER = -1


def forced_command(noise: NoiseParams) -> int:
    """The command that is given in place of the policy's, or `NO_ARM` to let the policy pick."""
    return NO_ARM


def pulled_arm(noise: NoiseParams, pull: Pull) -> int:
    """The arm really pulled, the paper's (command + W) mod K, or `NO_ARM` if none is."""
    return pull.command


def reported(noise: NoiseParams, pull: Pull, reading: float) -> float:
    """The reward that is reported for that arm's reading: in [0, 1], or NaN if the read fails."""
    return reading
