import sqlite3
from contextlib import closing

import pytest

from banditfleet import lockstep
from banditfleet.record.folder import claim, new_folder, read
from banditfleet.scenario import load
from banditfleet_core.errors import InputError
from tests.support.commands import small

PLAN = load(small(rounds=64))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(folder, plan, cause):
    before = contents(folder)
    with pytest.raises(InputError, match=cause), claim(folder, plan):
        pass
    assert contents(folder) == before


@pytest.fixture
def unfinished(tmp_path):
    with claim(tmp_path, PLAN):
        return tmp_path


def test_a_finished_run_is_never_overwritten(tmp_path):
    with claim(tmp_path, PLAN) as record:
        record.write_summary(lockstep.play(PLAN), final=True)
    assert_refused(tmp_path, PLAN, "holds a finished run")


def test_a_different_scenario_is_refused_by_the_keys_that_differ(unfinished):
    assert_refused(unfinished, load(small(rounds=64, h=3, seed=8)), "differs in seed, h")


def test_a_newer_format_is_refused(unfinished):
    with closing(sqlite3.connect(unfinished / "run.db")) as database:
        database.execute("PRAGMA user_version = 2")
    assert_refused(unfinished, PLAN, "format 2.*Upgrade banditfleet")
    with pytest.raises(InputError, match="format 2"), read(unfinished):
        pass


def test_a_second_agent_is_refused(tmp_path):
    with claim(tmp_path, PLAN):
        assert_refused(tmp_path, PLAN, "Another agent")


def test_a_file_that_is_no_database_is_refused(tmp_path):
    (tmp_path / "run.db").write_text("my notes " * 100)
    assert_refused(tmp_path, PLAN, "cannot be used as a run's database")


def test_the_users_own_scenario_file_is_not_overwritten(tmp_path):
    (tmp_path / "scenario.toml").write_text("# mine")
    assert_refused(tmp_path, PLAN, "would overwrite its scenario.toml")


def test_a_folder_that_was_killed_half_made_is_made_again(tmp_path):
    (tmp_path / "run.db").touch()
    (tmp_path / "scenario.toml").write_text("rou")
    with claim(tmp_path, PLAN) as record:
        assert record.database.get("run")
    assert load(tmp_path / "scenario.toml") == PLAN


def test_runs_that_start_in_one_second_get_a_folder_each(tmp_path):
    assert len({new_folder(tmp_path) for _ in range(3)}) == 3


def test_a_scenario_that_was_edited_is_refused_and_one_with_a_new_comment_is_not(unfinished):
    scenario = unfinished / "scenario.toml"
    scenario.write_text("# my note\n" + scenario.read_text())
    with read(unfinished) as record:
        assert record.plan == PLAN
    scenario.write_text(scenario.read_text().replace("count = 3", "count = 2"))
    assert_refused(unfinished, load(scenario), "scenario.toml was edited")


def test_a_trace_that_was_edited_is_refused(tmp_path):
    (tmp_path / "links.csv").write_text("machine,arm,reward\na,0,0.5\na,1,0.7\n")
    plan = load({"trace": str(tmp_path / "links.csv"), "rounds": 9, "h": 1})
    with claim(tmp_path / "out", plan):
        (tmp_path / "out/trace.csv").write_text("machine,arm,reward\na,0,0.5\na,1,0.1\n")
    with pytest.raises(InputError, match=r"trace\.csv was edited"), read(tmp_path / "out"):
        pass
