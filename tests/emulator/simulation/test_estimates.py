"""The intervals, against values from tables and by their coverage."""

import numpy as np
import pytest

from banditfleet.simulation.estimates import Estimate, largest_mean, mean, median, share


def ends(estimate):
    return estimate.value, estimate.low, estimate.high


def test_students_interval():
    # s = 1, and t is 4.3027 at two degrees of freedom.
    assert ends(mean([1, 2, 3])) == pytest.approx((2, 2 - 2.4841, 2 + 2.4841), abs=1e-4)


def test_clopper_and_pearsons_interval():
    assert ends(share(0, 100)) == pytest.approx((0, 0, 1 - 0.025**0.01))
    assert ends(share(10, 10)) == pytest.approx((1, 0.025**0.1, 1))
    assert ends(share(5, 10)) == pytest.approx((0.5, 0.1871, 0.8129), abs=1e-4)


def test_the_medians_interval_counts_runs_and_not_machines():
    assert ends(median([[n] for n in range(1, 21)])) == (10.5, 6, 15)
    assert ends(median([[n] * 7 for n in range(1, 21)] + [[]])) == (10.5, 6, 15)
    assert ends(median([[n] for n in range(1, 7)])) == (3.5, 1, 6)


def test_too_few_runs_give_no_interval():
    assert mean([1]) == share(1, 1) == median([[1]] * 5) == Estimate(value=1)
    assert largest_mean([[1], [0, 0.5]]) == Estimate(value=1)
    assert median([[], []]) is None


@pytest.mark.parametrize(
    ("estimate", "form", "expected"),
    [
        (share(0, 10_000), ".1%", "0.0%\n0.0%–0.04%"),
        (share(1, 10_000), ".1%", "0.01%\n0.0003%–0.06%"),
        (share(9_999, 10_000), ".1%", "99.99%\n99.94%–99.9997%"),
        (share(5, 10), ".1%", "50.0%\n18.7%–81.3%"),
        (mean([0.2, 0.3, 0.4]), ",.0f", "0.30\n0.05–0.55"),
        (mean([1e5, 9e5], least=0), ".3g", "5e5\n0–5.58e6"),
        (Estimate(value=-1e-12), ",.0f", "0.00"),
    ],
)
def test_rounding_hides_nothing(estimate, form, expected):
    assert estimate.text(form) == expected


def test_the_interval_of_the_largest_mean_covers_a_tie():
    draws = np.random.default_rng(1).normal(size=(300, 20, 5))
    found = [largest_mean(samples) for samples in draws]
    assert np.mean([each.value for each in found]) > 0.5  # the plain maximum is far off
    assert np.mean([each.low <= 0 <= each.high for each in found]) >= 0.95
