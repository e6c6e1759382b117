import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.indices import CT_UCB, KL_UCB, POLICIES, c1, exploration, index

FLEET = {"rounds": 10_000, "machines": 5, "arms": 5, "delta": 0.01}


def test_line_1_of_algorithm_1():
    assert c1(0.25) == 6.25
    assert c1(2) == pytest.approx(6 + 4 * math.sqrt(2))


def test_line_2_of_algorithm_1():
    # c₁ = 9, n^α = 100 and ln n = 9.21034, so the bonus after 400 pulls is √20.7233 = 4.55228.
    bonus = exploration("ct-ucb", lambda_=1, alpha=0.5, **FLEET)
    assert index(CT_UCB, bonus, 300.0, 400) == pytest.approx(0.75 + 4.55228, abs=1e-5)


def test_kl_ucb_is_the_upper_end_of_the_whole_history_interval():
    level = exploration("kl-ucb", lambda_=1, alpha=0.5, **FLEET)
    # 25·ln(1/(1−p)) ≤ ln 5,000 + ½·ln 100.
    assert index(KL_UCB, level, 0.0, 25) == pytest.approx(1 - 50_000 ** (-1 / 25))
    assert index(KL_UCB, level, 25.0, 25) == index(KL_UCB, level, 26.0, 25) == 1


@pytest.mark.parametrize("name", POLICIES)
class TestEveryPolicy:
    def test_an_untried_command_has_an_infinite_index(self, name):
        assert index(POLICIES[name], 1.0, 0.0, 0) == math.inf

    @given(share=st.floats(0, 1), count=st.integers(1, 10**6), more=st.integers(1, 100))
    def test_the_index_rises_with_the_sum_and_falls_with_the_count(self, name, share, count, more):
        """The `wasteful` rule and the simulator's streaks both rest on this."""
        policy, bonus = POLICIES[name], exploration(name, lambda_=0.25, alpha=0, **FLEET)
        now = index(policy, bonus, share * count, count)
        assert index(policy, bonus, share * count + more, count) >= now - 1e-11
        assert index(policy, bonus, share * count, count + more) <= now + 1e-11
