"""Folders that a release wrote must open, whole, in every later one. Never regenerate them."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

import banditfleet


def copy_of(name, tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / name, tmp_path / "stored"))


@pytest.fixture
def stored(tmp_path):
    return copy_of("format_1", tmp_path)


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


@pytest.mark.parametrize(
    ("name", "excluded"), [("format_1", ["good-3", "evil"]), ("format_2", ["evil"])]
)
def test_a_drifting_run_keeps_the_rules_that_it_began_with(tmp_path, name, excluded):
    """The verdicts are those of an unbroken run under the release that wrote the folder."""
    folder = copy_of(f"{name}/drifting", tmp_path)
    assert (verification := banditfleet.verify(folder)), verification
    summary = banditfleet.run(folder / "scenario.toml", out=folder).summary
    assert (summary.resumed_at, summary.excluded) == ([700], excluded)
    assert (verification := banditfleet.verify(folder)), verification
    assert banditfleet.write_report(folder).is_file()


def test_a_format_1_run_resumes_under_the_defaults_that_it_had(stored):
    folder = stored / "drifting"
    scenario = tomllib.loads((folder / "scenario.toml").read_text())
    del scenario["exclusion"]
    with pytest.raises(banditfleet.InputError, match=r"differs in exclusion\.allow_drift\."):
        banditfleet.run(scenario | {"exclusion": {"allow_drift": True}}, out=folder)
    assert banditfleet.run(scenario, out=folder).summary.excluded == ["good-3", "evil"]


def test_a_sweep_opens(stored):
    sweep = banditfleet.read_sweep(stored / "sweep")
    assert [(row["h"], row["seed"]) for row in sweep.rows()] == [(2, 1), (2, 2), (3, 1), (3, 2)]
