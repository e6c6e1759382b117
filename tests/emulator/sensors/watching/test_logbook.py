import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet import InputError, judge
from banditfleet.sensors.watching import logbook as module
from banditfleet.sensors.watching.logbook import ALL, Logbook
from tests.support.sensor_logs import on_change, sound
from tests.support.watching import as_rows, replay, verdicts_of, zigbee

NOW = 1_800_000_000_000
HEADER = "time,sensor,value,alert\n"


def state(logbook):
    return logbook.latest().astype({"sensor": str}).to_dict("list"), logbook.alerts


def taken_up(path):
    with Logbook(path) as logbook:
        return state(logbook)


names = st.sampled_from(["porch", "=1+1", "'=x", 'a,"b";', "NA", "007", "Küche 🌡", "still silent"])
readings = st.lists(st.tuples(names, st.floats(allow_nan=False, allow_infinity=False)), min_size=1)
alerts = st.tuples(names | st.just(ALL), st.sampled_from(["faulty", "silent", "ok", "no-data"]))


@given(st.lists(readings | alerts, max_size=30))
def test_a_restart_finds_the_same_readings_and_alerts(tmp_path_factory, entries):
    path = tmp_path_factory.mktemp("log") / "log.csv"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "MAX_READINGS", 10)  # so that alerts would leave the latest part
        patch.setattr(module, "_BLOCK_BYTES", 50)
        for number, entry in enumerate(entries):
            with Logbook(path) as logbook:
                if isinstance(entry, list):
                    logbook.add_readings(NOW + number, entry)
                else:
                    logbook.add_alerts(NOW + number, [entry])
                before = state(logbook)
            assert taken_up(path) == before
            assert len(before[0]["value"]) <= 10


@pytest.mark.parametrize(
    ("end", "values"),
    [
        ("porch,2", [21.5]),
        ("porch,22.5,", [21.5, 22.5]),
        ("po\0\0\0\0", [21.5]),
        ('"hall, up",2', [21.5]),
        ('"hall, up, le', [21.5]),
        ("porch,,fau", [21.5]),
    ],
)
def test_a_torn_row_is_removed_and_a_whole_one_kept(end, values, tmp_path):
    rows = f"2027-01-02T10:00:00.000+01:00,porch,21.5,\r\n\n2027-01-02T10:01:00.000+01:00,{end}"
    (path := tmp_path / "log.csv").write_text(f"\ufeff{HEADER}{rows}", encoding="utf-8")
    with Logbook(path) as logbook:
        logbook.add_readings(NOW, [("porch", 1.0)])
    assert taken_up(path)[0]["value"] == [*values, 1.0]
    assert pd.read_csv(path).value.tolist() == [*values, 1.0]


def test_a_row_that_an_edit_broke_is_passed_over(tmp_path):
    rows = "porch,1.0,", '"porch,2.0,', "porch,,silent", "porch,,mended?", "porch,x,", "porch,3.0,,"
    text = HEADER + "".join(f"2027-01-02T10:00:00.000+01:00,{row}\n" for row in rows)
    (path := tmp_path / "log.csv").write_text(text)
    found, standing = taken_up(path)
    assert (found["value"], standing) == ([1.0, 3.0], {"porch": "silent"})


def test_another_file_is_left_alone_and_so_is_one_in_use(tmp_path):
    (path := tmp_path / "log.csv").write_text("time;sensor;value;alert\n1;a;2,5;")
    with pytest.raises(InputError, match="did not write it"), Logbook(path):
        pass
    assert path.read_text() == "time;sensor;value;alert\n1;a;2,5;"
    path.unlink()
    with Logbook(path), pytest.raises(InputError, match="Another watch"), Logbook(path):
        pass


@pytest.mark.parametrize(
    "rotate", [lambda p: p.rename(p.with_suffix(".1")), lambda p: p.write_text("")]
)
def test_a_rotated_log_begins_anew_with_the_alerts_that_stand(rotate, tmp_path):
    with Logbook(path := tmp_path / "log.csv") as logbook:
        logbook.add_alerts(NOW, [("porch", "faulty")])
        rotate(path)
        logbook.add_readings(NOW, [("porch", 0.0)])  # before it has noticed
        logbook.follow_rotation(NOW)
        logbook.add_readings(NOW, [("porch", 1.0)])
    found, standing = taken_up(path)
    assert (found["value"][-1], standing) == (1.0, {"porch": "faulty"})


def test_the_latest_part_begins_where_the_clock_was_set_back(tmp_path):
    with Logbook(path := tmp_path / "log.csv") as logbook:
        for time_ms, value in (NOW, 1.0), (NOW - 10**8, 2.0), (NOW - 10**8 - 500, 3.0):
            logbook.add_readings(time_ms, [("porch", value)])
        assert state(logbook)[0]["value"] == [2.0, 3.0]
    assert taken_up(path)[0]["value"] == [2.0, 3.0]


@pytest.mark.parametrize("kind", ["steady", "on change", "in bursts"])
def test_judge_reads_the_file_as_watch_judged_it(kind, tmp_path):
    table = sound(6, 400, digits=1)
    rows = {"steady": as_rows(table), "on change": on_change(table), "in bursts": zigbee()}[kind]
    rows = rows.sort_values("time", kind="stable")
    late = rows.time > rows.time.quantile(0.5)
    rows.loc[late & (rows.sensor == "s1"), "value"] += 5
    rows = rows[~(late & (rows.sensor == "s2"))]
    path = tmp_path / "log.csv"
    assert len(replay(rows, path, every="6h")) == 2
    with Logbook(path) as logbook:
        ours, theirs = verdicts_of(logbook).judgement, judge(path)
    assert (ours.machines, ours.notes, ours.step) == (theirs.machines, theirs.notes, theirs.step)
    assert {name for name, each in ours.machines.items() if each.status != "ok"} == {"s1", "s2"}
