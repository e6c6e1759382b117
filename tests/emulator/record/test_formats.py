"""Folders that a release wrote must open, whole, in every later one. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest

import banditfleet

FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "stored"))


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.parametrize("name", ["finished", "unfinished", "covert"])
def test_a_run_opens_verifies_and_gets_a_report(stored, name):
    result = banditfleet.load(stored / name)
    assert result.summary.model_dump() == summary_in(stored / name)
    assert len(result.columns["reward"]) >= result.summary.pulls > 0
    assert (verification := banditfleet.verify(stored / name)), verification
    assert banditfleet.write_report(stored / name).is_file()


def test_its_events_are_all_there(stored):
    kinds = {event.kind for event in banditfleet.load(stored / "finished").events}
    assert kinds == {"excluded", "fault", "unreachable", "back", "resumed"}


def test_an_unfinished_run_resumes_to_the_same_end(stored):
    result = banditfleet.run(stored / "unfinished/scenario.toml", out=stored / "unfinished")
    expected = summary_in(stored / "finished") | {"resumed_at": [300, 350]}
    assert result.summary.model_dump() == expected


def test_a_sweep_opens(stored):
    sweep = banditfleet.read_sweep(stored / "sweep")
    assert [(row["h"], row["seed"]) for row in sweep.rows()] == [(2, 1), (2, 2), (3, 1), (3, 2)]
