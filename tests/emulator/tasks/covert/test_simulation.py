import math

import pytest

from banditfleet.scenario.loading import load
from banditfleet.tasks.covert.simulation import simulate_seeds
from banditfleet.tasks.covert.summary import aggregate, settings_of, summarize
from banditfleet_agent.covert.strategy import MODES, Strategy
from banditfleet_core.streams import machine_seed
from banditfleet_machines.covert import gaussian_reward, reward_key
from tests.support.covert import scenario


def measure(runs, instance="B", **changes):
    plan = load(scenario(instance, **changes))
    return aggregate(plan, simulate_seeds(plan, range(runs)))


def uncompiled(plan):
    strategy, key = Strategy(settings_of(plan)), reward_key(machine_seed(plan.seed, "sensor"))
    while strategy.outcome is None:
        strategy.observe(gaussian_reward(plan.arms[strategy.arm], key, strategy.ledger.pulls))
    return summarize(plan, strategy.outcome, strategy.best_arm, strategy.ledger, strategy.counts)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "changes",
    [
        {"arms": [0.0, 2.0, 1.0]},
        {"arms": [3, 0, 0.5, 1, -1, 0], "warden": [1.5, -0.3, -0.3, 0.2, -1, -2], "delta": 0.2},
        {"max_steps": 150},
        {"max_pulls": 40},
    ],
)
def test_compiled_runs_equal_the_state_machines_bit_for_bit(mode, changes):
    plan = load(scenario(mode=mode, **changes))
    expected = [uncompiled(plan.with_seed(seed)) for seed in (5, 2**53)]
    assert simulate_seeds(plan, [5, 2**53]) == expected
    assert simulate_seeds(plan, [5], plain=True) == expected[:1]


def test_threads_change_nothing():
    plan = load(scenario("A"))
    assert simulate_seeds(plan, range(40), threads=1) == simulate_seeds(plan, range(40), threads=3)


@pytest.mark.parametrize(
    ("instance", "mode", "delta", "runs", "mean_steps"),
    [
        ("A", "budgeted", 1e-2, 2000, 2.59e4),
        ("A", "budgeted", 1e-4, 2000, 5.66e4),
        ("A", "budgeted", 1e-16, 400, 4.18e5),
        ("B", "budgeted", 1e-4, 1000, 4.56e5),
        ("C", "budgeted", 1e-4, 1000, 1.70e6),
        ("A", "paper", 1e-4, 200, 8.29e4),
        ("B", "paper", 1e-4, 100, 9.67e5),
        ("C", "paper", 1e-4, 100, 6.36e6),
        ("A", "open", 1e-4, 400, 106),
        ("B", "open", 1e-4, 400, 500),
        ("C", "open", 1e-4, 400, 319),
    ],
)
def test_mean_stopping_times_match_the_reference(instance, mode, delta, runs, mean_steps):
    figures = measure(runs, instance, mode=mode, delta=delta)
    assert figures.mean_steps == pytest.approx(mean_steps, rel=0.1)
    assert (figures.max_spent < scenario(instance)["eta"]) == (mode == "budgeted")


@pytest.mark.parametrize("mode", ["budgeted", "open"])
def test_wrong_answers_stay_below_delta(mode):
    figures = measure(2000, "A", arms=[0.6, 0.0], mode=mode, delta=0.1)
    assert figures.undecided == 0
    assert figures.wrong < 0.1 * 2000


def test_even_a_near_tie_is_wrong_less_often_than_delta():
    figures = measure(500, "A", arms=[1e-9, 0.0], mode="open", delta=0.1, max_pulls=1000)
    assert 0 < figures.wrong < 0.1 * 500
    assert figures.exponent is None


def test_the_exponent_approaches_gamma_from_below():
    ratios = [measure(200, "A", delta=delta) for delta in (1e-4, 1e-16, 1e-64)]
    ratios = [figures.exponent / figures.gamma for figures in ratios]
    assert ratios == sorted(ratios)
    assert 0.85 < ratios[-1] < 1


@pytest.mark.parametrize("mode", MODES)
def test_tied_best_arms_end_at_a_limit(mode):
    plan = load(scenario("A", arms=[1.0, 1.0], mode=mode))
    [run] = simulate_seeds(plan, [1])
    assert (run.outcome, run.best_arm, run.gamma) == ("undecided", None, 0)
    assert run.steps == plan.max_steps or run.pulls == plan.max_pulls
    assert mode != "budgeted" or run.spent < plan.eta


@pytest.mark.parametrize("warden", [[0, 0.6, -0.5], [0.4, 0, 0.5], [0, 0, 0]])
def test_budgeted_takes_warden_means_of_zero(warden):
    figures = measure(50, warden=warden)
    assert (figures.wrong, figures.undecided) == (0, 0)
    assert figures.max_spent < 0.05


def test_the_loudest_warden_allowed_is_never_given_a_pull():
    plan = load(scenario(warden=[10, -10, 10], max_steps=10**18))
    [run] = simulate_seeds(plan, [1])
    assert (run.outcome, run.steps, run.pulls) == ("undecided", 10**18, 0)
    assert math.isfinite(run.spent)
