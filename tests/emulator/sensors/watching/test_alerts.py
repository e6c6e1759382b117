import numpy as np
import pandas as pd
import pytest

from banditfleet import judge
from banditfleet.sensors.watching import logbook
from banditfleet.sensors.watching.alerts import Alerts
from banditfleet.sensors.watching.logbook import ALL, Logbook
from tests.support.sensor_logs import (
    START,
    STEP,
    on_change,
    solar,
    sound,
    step_of,
    troubles,
    varied,
)
from tests.support.watching import as_rows, replay, verdicts_of, zigbee


@pytest.fixture
def alerts_on(tmp_path):
    def on(table, **options):
        found = replay(as_rows(table), tmp_path / "log.csv", **options)
        return [(sensor, status) for _, sensor, status in found], [step_of(t) for t, *_ in found]

    return on


@pytest.mark.parametrize("world", ["offsets", "gains", "nights", "still"])
def test_a_sound_log_raises_no_alert(world, alerts_on):
    assert alerts_on(varied(world, 5, seed=0).head(300), every="1h") == ([], [])


def test_sound_sensors_that_report_in_bursts_raise_no_alert(tmp_path):
    assert replay(zigbee(12, days=2), tmp_path / "log.csv", every="1h") == []


@pytest.mark.parametrize("restarts", [(), range(100, 260, 20)])
def test_a_fault_is_named_soon_and_once_and_cleared_after_16_steps(restarts, alerts_on):
    table = sound(5, 340)
    table.loc[150:229, "s1"] += 8
    alerts, steps = alerts_on(table, every="20min", restarts=[START + n * STEP for n in restarts])
    assert alerts == [("s1", "faulty"), ("s1", "recovered")]
    assert 150 + 3 <= steps[0] <= 150 + 8
    assert 230 + 16 <= steps[1] <= 230 + 32


def test_a_fault_from_the_start_waits_for_a_day(alerts_on):
    table = sound(5, 160)
    table["s1"] += 8
    assert alerts_on(table) == ([("s1", "faulty")], [143])


def test_a_sensor_goes_silent_and_reads_again(alerts_on):
    table = sound(5, 260)
    table.loc[100:199, "s2"] = np.nan
    alerts, steps = alerts_on(table, restarts=[START + 180 * STEP])
    assert alerts == [("s2", "silent"), ("s2", "ok")]
    assert steps[1] == 203


def test_a_slow_sensor_is_not_silent_before_its_second_reading(alerts_on):
    table = sound(5, 100)
    table.loc[table.index % 60 != 0, "s2"] = np.nan
    assert alerts_on(table) == ([], [])


def test_an_outage_makes_no_sensor_silent_even_if_one_is_slow_to_return(alerts_on):
    table = sound(5, 300)
    table.loc[200:, "time"] += pd.Timedelta(days=3)
    table.loc[200:220, "s2"] = np.nan
    assert alerts_on(table) == ([], [])


def test_it_says_when_no_sensor_can_be_judged_and_when_they_can(alerts_on):
    table = sound(3, 120)
    table.loc[:39, "s2"] = np.nan
    assert alerts_on(table)[0] == [(ALL, "undecided"), (ALL, "watching")]


@pytest.mark.parametrize(
    ("table", "connected", "hours"),
    [
        (sound(5, 300).drop(range(100, 200)), True, 5.3),  # one outage makes no gap usual
        (solar(5, 5), True, 23),
        (solar(5, 5), False, 5.3),
    ],
)
def test_it_says_when_all_readings_stop_but_not_each_night(table, connected, hours, tmp_path):
    rows = as_rows(table)
    replay(rows[rows.value != 0], path := tmp_path / "log.csv", every="10D")
    with Logbook(path) as book:
        alerts, verdicts = Alerts(book.alerts), verdicts_of(book)
        assert alerts.after_lull(hours * 3_600, verdicts, connected=connected) == []
        [alert] = alerts.after_lull((hours + 1) * 3_600, verdicts, connected=connected)
        assert (alert.status, "no connection" in alert.text) == ("no-data", not connected)
        book.add_alerts(0, [alert[:2]])
        assert alerts.after_lull(10**7, verdicts, connected=connected) == []
        assert [each.status for each in alerts.after(verdicts)] == ["watching"]


def test_one_repeated_reading_does_not_bring_a_dead_sensor_back(alerts_on):
    table = sound(5, 330)
    table.loc[(table.index >= 100) & (table.index != 220), "s2"] = np.nan
    assert alerts_on(table, every="1h")[0] == [("s2", "silent")]


def test_a_sensor_that_was_always_wrong_is_not_left_unnamed_when_it_dies(alerts_on):
    table = sound(5, 100)
    table["s1"] = table["s1"].where(table.index < 40) + 8
    assert alerts_on(table)[0] == [("s1", "silent")]


def test_a_slow_sensor_that_dies_is_named_though_the_log_has_moved_on(alerts_on, monkeypatch):
    monkeypatch.setattr(logbook, "MAX_READINGS", 300)
    table = sound(5, 400)
    table.loc[~table.index.isin([0, 20, 40, 60, 370, 380]), "s2"] = np.nan
    assert alerts_on(table, every="2h")[0] == [("s2", "silent"), ("s2", "back")]


@pytest.mark.parametrize("first", range(200, 340, 20))
def test_an_outage_is_no_fault_of_sensors_that_report_only_on_change(first, tmp_path):
    table = sound(6, 480, noise=0.02, swing=2).astype({"time": "datetime64[ns]"})
    table[["s0", "s1"]] = (table[["s0", "s1"]] * 2).round() / 2
    rows = pd.concat(
        [as_rows(table.drop(columns=["s0", "s1"])), on_change(table[["time", "s0", "s1"]])]
    )
    steps = (rows.time - START) / STEP
    rows = rows[(steps < first) | steps.between(first + 40, first + 75)]
    for end in range(first + 42, first + 76, 3):
        assert troubles(judge(rows[rows.time <= START + end * STEP])) == {}
