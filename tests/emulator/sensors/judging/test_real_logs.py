"""Public logs with real failures, and some made ones. The faults are model-labelled."""

import tomllib
from collections import Counter
from datetime import datetime

import pandas as pd

from banditfleet import judge


def test_st_bernard_has_ten_stations_that_freeze_and_one_that_reads_low(traces):
    machines = judge(traces / "st-bernard.csv").machines
    frozen = [name for name, each in machines.items() if "stuck at -1" in str(each.episodes)]
    assert frozen == ["s02", "s04", "s06", "s07", "s09", "s15", "s17", "s18", "s20", "s29"]
    assert {name for name, each in machines.items() if each.episodes} == {*frozen, "s19"}
    (low,) = machines["s19"].episodes
    assert (low.start, low.end.day, low.rule) == (datetime(2007, 9, 26), 28, "outvoted")


def test_intel_labs_motes_fail_in_the_order_that_their_batteries_fade(traces):
    found = judge(traces / "intel-lab.csv")
    failed = sorted(found.faulty, key=lambda name: found.machines[name].episodes[-1].start)
    # m23 is a degree above m34 when both begin to climb, on the evening of 21 March.
    assert failed == ["m19", "m06", "m04", "m23", "m34", "m33", "m01"]
    assert {found.machines[name].status for name in ("m22", "m45")} <= {"undecided", "silent"}

    table = pd.read_csv(traces / "intel-lab.csv")
    early = judge(table[table["time"] < "2004-03-21 18:00"])
    assert sorted(early.faulty) == sorted(failed[:3])
    for each in found, early:
        assert [each.machines[name].episodes[-1].start.day for name in failed[:3]] == [18, 18, 20]


def test_the_labelled_logs_bad_sensors_are_found_and_no_sound_one_is_called_faulty(traces):
    counts = Counter()
    for name, labels in tomllib.loads((traces / "logs/labels.toml").read_text()).items():
        table = pd.read_csv(traces / f"logs/{name}.csv.gz", parse_dates=["time"])
        for id, sensor in judge(table).machines.items():
            grades = {episode.grade for episode in sensor.episodes}
            if id in labels["bad"]:
                counts["found" if grades else "missed"] += 1
            elif grades and id not in labels.get("unclear", ()):
                counts["false alarm" if "faulty" in grades else "doubt"] += 1
    assert counts["found"] >= 27
    assert counts["false alarm"] == 0
    assert counts["doubt"] <= 5


def test_stations_that_all_freeze_at_once_get_a_note(traces):
    found = judge(pd.read_csv(traces / "logs/stations.csv.gz"))
    assert "No reading changed from 2 Sep 15:25 to 3 Sep 01:30" in found.notes[0]
