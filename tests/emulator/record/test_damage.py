"""A record is true or says that it is damaged, whatever became of its file or its agent."""

import random
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import banditfleet
from banditfleet.record.connections import DamagedError
from banditfleet.record.database import Database
from banditfleet.record.export import export
from banditfleet.record.folder import claim, copy, read
from banditfleet.record.salvage import read_intact
from tests.support import commands
from tests.support.commands import small
from tests.support.records import contents, recorded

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
        if refused:
            assert {verified, resumed} <= dict(refused).keys(), seed
            refusals += 1
    assert refusals > 200


def test_any_damage_leaves_only_true_pulls_to_export_and_a_word_on_the_rest(stopped, tmp_path):
    folder = shutil.copytree(stopped, tmp_path / "run")
    whole, truth = (folder / "run.db").read_bytes(), exported(folder).splitlines()
    partial = 0
    for seed in range(200):
        (folder / "run.db").write_bytes(damage(whole, random.Random(seed)))
        with suppress(banditfleet.InputError), read_intact(folder) as (record, losses):
            export(record, folder / "pulls.csv")
            rows = (folder / "pulls.csv").read_text().splitlines()
            assert rows == [row for row in truth if row in rows], seed
            assert rows == truth or "Left out: round" in " ".join(losses), seed
            partial += rows != truth
    assert partial > 40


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


def test_a_commit_that_was_cut_short_leaves_no_trace(stopped, tmp_path):
    folder, truth = shutil.copytree(stopped, tmp_path / "run"), loaded(stopped)
    with claim(folder, banditfleet.load(folder).plan) as record:
        record.database.begin_recording()
        record.database.execute("PRAGMA cache_size = 1")  # so that pages spill into the log
        record.database.execute("UPDATE batches SET data = zeroblob(9000)")
        record.database.execute("UPDATE facts SET value = zeroblob(90000)")
        killed = shutil.copytree(folder, tmp_path / "killed")
    before = contents(killed)
    assert len(before[killed / "run.db-wal"]) > 90_000
    assert loaded(killed) == truth
    assert contents(killed) == before
    assert resumed(killed) == resumed(folder)


def test_a_resume_after_a_power_cut_gives_the_true_result(stopped, tmp_path):
    """The log may end anywhere, and any page of it may never have been written."""
    killed = killed_after(152, SCENARIO, tmp_path)
    truth = resumed(shutil.copytree(stopped, tmp_path / "whole"))
    log, found = (killed / "run.db-wal").read_bytes(), set()
    for seed in range(20):
        folder, luck = shutil.copytree(killed, tmp_path / str(seed)), random.Random(seed)
        torn, hole = bytearray(log), luck.randrange(PAGE, len(log), PAGE)
        torn[hole : hole + PAGE] = bytes(PAGE)
        (folder / "run.db-wal").write_bytes(torn[: luck.randrange(len(log))])
        found.add(banditfleet.load(folder).summary.rounds)
        assert resumed(folder) == truth, seed
        assert banditfleet.verify(folder), seed
    assert len(found) > 5
    assert banditfleet.load(killed).summary.rounds == 152  # as after `kill -9`


def killed_after(rounds, scenario, tmp_path):
    """A folder as `kill -9` leaves it, with all its rounds in run.db-wal."""

    def watch(id, round):
        if round == rounds and not (tmp_path / "killed").exists():
            shutil.copytree(tmp_path / "live", tmp_path / "killed")

    recorded(tmp_path / "live", scenario, until=rounds + 8, silent=watch)
    return tmp_path / "killed"


@pytest.mark.parametrize("flipped_at", [None, 17, 40_000])
def test_a_lost_or_damaged_log_is_never_passed_over_in_silence(tmp_path, flipped_at):
    killed = killed_after(800, small(rounds=1_000, batch=8), tmp_path)
    assert banditfleet.verify(killed).note is None
    wal = killed / "run.db-wal"
    if flipped_at:
        data = bytearray(wal.read_bytes())
        data[flipped_at] ^= 1
        wal.write_bytes(data)
    else:
        wal.unlink()
    assert banditfleet.load(killed).summary.rounds < 800
    warning = banditfleet.verify(killed).note
    assert "run.db-wal" in warning
    assert "the latest rounds" in warning
    assert copy(killed, tmp_path / "copy") == warning
    with read_intact(killed) as (_, losses):
        assert losses == [warning]
    done = commands.banditfleet("export", killed, "--out", "pulls.csv", cwd=tmp_path)
    assert (done.returncode, done.stderr.splitlines()[0]) == (0, warning)


def test_an_emptied_database_is_damaged_and_keeps_its_log(tmp_path):
    killed = killed_after(152, SCENARIO, tmp_path)
    (killed / "run.db").write_bytes(b"")
    before = contents(killed)
    for reader in loaded, resumed:
        with pytest.raises(DamagedError):
            reader(killed)
    assert contents(killed) == before


@pytest.mark.parametrize("lost", ["run.db-shm", "run.db-*"])
def test_a_killed_run_with_devices_is_whole_without_its_side_files(stopped, tmp_path, lost):
    folder = shutil.copytree(stopped, tmp_path / "run")
    with claim(folder, banditfleet.load(folder).plan) as record:
        record.database.begin_recording(durable=True)
        assert record.database.query("PRAGMA fullfsync") == [(1,)]
        record.database.set("latest", 1)
        record.database.commit()
        bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns(lost))
    before = contents(bare)
    with read(bare) as record:
        assert record.database.get("latest") == 1
    assert contents(bare) == before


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
