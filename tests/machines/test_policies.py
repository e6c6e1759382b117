import pytest

from banditfleet_core.indices import POLICIES
from banditfleet_core.messages import Policy
from banditfleet_machines.policies import chooser
from tests.support.numerics import Player


def test_line_3_of_algorithm_1():
    choose = chooser(Policy(name="ct-ucb", exploration=4.0))
    assert choose([100, 16, 4], [90.0, 8.0, 0.0]) == 0  # indices 1.1, 1.0 and 1.0
    assert choose([100, 16, 4], [90.0, 10.0, 0.0]) == 1  # 1.1, 1.125 and 1.0
    assert choose([100, 16, 4], [70.0, 8.0, 0.0]) == 1  # 0.9, and a tie at 1.0


@pytest.mark.parametrize("name", POLICIES)
def test_every_policy_tries_each_arm_in_turn_and_settles_on_the_best(name):
    commands = Player(policy=Policy(name=name, exploration=4.0)).play(2_000).commands
    assert commands[:3] == [0, 1, 2]
    assert commands.count(1) > 1_800
