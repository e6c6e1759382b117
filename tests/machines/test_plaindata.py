import pickle
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_machines import plaindata


@given(st.lists(st.tuples(st.slices(4), st.slices(5)), min_size=1, max_size=3), st.booleans())
def test_views_of_one_array_stay_so(slices, transposed):
    table = np.arange(20.0).reshape(4, 5).copy()
    arrays = [table, *(table[each].T if transposed else table[each] for each in slices)]
    copies = plaindata.loads(plaindata.dumps(arrays))
    for each in arrays, copies:
        each[0] *= 2
    assert [each.tolist() for each in copies] == [each.tolist() for each in arrays]


def test_a_lone_view_leaves_its_array_behind():
    assert len(plaindata.dumps(np.zeros(10_000)[:2])) < 200


@pytest.mark.parametrize(
    ("length", "offset", "stride"), [(0, 0, 8), (2, 8, 8), (2, -8, 8), (2, 0, -8), (2, 0, 2**62)]
)
def test_a_view_reaches_nothing_outside_its_array(length, offset, stride):
    with pytest.raises(pickle.UnpicklingError):
        plaindata._view(np.zeros(length), (2,), offset, (stride,))


@pytest.mark.parametrize(
    "generator",
    [
        random.Random(1),
        np.random.RandomState(1),
        *(
            np.random.Generator(getattr(np.random, name)(1))
            for name in ("PCG64", "MT19937", "Philox")
        ),
    ],
)
def test_a_generator_goes_on_where_it_was(generator):
    generator.random()
    copy = plaindata.loads(plaindata.dumps(generator))
    assert [copy.random() for _ in range(700)] == [generator.random() for _ in range(700)]


def test_a_generator_with_a_position_outside_its_buffer_is_refused():
    state = np.random.MT19937(1).state
    state["state"]["pos"] = 625
    generator = np.random.Generator(np.random.MT19937())
    generator.bit_generator.state = state
    with pytest.raises(pickle.UnpicklingError):
        plaindata.loads(plaindata.dumps(generator))
