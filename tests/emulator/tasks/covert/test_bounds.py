import doctest
import math

import numpy as np
import pytest

from banditfleet.tasks.covert.summary import exponent
from banditfleet_core.errors import InputError
from tests.support.covert import INSTANCES


@pytest.mark.parametrize(
    ("instance", "gamma", "proportions"),
    [
        ("A", 0.0798024, [0.679070, 0.320930]),
        ("B", 0.0296148, [0.328363, 0.241602, 0.430035]),
        ("C", 0.0158284, [0.454824, 0.324790, 0.139204, 0.0528776, 0.0283040]),
    ],
)
def test_the_reference_instances_match_to_five_digits(instance, gamma, proportions):
    found = exponent(**INSTANCES[instance])
    assert found.gamma == pytest.approx(gamma, rel=5e-6)
    assert found.proportions == pytest.approx(proportions, rel=5e-6)


def theorem_2(mixes, arms, warden, eta):
    """The theorem's ratio for each row of proportions."""
    best = np.argmax(arms)
    gains = (arms[best] - arms) ** 2 / (2 * (1 / mixes[:, [best]] + 1 / mixes))
    chi2 = np.einsum("ia,ab,ib->i", mixes, np.expm1(np.outer(warden, warden)), mixes)
    return math.sqrt(2 * eta) * np.delete(gains, best, axis=1).min(axis=1) / np.sqrt(chi2)


@pytest.mark.parametrize("seed", range(20))
def test_a_brute_force_search_finds_the_same_maximum(seed):
    random = np.random.default_rng(seed)
    size = 2 + seed % 4
    arms, warden = random.normal(size=size), random.normal(size=size) * random.choice([0.3, 1, 2])
    best = np.full(size, 1 / size)
    for spread in np.geomspace(3, 1e-4, 60):
        mixes = np.vstack([best, best * np.exp(spread * random.normal(size=(2000, size)))])
        mixes /= mixes.sum(axis=1, keepdims=True)
        values = theorem_2(mixes, arms, warden, 0.1)
        best = mixes[values.argmax()]
    gamma, proportions = exponent(arms, warden, 0.1)
    assert gamma * (1 - 2e-3) < values.max() < gamma * (1 + 1e-7)
    assert theorem_2(np.array([proportions]), arms, warden, 0.1)[0] == pytest.approx(gamma)


@pytest.mark.parametrize(
    "warden", [(10, -10), (10, 0.01), (1e-6, 10), (0.5, 0.5), (0.3, -0.3), (-1, 0.02)]
)
def test_two_arms_match_a_fine_grid_at_any_scale(warden):
    odds = np.exp(np.linspace(-50, 50, 200_001))
    mixes = np.column_stack([odds / (1 + odds), 1 / (1 + odds)])
    expected = theorem_2(mixes, np.array([1.0, 0.0]), warden, 0.1).max()
    assert exponent([1, 0], warden, 0.1).gamma == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize(("warden", "free"), [([0, 1], 0), ([1, 0], 1)])
def test_an_arm_that_the_warden_cannot_see_gives_the_limit(warden, free):
    gamma, proportions = exponent([1, 0], warden, 0.1)
    # Endless free pulls leave the other arm to need only 2/Δ².
    assert gamma == pytest.approx(math.sqrt(2 * 0.1 / (2**2 * math.expm1(1))))
    assert proportions[free] == pytest.approx(1)


def test_a_warden_who_sees_nothing_sets_no_limit():
    assert exponent([1, 0], [0, 0], 0.1) == (None, pytest.approx((0.5, 0.5)))


def test_tied_best_arms_have_exponent_zero():
    assert exponent([1, 1, 0], [0.4, 0.6, -0.5], 0.1).gamma == 0


@pytest.mark.parametrize(
    ("arms", "warden", "eta", "cause"),
    [
        ([1], [1], 0.1, "arms: needs at least two"),
        ([1] * 101, [1] * 101, 0.1, "at most 100"),
        ([1, 0], [1], 0.1, "warden: has 1 means but arms has 2"),
        ([1, math.nan], [1, 1], 0.1, "arms: the mean of arm 1"),
        ([1, 0], [-10.5, 1], 0.1, "warden: the mean of arm 0 must be a number from -10 to 10"),
        ([1, 0], [1, 1], 0, "eta"),
        ([1, 0], [1, 1], math.nan, "eta"),
    ],
)
def test_bad_input_names_its_cause(arms, warden, eta, cause):
    with pytest.raises(InputError, match=cause):
        exponent(arms, warden, eta)


def test_the_docstrings_example_holds():
    (example,) = doctest.DocTestFinder().find(exponent)
    assert doctest.DocTestRunner().run(example) == (0, 1)
