"""The table of every sensor, and each reading's flag."""

import csv
import json

import numpy as np
import pandas as pd
import pytest

from banditfleet import judge
from tests.support.sensor_logs import sound, step_of


def test_each_sensor_has_its_figures_whatever_its_status_and_the_worst_comes_first():
    log = sound(9, bias=0, noise=0.02)
    log["s2"] += 0.1
    log["s4"] = 20 + (log["s4"] - 20) * 1.25
    log["s6"] += np.random.default_rng(0).normal(0, 0.07, 2_000)
    found = judge(log, tolerance=3)
    machines = found.machines
    assert machines["s2"].offset == pytest.approx(0.1, abs=0.01)
    assert machines["s4"].gain == pytest.approx(1.25, abs=0.01)
    assert machines["s6"].scatter == pytest.approx(0.072, abs=0.01)
    heading, *rows = str(found).split("\n\n")[1].splitlines()
    assert heading.split() == ["sensor", "status", "offset", "gain", "scatter", "uptime"]
    assert [row.split()[:2] for row in rows[:3]] == [["s4", "ok"], ["s2", "ok"], ["s6", "ok"]]
    assert len(rows) == 9


def test_a_still_quantity_shows_no_gain():
    found = judge(sound(swing=0))
    assert (
        json.loads(json.dumps(found.to_dict(), allow_nan=False))["machines"]["s0"]["gain"] is None
    )


def test_a_sensor_that_lacks_nine_days_shows_its_gap_and_a_slow_one_has_none():
    log = sound(steps=144 * 30)
    log.loc[144 * 10 : 144 * 19 - 1, "s0"] = np.nan
    log.loc[log.index % 6 > 0, "s1"] = np.nan
    found = judge(log)
    lacking, slow = found.machines["s0"], found.machines["s1"]
    assert [(step_of(gap.start), step_of(gap.end)) for gap in lacking.gaps] == [(1_440, 2_736)]
    assert (lacking.uptime, slow.uptime, slow.gaps) == (pytest.approx(0.7), 1, [])
    assert "70%  9 d from 12 Mar 00:00" in str(found)
    gaps = found.to_dict()["machines"]["s0"]["gaps"]
    assert gaps == [{"start": "2026-03-12T00:00:00", "end": "2026-03-21T00:00:00"}]


@pytest.mark.parametrize("step", [None, "20min"])
def test_every_reading_gets_its_flag(step):
    log = sound(9, bias=0.02, noise=0.05)
    expected = pd.DataFrame(1, log.index, log.columns[1:])
    log.loc[600:899, "s0"] += 6
    expected.loc[600:899, "s0"] = 4
    log["s1"] += 0.7
    expected["s1"] = 3
    log.loc[1_000:1_001, "s2"] = 85
    expected.loc[1_000:1_001, "s2"] = 3
    log.iloc[1_200:1_202, 1:] = -9_999
    expected.loc[1_200:1_201] = 3
    log.iloc[1_500:1_510, 1:-1] = expected.iloc[1_500:1_510, :-1] = 0
    log.iloc[1_500:1_510, 1:-1] = np.nan
    expected.loc[1_500:1_509, "s8"] = 2  # it alone read

    flags = judge(log, step=step).flags
    assert list(flags.columns) == ["time", "sensor", "value", "flag"]
    assert flags["time"].is_monotonic_increasing
    wide = flags.pivot(index="time", columns="sensor")
    np.testing.assert_equal(wide["value"].to_numpy(), log.iloc[:, 1:].to_numpy())
    np.testing.assert_equal(wide["flag"].fillna(0).to_numpy(), expected.to_numpy())


def test_nothing_passes_that_could_not_be_judged():
    assert set(judge(sound(steps=12)).flags["flag"]) == {2}
    halves = sound(4)
    halves.loc[1_000:, ["s0", "s1"]] += 6
    assert judge(halves).flags["flag"].tolist() == [1] * 4_000 + [2] * 4_000


def test_the_file_of_flags_keeps_names_as_text_and_times_in_their_zone(tmp_path):
    log = sound(3, 100).rename(columns={"s0": "=1+1", "s1": 'a, "b"'})
    log["time"] = log["time"].dt.tz_localize("Europe/Zurich")
    with judge(log).write_flags(tmp_path / "flags.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert len(rows) == 301
    assert rows[1] == ["2026-03-02 00:00:00+01:00", "'=1+1", str(log.iloc[0, 1]), "1"]
    assert rows[2][1] == 'a, "b"'


def test_a_sensor_that_keeps_its_own_pace_has_all_of_its_uptime():
    rows = [
        pd.DataFrame({"time": 1.8e9 + np.arange(0, 86_400, pace), "sensor": name, "value": 20.0})
        for name, pace in {"a": 85, "b": 60, "c": 60, "d": 60}.items()
    ]
    assert judge(pd.concat(rows)).machines["a"].uptime == 1
