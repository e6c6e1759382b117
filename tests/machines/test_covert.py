import numpy as np
import pytest
from scipy.stats import kstest

from banditfleet_core.protocol.messages import (
    Decoder,
    Hello,
    MessageError,
    Policy,
    Presence,
    PullRequest,
    Reading,
)
from banditfleet_core.streams import derive
from banditfleet_machines.covert import GaussianPlayer, gaussian_reward


def test_rewards_are_independent_unit_gaussians_around_the_mean():
    key = derive(1, "rewards")
    rewards = np.array([gaussian_reward(2.5, key, pull) for pull in range(20_000)])
    assert kstest(rewards - 2.5, "norm").pvalue > 0.01
    assert abs(np.corrcoef(rewards[1:], rewards[:-1])[0, 1]) < 0.03


def hello(**changes):
    fields = {"arms": 2, "policy": Policy(name="custom", exploration=0.0), **changes}
    return Hello(run="run", rounds=100, seed="ab", **fields)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"arms": 3}, "it has 2 arms"), ({"policy": Policy(name="ct-ucb", exploration=1.0)}, "task")],
)
def test_it_refuses_to_join_another_scenario(changes, cause):
    with pytest.raises(MessageError, match=cause):
        GaussianPlayer([1.0, 0.0]).join(hello(**changes))


@pytest.mark.parametrize(("arm", "number", "field"), [(2, 1, "arm"), (0, 101, "number")])
def test_it_refuses_a_pull_outside_the_run(arm, number, field):
    player = GaussianPlayer([1.0, 0.0])
    player.join(hello())
    with pytest.raises(MessageError, match=f"^{field}:"):
        player.answer(PullRequest(run="run", session=0, number=number, arm=arm))


def test_a_reward_crosses_the_wire_bit_for_bit():
    player, decode = GaussianPlayer([1.0, -1e6]), Decoder.of(Presence, Reading)
    player.join(hello())
    for number in range(1, 101):
        reading = player.answer(PullRequest(run="run", session=0, number=number, arm=number % 2))
        assert decode(reading.encode()).reward == reading.reward


@pytest.mark.parametrize("reward", ["NaN", "1e200", "null", '"1"'])
def test_a_reading_that_is_no_usable_number_is_refused(reward):
    payload = f'{{"v":1,"type":"reading","run":"a","session":0,"number":1,"reward":{reward}}}'
    with pytest.raises(MessageError, match="reward"):
        Decoder.of(Presence, Reading)(payload.encode())
