"""Angles, running totals, and what befalls all sensors at once."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from banditfleet import InputError, judge
from tests.support.sensor_logs import STEP, solar, sound, spans, troubles, varied


def vanes(direction, swing=20):
    log = sound(4, level=direction, swing=swing, noise=2, bias=3, digits=0)
    log.iloc[:, 1:] %= 360
    return log


@pytest.mark.parametrize("step", [None, "30min"])
@pytest.mark.parametrize(("direction", "swing"), [(0, 20), (180, 20), (90, 400)])
def test_angles_are_compared_as_angles(direction, swing, step):
    log = vanes(direction, swing)
    assert troubles(judge(log, wrap=360, step=step)) == {}
    log.loc[1_200:, "s3"] = (log.loc[1_200:, "s3"] + 30) % 360
    found = judge(log, wrap=360, step=step)
    assert troubles(found) == {"s3": "faulty"}
    assert found.machines["s3"].episodes[0].offset == pytest.approx(30, abs=4)


@pytest.mark.parametrize("reading", [350, -9_999])
def test_a_stuck_vane_is_named_by_its_own_reading(reading):
    log = vanes(0, 60)
    log.loc[1_200:, "s3"] = reading
    assert f"stuck at {reading} " in judge(log, wrap=360).machines["s3"].episodes[0].text


@pytest.mark.parametrize(
    ("spelled", "turn"),
    [(lambda x: x, "360"), (lambda x: (x + 180) % 360 - 180, "360"), (np.radians, "6.2832")],
)
def test_readings_that_wrap_are_refused_with_the_option_that_reads_them(spelled, turn):
    log = vanes(90, 400)
    log.iloc[:, 1:] = spelled(log.iloc[:, 1:])
    with pytest.raises(InputError, match=f"give --wrap {turn}. If not, give --wrap 0"):
        judge(log)
    assert troubles(judge(log, wrap=float(turn))) == {}
    assert len(judge(log, wrap=0).machines) == 4


def test_a_vane_that_is_mounted_backwards_has_an_offset():
    log = vanes(90, 400)
    log["s3"] = (log["s3"] + 180) % 360
    sensor = judge(log, wrap=360).machines["s3"]
    assert (sensor.episodes[0].kind, abs(sensor.offset)) == ("offset", pytest.approx(180, abs=6))


def test_a_fridge_with_rows_of_zeros_is_not_in_radians():
    log = sound(level=4.5, swing=1.1)
    log.iloc[[36, 180, 900, 1_044], 1:] = 0
    assert troubles(judge(log)) == {}


def test_lamps_of_360_watts_are_no_angles():
    log = sound(4, level=0, noise=0.01, bias=0)
    log.iloc[:, 1:] = 360.0 * (log.iloc[:, 1:] > 0)
    assert troubles(judge(log)) == {}


def meters(rates):
    log = rates.copy()
    log.iloc[:, 1:] = rates.iloc[:, 1:].cumsum() + np.arange(6) * 7e5
    return log


def test_meters_that_began_apart_are_judged_by_their_rise():
    log = meters(solar())
    log.loc[:700, "s4"] = np.nan  # it was fitted later
    log.iloc[300, 1:] = 0
    found = judge(log)
    assert troubles(found) == {}
    assert found.notes[0].startswith("The readings look like running totals")
    log.loc[1_000:, "s2"] = log.loc[1_000, "s2"]
    assert troubles(judge(log)) == {"s2": "faulty"}


def test_a_meter_that_counts_half_of_late_is_faulty_and_one_that_was_repaired_is_not():
    rates = solar(days=100)
    rates.loc[144 * 95 :, "s0"] /= 2
    rates.loc[144 * 20 : 144 * 21, "s1"] = 0
    found = judge(meters(rates))
    assert troubles(found) == {"s0": "faulty", "s1": "recovered"}
    assert found.machines["s0"].episodes[0].text.startswith("has read 50% below the others")


def test_counters_that_start_anew_each_midnight_have_not_stalled_in_the_evening():
    log = solar()
    log.iloc[:, 1:] = log.iloc[:, 1:].groupby(log.index // 144).cumsum()
    found = judge(log)
    assert (troubles(found), found.notes) == ({}, [])


@pytest.mark.parametrize("tolerance", [None, 0.1])
def test_a_low_cell_among_cells_that_charge_is_not_taken_for_a_meter(tolerance):
    log = sound(8, 300, level=3.2, swing=0, noise=0, bias=0.015, digits=3)
    log.iloc[:, 1:] += np.linspace(0, 0.2, 300)[:, None].round(3)
    log["s0"] -= 1.2
    assert troubles(judge(log, tolerance=tolerance)) == {"s0": "faulty"}


@pytest.mark.parametrize(
    ("log", "steps", "reading"),
    [(sound(), 20, -127), (solar(), 400, 0), (sound(digits=0, bias=0.5), 432, None)],
    ids=["an error code", "a dark plant", "whole degrees that repeat"],
)
def test_nobody_is_ok_once_all_have_failed_together(log, steps, reading):
    log = log.copy()
    log.iloc[-steps:, 1:] = log.iloc[-steps, 1:].to_numpy(float) if reading is None else reading
    found = judge(log)
    assert list(troubles(found).values()) == ["undecided"] * 6
    assert found.notes


def test_a_majority_that_jumps_to_one_value_and_stays_does_not_outvote_the_rest():
    log = sound(5)
    log.loc[1_200:, ["s0", "s1", "s2"]] = 85.0
    assert judge(log).faulty == ["s0", "s1", "s2"]


def test_brief_smoke_is_no_wild_row_and_shows_who_misses_it():
    log = sound(5, level=5, swing=1)
    for start in 400, 1_000, 1_800:
        log.iloc[start : start + 7, 2:] += np.random.default_rng(start).normal(200, 10, (7, 4))
    assert troubles(judge(log)) == {"s0": "faulty"}


def test_while_the_third_is_away_nobody_is_blamed_and_they_do_not_all_agree():
    log = sound(3)
    log.loc[200:1_800, "s2"] = np.nan
    log.loc[400:1_600, "s0"] += 20
    found = judge(log)
    assert troubles(found) == {}
    assert str(found).endswith("no majority says which were wrong.")


def test_a_logger_that_stalls_gets_a_note_and_nobody_is_ok_while_it_lasts():
    log = sound()
    log.iloc[721:900, 1:] = log.iloc[720, 1:].to_numpy(float)
    found = judge(log)
    assert troubles(found) == {}
    assert found.notes[0].startswith("No reading changed from 7 Mar 00:00 to 8 Mar 06:00")
    assert set(troubles(judge(log[:900])).values()) == {"undecided"}
    assert judge(solar()).notes == []


def test_halves_that_disagreed_for_a_while_get_a_note():
    log = sound(4)
    log.loc[720:863, ["s0", "s1"]] += 6
    (note,) = judge(log).notes
    assert note.startswith("Half of the sensors disagreed with the other half from 7 Mar 00:00")


def test_two_weak_inverters_of_four_are_undecided_at_night_too():
    log = solar(4)
    log[["s0", "s1"]] /= 2
    assert list(troubles(judge(log)).values()) == ["undecided"] * 4


def test_one_wild_hour_hides_no_fault():
    log = sound()
    log.iloc[300:312, 1:] = -9_999
    log.loc[1_200:, "s1"] += 3
    found = judge(log)
    assert (troubles(found), spans(found, "s1")) == ({"s1": "faulty"}, [(1_200, None)])


def test_two_stretches_a_year_apart_are_both_judged_in_little_memory():
    log = sound(10, 5_240)
    log["time"] = log["time"][0] + pd.to_timedelta(log.index, unit="s")
    log.loc[5_000:, "time"] += pd.Timedelta("365D")
    log.loc[5_100:, "s1"] += 4
    tracemalloc.start()
    try:
        found = judge(log)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert troubles(found) == {"s1": "faulty"}
    assert found.notes[-1].startswith("No sensor read for 365 d")
    assert peak < 30e6


def test_a_long_step_takes_the_mean_and_counts_strays_by_steps():
    log = sound(steps=144 * 100)
    log.loc[log.index % 144 == 143, "s0"] += 9  # only each day's last reading
    log.loc[log.index // 144 % 50 == 10, "s1"] += 5  # two whole days
    found = judge(log, step=144 * STEP)
    assert [each.strays for each in found.machines.values()] == [0, 2, 0, 0, 0, 0]
    assert "s1 had 2 stray readings (2%)" in str(found)


@pytest.mark.parametrize("seed", [17, 97, 158])
def test_a_last_digit_that_flickers_between_two_values_is_no_switch(seed):
    log = varied("still", 3, seed)
    assert len(np.unique(log.iloc[:, 1:])) == 2
    assert judge(log).faulty == []
