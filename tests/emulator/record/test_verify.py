import json
import shutil
import zlib

import pytest

import banditfleet
from tests.support import commands
from tests.support.commands import small, write
from tests.support.devices import scenario as with_devices
from tests.support.records import forge, recorded

pytestmark = pytest.mark.xdist_group("verified-folders")

FILES = "the folder's files can be read and agree"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    covert = {"task": "covert", "arms": [2, 0], "warden": [0.5, 0.5], "eta": 0.5, "delta": 0.01}
    banditfleet.run(small(rounds=500), out=folder / "fleet", processes=1)
    banditfleet.run(covert, seed=1, out=folder / "covert")
    return folder


@pytest.fixture
def fleet(originals, tmp_path):
    return shutil.copytree(originals / "fleet", tmp_path / "fleet")


@pytest.fixture
def covert(originals, tmp_path):
    return shutil.copytree(originals / "covert", tmp_path / "covert")


def violations(folder):
    return {name: " ".join(found) for name, found in banditfleet.verify(folder).violations.items()}


def test_the_command_passes_a_true_record_and_fails_one_with_a_reward_changed(fleet):
    before = {path: path.read_bytes() for path in fleet.glob("*.*")}
    done = commands.banditfleet("verify", fleet, cwd=fleet)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "The record is sound.")
    assert {path: path.read_bytes() for path in fleet.glob("*.*")} == before

    [(data,)] = forge(fleet, "SELECT data FROM batches WHERE first = 449")
    doctored = zlib.compress(zlib.decompress(data).replace(b"1.0", b"0.0", 1))
    forge(fleet, "UPDATE batches SET data = ? WHERE first = 449", doctored)
    done = commands.banditfleet("verify", fleet, "--json", cwd=fleet)
    report = json.loads(done.stdout)
    assert (done.returncode, report["sound"]) == (1, False)
    failed = [invariant for invariant, found in report["findings"].items() if found]
    assert failed == ["emulated pulls can be replayed", "the summary adds up"]


@pytest.mark.parametrize(
    ("statement", "account"),
    [
        ("DELETE FROM batches WHERE first = 65", "Rounds 65 to 128: no record"),
        ("UPDATE batches SET data = x'00' WHERE first = 65", "rounds 65 to 128 cannot be read"),
        ("DELETE FROM events WHERE kind = 'excluded'", "evil should be recorded as excluded"),
        ("UPDATE events SET machine = 'nobody'", "nobody is recorded as excluded"),
        ("UPDATE events SET detail = '{'", "run.db is damaged"),
        ("UPDATE events SET detail = '[]'", "event 1 cannot be read: its detail is no JSON object"),
        ("UPDATE events SET round = 'soon'", "event 1 cannot be read: round"),
        ("UPDATE facts SET value = '{}' WHERE name = 'summary'", "is not the summary that"),
        ("DROP TABLE events", "the table events is missing"),
        ("DROP TABLE memos", "the table memos is missing"),
    ],
)
def test_a_doctored_database_is_caught(fleet, statement, account):
    forge(fleet, statement)
    assert account in " ".join(violations(fleet).values())


def test_summary_json_is_held_to_the_record(fleet):
    path = fleet / "summary.json"
    summary = json.loads(path.read_text())
    path.write_text(json.dumps(summary, sort_keys=True), encoding="utf-8-sig")  # saved by an editor
    assert violations(fleet) == {}
    path.write_text(json.dumps(summary | {"regret": 1.5}))
    assert "regret is 1.5 in the summary" in violations(fleet)["the summary adds up"]
    path.write_text("{")
    assert "summary.json is damaged" in violations(fleet)[FILES]
    path.unlink()
    assert "summary.json is missing" in violations(fleet)[FILES]


def test_a_run_that_was_killed_is_sound_so_far(fleet):
    (fleet / "summary.json").unlink()
    forge(fleet, "DELETE FROM facts WHERE name = 'summary'")
    forge(fleet, "DELETE FROM batches WHERE first = 449")
    assert str(banditfleet.verify(fleet)).endswith("sound so far. The run is unfinished.")


def test_a_summary_from_before_a_resume_is_held_to_the_rounds_that_it_covers(fleet):
    forge(fleet, "DELETE FROM facts WHERE name = 'summary'")
    earlier = shutil.copytree(fleet, fleet.with_name("earlier"))
    forge(earlier, "DELETE FROM batches WHERE first > 64")
    summary = banditfleet.load(earlier).summary
    (fleet / "summary.json").write_text(summary.model_dump_json())
    assert (summary.rounds, violations(fleet)) == (64, {})
    (fleet / "summary.json").write_text(
        summary.model_copy(update={"reward": 1.0}).model_dump_json()
    )
    assert list(violations(fleet)) == ["the summary adds up"]


def test_no_class_of_the_scenario_is_imported(fleet):
    (fleet / "planted.py").write_text(f"open({str(fleet / 'ran')!r}, 'w')")
    scenario = fleet / "scenario.toml"
    scenario.write_text(scenario.read_text().replace("worst-arm", "planted:Attack"))
    forge(fleet, "UPDATE facts SET value = replace(value, 'worst-arm', 'planted:Attack')")
    assert banditfleet.verify(fleet)
    assert not (fleet / "ran").exists()


def test_a_covert_run_is_sound(covert):
    assert str(banditfleet.verify(covert)).endswith("The record is sound.")


@pytest.mark.parametrize(
    ("statement", "invariant"),
    [
        ("DELETE FROM pulls WHERE number = 2", "every pull is counted once"),
        ("UPDATE pulls SET reward = reward + 0.01 WHERE number = 2", "every pull is counted once"),
        ("UPDATE pulls SET arm = 2 WHERE number = 2", "every pull is counted once"),
        ("UPDATE pulls SET step = step + 1", "the strategy follows from the rewards"),
        ("UPDATE pulls SET spent = 0", "the strategy follows from the rewards"),
        ("DELETE FROM pulls WHERE number > 3", "the summary adds up"),
    ],
)
def test_a_doctored_covert_run_is_caught(covert, statement, invariant):
    forge(covert, statement)
    assert list(violations(covert)) == [invariant]


def test_a_folder_with_no_pulls_is_bad_input(tmp_path):
    with pytest.raises(banditfleet.InputError, match="is not a run folder"):
        banditfleet.verify(tmp_path)
    (tmp_path / "sweep.json").touch()
    with pytest.raises(banditfleet.InputError, match="holds simulated runs"):
        banditfleet.verify(tmp_path)


def test_a_field_that_was_cut_out_of_summary_json_shows(fleet):
    summary = json.loads((fleet / "summary.json").read_text())
    del summary["machines"]["evil"]["failed"]
    (fleet / "summary.json").write_text(json.dumps(summary))
    assert "is not the summary that" in violations(fleet)[FILES]


def test_a_broken_list_of_free_pages_fails_as_it_would_fail_a_resume(fleet):
    with (fleet / "run.db").open("r+b") as file:
        file.seek(39)  # the last byte of their number
        file.write(b"\x55")
    assert "its pages do not fit together" in violations(fleet)[FILES]


def test_pulls_that_were_not_replayed_are_not_called_ok(tmp_path):
    replayed = "emulated pulls can be replayed"
    devices = recorded(tmp_path / "devices", with_devices(["a", "b"], rounds=70, h=2, arms=2))
    assert banditfleet.verify(devices).findings[replayed] is None
    (tmp_path / "mine.py").write_text("def index(total, count, exploration): return total / count")
    own = recorded(tmp_path / "own", write(tmp_path, small(rounds=70, policy={"name": "mine.py"})))
    verification = banditfleet.verify(own)
    assert verification.findings[replayed] is None
    assert "machines that run your own code are taken as recorded" in verification.note
