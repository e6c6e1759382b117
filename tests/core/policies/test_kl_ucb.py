import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.policies import Run
from banditfleet_core.policies.kl_ucb import exploration, index, kl

counts = st.integers(1, 50) | st.integers(1, 10**9)
shares = st.floats(0, 1) | st.floats(0, 1e-6).map(lambda gap: 1 - gap)
levels = st.floats(math.log(2), 700)


def interval(total, count, level):
    return 1 - index(count - total, count, level), index(total, count, level)


def test_divergence_by_hand():
    assert kl(0.5, 0.25) == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3))
    assert kl(0.0, 0.5) == kl(1.0, 0.5) == pytest.approx(math.log(2))
    assert kl(0.3, 0.3) == 0


def test_the_level_splits_delta_over_machines_and_commands():
    assert exploration(Run(machines=5, arms=5, delta=0.01)) == pytest.approx(math.log(5000))


@pytest.mark.parametrize(
    ("total", "count", "level", "ends"),
    [
        (0, 0, 1.0, (0, 1)),
        # 4·ln(1/(1−p)) ≤ ln 4 + ½·ln 16, so 1−p ≥ ½.
        (0, 4, math.log(4), (0, 0.5)),
        (4, 4, math.log(4), (0.5, 1)),
        # At p = 0.9, kl(½, p) = ln(5/3). The level makes the right side 16 times that.
        (8, 16, 16 * math.log(5 / 3) - math.log(8), (0.1, 0.9)),
    ],
)
def test_interval_by_hand(total, count, level, ends):
    assert interval(total, count, level) == pytest.approx(ends, abs=1e-11)


@given(shares, counts, levels)
def test_each_end_is_where_the_divergence_crosses_its_bound(share, count, level):
    mean, radius = share * count / count, (level + math.log(4 * count) / 2) / count
    lo, hi = interval(share * count, count, level)
    assert 0 <= lo <= mean + 1e-15
    assert mean <= hi <= 1
    for end, outwards in (lo, -1e-10), (hi, 1e-10):
        if 0 < end + outwards < 1:
            assert kl(mean, end + outwards) > radius
        if 0 < end - outwards < 1:
            assert kl(mean, end - outwards) < radius


@pytest.mark.parametrize(
    ("mean", "draw"),
    [
        (0.5, lambda rng, shape: rng.random(shape) < 0.5),
        (0.97, lambda rng, shape: rng.random(shape) < 0.97),
        (0.2, lambda rng, shape: rng.choice([0, 0.5, 1], shape, p=[0.78, 0.04, 0.18])),
    ],
)
def test_the_interval_holds_the_mean_at_all_times_at_once(mean, draw):
    runs, length, risk = 4_000, 200, 0.2
    sums = draw(np.random.default_rng(1), (runs, length)).cumsum(axis=1, dtype=float)
    ever_lost = np.zeros(runs, dtype=bool)
    for count, column in enumerate(sums.T, start=1):
        totals, which = np.unique(column, return_inverse=True)
        lo, hi = np.array([interval(s, count, -math.log(risk)) for s in totals.tolist()]).T
        ever_lost |= ((mean < lo) | (hi < mean))[which]
    # Too wide an interval would never lose the mean, so both sides are held.
    assert risk / 20 < ever_lost.mean() <= risk
