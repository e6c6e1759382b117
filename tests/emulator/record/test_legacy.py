"""Folders that a release wrote must open, whole, in every later one. Never regenerate them.

`format_2/killed` was begun from `killed.toml`, and died between two checks with a batch in flight.
In `format_2/device`, porch's reads failed now and then, and three times made it unreachable.
In `format_2/harmless`, the regret leaves out the best machine, which is defective at rate 0.
In `format_3`, `finished` was resumed with more rounds. The agents of the other fleets got
`kill -9`, and left a journal and a backup. In `killed-in-a-commit` that journal is hot.
`drifting` never left its old arm, and in `frozen` three stuck machines outvoted the two sound ones.
"""

import csv
import json
import random
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

import banditfleet
from banditfleet.record.export import export
from banditfleet.record.folder import read
from banditfleet.tasks.fleet.hosting import FleetRun
from banditfleet_agent.events import Convicted
from tests.support.records import contents, forge, recorded

VERDICTS = "verdicts follow from the evidence"
RUNS = sorted(
    str(path.parent.relative_to(Path(__file__).parent))
    for path in Path(__file__).parent.glob("format_[12]/*/run.db")
)
FLEETS = [name for name in RUNS if "covert" not in name]


@pytest.fixture
def stored(tmp_path):
    return lambda name: Path(shutil.copytree(Path(__file__).parent / name, tmp_path / name))


def verdicts(result):
    return [(event.round, event.machine) for event in result.events if isinstance(event, Convicted)]


def keys_of(value):
    """What `model_dump` must include to give the same fields, and none that were added since."""
    return {key: keys_of(each) for key, each in value.items()} if isinstance(value, dict) else True


def assert_sound(folder, earlier_rounds):
    """The verdicts are checked, but for those that an earlier release gave."""
    verification = banditfleet.verify(folder)
    assert verification, str(verification)
    assert verification.findings[VERDICTS] == []
    assert f"up to round {earlier_rounds} are taken as recorded" in str(verification)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_whole_and_is_left_as_it_was(stored, name):
    folder = stored(name)
    before = contents(folder)
    result = banditfleet.load(folder)
    assert contents(folder) == before
    if name != "format_2/killed":
        written = json.loads((folder / "summary.json").read_text())
        assert result.summary.model_dump(include=keys_of(written)) == written
    rows = forge(folder, "SELECT round, kind, machine, text, detail FROM events ORDER BY 1, number")
    assert [[e.round, e.kind, e.machine, e.text, e.detail] for e in result.events] == [
        [*row[:4], json.loads(row[4])] for row in rows
    ]
    with read(folder) as record:
        exported = export(record, folder / "pulls.csv")
    assert exported == np.isfinite(result.columns["reward"]).sum() == result.summary.pulls > 0
    assert banditfleet.write_report(folder).is_file()
    assert (folder / "run.db").read_bytes() == before[folder / "run.db"]


@pytest.mark.parametrize("name", RUNS)
def test_verify_checks_all_but_a_fleets_verdicts_and_says_so(stored, name):
    verification = banditfleet.verify(stored(name))
    assert verification, str(verification)
    skipped = [invariant for invariant, found in verification.findings.items() if found is None]
    assert skipped == [VERDICTS] * (name in FLEETS)
    assert ("an earlier release gave them" in str(verification)) == (name in FLEETS)


@pytest.mark.parametrize(
    ("statement", "account"),
    [
        ("DELETE FROM events WHERE kind = 'excluded'", "machines.evil.status is 'excluded'"),
        ("DELETE FROM events WHERE round = 123", "porch should be recorded as unreachable"),
        ("UPDATE events SET machine = 'good-1' WHERE round = 123", "good-1 is recorded as unreach"),
        (
            "UPDATE events SET kind = 'second-chance', detail = json_object('command', 0) "
            "WHERE round = 128",
            "given a second chance",
        ),
    ],
)
def test_a_doctored_earlier_run_is_still_caught(stored, statement, account):
    folder = stored("format_2/device-finished")
    forge(folder, statement)
    assert account in str(banditfleet.verify(folder))


@pytest.mark.parametrize("name", ["format_2/device", "format_2/device-finished"])
def test_the_failed_reads_of_an_earlier_run_are_counted(stored, name):
    result = banditfleet.load(stored(name))
    failed = {id: machine.failed for id, machine in result.summary.machines.items()}
    columns = result.columns
    nulls = (np.isnan(columns["reward"]) & (columns["arm"] >= 0)).sum()
    assert failed == {"good-1": 0, "good-2": 0, "evil": 0, "porch": nulls}
    assert 30 <= nulls < result.summary.missed


def test_an_earlier_runs_failed_reads_stay_out_of_the_record_that_its_device_is_handed(stored):
    folder = stored("format_2/device")
    recorded(folder, folder / "scenario.toml", until=320)
    with read(folder) as record:
        evidence = FleetRun(record.plan, record.database).coordinator.agent.evidence
    assert evidence.failures[3] >= 30
    assert evidence.record_counts.tolist() == evidence.counts.tolist()


def test_a_device_that_its_failed_reads_made_unreachable_is_back_once_the_run_resumes(stored):
    folder = stored("format_2/device")
    result = banditfleet.load(recorded(folder, folder / "scenario.toml"))
    assert [(e.round, e.kind) for e in result.events if e.round >= 300] == [(300, "back")]
    assert result.summary.excluded == ["evil"]
    assert_sound(folder, 300)


@pytest.mark.parametrize(
    ("name", "stop", "caught"),
    [
        ("format_1/unfinished", 350, "garage"),
        ("format_1/drifting", 700, "evil"),
        ("format_2/drifting", 700, "evil"),
    ],
)
def test_an_unfinished_run_resumes_and_keeps_its_verdicts(stored, name, stop, caught):
    folder = stored(name)
    before = banditfleet.load(folder)
    given = [event for event in before.events if isinstance(event, Convicted)]
    result = banditfleet.run(folder / "scenario.toml", out=folder, processes=1)
    assert (result.summary.outcome, result.summary.resumed_at[-1]) == ("completed", stop)
    assert [e for e in result.events if isinstance(e, Convicted) and e.round <= stop] == given
    faulty = {id for id, machine in result.plan.machines.items() if machine.faulty}
    assert caught in result.summary.excluded
    assert set(result.summary.excluded) - set(before.summary.excluded) <= faulty
    assert forge(folder, "PRAGMA user_version") == [(3,)]
    assert_sound(folder, stop)
    assert banditfleet.write_report(folder).is_file()


def test_a_killed_run_resumes_from_its_users_file_to_one_end_however_often_it_stops(stored):
    scenario = Path(__file__).parent / "format_2/killed.toml"
    folder = stored("format_2/killed")
    halting = shutil.copytree(folder, folder.with_name("halting"))
    result = banditfleet.run(scenario, out=folder, processes=1)
    early, late = verdicts(result)
    assert (early, late[1]) == ((64, "early"), "late")
    assert result.plan.agent.exclusion.tolerance == 0.05  # the default when it began
    assert_sound(folder, 600)

    for until in 600, 624, 630, 1_000, 3_000:
        assert (verification := banditfleet.verify(recorded(halting, scenario, until))), (
            verification
        )
    halted = banditfleet.load(halting)
    assert halted.summary == result.summary.model_copy(update={"resumed_at": []})
    assert halted.events == [event for event in result.events if event.kind != "resumed"]

    forge(halting, "UPDATE events SET detail = '{\"rule\": \"wasteful\"}' WHERE machine = 'late'")
    assert "late is recorded as excluded by the rule wasteful" in str(banditfleet.verify(halting))
    forge(halting, "UPDATE facts SET value = '[]' WHERE name = 'earlier_rounds'")
    assert "run.db is damaged: [] is not a round" in str(banditfleet.verify(halting))


@pytest.mark.parametrize("key", [{"tolerance": 0.0}, {"allow_drift": False}, {"honest": 3}])
def test_a_setting_that_the_user_changes_is_refused_and_leaves_the_format_alone(stored, key):
    folder = stored("format_2/killed")
    scenario = tomllib.loads((Path(__file__).parent / "format_2/killed.toml").read_text())
    with pytest.raises(banditfleet.InputError, match=rf"differs in exclusion\.{min(key)}\."):
        recorded(folder, scenario | {"exclusion": key})
    assert forge(folder, "PRAGMA user_version") == [(2,)]


def test_a_format_1_run_with_drift_goes_on_allowing_for_it(stored):
    folder = stored("format_1/drifting")
    scenario = tomllib.loads((folder / "scenario.toml").read_text())
    del scenario["exclusion"]
    for until in 750, 2_000:
        result = banditfleet.load(recorded(folder, scenario, until))
    assert result.plan.agent.exclusion.allow_drift
    assert result.finished
    assert_sound(folder, 700)


@pytest.mark.parametrize(
    ("name", "rounds"),
    [("finished", 300), ("killed", 256), ("killed-in-a-commit", 312), ("begun-in-format-2", 832)],
)
def test_a_fleet_of_format_3_opens_in_any_state_and_is_left_as_it_was(stored, name, rounds):
    folder = stored(f"format_3/{name}")
    before = contents(folder)
    result = banditfleet.load(folder)
    assert (result.summary.rounds, result.columns["round"].max()) == (rounds, rounds)
    assert (verification := banditfleet.verify(folder)), verification
    assert None not in verification.findings.values()
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["finished", "covert", "drifting", "frozen"])
def test_a_finished_run_of_format_3_gives_the_summary_that_it_wrote(stored, name):
    folder = stored(f"format_3/{name}")
    written = json.loads((folder / "summary.json").read_text())
    assert banditfleet.load(folder).summary.model_dump(exclude_unset=True) == written
    assert banditfleet.verify(folder)


@pytest.mark.parametrize("name", ["killed", "killed-in-a-commit", "begun-in-format-2"])
def test_a_killed_run_of_format_3_resumes_and_leaves_one_file(stored, name):
    folder = stored(f"format_3/{name}")
    assert banditfleet.load(recorded(folder, folder / "scenario.toml")).finished
    assert (verification := banditfleet.verify(folder)), verification
    assert not list(folder.glob("run.db-*"))


def test_a_run_from_before_trials_gets_them_when_it_is_resumed(stored):
    folder = stored("format_3/drifting")
    assert banditfleet.load(folder).summary.best_arm == "0"
    longer = tomllib.loads((folder / "scenario.toml").read_text()) | {"rounds": 6_000}
    for until in 2_500, 6_000:
        result = banditfleet.load(recorded(folder, longer, until))
        assert (verification := banditfleet.verify(folder)), verification
        assert None not in verification.findings.values()
    assert forge(folder, "SELECT value FROM facts WHERE name = 'trials_after'") == [("2400",)]
    switches = [event.round for event in result.events if event.kind == "switched"]
    assert min(switches) > 2_400
    assert result.summary.best_arm == "1"


def test_a_run_of_format_3_that_a_power_cut_tore_goes_on_from_its_backup(stored, tmp_path):
    killed = stored("format_3/killed")
    scenario = killed / "scenario.toml"
    unbroken = banditfleet.load(recorded(tmp_path / "unbroken", scenario)).summary
    versions = [(killed / name).read_bytes() for name in ("run.db", "run.db-backup")]
    restored = 0
    for seed in range(8):
        folder, luck = shutil.copytree(killed, tmp_path / str(seed)), random.Random(seed)
        pages = range(0, len(versions[0]) if seed else 0, 4096)
        (folder / "run.db").write_bytes(
            b"".join(luck.choice(versions)[p : p + 4096] for p in pages)
        )
        assert banditfleet.load(recorded(folder, scenario)).summary == unbroken, seed
        assert banditfleet.verify(folder), seed
        restored += (folder / "run.db-damaged").exists()
    assert restored >= 4


@pytest.mark.parametrize("name", ["sweep", "sweep-0.2.0"])
def test_a_sweep_opens_whole(stored, name):
    folder = stored(f"format_1/{name}")
    sweep = banditfleet.read_sweep(folder)
    assert [(row["h"], row["seed"]) for row in sweep.rows()] == [(2, 1), (2, 2), (3, 1), (3, 2)]
    overview = sweep.overview()
    for cell in overview["cells"]:
        del cell["excluded"], cell["median_regret"]  # format 1 did not write them
        assert cell.pop("on_best_arm") is None  # nor which arm is the best
    assert overview == json.loads((folder / "summary.json").read_text())
    assert list(sweep.curves()) == []
    written = csv.DictReader((folder / "runs.csv").read_text().splitlines())
    for row, then in zip(sweep.rows(), written, strict=True):
        assert {key: "" if row[key] is None else str(row[key]) for key in then} == then
    lines = map(json.loads, (folder / "runs.jsonl").read_text().splitlines())
    summaries = sorted(lines, key=lambda line: (line["variant"], line["summary"]["seed"]))
    assert [run.model_dump(exclude_unset=True) for run in sweep.runs] == [
        line["summary"] for line in summaries
    ]
