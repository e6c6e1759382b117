"""Angles, running totals, and what befalls all sensors at once."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from banditfleet import InputError, judge
from tests.support.sensor_logs import STEP, solar, sound, spans, troubles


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


def test_a_stuck_vane_is_named_by_its_own_reading():
    log = vanes(0, 60)
    log.loc[1_200:, "s3"] = 350
    assert "stuck at 350" in judge(log, wrap=360).machines["s3"].episodes[0].text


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


def test_lamps_of_360_watts_are_no_angles():
    log = sound(4, level=0, noise=0.01, bias=0)
    log.iloc[:, 1:] = 360.0 * (log.iloc[:, 1:] > 0)
    assert troubles(judge(log)) == {}


def test_meters_count_from_their_own_starts():
    log = solar()
    log.iloc[:, 1:] = log.iloc[:, 1:].cumsum() + np.arange(6) * 7e5
    log.loc[:700, "s4"] = np.nan  # it was fitted later
    found = judge(log)
    assert troubles(found) == {}
    assert found.notes == ["The readings are running totals, so each counts from its first."]
    log.loc[1_000:, "s2"] = log.loc[1_000, "s2"]
    assert troubles(judge(log)) == {"s2": "faulty"}


def test_one_that_reads_high_while_all_warm_up_is_not_taken_for_a_meter():
    log = sound(5, 300, swing=0, noise=0, bias=0.1)
    log.iloc[:, 1:] += np.linspace(0, 40, 300)[:, None]
    log["s0"] += 10
    assert troubles(judge(log)) == {"s0": "faulty"}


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
