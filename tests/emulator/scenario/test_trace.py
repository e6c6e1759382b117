import csv
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet.cells import to_cell
from banditfleet.record import export
from banditfleet.scenario import load, trace
from banditfleet.scenario.trace import read_trace
from banditfleet_core.errors import InputError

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
        ("", "no header"),
        (HEADER, "no rows below the header"),
        (CLEAN.replace("reward", "pdr"), 'line 1: no column "reward" among machine, arm, pdr'),
        ("arm," + CLEAN, 'two columns are called "arm"'),
        (
            "title\n" + CLEAN.replace("0.07", "7"),
            "line 4: the reward 7 of Café/2 is outside [0, 1]",
        ),
        (CLEAN.replace("0.07", "nan"), "line 3: the reward 'nan' of Café/2 is not a number"),
        (CLEAN.replace("0.07", "n/a"), "line 3: the reward 'n/a' of Café/2 is not a number"),
        (CLEAN.replace("0.07", "0,07"), "line 3: more cells than the header"),
        (CLEAN.replace(",0.07", ""), "line 3: too few cells"),
        (CLEAN.replace("0.07", '"0.07'), "line 3: unexpected end of data; check its quotation"),
        (CLEAN + ",9,0.5", "line 7: the machine is empty"),
        (CLEAN + "new,9,0.5", 'machine "new" has no reward for arm 11'),
        (CLEAN + "N#1+,9,1\nN#1+,11,1", "machines 'n#1+' and 'N#1+' may be one and the same"),
        (CLEAN + "n\xa0#1+,9,1", r"machines 'n#1+' and 'n\xa0#1+' may be one"),
        (CLEAN + "n#1+,9.0,1\nCafé/2,9.0,1", "arms '9' and '9.0' may be one"),
        (CLEAN + "x" * 100_001, "a line is longer than 100,000"),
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


def test_another_encoding_or_a_huge_file_is_refused(write, monkeypatch):
    for encoding in "cp1252", "utf-16":
        with pytest.raises(InputError, match='save it again as "CSV UTF-8"'):
            read_trace(write(HEADER + "a,9,1\n" * 5000 + LINES[0], encoding=encoding))
    monkeypatch.setattr(trace, "MAX_TRACE_BYTES", 10)
    with pytest.raises(InputError, match="larger than 10 bytes"):
        read_trace(write(CLEAN))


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


def test_a_long_export_streams(write):
    rows = 50_000
    body = "".join(f"{n},m{n % 10},{n % 3},0.5\n" for n in range(rows))
    path = write(f"round,{HEADER}{body}")
    tracemalloc.start()
    read = read_trace(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(len(replay.values) for replay in read.rewards.values()) == rows
    assert peak < 16 * rows


def test_a_real_trace(traces):
    plan = fleet(traces / "tutornet.csv")
    assert (len(plan.machines), plan.agent.arms) == (15, tuple(map(str, range(11, 27))))
    assert plan.machines["n03"].bandit.rewards.means.max() == pytest.approx(0.55, abs=0.005)
    assert plan.agent.exclusion.tolerance == 0.05
