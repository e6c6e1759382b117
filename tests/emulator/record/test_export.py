import random
import tracemalloc

import pandas as pd
import pytest

import banditfleet
from banditfleet.record.export import export
from banditfleet.record.folder import claim, read
from banditfleet.scenario.loading import load
from banditfleet.tasks.covert.hosting import SqliteCovertJournal
from banditfleet.tasks.fleet.hosting import SqliteJournal
from banditfleet_agent.covert.strategy import PullRecord
from banditfleet_agent.journal import Batch, BatchHeader, MachineBatch
from banditfleet_core.errors import InputError
from banditfleet_core.names import from_cell
from tests.support import commands
from tests.support.brokers import Broker
from tests.support.devices import EXAMPLES, on_a_thread, paho, scenario


def recorded(folder, plan, *batches):
    """A run folder whose batches hold these lists of entries."""
    with claim(folder, load(plan)) as record:
        journal = SqliteJournal(record.database, record.plan.machine_ids)
        for entries in batches:
            rounds = [round for entry in entries for round in entry.rounds]
            journal.write_batch(Batch(BatchHeader(min(rounds), max(rounds)), entries), {})
        journal.commit()
    return folder


def exported(folder, out):
    with read(folder) as record:
        export(record, out)
    return out


def test_a_run_with_devices_comes_back_as_a_trace(tmp_path):
    ids, arms = ["=1+1", 'café, "north"', "half-dead"], ["@low", "-3 dBm", "+3; high"]
    chance = random.Random(1)
    reads = [
        lambda arm: chance.uniform(0.6, 1) if arm == 2 else 0.2,
        lambda arm: [0.2, 0.2, 0.8][arm],
        lambda arm: None if arm else 0.2,
    ]
    devices = [paho["Machine"](read, 0) for read in reads]
    with (
        Broker() as broker,
        on_a_thread(devices[0], broker, ids[0]),
        on_a_thread(devices[1], broker, ids[1]),
        on_a_thread(devices[2], broker, ids[2]),
    ):
        plan = scenario(ids, arms=arms, h=2)
        summary = banditfleet.run(plan, broker=broker.url, out=tmp_path / "run").summary
    done = commands.banditfleet("export", "run", "--out", "field.csv", cwd=tmp_path)
    assert f"{summary.pulls:,} pulls" in done.stderr

    table = pd.read_csv(tmp_path / "field.csv")
    assert list(table) == ["round", "machine", "arm", "reward", "pulled"]
    assert table["round"].is_monotonic_increasing
    assert table.pulled.isna().all()
    assert set(table.arm) == {"'@low", "'-3 dBm", "'+3; high"}
    assert "'=1+1" in set(table.machine)
    for cell, rewards in table.groupby("machine").reward:
        machine = summary.machines[from_cell(cell)]
        assert (len(rewards), rewards.sum()) == (machine.pulls, pytest.approx(machine.reward))

    replay = {"trace": str(tmp_path / "field.csv"), "rounds": 500, "h": 2, "seed": 1}
    with pytest.raises(InputError, match=r'omit = \["half-dead"\]'):
        load(replay)
    (replayed,) = banditfleet.simulate(replay | {"omit": ["half-dead"]}, runs=1).runs
    assert (set(replayed.machines), replayed.best_arm) == (set(ids[:2]), summary.best_arm)


def test_a_row_is_a_pull_with_the_arm_really_pulled_where_known(tmp_path):
    entries = [
        MachineBatch(0, [1, 2], [0, 1], [None, 1 / 3]),
        MachineBatch(1, [1, 3], [2, 2], [1.0, 0.0], [0, -1]),
        MachineBatch(2, [2, 3]),
    ]
    folder = recorded(tmp_path / "run", scenario(["porch"], emulated=2, h=2), entries)
    assert exported(folder, tmp_path / "pulls.csv").read_bytes() == (
        b"round,machine,arm,reward,pulled\n"
        b"1,good-1,2,1.0,0\n"
        b"2,porch,1,0.3333333333333333,\n"
        b"3,good-1,2,0.0,\n"
    )


def test_memory_does_not_grow_with_the_run(tmp_path, monkeypatch):
    def peak(batches):
        starts = range(1, 1_000 * batches, 1_000)
        entries = (
            [MachineBatch(0, [*range(s, s + 1_000)], [0] * 1_000, [0.5] * 1_000)] for s in starts
        )
        folder = recorded(tmp_path / str(batches), scenario(["porch"]), *entries)
        with read(folder) as record:
            tracemalloc.start()
            try:
                assert export(record, tmp_path / "pulls.csv") == 1_000 * batches
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    monkeypatch.setattr("banditfleet.tasks.fleet.hosting._ROWS_IN_A_PIECE", 1_000)
    assert peak(30) < 1.5 * peak(3)


@pytest.mark.parametrize(
    ("out", "words"),
    [
        ("run/run.db", "not an export"),
        ("run/scenario.toml", "not an export"),
        ("run/trace.csv", "own copy"),
        ("run", "is a folder"),
        ("absent/pulls.csv", "No such file"),
    ],
)
def test_it_destroys_nothing(tmp_path, out, words):
    folder = recorded(tmp_path / "run", scenario(["porch"]))
    with pytest.raises(InputError, match=words):
        exported(folder, tmp_path / out)


def test_a_full_disk_gives_one_line(tmp_path):
    starts = range(1, 70_000, 7_000)
    entries = (
        [MachineBatch(0, [*range(s, s + 7_000)], [0] * 7_000, [0.5] * 7_000)] for s in starts
    )
    recorded(tmp_path / "run", scenario(["porch"]), *entries)
    done = commands.banditfleet(
        *("export", "run", "--out", "pulls.csv"),
        cwd=tmp_path,
        **commands.room_for(100_000),
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "Cannot write to pulls.csv" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_damaged_run_leaves_an_earlier_export_as_it_was(tmp_path):
    plan = scenario(["porch"])
    folder = recorded(tmp_path / "run", plan, [MachineBatch(0, [1], [0], [0.5])])
    before = exported(folder, tmp_path / "pulls.csv").read_bytes()
    with claim(folder, load(plan)) as record:
        record.database.execute("UPDATE batches SET data = x'00'")
        record.database.commit()
    with pytest.raises(InputError, match="damaged"):
        exported(folder, tmp_path / "pulls.csv")
    assert (tmp_path / "pulls.csv").read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pulls.csv", "run"]


def test_a_covert_run_gives_each_pull_at_its_step(tmp_path):
    plan = load(EXAMPLES / "covert.toml")
    with claim(tmp_path / "run", plan) as record:
        SqliteCovertJournal(record.database).write_pull(PullRecord(1, 4_000, 1, -0.25, 0, 0, 0))
        record.database.commit()
    lines = exported(tmp_path / "run", tmp_path / "pulls.csv").read_text().splitlines()
    assert lines[1:] == ["4000,sensor,1,-0.25,1"]
