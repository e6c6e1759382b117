import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.policies import (
    POLICIES,
    POLICY_NUMBERS,
    Run,
    chooser,
    commander,
    ct_ucb,
    defaults,
    exploration,
    index,
    kl_ucb,
)
from banditfleet_core.policies.ct_ucb import c1
from banditfleet_core.streams import uniform

FLEET = {"rounds": 10_000, "machines": 5, "arms": 5, "delta": 0.01}


def test_line_1_of_algorithm_1():
    assert c1(0.25) == 6.25
    assert c1(2) == pytest.approx(6 + 4 * math.sqrt(2))


def test_line_2_of_algorithm_1():
    # c₁ = 9, n^α = 100 and ln n = 9.21034, so the bonus after 400 pulls is √20.7233 = 4.55228.
    bonus = exploration("ct-ucb", Run(lambda_=1, alpha=0.5, **FLEET))
    assert ct_ucb.index(300.0, 400, bonus) == pytest.approx(0.75 + 4.55228, abs=1e-5)


def test_line_3_of_algorithm_1():
    choose = chooser("ct-ucb", 4.0)
    assert choose([100, 16, 4], [90.0, 8.0, 0.0]) == 0  # indices 1.1, 1.0 and 1.0
    assert choose([100, 16, 4], [90.0, 10.0, 0.0]) == 1  # 1.1, 1.125 and 1.0
    assert choose([100, 16, 4], [70.0, 8.0, 0.0]) == 1  # 0.9, and a tie at 1.0


def test_kl_ucb_is_the_upper_end_of_the_whole_history_interval():
    level = exploration("kl-ucb", Run(lambda_=1, alpha=0.5, **FLEET))
    # 25·ln(1/(1−p)) ≤ ln 5,000 + ½·ln 100.
    assert kl_ucb.index(0.0, 25, level) == pytest.approx(1 - 50_000 ** (-1 / 25))
    assert kl_ucb.index(25.0, 25, level) == kl_ucb.index(26.0, 25, level) == 1


@pytest.mark.parametrize("name", POLICIES)
class TestEveryPolicy:
    def test_an_untried_command_has_an_infinite_index(self, name):
        assert index(POLICY_NUMBERS[name], 1.0, 0.0, 0) == math.inf

    @given(share=st.floats(0, 1), count=st.integers(1, 10**6), more=st.integers(1, 100))
    def test_the_index_rises_with_the_sum_and_falls_with_the_count(self, name, share, count, more):
        """The `wasteful` rule and the simulator's streaks both rest on this."""
        run = Run(lambda_=0.25, alpha=0, **FLEET, **defaults(name))
        policy, bonus = POLICY_NUMBERS[name], exploration(name, run)
        now = index(policy, bonus, share * count, count)
        assert index(policy, bonus, share * count + more, count) >= now - 1e-11
        assert index(policy, bonus, share * count, count + more) <= now + 1e-11


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("arms", [1, 3])
def test_commands_taken_in_a_row_are_those_chosen_one_by_one(name, arms):
    """The best arm dies halfway, so that the order of the commands changes."""
    bonus = exploration(name, Run(lambda_=0.25, alpha=0, **FLEET, **defaults(name)))
    counts, sums, choose = [0] * arms, [0.0] * arms, chooser(name, bonus)
    commands = commander(name, bonus)(counts, sums)
    for pull, command in zip(range(1, 3_000), commands, strict=False):
        assert command == choose(counts, sums)
        mean = [0.9 if pull < 1_500 else 0.0, 0.7, 0.5][command]
        if pull % 50:  # the others are failed reads
            counts[command] += 1
            sums[command] += uniform(1, pull) < mean
