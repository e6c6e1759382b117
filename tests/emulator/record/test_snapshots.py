"""A resume from a snapshot is the same as one that goes through the whole record."""

import sqlite3
from collections import deque
from contextlib import closing

import numpy as np
import pytest

import banditfleet
from banditfleet.record import snapshots
from banditfleet.record.connections import DamagedError
from banditfleet.record.database import Database
from banditfleet.record.folder import claim, read
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet import resuming
from banditfleet.tasks.fleet.hosting import FleetRun
from banditfleet_agent.events import RunResumed
from tests.support.commands import eventful, small
from tests.support.records import forge, recorded

CROWD = [
    {"id": "good", "count": 68},
    {"id": "bad", "count": 2, "noise": {"kind": "stuck-reward", "value": 0.0}},
]
SCENARIOS = {
    "eventful": eventful(batch=5),
    "drift": eventful(exclusion={"check_every": 4, "allow_drift": True, "readmit_after": 60}),
    "paper": small(rounds=900, exclusion={"rules": "paper", "lines": [18]}),
    "none": small(rounds=900, exclusion={"rules": "none"}),
    "panel": small(rounds=200, h=20, machines=CROWD, batch=20),
}
# Each check fills these before it reads them, or they follow from the settings.
NOT_STATE = {"pairing", "bets", "followers", "judged", "quorum", "pooled", "log", "terms"}
NOT_STATE |= {"queues", "next_in_queue"}


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(resuming, "WORK_BETWEEN_SNAPSHOTS", 300)
    monkeypatch.setattr(resuming, "_BYTES_FOR_A_PULL", 10**9)


def contents(thing):
    """All that can be reached from an object, so that no new attribute is left out unnoticed."""
    if isinstance(thing, np.ndarray):
        return thing.shape, thing.tobytes()
    if hasattr(thing, "_asdict"):
        return contents(thing._asdict())
    if isinstance(thing, dict):
        return {key: contents(each) for key, each in thing.items() if key not in NOT_STATE}
    if isinstance(thing, list | tuple | deque):
        return list(map(contents, thing))
    if type(thing).__module__.startswith("banditfleet_agent") and not hasattr(thing, "seed"):
        return contents(vars(thing))
    return None if callable(thing) else thing


def opened(folder):
    with read(folder) as record:
        return FleetRun(record.plan, record.database)


@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
def test_a_run_with_many_stops_is_the_unbroken_one(scenario, tmp_path, monkeypatch):
    calm = banditfleet.load(recorded(tmp_path / "calm", scenario))
    last = calm.summary.rounds
    for stop in last // 3, last - 7:
        folder = recorded(tmp_path / "stopped", scenario, until=stop)
        with read(folder) as record:
            assert snapshots.covered(record.database)
        quick = opened(folder).coordinator.agent
        with monkeypatch.context() as patch:
            patch.setattr(snapshots, "LAYOUT", 0)
            slow = opened(folder).coordinator.agent
        quick.save(), slow.save()  # which settles who has a seat
        assert contents(quick) == contents(slow)
    stopped = banditfleet.load(recorded(folder, scenario))
    assert stopped.summary == calm.summary
    assert stopped.events == calm.events
    assert (verification := banditfleet.verify(folder)), verification


def test_only_a_large_runs_resume_reads_no_old_row_and_it_knows_its_events(tmp_path, monkeypatch):
    scenario = small(rounds=2_000)
    folder = recorded(tmp_path / "run", scenario, until=64)
    with claim(folder, load(scenario)) as record:
        record.database.write_events([RunResumed(64, None, "")])
        record.database.commit()
    recorded(folder, scenario, until=1_900)
    with closing(sqlite3.connect(folder / "run.db")) as database, database:
        database.execute("UPDATE batches SET data = x'00' WHERE first < 1500")
        database.execute("UPDATE events SET text = '?' WHERE round < 1500")
    with pytest.raises(DamagedError):
        recorded(folder, scenario)
    monkeypatch.setattr("banditfleet.record.folder._CHECKED_WHOLE_BYTES", 0)
    summary = banditfleet.load(recorded(folder, scenario)).summary
    assert (summary.outcome, summary.resumed_at, summary.excluded) == ("completed", [64], ["evil"])
    assert "is damaged" in str(banditfleet.verify(folder))


def test_a_damaged_snapshot_is_refused(tmp_path):
    folder = recorded(tmp_path / "run", small(), until=500)
    with closing(sqlite3.connect(folder / "run.db")) as database, database:
        database.execute("UPDATE snapshot SET data = substr(data, 2)")
    assert "in snapshot, row 0 was changed" in str(banditfleet.verify(folder))
    for use in banditfleet.load, lambda folder: recorded(folder, small()):
        with pytest.raises(DamagedError, match="snapshot"):
            use(folder)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("agent.rules.state.scores", lambda s: s["agent"]["rules"]["state"]["scores"]["w"].fill(9)),
        ("agent.evidence.sums", lambda s: s["agent"]["evidence"]["sums"].fill(1)),
        ("agent.verdicts", lambda s: s["agent"]["verdicts"].append([0, 64, "trailing"])),
        ("pulled.rows", lambda s: s["pulled"]["rows"].fill(1)),
    ],
)
def test_verify_holds_the_snapshot_against_the_replay(part, change, tmp_path):
    folder = recorded(tmp_path / "run", small(), until=500)
    with closing(Database(folder / "run.db", writable=True)) as database:
        saved = snapshots.read_snapshot(database).saved
        change(saved)
        snapshots.write_snapshot(database, saved)
        database.commit()
    [[violation]] = banditfleet.verify(folder).violations.values()
    assert violation.endswith(f"is wrong in {part}.")


def test_verify_holds_the_snapshots_events_against_the_log(tmp_path):
    folder = recorded(tmp_path / "run", small(), until=500)
    emptied = "json_set(value, '$.events', json('[]'))"
    forge(folder, f"UPDATE facts SET value = {emptied} WHERE name = 'snapshot'")
    assert "The snapshot has wrong events." in str(banditfleet.verify(folder))


def test_a_reader_does_without_a_snapshot_that_the_agent_has_replaced(tmp_path):
    scenario = small(rounds=2_000)
    folder = recorded(tmp_path / "run", scenario, until=500)
    due = banditfleet.load(folder).summary
    with read(folder) as record:
        recorded(folder, scenario, until=1_500)
        assert FleetRun(record.plan, record.database).summary("interrupted") == due
