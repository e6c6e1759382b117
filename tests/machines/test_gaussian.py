import numpy as np
from scipy.stats import kstest

from banditfleet_core.streams import derive
from banditfleet_machines.gaussian import gaussian_reward


def test_rewards_are_independent_unit_gaussians_around_the_mean():
    key = derive(1, "rewards")
    rewards = np.array([gaussian_reward(2.5, key, pull) for pull in range(20_000)])
    assert kstest(rewards - 2.5, "norm").pvalue > 0.01
    assert abs(np.corrcoef(rewards[1:], rewards[:-1])[0, 1]) < 0.03
