"""The covert task's arms: Gaussian rewards of unit variance."""

import math

from banditfleet_core.streams import uniform


def gaussian_reward(mean: float, key: int, earlier_pulls: int) -> float:
    """A draw from N(mean, 1), by Box and Muller. It depends on the stream and the count alone."""
    radius = math.sqrt(-2 * math.log1p(-uniform(key, 2 * earlier_pulls)))
    return mean + radius * math.cos(2 * math.pi * uniform(key, 2 * earlier_pulls + 1))
