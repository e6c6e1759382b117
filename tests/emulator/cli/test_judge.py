"""`banditfleet judge`, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.support.commands import banditfleet
from tests.support.sensor_logs import sound

ROOT = Path(__file__).parents[3]
GREENHOUSE = ROOT / "examples/greenhouse.csv"


def test_it_prints_what_the_manual_shows_and_writes_the_page(tmp_path):
    done = banditfleet("judge", GREENHOUSE, "--out", "page.html", cwd=tmp_path)
    assert done.returncode == 1
    assert f"greenhouse.csv\n{done.stdout}```" in (ROOT / "README.md").read_text(encoding="utf-8")
    assert f"\n{done.stdout}```" in (ROOT / "docs/guides/judging.md").read_text(encoding="utf-8")
    assert "<h1>door is faulty.</h1>" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_json_and_the_exit_code_once_all_have_recovered(tmp_path):
    options = ["--only", "*st", "--only", "*th", "--tolerance", "2", "--json"]
    done = banditfleet("judge", GREENHOUSE, *options, cwd=tmp_path)
    found = json.loads(done.stdout)
    assert (done.returncode, found["tolerance"], found["step_s"]) == (0, 2, 1_200)
    statuses = {name: each["status"] for name, each in found["machines"].items()}
    assert statuses == {"north": "ok", "south": "ok", "east": "recovered", "west": "ok"}
    (episode,) = found["machines"]["east"]["episodes"]
    assert (episode["start"], episode["end"]) == ("2026-05-06T05:20:00", "2026-05-07T05:20:00")


def test_a_time_format_reads_dates_that_begin_with_the_year(tmp_path):
    sound(steps=100).to_csv(tmp_path / "log.csv", index=False, date_format="%y/%m/%d %H:%M")
    options = ["--time-format", "%y/%m/%d %H:%M", "--json"]
    done = banditfleet("judge", "log.csv", *options, cwd=tmp_path)
    assert json.loads(done.stdout)["start"] == "2026-03-02T00:00:00"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.csv"], "missing.csv"),
        (["log.csv", "--out", "log.csv"], "ends in .html"),
        (["log.csv", "--out", "log.csv/page.html"], "Cannot write"),
        (["log.csv", "--flags", "log.csv"], "is the log itself"),
        ([GREENHOUSE, "--flags", "log.csv"], "exists and holds no flags"),
        (["log.csv", "--flags", "flags.xlsx"], "ends in .csv"),
        (["log.csv", "--flags", "log.csv/flags.csv"], "Cannot write"),
    ],
)
def test_bad_input_exits_with_2_and_spares_the_log(arguments, message, tmp_path):
    sound(steps=100).to_csv(log := tmp_path / "log.csv", index=False)
    before = log.read_bytes()
    done = banditfleet("judge", *arguments, cwd=tmp_path)
    assert (done.returncode, log.read_bytes()) == (2, before)
    assert message in done.stderr


@pytest.mark.parametrize(
    ("steps", "change", "code", "answer"),
    [
        (500, 0, 0, "All 6 sensors agree."),
        (500, 0.9, 0, "s0 is suspect. The other 5 are ok."),
        (500, 5, 1, "s0 is faulty. The other 5 are ok."),
        (500, float("nan"), 1, "s0 has gone silent. The other 5 are ok."),
        (12, 0, 2, "No sensor can be judged."),
    ],
)
def test_the_exit_code_tells_cron(steps, change, code, answer, tmp_path):
    log = sound(steps=steps, bias=0.05)
    log.loc[100:, "s0"] += change
    log.to_csv(tmp_path / "log.csv", index=False)
    done = banditfleet("judge", "log.csv", cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (code, answer)


def test_a_file_a_day_in_a_zone_with_a_tolerance_in_percent_and_flags(tmp_path):
    log = sound(steps=432)
    log.loc[288:, "s1"] *= 1.2
    for day in range(3):
        log[144 * day :][:144].to_csv(tmp_path / f"{day}.csv", index=False)
    options = ["--zone", "Asia/Manila", "--tolerance", "10%", "--flags", "flags.csv", "--json"]
    done = banditfleet("judge", "0.csv", "1.csv", "2.csv", *options, cwd=tmp_path)
    (episode,) = json.loads(done.stdout)["machines"]["s1"]["episodes"]
    assert (episode["start"], episode["kind"]) == ("2026-03-04T00:00:00+08:00", "gain")
    flags = pd.read_csv(tmp_path / "flags.csv")
    assert flags["flag"].value_counts().to_dict() == {1: 6 * 432 - 144, 4: 144}


def test_without_pandas_it_says_what_to_install():
    program = "import sys; sys.modules['pandas'] = None; from banditfleet.cli import main; main()"
    command = [sys.executable, "-c", program, "judge", GREENHOUSE]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1
    assert "pip install pandas" in done.stderr
