import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.streams import bits, derive, uniform, uniforms


def test_the_bits_are_those_of_splitmix64():
    # The generator's published first outputs for the seed 1234567.
    assert [bits(1234567, position) for position in range(3)] == [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
    ]


def test_names_that_join_to_the_same_text_are_different_streams():
    keys = [derive(1, "a", "bc"), derive(1, "ab", "c"), derive(1, "abc"), derive(2, "abc")]
    assert len(set(keys)) == 4


@given(st.integers(0, 2**63 - 1), st.integers(0, 10**9))
def test_a_draw_lies_in_the_unit_interval(key, position):
    assert 0 <= uniform(key, position) < 1


def test_draws_are_spread_evenly():
    key = derive(1, "even")
    counts, _ = np.histogram([uniform(key, n) for n in range(20_000)], bins=10, range=(0, 1))
    assert ((counts - 2_000) ** 2 / 2_000).sum() < 27.9  # χ² with 9 degrees, at 0.1%


@pytest.mark.parametrize("key", [0, derive(1, "a"), 2**63 - 1])
@pytest.mark.parametrize("first", [0, 10**9])
def test_a_block_of_draws_is_the_same_as_each_alone(key, first):
    assert uniforms(key, first, 99).tolist() == [uniform(key, first + n) for n in range(99)]
