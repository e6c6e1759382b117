from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.names import from_cell, to_cell


@given(st.text(alphabet="='+-@\ta1 "))
def test_a_name_comes_back_and_is_never_a_formula(name):
    cell = to_cell(name)
    assert from_cell(cell) == name
    assert not cell.startswith(("=", "+", "-", "@", "\t"))


def test_only_formulas_are_touched():
    assert [to_cell(name) for name in ("=1+1", "good-1", "'tis")] == ["'=1+1", "good-1", "'tis"]
    assert from_cell("=1+1") == "=1+1"
