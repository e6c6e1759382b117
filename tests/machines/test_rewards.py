import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_machines.rewards import Bernoulli, Gaussian, Replay
from tests.support.numerics import Player


def only(arm):
    return {"kind": "stuck-command", "arm": arm}


def test_a_bernoulli_arm_pays_1_as_often_as_its_mean():
    rewards = Counter(Player(noise=only(1)).play(8_000).rewards)
    assert set(rewards) == {0.0, 1.0}
    assert rewards[1.0] / 8_000 == pytest.approx(0.9, abs=0.012)


def test_gaussian_readings_scatter_around_the_mean():
    source = Gaussian([1], [[0.7]], 0.01)
    rewards = np.array(Player(rewards=source).play(8_000).rewards)
    assert source.means.tolist() == [[0.7]]
    assert (rewards.mean(), rewards.std()) == pytest.approx((0.7, 0.01), abs=0.0004)
    assert (abs(rewards - 0.7) > 0.02).mean() == pytest.approx(0.0455, abs=0.008)


@pytest.mark.parametrize("centre", [0.0, 0.2, 0.95])
def test_the_true_mean_is_that_of_the_clamped_readings(centre):
    source = Gaussian([1], [[centre]], 0.4)
    rewards = np.array(Player(rewards=source).play(8_000).rewards)
    assert (rewards.min(), rewards.max()) == (0, 1)
    assert rewards.mean() == pytest.approx(source.means.item(), abs=0.01)
    assert abs(source.means.item() - centre) > 0.05


@given(st.lists(st.floats(0, 1), min_size=2).map(sorted), st.floats(0, 1))
def test_clamping_keeps_the_order_of_the_means(centres, sd):
    (means,) = Gaussian([1], [centres], sd).means
    assert (np.diff([0, *means, 1]) > -1e-15).all()


def test_drift_takes_effect_in_the_first_round_of_a_phase():
    player = Player(rewards=Bernoulli((1, 4, 6), [[1.0], [0.0], [1.0]]))
    assert player.play(7).rewards == [1, 1, 1, 0, 0, 1, 1]


def test_a_replay_draws_the_arms_own_rows_with_replacement():
    replay = Replay.of([[0.1], [0.25, 0.5, 0.5, 1.0], [0.9]])
    rewards = Counter(Player(rewards=replay, noise=only(1)).play(8_000).rewards)
    shares = {reward: times / 8_000 for reward, times in rewards.items()}
    assert shares == pytest.approx({0.25: 0.25, 0.5: 0.5, 1.0: 0.25}, abs=0.02)
    assert replay.means.tolist() == [[0.1, 0.5625, 0.9]]


def test_sources_compare_by_value():
    sources = [
        Bernoulli([1], [[0.5]]),
        Bernoulli([1], [[0.6]]),
        Gaussian([1], [[0.5]], 0.1),
        Gaussian([1], [[0.5]], 0.2),
        Replay.of([[0.5]]),
        Replay.of([[1]]),
    ]
    for position, source in enumerate(pickle.loads(pickle.dumps(sources))):
        assert [source == other for other in sources] == [i == position for i in range(6)]
