import csv
import re
import subprocess
import sys
import tracemalloc
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet.record import export
from banditfleet.scenario.loading import load
from banditfleet.scenario.trace import Options, read_trace
from banditfleet.sensors.reading import sheet
from banditfleet_core.errors import InputError
from banditfleet_core.names import to_cell

CLEAN = "machine,arm,reward\nCafé/2,9,0.84\nCafé/2,11,0.07\nn#1+,9,1\nn#1+,11,0.5\nn#1+,11,0\n"
ROWS = {"Café/2": [[0.84], [0.07]], "n#1+": [[1], [0, 0.5]]}
HEADER, *LINES = CLEAN.splitlines(keepends=True)


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "t.csv").write_text(text, encoding=encoding, newline="")
        return tmp_path / "t.csv"

    return write


def rows_of(read):
    return {id: [rows.tolist() for rows in replay.rows] for id, replay in read.rewards.items()}


def fleet(path, **keys):
    return load({"rounds": 100, "h": 1, "seed": 1, "trace": path, **keys})


SAVED_AS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "quoted decimal comma": CLEAN.replace("0.84", '"0,84"'),
    "percentages": CLEAN.replace("0.84", "84%").replace("0.07", "7\xa0%"),
    "title and empty rows": 'A 5" survey, by machine,,\n,,\n\n' + CLEAN + ",,\n\n  \n",
    "other columns": "Reward,note,ARM, Machine\n"
    + "".join('{2},"a,\nb",{1},{0}\n'.format(*line.strip().split(",")) for line in LINES),
    "inches before a note of two lines": "size,note,"
    + HEADER
    + "".join(f'5","a\nb",{line}' for line in LINES),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "reversed": HEADER + "".join(reversed(LINES)),
    "two files joined": HEADER + LINES[0] + "\ufeff" + HEADER + "".join(LINES[1:]),
    "decomposed accent": CLEAN.replace("é", "e\u0301", 1),
    "missed pull": CLEAN + "n#1+,9,\n",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_reads_the_same(write, form):
    read = read_trace(write(SAVED_AS[form]))
    assert (read.arms, rows_of(read)) == (("9", "11"), ROWS)
    assert read.digest == read_trace(write(CLEAN)).digest


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "no table of numbers"),
        (HEADER, "no rows below the header"),
        ("arm," + CLEAN, 'two columns are called "arm"'),
        (
            "title\n" + CLEAN.replace("0.07", "7"),
            'line 4: the reward 7 under "reward" is outside [0, 1]; give reward_range = [0, 7]',
        ),
        (CLEAN.replace("0.07", "0,07"), "line 3: more cells than the header"),
        (HEADER + "a,9,good\nb,9,bad\n", 'no row has a machine and a number under "reward"'),
        (
            "machine,arm,pdr,loss\na,9,0.5,0.1\n",
            '"machine", "arm", "pdr", "loss"; give columns = { reward = "pdr" }',
        ),
        (
            "node,side,pdr\n" + "a,n,0.5\na,s,0.1\nb,n,0.5\nb,s,0.2\n",
            'give columns = { arm = "side" }',
        ),
        (CLEAN + "new,9,0.5", 'machine "new" has no reward for arm 11'),
        (CLEAN + "N#1+,9,1\nN#1+,11,1", "machines 'n#1+' and 'N#1+' may be one and the same"),
        (CLEAN + "n\xa0#1+,9,1", r"machines 'n#1+' and 'n\xa0#1+' may be one"),
        (CLEAN + "n#1+,9.0,1\nCafé/2,9.0,1", "arms '9' and '9.0' may be one"),
        (HEADER + "".join(f"m,{arm},1\n" for arm in range(1001)), "line 1002: a trace has at most"),
    ],
    ids=lambda text: text[-25:],
)
def test_a_bad_trace_is_named_with_its_line(write, text, expected):
    with pytest.raises(InputError, match=rf"t\.csv.*{re.escape(expected)}"):
        read_trace(write(text))


def test_names_that_are_merely_close_stay_apart(write):
    names = {"1 11", "11 1", "111", "n1", "n01", "1.10", "1.1", "v1", "v1.0", "é", "e"}
    assert set(read_trace(write(HEADER + "".join(f"{n},9,1\n" for n in names))).rewards) == names


def test_an_export_keeps_names_that_look_alike(write):
    path = write(export.HEADER + "1,a,0,1,0\n1,A,0,1,0\n")
    assert set(read_trace(path).rewards) == {"a", "A"}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings(write, encoding):
    assert rows_of(read_trace(write(CLEAN, encoding=encoding))) == ROWS


def test_a_huge_file_or_a_workbook_is_refused(write, monkeypatch):
    with pytest.raises(InputError, match="save it as CSV"):
        read_trace(write("PK\x03\x04"))
    monkeypatch.setattr(sheet, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="larger than 10 bytes"):
        read_trace(write(CLEAN))


NO_NUMBERS = ["nan", "NA", "null", "unknown", "unavailable", "#N/A", "#DIV/0!", "inf", "0.5x"]
DAMAGED = {
    **{f"n#1+,9,{cell}\n": "1 cell with no number, at line 7" for cell in NO_NUMBERS},
    "\0" * 500: "1 row with too few cells, at line 7",
    "n#1+,9,0.\0\0\0": "1 cell with no number, at line 7",
    "n#1+,": "1 row with too few cells, at line 7",
    "Total,,2.41\n": "1 row with no machine or no arm, at line 7",
    "Total,51,2.41\n": "1 row of totals, at line 7",
    "Average,11,0.48\n": "1 row of totals, at line 7",
    'n#1+,9,"0.5\n': "1 row with a stray quotation mark, at line 7",
    "x" * 200_000: "1 row with a stray quotation mark, at line 7",
}


@pytest.mark.parametrize("row", DAMAGED, ids=lambda row: ascii(row[:15]))
def test_a_damaged_row_is_skipped_and_told(write, row):
    read = read_trace(write(CLEAN + row))
    assert (rows_of(read), read.notes) == (ROWS, (f"t.csv: Skipped {DAMAGED[row]}.",))


def test_a_machine_called_total_that_has_every_arm_is_kept(write):
    assert rows_of(read_trace(write(HEADER + "a,9,1\nTotal,9,0\n"))) == {"a": [[1]], "Total": [[0]]}


def test_garbled_rows_among_many_are_skipped(write):
    many = "".join(LINES * 200)
    read = read_trace(write(f"{HEADER}{many}n#1+,9,0.5n#1+,11,0.5\nn~1+,9,1\n{many}"))
    assert [note[-13:] for note in read.notes] == ["at line 1002.", "at line 1003."]
    assert read.digest == read_trace(write(HEADER + many + many)).digest


def test_a_loggers_rows_of_units_and_a_databases_tables(write):
    toa5 = '"TOA5","shed","CR300","1","os"\n' + HEADER + '"","",""\n"Smp","Smp","Avg"\n'
    assert rows_of(read_trace(write(toa5 + "".join(LINES)))) == ROWS
    top = "#group,false,false,true,true\n#datatype,string,double,string,string\n,result,{}\n"
    influx = top.format("_value,machine,arm") + ",,0.84,Café/2,9\n,,0.07,Café/2,11\n\n"
    influx += top.format("arm,machine,_value") + ",,9,n#1+,1\n,,11,n#1+,0.5\n,,11,n#1+,0\n"
    read = read_trace(write(influx))
    assert (rows_of(read), read.notes) == (ROWS, ())


def test_an_unquoted_decimal_comma_is_refused_but_its_stored_run_opens(write):
    keys = {"rounds": 9, "h": 1, "trace": write("machine,arm,reward,note\na,9,0,84,\nb,9,0,35,\n")}
    with pytest.raises(InputError, match=r"line 2: .* decimal comma"):
        load(keys)
    assert rows_of(load(keys, recorded=True).trace) == {"a": [[0]], "b": [[0]]}


@pytest.mark.parametrize(
    ("text", "keys", "arms", "rows"),
    [
        (HEADER + "a,9,True\na,9,false\n", {}, ("9",), [[0, 1]]),
        (HEADER + "a,9,-40\na,9,-85\n", {"reward_range": [-100, -40]}, ("9",), [[0.25, 1]]),
        (
            HEADER + "a,9,50%\na,9,20%\na,9,101\n",
            {"reward_range": [0, 100]},
            ("9",),
            [[0.2, 0.5, 1]],
        ),
        ("x,y,z\n9,a,1\n", {"columns": {"machine": "y", "arm": "x", "reward": "Z"}}, ("9",), [[1]]),
        ("sensor,level\na,0.5\na,0.25\nTotal,0.75\n", {}, ("level",), [[0.25, 0.5]]),
        ("machine,north,south\na,0.5,0.25\n", {}, ("north", "south"), [[0.5], [0.25]]),
        ("time,a\n2024-03-11 10:00,0.5\n2024-03-11 10:01,\n", {}, ("reward",), [[0.5]]),
    ],
)
def test_other_columns_and_ranges(write, text, keys, arms, rows):
    read = fleet(write(text), **keys).trace
    assert (read.arms, rows_of(read)) == (arms, {"a": rows})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"columns": {"reward": "rewad"}}, 'no column "rewad" .* columns = { reward = "reward" }'),
        ({"reward_range": [1, 1]}, "reward_range: must rise"),
        ({"in_order": True}, "in_order needs times"),
    ],
)
def test_keys_that_do_not_fit_the_file(write, keys, expected):
    with pytest.raises(InputError, match=expected):
        fleet(write(CLEAN), **keys)


def test_a_time_format_reads_a_trace_in_order(write):
    path = write("time,a\n26/05/14 10:00,0.5\n26/05/14 10:01,0.25\n")
    plan = fleet(path, rounds=2, in_order=True, columns={"time_format": "%y/%m/%d %H:%M"})
    assert plan.time_of(2) == datetime(2026, 5, 14, 10, 1)
    with pytest.raises(InputError, match=re.escape('fit columns = { time_format = "%Y" }')):
        fleet(path, in_order=True, columns={"time_format": "%Y"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,a,b\n0,2.1 kW,900 W\n1,2.2 kW,1.1 kW\n", '"a" has kW and "b" has W; write all in'),
        ("t,a\n0,1.1 K\n1,1.2 K\n2,950\n", '"a" has (K|plain numbers) and "a" has'),
        ("t,a,b\n0,20 °C,68 °F\n1,21 °C,70 °F\n", '"a" has °C and "b" has °F'),
        ("millis,a\n600000000,1\n600060000,2\n", 'times under "millis" would be misread'),
        ("time,a\n26/05/14 23:00,1\n26/05/15 01:00,2\n", "as in columns = { time_format ="),
        ("time,a\n2026-11-01 01:50 CDT,1\n2026-11-01 01:00 CST,2\n", "would be misread"),
    ],
)
def test_units_or_times_that_would_be_misread_are_refused_but_their_stored_run_opens(
    write, text, message
):
    keys = {"rounds": 2, "h": 1, "trace": write(text), "in_order": True, "reward_range": [0, 2e3]}
    with pytest.raises(InputError, match=message):
        load(keys)
    assert load(keys, recorded=True).trace.doubt


def test_a_real_row_of_totals_is_skipped(traces):
    read = read_trace(traces.parent / "cases" / "trace-total-row.csv")
    assert (len(read.rewards), read.arms) == (4, ("11", "15"))


def test_headings_that_give_one_name_are_refused_but_their_stored_run_opens(write):
    name = "x" * 100
    path = write(f"time,{name}1,{name}2\n2024-03-11 10:00,0.5,0.25\n")
    keys = {"rounds": 9, "h": 1, "trace": path}
    with pytest.raises(InputError, match="at most 100 characters; shorten them"):
        load(keys)
    assert rows_of(load(keys, recorded=True).trace) == {name: [[0.25]]}


@pytest.mark.parametrize(
    ("text", "options", "digest"),
    [
        (CLEAN, {}, "e93a64c63deec08c10c46db81153f5b4"),
        (
            HEADER + "".join(f"a,9,{n / 97!r}\n" for n in range(97)),
            {},
            "9348002f0ca59e3308b12d87e67adebe",
        ),
        (
            "millis,a,b\n" + "".join(f"{n % 40}000,{n},{n % 7 or ''}\n" for n in range(60)),
            {"in_order": True, "reward_range": (0, 60)},
            "8a081bdf0ff49317952488bcf0cde17e",
        ),
        (
            "entity_id,state,last_changed\n"
            + "".join(f"s{n % 2},{n % 9 or 'unknown'},2024-03-11T10:{n:02}Z\n" for n in range(60)),
            {"in_order": True, "reward_range": (0, 9)},
            "42351aac8aba879c3dc7f6e2ac267ca4",
        ),
    ],
    ids=["plain", "17 digits", "wide, with a restart", "on change"],
)
def test_the_digest_is_the_one_that_stored_runs_hold(write, text, options, digest):
    assert read_trace(write(text), Options(**options)).digest.startswith(digest)


def test_only_a_trace_loads_pandas():
    code = "import sys, banditfleet.cli, banditfleet.device, banditfleet.scenario.loading as s;"
    code += "s.load(); print({'pandas', 'charset_normalizer'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_omit_drops_a_machine_and_the_arms_that_only_it_had(write):
    path = write(CLEAN + "new,12,0.5\n")
    assert rows_of(fleet(path, omit=["new"]).trace) == ROWS
    with pytest.raises(InputError, match='omit: the trace has no "neww"; did you mean "new"'):
        fleet(path, omit=["neww"])


def test_entries_add_noise_or_devices_to_a_trace(write):
    plan = fleet(write(CLEAN), machines=[{"id": "pi", "device": True}])
    plan = load(plan, overrides={"machines.n#1+.noise": {"kind": "defective", "rate": 0.1}})
    assert {id: m.faulty for id, m in plan.machines.items()} == {
        "Café/2": False,
        "n#1+": True,
        "pi": False,
    }
    with pytest.raises(InputError, match='no machine "Cafe/2"; did you mean "Café/2"'):
        fleet(write(CLEAN), machines=[{"id": "Cafe/2"}])


def test_an_edited_trace_is_a_difference(write):
    before = fleet(write(CLEAN))
    assert fleet(write(CLEAN.replace("0.84", "0.85"))).differences(before) == ["trace"]
    assert load(before, overrides={"h": 2}).trace is before.trace


@given(st.text("=+-@'\",;| a1", min_size=1, max_size=6).filter(lambda name: name == name.strip()))
def test_a_name_written_for_a_spreadsheet_reads_back(tmp_path, name):
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["machine", "arm", "reward"], [to_cell(name)] * 2 + [1]])
    read = read_trace(tmp_path / "t.csv")
    assert (*read.rewards, *read.arms) == (name, name)


def test_a_long_export_takes_bounded_memory_a_row(write):
    rows = 50_000
    path = write(f"round,{HEADER}" + "".join(f"{n},m{n % 10},{n % 3},0.5\n" for n in range(rows)))
    read_trace(path)  # loads pandas
    tracemalloc.start()
    read = read_trace(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(len(replay.values) for replay in read.rewards.values()) == rows
    assert peak < 200 * rows


def test_a_real_trace(traces):
    plan = fleet(traces / "tutornet.csv")
    assert (len(plan.machines), plan.agent.arms) == (15, tuple(map(str, range(11, 27))))
    assert plan.machines["n03"].bandit.rewards.means.max() == pytest.approx(0.55, abs=0.005)
    assert plan.agent.exclusion.tolerance == 0.05


@pytest.mark.parametrize(
    "times",
    [
        [46_146.5 + day for day in range(30)],
        [f"15/{month:02}/{year}" for year in (20, 21, 22) for month in range(1, 13)],
        [f"{year}-05-{day:02}" for year in (1995, 2015) for day in range(1, 21)],
        list(range(40)),
    ],
)
def test_sound_times_raise_no_doubt(write, times):
    rows = (f"{time},{machine},{arm},0.5\n" for machine in "ab" for arm in "xy" for time in times)
    path = write("time,machine,arm,reward\n" + "".join(rows))
    assert read_trace(path, Options(in_order=True)).doubt is None
