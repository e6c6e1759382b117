import numpy as np
import pytest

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
    np.testing.assert_equal(steps.values.T, [[1, 2, 3, NAN], [4, 5, 6, NAN], [7, NAN, NAN, 8]])
    np.testing.assert_equal(steps.fresh, ~np.isnan(steps.values))
    assert on_steps(own, hold_slow=True).values[:, 2].tolist() == [7, 7, 7, 8]
    assert on_steps(own, 120 * SECOND).values[:2, 1].tolist() == [4, 6]


def test_a_change_holds_until_the_next_or_until_the_sensor_is_unavailable():
    steps = on_steps(log(([0, 2, 4, 6], [1, 2, NAN, 3]), ([7], [9]), time="last_changed"), SECOND)
    np.testing.assert_equal(steps.values[:, 0], [1, 1, 2, 2, NAN, NAN, 3, 3])
    assert np.flatnonzero(steps.fresh[:, 0]).tolist() == [0, 2, 6]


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
    steps = on_steps(log(*sensors), SECOND)
    np.testing.assert_equal(steps.values[:, 0], coarse[: len(steps.values)])
    assert (~np.isnan(steps.values[:, 1:])).sum() == 2 * heard.sum()


def test_too_many_steps_are_refused():
    with pytest.raises(InputError, match="give a longer --step"):
        on_steps(log(([0, 1, 2, 10**9], [1, 1, 1, 1])))
