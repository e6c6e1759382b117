"""Cells of one form share an answer, which must be the one that each would get by itself."""

import inspect

from hypothesis import example, given, settings
from hypothesis import strategies as st

from banditfleet.sensors.reading.cells import has_date, has_date_and_clock, is_time

PIECES = ["2026", "05", "4", "20260504", "19991332", "10:30", "+02:00", "May", *"-/.: TZh"]


@settings(max_examples=500, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
@example("20260504 10:30")
@example("20261304 10:30")
@example("2026-05-04T10:30+02:00")
def test_a_cells_form_gives_the_cells_own_answer(cell):
    for test in has_date, has_date_and_clock, is_time:
        assert test(cell) == inspect.unwrap(test)(cell)
