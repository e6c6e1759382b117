import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet_agent.covert.ledger import Ledger, advance, geometric
from banditfleet_agent.covert.strategy import MODES, Strategy, draw_arm, paper_base_threshold
from tests.support.covert import INSTANCES, play, settings_of

pytestmark = pytest.mark.filterwarnings("error")

GRID = (np.arange(10_000) + 0.5) / 10_000


@pytest.mark.parametrize("mode", MODES)
def test_a_run_stops_on_the_first_pull_that_passes_the_threshold(mode):
    strategy, pulls = play(**INSTANCES["A"], mode=mode)
    assert (strategy.outcome, strategy.best_arm) == ("identified", 0)
    assert [pull.number for pull in pulls if pull.evidence > pull.threshold] == [len(pulls)]
    assert strategy.ledger.steps == pulls[-1].step
    assert strategy.counts == np.bincount([pull.arm for pull in pulls]).tolist()


@pytest.mark.parametrize("mode", MODES)
def test_the_first_pulls_try_every_arm_once_in_a_random_order(mode):
    runs = [play(**INSTANCES["C"], mode=mode, seed=seed, max_pulls=5)[1] for seed in range(30)]
    orders = [[pull.arm for pull in pulls] for pulls in runs]
    assert all(sorted(order) == [0, 1, 2, 3, 4] for order in orders)
    assert {order[0] for order in orders} == {0, 1, 2, 3, 4}


def test_open_mode_has_no_null_steps():
    _, pulls = play(**INSTANCES["B"], mode="open")
    assert all(pull.step == pull.number for pull in pulls)


@settings(max_examples=60)
@given(
    arms=st.lists(
        st.tuples(st.floats(-1e6, 1e6) | st.floats(-1, 1), st.floats(-10, 10) | st.floats(-1, 1)),
        min_size=2,
        max_size=4,
    ),
    eta=st.floats(0, exclude_min=True, allow_infinity=False) | st.floats(1e-3, 1),
    delta=st.floats(0, 0.25, exclude_min=True, exclude_max=True),
    max_steps=st.sampled_from([1, 1000, 10**18]),
    mode=st.sampled_from(MODES),
)
def test_any_accepted_task_ends_within_its_limits(arms, eta, delta, max_steps, mode):
    means, warden = zip(*arms, strict=True)
    limits = {"max_steps": max_steps, "max_pulls": 25}
    strategy, pulls = play(means, warden, eta, delta=delta, mode=mode, **limits)
    ledger = strategy.ledger
    assert ledger.pulls == len(pulls) <= min(25, ledger.steps) <= ledger.steps <= max_steps
    assert strategy.outcome == "identified" or ledger.steps == max_steps or len(pulls) == 25
    assert 0 <= ledger.spent <= (eta if mode == "budgeted" else 50 * ledger.steps)


@pytest.mark.parametrize("mode", MODES)
def test_rewards_that_are_all_equal_leave_it_undecided(mode):
    strategy = Strategy(settings_of([0.4, 0.6, -0.5], 0.05, mode=mode, max_pulls=60))
    while strategy.outcome is None:
        strategy.observe(0.0)
    assert (strategy.outcome, strategy.best_arm, sum(strategy.counts)) == ("undecided", None, 60)


def test_waits_are_geometric():
    waits = np.array([geometric(0.2, draw, 10) for draw in GRID])
    expected = [*(0.2 * 0.8**k for k in range(10)), 0.8**10]
    assert np.bincount(waits)[1:] / len(GRID) == pytest.approx(expected, abs=1e-4)


def test_a_wait_past_64_bits_is_only_longer_than_the_limit():
    assert geometric(1e-300, 0.5, 10**18) == geometric(0.0, 0.0, 10**18) == 10**18 + 1


def test_null_steps_are_charged_and_one_wait_takes_at_most_half_the_budget():
    before = Ledger(steps=7, pulls=3, remaining=1.0, spent=0.0)
    after = advance(before, alpha=1e-9, cost=2**-10, divergence=2**-12, draw=0.5, max_steps=10**12)
    assert after == Ledger(steps=7 + 512, pulls=3, remaining=0.5, spent=512 * 2**-12)


def test_arms_are_drawn_in_proportion_and_never_with_none():
    mix = np.array([0.0, 0.25, 0.0, 0.75 - 1e-12, 0.0])
    assert np.bincount([draw_arm(mix, draw) for draw in GRID]).tolist() == [0, 2500, 0, 7500]
    assert (draw_arm(mix, 0.0), draw_arm(mix, 1 - 2**-53)) == (1, 3)


@pytest.mark.parametrize("arms", [2, 5, 100])
@pytest.mark.parametrize("delta", [0.249, 1e-4, 1e-300])
def test_the_papers_threshold_inverts_f_on_the_upper_branch(arms, delta):
    x = paper_base_threshold(arms, delta)
    assert x > arms
    assert arms - x + arms * math.log(x / arms) == pytest.approx(math.log(delta))
