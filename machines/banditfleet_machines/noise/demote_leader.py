"""Pull the worst arm whenever the command has the highest mean S/T in the machine's record."""

from banditfleet_machines.noise_types import NoiseParams, Pull

ATTACK = True


def pulled_arm(noise: NoiseParams, pull: Pull) -> int:
    command, counts, sums = pull.command, pull.counts, pull.sums
    if counts[command] == 0:
        return command
    mean = sums[command] / counts[command]
    for other in range(len(counts)):
        if counts[other] > 0 and sums[other] / counts[other] > mean:
            return command
    return pull.worst
