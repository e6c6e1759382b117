import numpy as np
import pytest

from banditfleet.sensors.judging.table import table_of
from banditfleet.sensors.reading.cells import SECOND
from banditfleet.sensors.reading.log import log_of
from banditfleet.sensors.reading.steps import on_steps
from banditfleet_core.errors import InputError

NAN = np.nan


def log(*sensors, time="time"):
    readings = {
        f"s{n}": ((np.array(seconds) * SECOND).astype(np.int64), np.array(values, float))
        for n, (seconds, values) in enumerate(sensors)
    }
    return log_of(readings, None, {"time": time, "machine": "id"}, ())


def test_sensors_with_their_own_clocks_and_rates():
    own = log(([59.9, 120.2, 179.8], [1, 2, 3]), ([91, 152, 213], [4, 5, 6]), ([60, 240], [7, 8]))
    steps = on_steps(own)
    assert (steps.start, steps.step) == (60 * SECOND, 60 * SECOND)
    np.testing.assert_equal(steps.values.T, [[1, 2, 3, 3], [4, 5, 6, 6], [7, 7, 7, 8]])
    table = table_of(own, 60 * SECOND, None)
    np.testing.assert_equal(table.values, [[1, 2, 3, NAN], [NAN, 4, 5, 6], [7, NAN, NAN, 8]])
    np.testing.assert_equal(table.fresh, ~np.isnan(table.values))


def test_a_step_of_a_table_holds_the_mean_and_equal_readings_stay_equal():
    own = log((range(7), [1, 2, 6, 0.1, 0.1, 0.1, 0.1]), (range(7), [350, 10, 3, 0, 0, 0, 0]))
    assert table_of(own, 3 * SECOND, None).values[0].tolist() == [3, 0.1, 0.1]
    assert table_of(own, 3 * SECOND, 360).values[1, 0] % 360 == pytest.approx(1)


def test_a_change_holds_until_the_next_or_until_the_sensor_is_unavailable():
    changes = log(([0, 2, 4, 6], [1, 2, NAN, 3]), (range(8), range(8)), time="last_changed")
    table = table_of(changes, SECOND, None)
    np.testing.assert_equal(table.values[0], [1, 1, 2, 2, NAN, NAN, 3, 3])
    assert np.flatnonzero(table.fresh[0]).tolist() == [0, 2, 6]


def test_a_sensor_that_reports_on_change_is_told_from_one_that_loses_readings():
    seconds = np.arange(600)
    exact = 3 * np.sin(seconds / 50)
    coarse = exact.round(1)
    changed = np.diff(coarse, prepend=9) != 0
    rng = np.random.default_rng(1)
    heard, noisy = rng.random(600) < 0.5, exact + rng.normal(0, 0.1, 600)
    sensors = [
        (seconds[at], v[at]) for at, v in ((changed, coarse), (heard, coarse), (heard, noisy))
    ]
    values = table_of(log(*sensors, (seconds, exact)), SECOND, None).values
    np.testing.assert_equal(values[0], coarse)
    assert (~np.isnan(values[1:3])).sum() == 2 * heard.sum()


def test_too_many_steps_are_refused_in_a_trace_while_a_table_has_only_those_with_readings():
    far_apart = log(([0, 1, 2, 10**9], [1, 1, 1, 1]))
    with pytest.raises(InputError, match=r"1,000,000,001 steps of 1 s .* use a part of it"):
        on_steps(far_apart)
    assert table_of(far_apart, None, None).places.tolist() == [0, 1, 2, 10**9]


def test_a_table_of_too_many_cells_is_refused():
    seldom = [([n, 20_000 + n], [1, 2]) for n in range(12_000)]
    with pytest.raises(InputError, match="give a longer --step"):
        table_of(log(*seldom), SECOND, None)
