"""The verdicts are those that a person would give, on logs of many kinds."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from dateutil.tz import gettz

from banditfleet import InputError, judge
from tests.support.sensor_logs import on_change, sound, spans, step_of, troubles

KINDS = {
    "temperature": {},
    "whole percent": {"level": 55, "swing": 12, "noise": 0.4, "bias": 1, "digits": 0},
    "pascals": {"level": 101_325, "swing": 400, "noise": 8, "bias": 20, "digits": 0},
    "nanoamperes": {"level": 2e-9, "swing": 5e-10, "noise": 1e-11, "bias": 1e-11, "digits": 13},
    "below zero": {"level": -18, "swing": 2, "noise": 0.05, "bias": 0.1, "digits": 1},
}
SEEDS = range(3)


def near(step, within=4):
    return pytest.approx(step, abs=within)


@pytest.mark.parametrize("sensors", [3, 4, 9])
@pytest.mark.parametrize("kind", KINDS)
def test_an_offset_is_found_when_it_began_and_nobody_else_is_blamed(kind, sensors):
    for seed in SEEDS:
        log = sound(sensors, seed=seed, **KINDS[kind])
        assert troubles(judge(log)) == {}
        offset = -KINDS[kind].get("swing", 5) * 1.5
        log.loc[1_200:, "s1"] += offset
        found = judge(log)
        assert troubles(found) == {"s1": "faulty"}
        assert spans(found, "s1") == [(near(1_200), None)]
        assert found.machines["s1"].episodes[0].offset == pytest.approx(offset, rel=0.15, abs=0)


@pytest.mark.parametrize("sensors", [3, 6])
@pytest.mark.parametrize("kind", KINDS)
def test_a_freeze_is_found_with_its_end(kind, sensors):
    log = sound(sensors, **KINDS[kind])
    log.loc[700:999, "s2"] = log.loc[700, "s2"]
    found = judge(log)
    assert troubles(found) == {"s2": "recovered"}
    assert spans(found, "s2") == [(near(700), near(1_000))]
    assert found.machines["s2"].episodes[0].rule == "frozen"


def test_each_episode_is_told_in_the_logs_own_times_and_units():
    log = sound(bias=0, noise=0.01)
    log.loc[288:575, "s0"] -= 25.1
    log.loc[1_440:, "s0"] = 85.0
    assert [each.text for each in judge(log).machines["s0"].episodes] == [
        "read 25.1 below the others from 4 Mar 00:00 to 6 Mar 00:00",
        "has been stuck at 85 since 12 Mar 00:00",
    ]


def test_two_faults_at_once():
    log = sound(5)
    log.loc[500:, ["s0", "s3"]] += 4
    assert troubles(judge(log)) == {"s0": "faulty", "s3": "faulty"}


@pytest.mark.parametrize(("sensors", "frozen"), [(3, 2), (5, 3), (9, 6)])
def test_a_frozen_majority_does_not_outvote_the_rest(sensors, frozen):
    log, names = sound(sensors), [f"s{n}" for n in range(frozen)]
    log.loc[720:, names] = log.loc[720, names].to_numpy(float)
    assert judge(log).faulty == names


def test_slow_drift_is_dated_from_when_it_passed_the_margin():
    log = sound(bias=0)
    log.loc[500:, "s4"] += np.linspace(0, 6, 1_500)
    found = judge(log)
    assert troubles(found) == {"s4": "faulty"}
    assert 500 < spans(found, "s4")[0][0] < 1_100
    assert found.machines["s4"].episodes[0].text.startswith("has drifted to 5.")


def test_spikes_are_counted_and_open_no_episode():
    log = sound()
    log.loc[::50, "s1"] = 85.0
    found = judge(log)
    assert troubles(found) == {}
    assert [each.strays for each in found.machines.values()] == [0, 40, 0, 0, 0, 0]


def test_a_sensor_that_dies_is_silent_and_one_that_pauses_or_is_slow_is_not():
    log = sound()
    log.loc[1_500:, "s0"] = np.nan
    log.loc[300:900, "s1"] = np.nan
    log.loc[log.index % 20 > 0, "s2"] = np.nan
    found = judge(log)
    assert troubles(found) == {"s0": "silent"}
    assert step_of(found.machines["s0"].last_reading) == 1_499


def test_gaps_hide_no_fault_and_make_none():
    log = sound(5, 4_000)
    log.loc[2_500:, "s1"] += 5
    log.iloc[:, 1:] = log.iloc[:, 1:].mask(np.random.default_rng(0).random((4_000, 5)) < 0.3)
    found = judge(log.drop(range(500, 2_000)).drop(range(3_000, 3_900)), step="10min")
    assert troubles(found) == {"s1": "faulty"}
    assert spans(found, "s1") == [(near(2_500, 8), None)]


@pytest.mark.parametrize("sensors", [3, 6])
@pytest.mark.parametrize(
    "kind",
    [
        {"noise": 0, "bias": 0},
        {"noise": 0.05, "bias": 0.2},
        {"level": 45, "noise": 0.2, "bias": 1, "digits": 0},
    ],
    ids=["exact", "noisy", "whole percent"],
)
def test_a_constant_quantity(kind, sensors):
    for seed in SEEDS:
        log = sound(sensors, seed=seed, swing=0, **kind)
        assert troubles(judge(log)) == {}
        log.loc[600:999, "s0"] += 12
        found = judge(log)
        assert troubles(found) == {"s0": "recovered"}
        assert spans(found, "s0") == [(near(600, 8), near(1_000, 32))]


def test_a_coarse_sensor_among_fine_ones_is_not_frozen():
    log = sound(swing=0.4, noise=0.02, bias=0.02, level=45)
    log["s0"] = log["s0"].round()
    assert "frozen" not in [each.rule for each in judge(log).machines["s0"].episodes]


def test_whole_degrees_may_differ_by_one():
    for seed in SEEDS:
        found = judge(sound(4, seed=seed, swing=2, bias=0.5, digits=0))
        assert troubles(found) == {}
        assert 1 < found.tolerance < 4
        assert not any(each.strays for each in found.machines.values())


def test_a_sensor_that_always_read_at_the_edge_of_the_margin_can_recover():
    log = sound(4, bias=0, noise=0.05)
    log["s1"] += 0.93
    log.loc[800:999, "s1"] += 8
    found = judge(log, tolerance=1)
    assert troubles(found) == {"s1": "recovered"}
    assert spans(found, "s1") == [(near(800), near(1_000))]


def test_a_majority_that_fails_in_turn_does_not_widen_the_tolerance():
    log = sound(7)
    for sensor in range(4):
        log.loc[1_400 + 100 * sensor :, f"s{sensor}"] += 100
    log.loc[300:599, "s6"] += 4
    found = judge(log)
    assert found.faulty == ["s0", "s1", "s2", "s3"]
    assert spans(found, "s6") == [(near(300), near(600))]


def test_two_fast_sensors_and_a_slow_one():
    log = sound(3, 6_000, swing=0.5, noise=0.01, bias=0.01)
    log.loc[log.index % 4 > 0, "s2"] = np.nan
    log.loc[3_000:, "s0"] += 3
    assert troubles(judge(log)) == {"s0": "faulty"}


def test_another_quantity_is_no_fault_but_a_sensor_that_never_worked_is():
    log, steps = sound(9), np.arange(2_000)
    log["s0"] = 95 - 2 * log["s0"]  # humidity
    log["s1"] = 1_013 + 9 * np.sin(steps / 170)  # pressure
    assert troubles(judge(log)) == {"s0": "undecided", "s1": "undecided"}
    noise = np.random.default_rng(0).normal(60, 9, 2_000)
    for broken in -127, noise, log["s2"] + 9, log["s2"] + 9 + steps / 20, log["s2"] * 1.8 + 32:
        found = judge(log.assign(s2=broken))
        assert found.faulty == ["s2"]
        assert found.notes[0].startswith("s2 never read like the others")


def test_two_quantities_in_equal_numbers_blame_nobody():
    log = sound(6)
    log[["s0", "s1", "s2"]] = 95 - 2 * log[["s0", "s1", "s2"]]
    found = judge(log)
    assert not found.faulty
    assert "pick some with --only" in found.notes[0]


def test_a_sensor_that_strays_and_then_sticks_is_not_called_stuck_all_along():
    log = sound(bias=0, noise=0.01)
    log.loc[432:, "s0"] += 30
    log.loc[500:, "s0"] = 122.0
    (episode,) = judge(log).machines["s0"].episodes
    assert episode.text.endswith("above the others since 5 Mar 00:00, and got stuck at 122")


def test_light_sensors_rest_at_zero_all_night():
    log = sound(level=0, swing=500, noise=5, bias=10, digits=0)
    log.iloc[:, 1:] = log.iloc[:, 1:].clip(lower=0)
    assert troubles(judge(log)) == {}
    log.loc[1_000:, "s3"] = 0
    assert troubles(judge(log)) == {"s3": "faulty"}


def hygrometers(offsets):
    """Each is within its data sheet. They stop at 100% in every night's fog."""
    log = sound(len(offsets), level=95, swing=5, noise=0.3, bias=0, digits=1)
    log.iloc[:, 1:] = (log.iloc[:, 1:] + offsets).clip(upper=100).round(1)
    return log


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("offsets", [[0, 1, 4], [3, 2, -1], [2, 3, 1, -2, 4], [0, -1, 1, -2, 4]])
def test_sensors_that_stop_at_the_end_of_their_range_are_sound(offsets, sign):
    log = hygrometers(offsets)
    log.iloc[:, 1:] *= sign
    assert troubles(judge(log)) == {}


@pytest.mark.parametrize("sensor", ["s0", "s4"])
@pytest.mark.parametrize("since", [0, 700])
def test_a_sensor_that_stays_at_the_end_of_its_range_is_not(sensor, since):
    log = hygrometers([0, -1, 1, -2, 4])
    log.loc[since:, sensor] = 100
    assert troubles(judge(log)) == {sensor: "faulty"}


@pytest.mark.parametrize("sensors", [3, 5, 9])
@pytest.mark.parametrize("mean", [0.7, 0.8, 0.9, 0.97])
def test_rewards_of_0_and_1_have_long_runs_by_chance(sensors, mean):
    log, random = sound(sensors, 20_000), np.random.default_rng(0)
    rewards, selected = random.random((2, 20_000, sensors))
    log.iloc[:, 1:] = np.where(selected < 0.6, rewards < mean, np.nan)
    assert troubles(judge(log)) == {}
    log.loc[12_000:, "s0"] = 0.0
    assert judge(log).faulty == ["s0"]


def test_a_slow_sensor_whose_readings_the_log_repeats_is_not_frozen_until_it_is():
    log = sound(5, 8_000)
    log["s0"] = log["s0"].where(log.index % 40 == 0).ffill()
    assert troubles(judge(log)) == {}
    log.loc[4_000:, "s0"] = log.loc[4_000, "s0"]
    found = judge(log)
    assert troubles(found) == {"s0": "faulty"}
    assert spans(found, "s0") == [(near(4_000), None)]


def test_switches():
    log = sound(5, level=0)
    log.iloc[:, 1:] = (log.iloc[:, 1:] > 0).astype(float)
    assert troubles(judge(log)) == {}
    log.loc[1_000:, "s0"] = 0.0
    log.loc[400:799, "s1"] = 1 - log.loc[400:799, "s1"]
    assert troubles(judge(log)) == {"s0": "faulty", "s1": "recovered"}


def test_sensors_that_report_only_on_change_are_not_frozen():
    log = sound(5, 4_000, swing=1.5, noise=0.01, digits=1)
    log.iloc[1_000:1_300, 1:] = log.iloc[1_000, 1:].to_numpy(float)  # a still weekend
    assert troubles(judge(on_change(log))) == {}
    log.loc[2_500:, "s2"] += 3
    found = judge(on_change(log))
    assert troubles(found) == {"s2": "faulty"}
    assert spans(found, "s2") == [(near(2_500), None)]


@pytest.mark.parametrize("heading", ["time", "last_changed"])
def test_a_switch_that_stops_reporting_while_the_others_go_on(heading):
    log = sound(5, 4_000, level=0, noise=0.01)
    log.iloc[:, 1:] = (log.iloc[:, 1:] > 0).astype(float)
    assert troubles(judge(on_change(log).rename(columns={"time": heading}))) == {}
    log.loc[2_000:, "s0"] = 1.0
    assert list(troubles(judge(on_change(log).rename(columns={"time": heading})))) == ["s0"]


def test_an_on_change_sensor_that_sticks_is_dated_from_its_last_report():
    log = sound(5, noise=0.02, digits=1)
    log.loc[1_000:, "s0"] = log.loc[1_000, "s0"]
    found = judge(on_change(log).rename(columns={"time": "last_changed"}))
    assert spans(found, "s0") == [(near(1_000), None)]
    assert found.machines["s0"].episodes[0].text.startswith("has reported no change")


def test_two_against_two_is_undecided():
    log = sound(4)
    log.loc[1_000:, ["s0", "s1"]] += 6
    assert set(troubles(judge(log)).items()) == {(f"s{n}", "undecided") for n in range(4)}


def test_the_last_two_are_undecided_once_they_disagree():
    log = sound(3)
    log.loc[500:, "s0"] += 9
    log.loc[1_200:, "s1"] -= 5
    assert troubles(judge(log)) == {"s0": "faulty", "s1": "undecided", "s2": "undecided"}


def test_a_log_too_short_to_show_a_fault_clears_nobody():
    found = judge(sound(steps=12))
    assert set(troubles(found).values()) == {"undecided"}
    assert "only 12 steps" in found.notes[0]


def test_a_thousand_sensors():
    log = sound(1_000, 500)
    log.loc[200:, [f"s{n}" for n in range(0, 1_000, 50)]] += 5
    found = judge(log)
    assert troubles(found) == {f"s{n}": "faulty" for n in range(0, 1_000, 50)}
    assert str(found).endswith("20 sensors are faulty. The other 980 are ok.")


def test_options():
    log = sound(12)
    log["s1"] += 1
    assert judge(log).faulty == []
    found = judge(log, tolerance=0.6, step="20min", only="s?")
    assert (found.faulty, found.tolerance) == (["s1"], 0.6)
    assert (found.step, len(found.machines)) == (timedelta(minutes=20), 10)
    assert judge(log, step=1200).step == judge(log, step=pd.Timedelta("20min")).step == found.step


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "s[01]"}, "2 sensors: s0 and s1. Judging takes three"),
        ({"step": "often"}, "--step must be a length of time"),
        ({"step": "-5min"}, "--step must be a length of time"),
        ({"tolerance": float("nan")}, "--tolerance must be 0 or more"),
        ({"tolerance": "-5%"}, "--tolerance must be 0 or more"),
        ({"tolerance": "some"}, 'such as 0.5 or 10%, not "some"'),
        ({"wrap": -360}, "--wrap must be a full turn"),
        ({"wrap": 360, "tolerance": "5%"}, "An angle has no percent"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        judge(sound(steps=100), **options)


def test_a_table_may_have_a_zone_that_does_not_hash():
    table = sound(4, 100)
    table["time"] = table["time"].dt.tz_localize(gettz("Europe/Zurich"))
    assert judge(table).start.isoformat() == "2026-03-02T00:00:00+01:00"
