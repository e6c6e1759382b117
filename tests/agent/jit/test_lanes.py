import numpy as np
import pytest

from banditfleet_agent.jit import lanes
from banditfleet_agent.jit.compiling import compiled


def grow(stakes, rates, level):
    grown = lanes.at_most((lanes.load(stakes) + 0.1) * (1.0 + lanes.load(rates) * level), 0.9)
    lanes.store(stakes, grown)
    return lanes.any_reaches(grown, level)


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_compiled_lanes_agree_with_numpy_to_the_bit(precision):
    random, fast, reached = np.random.default_rng(1), compiled(grow, allocates=False), set()
    for level in random.uniform(0.5, 1.1, 200):
        stakes, rates = random.random(11).astype(precision), random.random(8)
        ours = stakes.copy()
        reached.add(answer := fast(ours[1:], rates, level))  # unaligned, with room on both sides
        assert answer == grow(stakes[1:], rates, level)
        assert ours.tolist() == stakes.tolist()
    assert reached == {False, True}
