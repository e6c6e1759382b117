"""A record is true or says that it is damaged, whatever became of its file or its agent."""

import math
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import banditfleet
from banditfleet.record import connections
from banditfleet.record.connections import DamagedError
from banditfleet.record.database import Database
from banditfleet.record.export import export
from banditfleet.record.folder import claim, read
from tests.support.commands import small, wait_until
from tests.support.records import recorded

HERE = Path(__file__).parent
SCENARIO = small(rounds=192, batch=8)
PAGE = 4096


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("stopped"), SCENARIO, until=160)


def loaded(folder):
    result = banditfleet.load(folder)
    return result.summary, result.events, [column.tobytes() for column in result.columns.values()]


def reported(folder):
    return banditfleet.write_report(folder).read_text()


def exported(folder):
    with read(folder) as record:
        export(record, folder / "pulls.csv")
    return (folder / "pulls.csv").read_text()


def verified(folder):
    if not (verification := banditfleet.verify(folder)):
        raise banditfleet.InputError(str(verification))
    return str(verification)


def resumed(folder):
    return banditfleet.load(recorded(folder, SCENARIO)).summary


def damage(data, luck):
    """Bits are flipped where the file holds something, since most of a page is free space."""
    data, page = bytearray(data), luck.randrange(0, len(data), PAGE)
    match luck.choice(["bit"] * 6 + ["header", "zero", "cut", "swap"]):
        case "bit":
            data[luck.choice([at for at, byte in enumerate(data) if byte])] ^= 1 << luck.randrange(
                8
            )
        case "header":
            data[luck.choice([0, page]) + luck.randrange(108)] ^= 1 << luck.randrange(8)
        case "zero":
            data[page : page + PAGE] = bytes(PAGE)
        case "cut":
            del data[luck.choice([page, luck.randrange(len(data))]) :]
        case "swap":
            other = luck.randrange(0, len(data), PAGE)
            data[page : page + PAGE] = data[other : other + PAGE]
    return bytes(data)


def test_every_reader_gives_the_true_result_or_refuses(stopped, tmp_path):
    folder = shutil.copytree(stopped, tmp_path / "run")
    path, summary = folder / "run.db", (folder / "summary.json").read_bytes()
    whole, readers = path.read_bytes(), (loaded, reported, exported, verified, resumed)
    truth = [reader(folder) for reader in readers]
    refusals = 0
    for seed in range(300):
        path.write_bytes(damaged := damage(whole, random.Random(seed)))
        (folder / "summary.json").write_bytes(summary)
        refused = []
        for reader, true in zip(readers, truth, strict=True):
            try:
                result = reader(folder)
            except banditfleet.InputError as error:
                refused.append((reader, str(error)))
            else:
                assert result == true, (seed, reader)
        assert all("run.db" in message for _, message in refused), seed
        if resumed in dict(refused):
            assert path.read_bytes() == damaged, seed
        if dict(refused).keys() - {resumed}:
            assert {verified, resumed} <= dict(refused).keys(), seed
            refusals += 1
    assert refusals > 200


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM batches WHERE first IN (9, 17)",
        "DELETE FROM batches WHERE first > 100",
        "DELETE FROM batches WHERE first = 1",
        "UPDATE batches SET data = (SELECT data FROM batches WHERE first = 1) WHERE first = 9",
        "DELETE FROM facts WHERE name = 'opening'",
        "REPLACE INTO memos VALUES (0, 'x', 0)",
        "DELETE FROM seal",
        "PRAGMA user_version = 2",
    ],
)
def test_a_row_that_is_missing_or_out_of_place_stops_a_resume(stopped, tmp_path, statement):
    folder = shutil.copytree(stopped, tmp_path / "run")
    with closing(sqlite3.connect(folder / "run.db")) as database, database:
        database.execute(statement)
    before = (folder / "run.db").read_bytes()
    for reader in loaded, resumed:
        with pytest.raises(DamagedError):
            reader(folder)
    assert not banditfleet.verify(folder)
    assert (folder / "run.db").read_bytes() == before


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.floats(allow_nan=False), min_size=2, max_size=150), st.data())
def test_a_log_is_checked_from_any_row_on(tmp_path_factory, rewards, data):
    path = tmp_path_factory.mktemp("log") / "run.db"
    start = data.draw(st.integers(0, len(rewards) - 2))
    with closing(Database(path, writable=True)) as database:
        database.create({})
        ends = []
        for number, reward in enumerate(rewards):
            database.append("pulls", number, 1, 0, reward, 0, -0.0, 1)
            ends.append(database.end("pulls"))
        database.execute("UPDATE pulls SET arm = 1 WHERE number = ?", start)
        assert [row[3] for row in database.log("pulls", ends[start])] == rewards[start + 1 :]
        with pytest.raises(DamagedError, match=f"row {start} was changed"):
            list(database.log("pulls"))


WRITER = """
import pathlib, sys
from banditfleet.record.database import Database
database = Database(pathlib.Path(sys.argv[1]), writable=True)
database.create({"count": 0})
database.begin_recording()
for number in range(1, 20_000):
    database.append("batches", number, number, bytes(300))
    database.set("count", number)
    database.commit()
    print(number, file=open(sys.argv[2], "a"))
"""


def count(path):
    with closing(Database(path, writable=False)) as database:
        assert len(list(database.log("batches"))) == database.get("count")
        return database.get("count")


@contextmanager
def writer(path, told):
    with subprocess.Popen([sys.executable, "-c", WRITER, path, told]) as process:
        try:
            wait_until(told.exists)
            yield process
        finally:
            process.kill()


def test_a_live_frozen_or_killed_agents_commits_are_all_read(tmp_path):
    path, told, copy = tmp_path / "run.db", tmp_path / "told", tmp_path / "copy.db"
    with writer(path, told) as process, closing(Database(path, writable=False)) as idle:
        for _ in range(25):
            count(path)
            process.send_signal(signal.SIGSTOP)
            if process.returncode is None:
                os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            committed = len(told.read_text().split())
            assert count(path) >= committed
            try:
                assert count(shutil.copy(path, copy)) >= committed
            except DamagedError:  # only in the middle of a commit
                assert any(Path(f"{path}-journal").read_bytes()[:8])
            process.send_signal(signal.SIGCONT)
        assert process.poll() in (None, 0)
        assert len(list(idle.log("batches"))) == idle.get("count")
    assert count(path) >= len(told.read_text().split())


def test_a_reader_keeps_its_moment_while_the_run_goes_on_and_ends(tmp_path):
    with closing(Database(tmp_path / "run.db", writable=True)) as agent:
        agent.create({})
        agent.begin_recording()
        for number in range(1, 3_000):
            agent.append("batches", number, number, bytes(900))
            agent.commit()
            if number == 2:
                reader = Database(agent.path, writable=False)
    with closing(reader):
        assert [row[0] for row in reader.log("batches")] == [1, 2]


def test_a_commit_that_was_cut_short_is_undone_and_a_copy_without_its_journal_is_refused(
    stopped, tmp_path
):
    folder, truth = shutil.copytree(stopped, tmp_path / "run"), loaded(stopped)
    with claim(folder, banditfleet.load(folder).plan) as record:
        record.database.begin_recording()
        record.database.execute("PRAGMA cache_size = 1")  # so that pages spill into the file
        record.database.execute("UPDATE batches SET data = zeroblob(9000)")
        record.database.execute("UPDATE facts SET value = zeroblob(90000)")
        killed = shutil.copytree(folder, tmp_path / "killed")
    bare = shutil.copytree(killed, tmp_path / "bare", ignore=shutil.ignore_patterns("*-journal"))
    torn = (killed / "run.db").read_bytes()
    assert loaded(killed) == truth
    assert (killed / "run.db").read_bytes() == torn
    assert resumed(killed) == resumed(folder)
    with pytest.raises(DamagedError):
        loaded(bare)


def test_a_commit_cut_short_with_any_of_its_pages_written_is_undone(tmp_path):
    path, killed = tmp_path / "run.db", tmp_path / "killed.db"
    with closing(Database(path, writable=True)) as agent:
        agent.create({"count": 0})
        agent.begin_recording()
        before = path.read_bytes()
        agent.append("batches", 1, 1, b"")
        agent.set("count", 1)
        agent.execute("UPDATE seal SET checksum = checksum + 1")
        journal = Path(f"{path}-journal").read_bytes()
        agent.commit()
        after = path.read_bytes()
    pages = [
        {before[at : at + PAGE], after[at : at + PAGE]} for at in range(PAGE, len(after), PAGE)
    ]
    for written in product(*pages):
        killed.write_bytes(before[:PAGE] + b"".join(written))
        Path(f"{killed}-journal").write_bytes(journal)
        assert count(killed) == 0


def test_a_resume_after_a_power_cut_gives_the_true_result(stopped, tmp_path, monkeypatch):
    """Each page is as it was at some commit since the backup, or was never written."""
    folder, live = tmp_path / "run", tmp_path / "live"
    truth = resumed(shutil.copytree(stopped, tmp_path / "whole"))
    monkeypatch.setattr(connections, "_BACKUP_SHARE", math.inf)
    monkeypatch.setattr(connections, "_BACKUP_EVERY_S", 0)
    files, journals = [], []

    def watch(id, round):
        if round >= 32:
            monkeypatch.setattr(connections, "_BACKUP_EVERY_S", math.inf)
        if round >= 40:
            files.append((live / "run.db").read_bytes())
            journals.append((live / "run.db-journal").read_bytes())
            shutil.copytree(live, tmp_path / "cut", dirs_exist_ok=True)

    recorded(live, SCENARIO, until=160, silent=watch)
    assert not list(live.glob("run.db-*"))
    with closing(Database(tmp_path / "cut/run.db-backup", writable=False)) as backup:
        assert backup.last_round() == 40
    restored = 0
    for seed in range(30):
        luck = random.Random(seed)
        shutil.copytree(tmp_path / "cut", folder)
        pages = range(0, luck.choice([0, *map(len, files)]), PAGE)
        torn = b"".join(luck.choice(files)[at : at + PAGE].ljust(PAGE, b"\0") for at in pages)
        (folder / "run.db").write_bytes(torn)
        (folder / "run.db-journal").write_bytes(luck.choice(journals))
        assert resumed(folder) == truth, seed
        assert banditfleet.verify(folder), seed
        restored += (folder / "run.db-damaged").exists()
        shutil.rmtree(folder)
    assert restored > 20
    with claim(tmp_path / "cut", banditfleet.load(live).plan) as record:  # as after `kill -9`
        assert record.database.last_round() == 152


def test_a_released_run_with_its_pulls_in_the_log_opens_and_is_refused_without_it(tmp_path):
    source = shutil.copytree(HERE / "format_2/killed", tmp_path / "source")
    truth = loaded(source)
    with closing(sqlite3.connect(source / "run.db", isolation_level=None)) as database:
        database.executescript(f"""
            ATTACH '{shutil.copy(source / "run.db", tmp_path / "whole.db")}' AS whole;
            PRAGMA main.journal_mode = DELETE;
            DELETE FROM batches; DELETE FROM facts WHERE name IN ('begun', 'opening');
            PRAGMA main.journal_mode = WAL;
            INSERT INTO batches SELECT * FROM whole.batches;
            REPLACE INTO facts SELECT * FROM whole.facts;
        """)
        killed = shutil.copytree(source, tmp_path / "killed")
    bare = shutil.copytree(killed, tmp_path / "bare", ignore=shutil.ignore_patterns("run.db-*"))
    assert loaded(killed) == truth
    assert banditfleet.verify(recorded(killed, killed / "scenario.toml", until=700))
    assert banditfleet.load(killed).summary.rounds == 700
    assert not list(killed.glob("run.db-*"))
    with pytest.raises(DamagedError, match=r"its pulls are in run\.db-wal"):
        loaded(bare)


@pytest.mark.parametrize("where", ["first = 1", "first > 1"])
def test_a_released_run_with_batches_missing_is_refused(tmp_path, where):
    folder = shutil.copytree(HERE / "format_2/killed", tmp_path / "run")
    with closing(sqlite3.connect(folder / "run.db")) as database, database:
        database.execute(f"DELETE FROM batches WHERE {where}")
    with pytest.raises(DamagedError, match=r"rounds \d+ to \d+ are missing"):
        recorded(folder, folder / "scenario.toml")
