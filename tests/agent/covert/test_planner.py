import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from banditfleet_agent.covert.ledger import overlaps
from banditfleet_agent.covert.planner import information, plan, proportions


def slack(counts, pulls, bounds):
    """How far inside each rival's constraint these pulls are, as a share. Arm 0 leads."""
    inverse = 1 / (counts + pulls)
    return 1 - (inverse[0] + inverse[1:]) / bounds[1:]


@pytest.mark.parametrize("seed", range(30))
def test_no_plan_of_a_general_solver_is_cheaper(seed):
    random = np.random.default_rng(seed)
    arms = random.integers(2, 12)
    overlap = overlaps(random.uniform(-1.5, 1.5, arms).round(1))  # with zeros and repeats
    counts = random.integers(1, 50, arms).astype(float)
    bounds = (1 / counts[0] + 1 / counts) * random.uniform(0.05, 1.3, arms)
    bounds[1] /= 2
    price = 10 ** random.uniform(-3, 0)

    def cost(pulls):
        return pulls @ overlap @ pulls / 2 + price * pulls.sum()

    pulls = plan(overlap, price, counts, 0, bounds)
    theirs = minimize(
        lambda x: cost(100 * x) / cost(pulls),
        np.full(arms, 0.02 / bounds.min()),
        method="SLSQP",
        bounds=[(0, None)] * arms,
        constraints={"type": "ineq", "fun": lambda x: slack(counts, 100 * x, bounds)},
        options={"ftol": 1e-10, "maxiter": 500},
    )
    assert slack(counts, pulls, bounds).min() > -1e-12
    assert slack(counts, 100 * theirs.x, bounds).min() > -1e-6
    assert theirs.fun > 1 - 1e-5


@given(
    st.lists(
        st.tuples(st.floats(-10, 10), st.integers(1, 10**6), st.floats(1e-3, 1e3)),
        min_size=2,
        max_size=8,
    ),
    st.floats(1e-12, 1e6),
)
@pytest.mark.filterwarnings("error")
def test_a_plan_is_feasible_whatever_the_scales(arms, price):
    warden, counts, progress = np.array(arms).T
    bounds = (1 / counts[0] + 1 / counts) * progress
    pulls = plan(overlaps(warden), price, counts, 0, bounds)
    assert np.isfinite(pulls).all()
    assert pulls.min() >= 0
    assert slack(counts, pulls, bounds).min() > -1e-9


def test_an_arm_that_leans_the_other_way_is_pulled_as_cover():
    means = np.array([1.0, 0.5, 0.0])
    covered = proportions(overlaps([0.4, 0.6, -0.5]), 0.0, means)
    exposed = proportions(overlaps([0.4, 0.6, 0.5]), 0.0, means)
    assert covered[2] > 0.4 > 0.1 > exposed[2]


def test_with_no_warden_the_proportions_are_track_and_stops():
    # With equal gaps, the leader gets √(K − 1) times a rival's share.
    found = proportions(np.zeros((5, 5)), 1.0, np.array([0.0, 0.0, 1.0, 0.0, 0.0]))
    assert found == pytest.approx(np.array([1, 1, 2, 1, 1]) / 6)


def test_tied_leaders_share_the_pulls_and_give_no_information():
    means = np.array([1.0, 0.0, 1.0])
    found = proportions(overlaps([0.4, 0.6, -0.5]), 0.0, means)
    assert found.tolist() == [0.5, 0, 0.5]
    assert information(found, means) == 0
