"""All that the rules may look at: commands and rewards, by machine."""

from collections.abc import Iterable

import numpy as np

from banditfleet_core.arrays import Floats, Ints


class Evidence:
    """T and S, the count and the reward sum of each machine's each command."""

    def __init__(self, machines: int, arms: int) -> None:
        self.counts: Ints = np.zeros((machines, arms), dtype=np.int64)
        self.sums: Floats = np.zeros((machines, arms), dtype=np.float64)

    def record(
        self, machine: int, commands: Iterable[int], rewards: Iterable[float | None]
    ) -> None:
        """Add pulls one by one, as the machine did, so that both ends' sums agree to the bit."""
        counts, sums = self.counts[machine].tolist(), self.sums[machine].tolist()
        for command, reward in zip(commands, rewards, strict=True):
            if reward is not None:
                counts[command] += 1
                sums[command] += reward
        self.counts[machine], self.sums[machine] = counts, sums


def leading_command(counts: Ints, sums: Floats, machine: int) -> int:
    """The machine's command with the highest mean, the first on a tie."""
    leader, best = 0, -1.0
    for command in range(counts.shape[1]):
        mean = mean_reward(sums[machine, command], counts[machine, command])
        if mean > best:
            leader, best = command, mean
    return leader


def mean_reward(total: float, count: int) -> float:
    """S/T, taken as 0 for a command that was never given."""
    return total / count if count > 0 else 0.0
