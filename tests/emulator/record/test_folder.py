import os
import sqlite3
from contextlib import closing

import pytest

import banditfleet
from banditfleet.record.folder import claim, new_folder, read
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet_core.errors import InputError, RunError
from tests.support.commands import small, write
from tests.support.records import contents

PLAN = load(small(rounds=64))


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
        record.write_summary(inprocess.play(PLAN), final=True)
    assert_refused(tmp_path, PLAN, "holds a finished run")


def test_a_different_scenario_is_refused_by_the_keys_that_differ(unfinished):
    assert_refused(unfinished, load(small(rounds=64, h=3, seed=8)), "differs in seed, h")


def test_a_newer_format_is_refused(unfinished):
    with closing(sqlite3.connect(unfinished / "run.db")) as database:
        database.execute("PRAGMA user_version = 4")
    assert_refused(unfinished, PLAN, "format 4.*Upgrade banditfleet")
    with pytest.raises(InputError, match="format 4"), read(unfinished):
        pass


def test_a_second_agent_is_refused(tmp_path):
    with claim(tmp_path, PLAN):
        assert_refused(tmp_path, PLAN, "Another agent")


def test_a_file_that_is_no_database_is_refused(tmp_path):
    (tmp_path / "run.db").write_text("my notes " * 100)
    assert_refused(tmp_path, PLAN, "cannot be used as a run's database")


def test_another_programs_database_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "run.db")) as database:
        database.execute("CREATE TABLE mine (note TEXT)")
    assert_refused(tmp_path, PLAN, "another program's database")


@pytest.mark.parametrize("name", [".", "run.db", "logs", "logs/agent.log"])
def test_a_run_with_a_read_only_part_is_refused(unfinished, name, monkeypatch):
    (unfinished / "logs/agent.log").touch()
    (unfinished / name).chmod(0o555)
    if os.geteuid() == 0:  # root may write anywhere
        monkeypatch.setattr(os, "access", lambda path, _: path.stat().st_mode & 0o200)
    assert_refused(unfinished, PLAN, f"{unfinished / name} is read-only")


def test_a_database_that_another_program_has_locked_is_named_as_such(unfinished):
    with (
        claim(unfinished, PLAN) as record,
        closing(sqlite3.connect(unfinished / "run.db")) as other,
    ):
        other.executescript("BEGIN; SELECT * FROM facts")
        record.database.execute("PRAGMA busy_timeout = 0")
        with pytest.raises(RunError, match="Another program has locked"):
            record.database.begin_recording()


def test_a_module_that_was_edited_is_refused_and_the_folders_copy_is_not(tmp_path):
    (tmp_path / "mine.py").write_text("class Mine: ...")
    path = write(tmp_path, small(policy={"name": "mine:Mine"}))
    with claim(tmp_path / "out", load(path)):
        (tmp_path / "mine.py").write_text("class Mine: greedy = True")
    assert_refused(tmp_path / "out", load(path), r"differs in mine\.py")
    with claim(tmp_path / "out", load(tmp_path / "out/scenario.toml")) as record:
        assert record.plan.folder == tmp_path / "out"


def test_the_folder_above_the_runs_is_answered_with_the_latest(tmp_path):
    for name in "1", "2":
        with claim(tmp_path / name, PLAN):
            pass
    with pytest.raises(InputError, match=f"such as {tmp_path / '2'}"), read(tmp_path):
        pass


def test_a_folder_that_cannot_even_be_looked_at_is_named(tmp_path):
    folder = tmp_path / ("x" * 300)
    with pytest.raises(RunError, match="name too long"), claim(folder, PLAN):
        pass
    for open_it in banditfleet.load, banditfleet.verify:
        with pytest.raises(InputError, match="name too long"):
            open_it(folder)


def test_a_tilde_is_the_home_folder(unfinished, monkeypatch):
    monkeypatch.setenv("HOME", str(unfinished))
    assert banditfleet.load("~").folder == unfinished
    with pytest.raises(InputError, match="not a run folder"):
        banditfleet.verify("~nobody-at-all")


@pytest.mark.parametrize("name", ["summary.json", "logs/agent.log"])
def test_a_run_whose_database_was_emptied_is_not_begun_again(unfinished, name):
    (unfinished / name).write_text("{}")
    (unfinished / "run.db").write_bytes(b"")
    assert_refused(unfinished, PLAN, "run.db is damaged: it holds no run")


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
