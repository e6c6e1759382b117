"""Zones, units of time, and clocks that were reset."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet.sensors.reading.log import read_log
from banditfleet_core.errors import InputError

TIMES = pd.date_range("2026-10-31", periods=300, freq="10min", tz="America/Chicago", unit="ns")
LOCAL = TIMES.tz_localize(None)
PLAIN = pd.date_range("2026-05-14", periods=300, freq="10min", unit="ns")


def read(times, heading="time", *, long=False, backwards=False, **options):
    """Each reading is its row's number, and a half."""
    table = pd.DataFrame({heading: times, **dict.fromkeys("abc", np.arange(len(times)) + 0.5)})
    table = table.melt(heading, var_name="sensor") if long else table
    return read_log(table[:: -1 if backwards else 1].reset_index(drop=True), **options)


def assert_times(log, expected):
    for times, values in zip(log.times, log.values, strict=True):
        assert times.tolist() == expected.asi8.tolist()
        assert values.tolist() == [row + 0.5 for row in range(len(expected))]


def first(log):
    return log.moment(log.times[0][0]).isoformat()


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("form", ["%F %T", "%F %T %Z", "%FT%T%z", "%d.%m.%Y %H:%M"])
def test_a_zone_puts_the_repeated_hour_in_order(form, backwards, long):
    log = read(TIMES.strftime(form), long=long, backwards=backwards, zone="America/Chicago")
    assert_times(log, TIMES)
    assert (first(log), log.notes) == ("2026-10-31T00:00:00-05:00", ())


def test_hourly_readings_in_the_repeated_hour():
    assert_times(read(LOCAL[::6], zone="America/Chicago"), TIMES[::6])


@pytest.mark.parametrize(
    ("heading", "times"),
    [
        ("time", TIMES),
        ("time", TIMES.asi8 // 10**9),
        ("time", TIMES.tz_convert("UTC").strftime("%F %T UTC")),
        ("Time (UTC)", TIMES.tz_convert(None)),
        ("Date Time, GMT-07:00", TIMES.tz_convert("-07:00").tz_localize(None)),
    ],
)
def test_times_with_an_offset_are_shown_in_the_zone(heading, times):
    assert_times(log := read(times, heading, zone="+08:00"), TIMES)
    assert first(log) == "2026-10-31T13:00:00+08:00"


@pytest.mark.parametrize("label", ["PST", "CST", "CDT", "IST", "BST", "EST", "XYZT"])
def test_no_offset_is_invented(label):
    cells = PLAIN.strftime(f"%F %T {label}")
    assert_times(log := read(cells), PLAIN)
    assert log.zone is None
    assert [label in note and "--zone" in note for note in log.notes] == [True]
    assert first(read(cells, zone="Asia/Manila")) == "2026-05-14T00:00:00+08:00"


def test_an_abbreviation_that_changes_is_read_right_or_refused():
    with pytest.raises(InputError, match=r"between CDT, CST, .* --zone America/Chicago$"):
        read(TIMES.strftime("%F %T %Z"))
    for zone in "America/New_York", "America/Los_Angeles":
        assert_times(read(TIMES.tz_convert(zone).strftime("%F %T %Z")), TIMES)


def test_times_that_the_zone_skips_are_told():
    log = read(pd.date_range("2026-03-08", periods=30, freq="10min"), zone="America/Chicago")
    assert len(log.times[0]) == 24
    assert "give --zone its offset" in log.notes[-1]


@pytest.mark.parametrize("zone", ["", "Chicago", "America", "+25:00", "../x", "a\0", "x" * 999])
def test_a_bad_zone(zone):
    with pytest.raises(InputError, match=r"--zone .* is no time zone; give a name such as"):
        read(PLAIN, zone=zone)


@pytest.mark.parametrize(
    ("heading", "in_a_second"),
    [("millis", 1e3), ("timeMs", 1e3), ("time_us", 1e6), ("elapsed seconds", 1), ("Time (s)", 1)],
)
@given(st.sampled_from([0, 30_000.5, 46_146.25, 600_000, 1.5e6, 20_260_504, 1_777_890_600]))
@settings(max_examples=7)
def test_a_unit_in_the_heading_wins_wherever_time_begins(heading, in_a_second, origin_s):
    log = read((origin_s + 10 * np.arange(50)) * in_a_second, heading)
    assert log.times[0].tolist() == [int(origin_s * 1000) * 10**6 + n * 10**10 for n in range(50)]


def test_numbers_under_a_heading_with_no_unit():
    assert {*np.diff(read(30_000.5 + 10 * np.arange(50), "t").times[0])} == {10**10}
    assert "put its unit in the heading" in read(6e8 + 6e4 * np.arange(50), "t").notes[0]


@pytest.mark.parametrize("form", ["%y/%m/%d %H:%M", "%y-%m-%d %T", "%d/%m/%y %T", "%m/%d/%y %T"])
@pytest.mark.parametrize("start", ["2026-05-14", "2026-05-30", "2025-12-31", "2012-05-04"])
def test_a_year_of_two_digits(form, start):
    times = pd.date_range(start, periods=300, freq="20min", unit="ns")
    assert_times(read(times.strftime(form)), times)


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("rows", [slice(100, 300), slice(295, 300), slice(50, 90), slice(0, 60)])
@pytest.mark.parametrize("epoch", ["1970-01-01", "2000-01-01"])
def test_a_clock_that_was_reset_is_counted_on(epoch, rows, backwards, long):
    times = PLAIN.to_numpy().copy()
    times[rows] -= times[rows.start] - np.datetime64(epoch)
    assert_times(log := read(times, long=long, backwards=backwards), PLAIN)
    assert f"the clock says {epoch[:7]}" in log.notes[0]


@pytest.mark.parametrize("pace", [600, 0])
def test_unix_time_that_was_reset(pace):
    seconds = np.r_[PLAIN.asi8[:100] // 10**9, pace * np.arange(200)]
    assert_times(read(seconds * 1000), PLAIN)


def test_a_reset_that_the_order_does_not_explain_is_refused():
    times = np.r_[PLAIN[:200], PLAIN[:100] - pd.Timedelta(days=20_587)]
    with pytest.raises(InputError, match=r"the clock says 1970-01-01, as after a reset, and"):
        read(np.random.default_rng(0).permutation(times))


@pytest.mark.parametrize("days", [240, 365, 3_000])
@pytest.mark.parametrize("rows", [12, 240, 5_000])
def test_both_stretches_are_kept_and_only_strays_are_skipped(days, rows):
    early = pd.date_range("2016-01-01", periods=5_000, freq="min", unit="ns")
    times = early.append(early[:rows] + pd.Timedelta(days=days))
    assert_times(log := read(times), times)
    assert log.notes == ()
    assert_times(log := read(times.append(pd.DatetimeIndex(["2226-01-01", "1970-01-01"]))), times)
    assert log.notes[0].startswith("Skipped 2 rows with no time, or one far from all others")


@pytest.mark.parametrize("heading", ["Time, GMT -0500", "Time, GMT-05:00", "time (UTC -5)"])
def test_an_offset_in_the_heading(heading):
    assert_times(read(PLAIN, heading), PLAIN + pd.Timedelta(hours=5))


@pytest.mark.parametrize("order", [["sensor", "value"], ["value", "sensor"]])
@pytest.mark.parametrize("start", [3_000, 2**32 - 100 * 60_000])
def test_millis_are_counted_on_in_a_long_log(order, start):
    millis = np.r_[start + 60_000 * np.arange(100), 60_000 * np.arange(50)]
    table = pd.DataFrame({"millis": millis, **dict.fromkeys("abc", np.arange(150) + 0.5)})
    log = read_log(table.melt("millis", var_name="sensor").sort_values(order))
    assert_times(log, pd.to_datetime((start + 60_000 * np.arange(150)) * 10**6))


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("minutes", [1_100, 1_503, 2_000])
def test_a_clock_that_was_set_back_onto_other_readings_is_refused(minutes, backwards, long):
    times = PLAIN[:200].append(PLAIN[200:] - pd.Timedelta(minutes=minutes))
    with pytest.raises(InputError, match="the clock goes back to times that already have other"):
        read(times, long=long, backwards=backwards)


@given(st.lists(st.booleans(), min_size=300, max_size=300))
@settings(max_examples=20)
def test_rows_that_were_split_and_joined_again_are_sorted(is_first):
    table = pd.DataFrame({"time": PLAIN, **dict.fromkeys("abc", np.arange(300) + 0.5)})
    assert_times(read_log(pd.concat([table[is_first], table[~np.array(is_first)]])), PLAIN)


def test_a_jump_back_past_the_start_is_told():
    log = read(PLAIN[:200].append(PLAIN[200:] - pd.Timedelta(days=30)))
    assert [note[:29] for note in log.notes] == ["The times go back at row 200,"]


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize("year", ["1995", "2003", "2010"])
def test_an_early_stretch_is_no_reset(year, long):
    times = pd.date_range(year, periods=100, freq="10min", unit="ns").append(PLAIN)
    assert_times(read(times, long=long), times)


@pytest.mark.parametrize(
    ("heading", "days"),
    [("time", 1), ("time", 0.5), ("time", 7), ("Time (h:m:s)", 1 / 96), ("Date (15 min)", 1 / 96)],
)
def test_excels_days_are_not_taken_for_elapsed_time(heading, days):
    times = pd.date_range("2026-05-04 12:00", periods=50, freq=f"{days * 1440:.0f}min", unit="ns")
    assert_times(read(46_146.5 + days * np.arange(50), heading), times)


@pytest.mark.parametrize("form", ["%d/%m/%y", "%m/%d/%y"])
@pytest.mark.parametrize("day", [13, 15, 28])
def test_one_day_of_each_month_is_no_year(form, day):
    times = pd.date_range("2020", periods=40, freq="MS", unit="ns") + pd.Timedelta(days=day - 1)
    assert_times(read(times.strftime(form)), times)
