"""Two public logs of air temperature with real failures, which are model-labelled."""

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
    assert failed == ["m19", "m06", "m04", "m34", "m23", "m33", "m01"]
    assert {found.machines[name].status for name in ("m22", "m45")} <= {"undecided", "silent"}

    table = pd.read_csv(traces / "intel-lab.csv")
    early = judge(table[table["time"] < "2004-03-21 18:00"])
    assert sorted(early.faulty) == sorted(failed[:3])
    for each in found, early:
        assert [each.machines[name].episodes[-1].start.day for name in failed[:3]] == [18, 18, 20]
