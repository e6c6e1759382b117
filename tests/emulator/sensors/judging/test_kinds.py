"""Each episode has a grade and a kind, and its sentence says which."""

import numpy as np
import pytest

from banditfleet import judge
from tests.support.sensor_logs import solar, sound, spans, troubles

STEPS = np.arange(2_000)
RANDOM = np.tile(np.random.default_rng(0).permutation(1_000) / 1_000, 2)  # evenly from 0 to 1


@pytest.mark.parametrize("sensors", [3, 5, 12])
@pytest.mark.parametrize(
    ("kind", "broken", "text"),
    [
        ("offset", lambda x: x - 4, "has read 4 below the others since"),
        ("gain", lambda x: x * 0.8, "has read 20% below the others since"),
        ("gain", lambda x: x * 2.5, "has read 2.5 times as much as the others since"),
        ("gain", lambda x: x * 1.8 + 32, "has moved 1.8 times as much as the others since"),
        ("drift", lambda x: x + (STEPS - 1_000) / 100, "has drifted to 9.8"),
        ("noise", lambda x: x + 12 * (RANDOM - 0.5), "has been noisy, about 3 off"),
        ("noise", lambda x: x + 20 * (RANDOM < 0.3), "has been about 20 off in 30% of its"),
        ("dropouts", lambda x: x.mask(RANDOM < 0.3, 0), "has dropped to 0 in 30% of its readings"),
        ("dropouts", lambda x: x.mask(RANDOM < 0.3, 85), "has jumped to 85 in 30% of its readings"),
        ("stuck", lambda x: 0 * x + 21.5, "has been stuck at 21.5 since"),
        ("lag", lambda x: x.shift(12), "has lagged the others by 2 h since"),
        ("lag", lambda x: x.shift(-18), "has led the others by 3 h since"),
    ],
)
def test_each_kind(kind, broken, text, sensors):
    log = sound(sensors, bias=0, noise=0.005, digits=3)
    log.loc[1_000:, "s1"] = broken(log["s1"])[1_000:]
    found = judge(log)
    assert troubles(found) == {"s1": "faulty"}
    (episode,) = found.machines["s1"].episodes
    assert (episode.grade, episode.kind) == ("faulty", kind)
    assert episode.text.startswith(text)


def test_two_weak_inverters_are_suspect_and_one_at_58_percent_is_faulty():
    log = solar(22)
    log[["s3", "s11", "s20"]] = (log[["s3", "s11", "s20"]] * [0.91, 0.91, 0.58]).round()
    found = judge(log)
    assert troubles(found) == {"s3": "suspect", "s11": "suspect", "s20": "faulty"}
    (weak,) = found.machines["s3"].episodes
    assert (weak.grade, weak.kind) == ("suspect", "gain")
    assert weak.text.startswith("has read 9% below the others")
    assert "agree" not in str(found)


@pytest.mark.parametrize("hour", [9, 12, 15])
def test_an_inverter_that_dies_on_the_last_day_has_not_recovered_at_night(hour):
    log = solar()
    log.loc[144 * 13 + 6 * hour :, "s0"] = 0
    assert troubles(judge(log)) == {"s0": "faulty"}


def test_dropouts_that_come_and_go_are_faulty_until_they_have_stopped():
    log = solar(days=40)
    for day in 2, 5, 9, 12:
        log.loc[144 * day + 66 :, "s0"] *= np.arange(len(log) - 144 * day - 66) >= 12
    found = judge(log[: 144 * 15])
    assert (troubles(found), found.machines["s0"].remark) == ({"s0": "faulty"}, "keeps failing")
    assert [each.kind for each in found.machines["s0"].episodes] == ["dropouts"] * 4
    assert troubles(judge(log)) == {"s0": "recovered"}


def test_an_offset_near_the_limit_from_first_row_to_last_never_counts_as_recovered():
    for seed in range(30):
        log = sound(5, seed=seed, noise=0.2)
        log["s1"] += 2
        assert troubles(judge(log)) in ({"s1": "faulty"}, {"s1": "suspect"})


def test_a_fault_that_shrinks_but_stays_is_not_over():
    log = sound(5)
    log.loc[600:, "s1"] += np.where(STEPS[600:] < 1_400, 12, 1.2)
    found = judge(log)
    assert troubles(found) == {"s1": "suspect"}
    assert spans(found, "s1") == [(600, 1_400), (1_400, None)]


def test_one_that_reads_high_while_all_cool_is_faulty():
    log = sound(5, 600, level=0, swing=0)
    log.iloc[:, 1:] += (24 + 36 * np.exp(-STEPS[:600] / 150))[:, None]
    log["s2"] += 10
    assert troubles(judge(log)) == {"s2": "faulty"}


def test_a_cell_that_falls_in_the_last_minutes_of_a_long_log():
    log = sound(40, 20_000, level=3.8, swing=0.2, noise=0.002, bias=0.005, digits=3)
    log.loc[19_992:, "s7"] = np.linspace(3, 2, 8)
    assert troubles(judge(log)) == {"s7": "faulty"}


def test_a_brief_excursion_that_could_be_real_is_only_suspect():
    log = sound(bias=0)
    log.loc[1_110:1_121, ["s0", "s1"]] += [7, 70]
    machines = judge(log).machines
    assert [machines[name].episodes[0].grade for name in ("s0", "s1")] == ["suspect", "faulty"]


def test_a_sensor_that_moves_away_from_peers_that_always_differed():
    log = sound(5, bias=0)
    log.iloc[:, 1:] += [-1.2, -0.6, 0, 0.6, 1.2]
    assert troubles(judge(log)) == {}
    log.loc[1_200:, "s2"] += 3.5
    found = judge(log)
    assert (troubles(found), spans(found, "s2")) == ({"s2": "suspect"}, [(1_200, None)])


def test_a_sensor_that_hardly_follows_among_few_that_differ_much():
    log = sound(3, bias=0)
    log["s0"] += 3
    log["s2"] = (14 + log["s2"] / 5).round(2)
    found = judge(log)
    assert troubles(found) == {"s2": "suspect"}
    assert found.machines["s2"].episodes[0].kind == "gain"


def test_a_tolerance_in_percent_follows_the_level():
    log = solar()
    log[["s0", "s1"]] = (log[["s0", "s1"]] * [0.87, 0.94]).round()
    found = judge(log, tolerance="10%")
    assert troubles(found) == {"s0": "faulty"}
    assert "Tolerance  10%, as given" in str(found)
    assert troubles(judge(log, tolerance="4%")) == {"s0": "faulty", "s1": "faulty"}


@pytest.mark.parametrize("sensors", [3, 5, 12])
@pytest.mark.parametrize("since", [0, 1_500])
def test_one_error_code_in_ten_readings_is_a_fault(since, sensors):
    log = sound(sensors)
    log["s1"] = log["s1"].mask((RANDOM < 0.1) & (since <= STEPS), -127)
    found = judge(log)
    assert troubles(found) == {"s1": "faulty"}
    assert [each.kind for each in found.machines["s1"].episodes] == ["dropouts"]


def test_a_sensor_that_freezes_in_a_fridge_is_found_since_the_others_still_flicker():
    log = sound(level=4, swing=0)
    log.loc[1_500:, "s1"] = 4.005
    found = judge(log)
    assert (troubles(found), spans(found, "s1")) == ({"s1": "faulty"}, [(1_500, None)])


@pytest.mark.parametrize("reading", [0, -127])
def test_an_inverter_that_drops_one_reading_in_ten_is_faulty(reading):
    log = solar()
    log.loc[np.random.default_rng(0).random(len(log)) < 0.1, "s1"] = reading
    assert troubles(judge(log)) == {"s1": "faulty"}


def test_a_gauge_that_catches_half_of_little_rain():
    log, random = sound(5, 3_000), np.random.default_rng(0)
    rain = np.sin(np.arange(3_000) / 23).clip(0.7) - 0.7
    tips = rain * 20 * random.lognormal(0, 0.1, (5, 3_000)) * [[0.5], [1], [1], [1], [1]]
    log.iloc[:, 1:] = np.diff(tips.cumsum(axis=1) // 1, prepend=0).T * 0.2
    assert list(troubles(judge(log))) == ["s0"]


def test_a_long_history_does_not_hide_a_slight_offset_of_late():
    log = sound(5, 20_000)
    log.loc[19_000:, "s0"] += 1.1
    found = judge(log)
    assert (troubles(found), spans(found, "s0")) == ({"s0": "suspect"}, [(19_000, None)])


def test_a_sensor_that_has_not_read_for_two_days_of_hours_is_silent():
    log = sound(steps=720)
    log["time"] = log["time"][0] + (log["time"] - log["time"][0]) * 6
    log.loc[672:, "s0"] = np.nan
    assert troubles(judge(log)) == {"s0": "silent"}


def test_a_tolerance_holds_among_an_even_number_and_leaves_nothing_suspect():
    log = sound(4, bias=0, noise=0.03)
    apart = log.copy()
    apart.iloc[:, 1:] += [2.8, 1, -0.6, -0.7]
    assert troubles(judge(apart, tolerance=2)) == {"s0": "faulty"}
    log.loc[1_110:1_121, "s0"] += 7
    assert judge(log, tolerance=2).machines["s0"].episodes[0].grade == "faulty"
