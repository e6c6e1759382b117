"""`banditfleet judge`, as a user runs it."""

import json
from pathlib import Path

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
    ],
)
def test_bad_input_exits_with_2_and_spares_the_log(arguments, message, tmp_path):
    sound(steps=100).to_csv(log := tmp_path / "log.csv", index=False)
    before = log.read_bytes()
    done = banditfleet("judge", *arguments, cwd=tmp_path)
    assert (done.returncode, log.read_bytes()) == (2, before)
    assert message in done.stderr
