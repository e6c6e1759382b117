import pickle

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
