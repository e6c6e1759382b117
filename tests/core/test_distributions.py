import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from banditfleet_core.distributions import beta, gamma, ziggurat

DRAWS = 20_000


@pytest.mark.parametrize("shape", [0.2, 1.0, 1.5, 40.0, 1e6])
def test_gamma_draws_have_their_law(shape):
    draws = [gamma(7, position, shape) for position in range(DRAWS)]
    assert stats.kstest(draws, stats.gamma(shape).cdf).pvalue > 0.001


def test_ziggurat_draws_are_normal_into_the_tails():
    draws = np.array([ziggurat(5, position) for position in range(200_000)])
    assert stats.kstest(draws, stats.norm.cdf).pvalue > 0.001
    for beyond in 3.0, 3.7:
        count = int((abs(draws) > beyond).sum())
        assert stats.binomtest(count, len(draws), 2 * stats.norm.sf(beyond)).pvalue > 0.001


def test_the_tails_have_their_weight():
    shape, draws = 1e8, 200_000  # so large a shape is all but normal
    scores = (np.array([gamma(3, position, shape) for position in range(draws)]) - shape) / 1e4
    for beyond in 3.0, 3.7:
        count = int((abs(scores) > beyond).sum())
        assert stats.binomtest(count, draws, 2 * stats.norm.sf(beyond)).pvalue > 0.001


@pytest.mark.parametrize(("a", "b"), [(0.5, 0.5), (1.0, 1.0), (900.0, 3.0)])
def test_beta_draws_have_their_law(a, b):
    draws = [beta(key, 2, a, b) for key in range(DRAWS)]
    assert stats.kstest(draws, stats.beta(a, b).cdf).pvalue > 0.001


@given(st.integers(0, 2**63 - 1), st.integers(0, 10**9), *[st.floats(1e-9, 1e9)] * 2)
def test_a_beta_draw_lies_in_the_unit_interval(key, position, a, b):
    assert 0 <= beta(key, position, a, b) <= 1


@pytest.mark.parametrize("shape", [0.0, -1.0, float("nan")])
def test_a_shape_must_be_positive(shape):
    with pytest.raises(ValueError, match="above 0"):
        gamma(1, 0, shape)
