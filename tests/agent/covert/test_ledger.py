import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.special import logsumexp
from scipy.stats import norm

from banditfleet_agent.covert.ledger import chi_square, overlaps, quadrature, step_divergence


@pytest.mark.parametrize("mean", [1e-4, 0.3, -1.0, 4.0, 10.0])
def test_always_pulling_one_arm_costs_the_gaussian_kl(mean):
    divergence = step_divergence(quadrature([mean, 0.0]), np.array([1.0, 0.0]), 1.0)
    assert divergence == pytest.approx(mean**2 / 2, rel=1e-8)


@pytest.mark.parametrize("alpha", [1.0, 0.3, 0.01])
@pytest.mark.parametrize("warden", [[0.4, 0.6, -0.5], [3.0, -3.0, 0.0], [10.0, -10.0, 2.0]])
def test_a_mixtures_kl_matches_adaptive_quadrature(warden, alpha):
    mix = np.array([0.2, 0.5, 0.3])
    means, weights = np.array([0, *warden]), [1 - alpha, *(alpha * mix)]

    def integrand(z):
        log_ratio = logsumexp(means * z - means**2 / 2, b=weights)
        return math.exp(log_ratio - z * z / 2) * log_ratio / math.sqrt(2 * math.pi)

    expected = quad(integrand, -20, 20, points=means, epsabs=0, epsrel=1e-9, limit=200)[0]
    assert step_divergence(quadrature(warden), mix, alpha) == pytest.approx(expected, rel=1e-7)


def test_chi_square_is_the_usual_one_with_no_stray_factor():
    warden, mix = np.array([0.4, 0.6, -0.5]), np.array([0.2, 0.5, 0.3])
    z = np.linspace(-12, 12, 2001)
    shown, null = norm.pdf(z[:, None] - warden) @ mix, norm.pdf(z)
    expected = np.sum((shown - null) ** 2 / null) * (z[1] - z[0])
    assert chi_square(overlaps(warden), mix) == pytest.approx(expected)


@pytest.mark.parametrize("alpha", [1e-9, 1e-30])
def test_a_rare_pull_keeps_its_digits(alpha):
    warden, mix = [0.3, 1.0], np.array([0.7, 0.3])
    per_alpha_squared = step_divergence(quadrature(warden), mix, alpha) / alpha**2
    assert per_alpha_squared == pytest.approx(chi_square(overlaps(warden), mix) / 2)


@given(
    st.lists(st.tuples(st.floats(-10, 10), st.floats(0.01, 1)), min_size=2, max_size=5),
    st.floats(-12, 0),
)
def test_the_ledgers_cost_bounds_the_exact_kl(arms, log_alpha):
    warden, weights = zip(*arms, strict=True)
    mix, alpha = np.array(weights) / sum(weights), 10**log_alpha
    cost = chi_square(overlaps(warden), mix) * alpha**2 * (1 + alpha) / 2
    assert 0 <= step_divergence(quadrature(warden), mix, alpha) <= cost * (1 + 1e-8) + 1e-30
