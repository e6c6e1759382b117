"""A run can be read and copied while it goes on, by us and by any SQLite program."""

import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

import banditfleet
from banditfleet.record.database import Database
from banditfleet.record.folder import claim, copy, read
from banditfleet.scenario.loading import load
from tests.support import commands
from tests.support.commands import recorded_round, room_for, small, started, wait_until, write
from tests.support.records import contents, recorded

WRITER = """
import itertools, pathlib, sys
from banditfleet.record.database import Database
database = Database(pathlib.Path(sys.argv[1]), writable=True)
database.create({"count": 0})
database.begin_recording()
for number in itertools.count(1):
    database.append("batches", number, number, bytes(300))
    database.set("count", number)
    database.commit()
    print(number, file=open(sys.argv[2], "a"))
"""


@contextmanager
def writer(path, told):
    with subprocess.Popen([sys.executable, "-c", WRITER, path, told]) as process:
        try:
            wait_until(told.exists)
            yield process
        finally:
            process.kill()


def count(path):
    with closing(Database(path, writable=False)) as database:
        assert len(list(database.log("batches"))) == database.get("count")
        return database.get("count")


def committed(told):
    return len(told.read_text().split())


def test_a_live_frozen_or_killed_agents_commits_are_all_read(tmp_path):
    path, told = tmp_path / "run.db", tmp_path / "told"
    with writer(path, told) as process, closing(Database(path, writable=False)) as idle:
        for _ in range(15):
            count(path)
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            assert count(path) >= committed(told)
            process.send_signal(signal.SIGCONT)
        assert process.poll() is None
        assert len(list(idle.log("batches"))) == idle.get("count")
    assert count(path) >= committed(told)


def test_another_program_reads_and_backs_up_a_live_run_and_never_holds_it_up(tmp_path):
    path, told = tmp_path / "run.db", tmp_path / "told"
    with writer(path, told), closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("VACUUM INTO ?", [str(tmp_path / "backup.db")])
        other.execute("BEGIN")
        [(seen,)] = other.execute("SELECT count(*) FROM batches")
        wait_until(lambda: committed(told) > seen + 2_000)
        assert other.execute("SELECT count(*) FROM batches").fetchall() == [(seen,)]
    assert 0 < count(tmp_path / "backup.db") <= seen


def test_a_reader_keeps_its_moment_and_a_run_can_end_while_it_is_open(tmp_path):
    with closing(Database(tmp_path / "run.db", writable=True)) as agent:
        agent.create({})
        agent.begin_recording()
        for number in range(1, 3_000):
            agent.append("batches", number, number, bytes(900))
            agent.set("count", number)
            agent.commit()
            if number == 2:
                reader = Database(agent.path, writable=False)
    with closing(reader):
        assert [row[0] for row in reader.log("batches")] == [1, 2]
    assert count(shutil.copy(agent.path, tmp_path / "alone.db")) == 2_999


def test_a_reader_makes_no_file_and_the_agent_leaves_only_the_database(tmp_path):
    """A reader's files would belong to its account, which in a container is not the agent's."""
    with claim(tmp_path, load(small())) as record:
        with read(tmp_path):
            assert not list(tmp_path.glob("run.db-*"))
        record.database.begin_recording()
        assert {path.name for path in tmp_path.glob("run.db-*")} == {"run.db-shm", "run.db-wal"}
        record.database.set("begun", 1)
        record.database.commit()
    assert not list(tmp_path.glob("run.db-*"))
    with closing(sqlite3.connect(tmp_path / "run.db")) as other:  # which a read-only folder needs
        assert other.execute("PRAGMA journal_mode").fetchall() == [("delete",)]


def test_copies_of_a_live_run_verify_and_resume(tmp_path):
    scenario, live = small(rounds=10**7), tmp_path / "live"
    copies = [tmp_path / "copies" / str(number) for number in range(5)]
    with started("run", write(tmp_path, scenario), "--out", live, "--processes", 1, cwd=tmp_path):
        wait_until(lambda: recorded_round(live))
        for folder in copies:
            copy(live, folder)
    assert sorted((tmp_path / "copies").iterdir()) == copies
    for folder in copies:
        assert {path.name for path in folder.iterdir()} == {"logs", "run.db", "scenario.toml"}
        assert (verification := banditfleet.verify(folder)), verification
    until = recorded_round(copies[0]) + 100
    unbroken = banditfleet.load(recorded(tmp_path / "unbroken", scenario, until))
    assert banditfleet.load(recorded(copies[0], scenario, until)).summary == unbroken.summary


def test_a_copy_has_every_file_and_is_its_owners_to_write(tmp_path):
    folder = recorded(tmp_path / "run", small(rounds=100))
    (folder / "logs/agent.log").write_text("private")
    (folder / "logs/agent.log").chmod(0o400)
    copy(folder, tmp_path / "copy")
    assert len(contents(tmp_path / "copy")) == len(contents(folder))
    assert (tmp_path / "copy/logs/agent.log").stat().st_mode & 0o777 == 0o600
    assert str(banditfleet.verify(tmp_path / "copy")).endswith("The record is sound.")


def test_a_copy_keeps_other_databases_and_links_and_the_records_permissions(tmp_path):
    folder = recorded(tmp_path / "run", small(rounds=100))
    (folder / "run.db").chmod(0o600)
    (folder / "earlier").mkdir()
    own = "earlier/run.db", "earlier/run.db-wal", "run.db-damaged", ".download.part"
    for name in own:
        (folder / name).write_text(name)
    (folder / "up").symlink_to("..")
    (folder / "broken").symlink_to("nowhere")
    copy(folder, target := tmp_path / "copy")
    assert tuple((target / name).read_text() for name in own) == own
    assert [str((target / name).readlink()) for name in ("up", "broken")] == ["..", "nowhere"]
    assert (target / "run.db").stat().st_mode & 0o777 == 0o600


def test_a_run_warns_of_a_reader_that_makes_its_log_grow_and_still_ends(tmp_path):
    live, scenario = tmp_path / "live", write(tmp_path, small(rounds=10**7, batch=1))
    with started("run", scenario, "--out", live, "--processes", 1, cwd=tmp_path) as run:
        wait_until(lambda: recorded_round(live))
        with closing(sqlite3.connect(f"file:{live}/run.db?mode=ro", uri=True)) as other:
            other.execute("BEGIN")
            [(seen,)] = other.execute("SELECT max(last) FROM batches")
            wait_until(lambda: "its log has grown" in (live / "logs/agent.log").read_text())
            run.send_signal(signal.SIGINT)
            assert run.wait() == 130
    assert banditfleet.load(live).summary.rounds > seen + 1_000
    assert (verification := banditfleet.verify(live)), verification
    assert verification.note is None


@pytest.mark.parametrize(
    ("target", "words"),
    [("empty", "already exists"), ("run", "already exists"), ("run/logs/copy", "is inside")],
)
def test_a_copy_overwrites_nothing(tmp_path, target, words):
    folder = recorded(tmp_path / "run", small(rounds=100))
    (tmp_path / "empty").mkdir()
    before = contents(tmp_path)
    with pytest.raises(banditfleet.InputError, match=words):
        copy(folder, tmp_path / target)
    assert contents(tmp_path) == before


def test_the_command_copies_all_or_on_a_full_disk_nothing(tmp_path):
    folder = recorded(tmp_path / "run", small(rounds=100))
    failed = commands.banditfleet("copy", "run", "copy", cwd=tmp_path, **room_for(5_000))
    assert (failed.returncode, len(failed.stderr.splitlines())) == (1, 1)
    assert list(tmp_path.iterdir()) == [folder]
    assert commands.banditfleet("copy", "run", "copy", cwd=tmp_path).returncode == 0
    assert banditfleet.load(tmp_path / "copy").summary == banditfleet.load(folder).summary


def test_a_damaged_run_is_not_copied(tmp_path):
    folder = recorded(tmp_path / "run", small(rounds=100))
    with closing(sqlite3.connect(folder / "run.db")) as database, database:
        database.execute("UPDATE batches SET data = x'00' WHERE first = 1")
    with pytest.raises(banditfleet.InputError, match=re.escape(f"{folder}/run.db is damaged")):
        copy(folder, tmp_path / "copy")
    assert list(tmp_path.iterdir()) == [folder]
