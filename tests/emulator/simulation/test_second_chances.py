"""A sweep counts second chances, since they change a policy's regret."""

import csv
import json
import shutil
from pathlib import Path
from statistics import median

from banditfleet import read_sweep, run, simulate
from tests.support.commands import banditfleet, eventful, write

STORED = Path(__file__).with_name("sweep-0.3.0")
RULES = {"exclusion.rules": ["calibrated", "none"]}


def test_the_count_is_that_of_a_real_run(tmp_path):
    events = run(eventful(), out=tmp_path / "run").events
    given = sum(event.kind == "second-chance" for event in events)
    assert given > 0
    simulate(eventful(), vary=RULES, out=tmp_path / "sweep")
    sweep = read_sweep(tmp_path / "sweep")
    assert [cell.counts["second_chances"].value for cell in sweep.cells] == [given, 0]
    rows = csv.DictReader((tmp_path / "sweep/runs.csv").read_text().splitlines())
    assert [row["second_chances"] for row in rows] == [str(given), "0"]
    assert [row[-1] for row in sweep.table()] == ["second chances", str(given), "0"]
    assert sweep.overview()["cells"][0]["second_chances"]["value"] == given


def test_the_table_says_how_to_measure_a_policy_alone(tmp_path):
    path, advice = write(tmp_path, eventful()), "--set exclusion.rules=none"
    assert advice in banditfleet("simulate", path, cwd=tmp_path).stdout
    alone = banditfleet("simulate", path, *advice.split(), cwd=tmp_path).stdout
    assert "regret" in alone
    assert "chances" not in alone


def test_a_sweep_that_did_not_count_them_opens_whole_and_shows_no_count(tmp_path):
    sweep = read_sweep(shutil.copytree(STORED, tmp_path / "sweep"))
    then = json.loads((STORED / "summary.json").read_text())
    middle = {"value": median(run.regret for run in sweep.runs), "low": None, "high": None}
    then["cells"][0] |= {"median_regret": middle, "on_best_arm": None}
    assert sweep.overview() == then
    assert [row["on_best_arm"] for row in sweep.rows()] == [None, None]
    assert "best arm" not in sweep.table()[0]
    assert [row["second_chances"] for row in sweep.rows()] == [None, None]
    assert [cell.counts for cell in sweep.cells] == [{}]
    assert "second chances" not in sweep.table()[0]
    assert len(list(sweep.curves())) == len((STORED / "curves.csv").read_text().splitlines()) - 1
