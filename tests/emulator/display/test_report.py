import html
import re
import shlex

import pytest

import banditfleet
from banditfleet.record.folder import claim
from banditfleet.scenario.loading import load
from banditfleet.simulation.folder import read_sweep
from tests.support import covert
from tests.support.commands import banditfleet as command
from tests.support.commands import small
from tests.support.records import recorded


def report(folder):
    return banditfleet.write_report(folder).read_text(encoding="utf-8")


def test_a_folder_that_is_no_run_is_bad_input(tmp_path):
    done = command("report", "nowhere", cwd=tmp_path)
    assert done.returncode == 2
    assert "nowhere is not the folder of a run or a sweep" in done.stderr


def test_a_report_that_cannot_be_written_says_so(tmp_path):
    (recorded(tmp_path, small(rounds=10)) / "report.html").mkdir()
    with pytest.raises(banditfleet.RunError, match=r"Cannot write .*report\.html: Is a directory"):
        report(tmp_path)
    assert not list(tmp_path.glob("*.part"))


def test_it_says_which_expectations_held_and_that_arms_tie(tmp_path):
    keys = small(rounds=64, arms=[0.5, 0.5], expect={"max_missed": 0})
    words = " ".join(re.sub("<[^>]*>", " ", report(recorded(tmp_path, keys))).split())
    assert "Met expectation, max_missed: 0, of at most 0." in words
    assert "It is a tie between arms 0 and 1." in words


def test_a_scenario_edited_after_its_run_is_bad_input(tmp_path):
    path = recorded(tmp_path, small(rounds=10)) / "scenario.toml"
    path.write_text(path.read_text().replace("count = 3", "count = 2"))
    with pytest.raises(banditfleet.InputError, match=r"scenario\.toml .* Undo the change"):
        report(tmp_path)


def test_a_report_depends_on_the_record_alone_and_holds_no_path(tmp_path):
    first = report(recorded(tmp_path / "run", small()))
    assert report(tmp_path / "run") == first
    assert str(tmp_path) not in first


@pytest.mark.parametrize("scenario", [small(), covert.scenario()], ids=["fleet", "covert"])
def test_a_run_that_is_waiting_for_its_first_pull_has_a_report(tmp_path, scenario):
    with claim(tmp_path, load(scenario)) as record:
        record.database.begin_recording()
        assert "<h1>The run is unfinished" in report(tmp_path)


def test_one_round_is_enough(tmp_path):
    assert "in 1 round," in report(recorded(tmp_path, small(rounds=1)))


def test_a_fleet_with_a_device_shows_reward_for_regret(tmp_path):
    machines = [{"id": "good", "count": 2}, {"id": "board", "device": True}]
    page = report(recorded(tmp_path, small(rounds=300, machines=machines)))
    assert "<h2>Reward over time</h2>" in page
    assert "Regret over time" not in page
    assert "banditfleet export" in page


def test_the_command_of_a_sweep_reproduces_it(tmp_path):
    noises = [{"kind": "corrupted", "attack": "shift"}, {"kind": "defective", "pmf": [0.5, 0.5, 0]}]
    vary = {"machines.evil.noise": noises, "exclusion.rules": ["none"], "h": [1, 2]}
    sweep = banditfleet.simulate(small(rounds=200), runs=2, vary=vary, out=tmp_path)
    shown = re.search(r'<pre id="command">(.*?)</pre>', report(tmp_path))[1]
    _, *arguments = shlex.split(html.unescape(re.sub("</?span>", "", shown)))
    assert command(*arguments, "--out", "again", cwd=tmp_path).returncode == 0
    assert read_sweep(tmp_path / "again").runs == sweep.runs


def test_an_unfinished_sweep_says_so(tmp_path):
    banditfleet.simulate(small(rounds=200), runs=2, vary={"h": [1, 2]}, out=tmp_path)
    record = tmp_path / "runs.jsonl"
    record.write_text(record.read_text().splitlines(keepends=True)[0])
    assert "unfinished, with 1 of its 4 runs" in report(tmp_path)
    record.write_text("")
    assert "<h1>No run of this sweep has finished yet.</h1>" in report(tmp_path)


def test_a_folder_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = recorded(tmp_path / "run", small(rounds=10))
    assert banditfleet.write_report("~/run") == folder / "report.html"
