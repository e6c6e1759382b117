"""`export --skip-damaged` writes all that is intact, nothing else, and names the rest."""

import random
import re
import shutil
import sqlite3
from contextlib import closing
from itertools import product
from pathlib import Path

import pytest

import banditfleet
from banditfleet.record.export import export
from banditfleet.record.folder import claim
from banditfleet.record.salvage import read_intact
from banditfleet.scenario.loading import load
from tests.support import commands
from tests.support.commands import small
from tests.support.devices import scenario as with_devices
from tests.support.records import contents, recorded

PAGE = 4096
SCENARIOS = {
    "short rows": small(rounds=1_200, batch=8),
    "rows over several pages": small(
        rounds=4_000, batch=500, reward_sd=0.1, exclusion={"check_every": 500}
    ),
}


@pytest.fixture(scope="module", params=[*product(SCENARIOS, [1024, 4096])], ids=str)
def original(request, tmp_path_factory):
    scenario, page_bytes = request.param
    folder = recorded(tmp_path_factory.mktemp("run"), SCENARIOS[scenario])
    if page_bytes == 4096:  # as in a run that 0.3.0 began
        with closing(sqlite3.connect(folder / "run.db")) as database:
            database.executescript("PRAGMA page_size = 4096; VACUUM")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def salvaged(folder):
    """The table's rows, and what was said of it."""
    out = folder.with_name("pulls.csv")
    with read_intact(folder) as (record, losses):
        export(record, out)
    return out.read_text().splitlines()[1:], " ".join(losses)


def round_of(row):
    return int(row.partition(",")[0])


def rounds_left_out(folder, truth):
    """Those that it names, which must be exactly those whose rows it lacks."""
    rows, said = salvaged(folder)
    named, last = set(), round_of(truth[-1])
    for first, to, onwards in re.findall(r"Left out: rounds? (\d+)(?: to (\d+)|( and all))?", said):
        named.update(range(int(first), int(to or (last if onwards else first)) + 1))
    assert rows == [row for row in truth if round_of(row) not in named], said
    return named


def batches(folder):
    with closing(sqlite3.connect(folder / "run.db")) as database:
        return database.execute("SELECT first, last, data FROM batches").fetchall()


def test_one_flipped_bit_loses_only_its_batch(folder):
    whole, (truth, said) = (folder / "run.db").read_bytes(), salvaged(folder)
    assert not said
    first, last, data = batches(folder)[2]
    start, luck = whole.rindex(data[:60]), random.Random(1)
    # Before the data come the row's size, its key, its types and its last round.
    places = [*range(start - 9, start), *luck.sample(range(start, start + 60), 3)]
    if whole[start : start + len(data)] == data:
        places += range(start + len(data), start + len(data) + 4)  # its checksum
    for place in places:
        for bit in 0, 3, 7:
            damaged = bytearray(whole)
            damaged[place] ^= 1 << bit
            (folder / "run.db").write_bytes(damaged)
            lost = rounds_left_out(folder, truth)
            # Some bits before the data mean nothing.
            assert lost == set(range(first, last + 1)) or (place < start and not lost), (place, bit)


def test_a_torn_page_loses_only_what_it_held(folder):
    whole, (truth, _), rows = (folder / "run.db").read_bytes(), salvaged(folder), batches(folder)
    lossy = 0
    for page in range(0, len(whole), PAGE):
        (folder / "run.db").write_bytes(whole[:page] + bytes(PAGE) + whole[page + PAGE :])
        held = {
            round
            for first, last, data in rows
            if data[:80] in whole[page : page + PAGE]  # a row's first page may hold under 100 bytes
            or any(
                data[at : at + 100] in whole[page : page + PAGE]
                for at in (*range(0, len(data) - 100, 200), max(len(data) - 100, 0))
            )
            for round in range(first, last + 1)
        }
        lost = rounds_left_out(folder, truth)
        assert lost <= held, page
        lossy += bool(lost)
    assert lossy > 3


def test_a_file_that_was_cut_short_gives_its_beginning(folder):
    whole, (truth, _) = (folder / "run.db").read_bytes(), salvaged(folder)
    (folder / "run.db").write_bytes(whole[: len(whole) - 2 * PAGE - 99])
    assert min(rounds_left_out(folder, truth)) > 500
    (folder / "run.db").write_bytes(whole[:99])
    with pytest.raises(banditfleet.InputError, match="no pull that a checksum shows to be intact"):
        salvaged(folder)


def damage(folder, statement):
    with closing(sqlite3.connect(folder / "run.db")) as database, database:
        database.execute(statement)


def test_the_error_names_the_option_and_the_option_names_the_loss(tmp_path):
    folder = recorded(tmp_path / "run", small(rounds=200))
    damage(folder, "UPDATE batches SET data = x'00' WHERE first = 65")
    before, arguments = contents(folder), ("export", "run", "--out", "pulls.csv")
    refused = commands.banditfleet(*arguments, cwd=tmp_path)
    assert (refused.returncode, "--skip-damaged" in refused.stderr) == (2, True)
    done = commands.banditfleet(*arguments, "--skip-damaged", cwd=tmp_path)
    assert done.returncode == 0
    assert done.stderr.splitlines()[1:] == [
        "Left out: rounds 65 to 128.",
        "Wrote 272 pulls to pulls.csv.",
    ]
    assert contents(folder) == before


def test_a_killed_runs_log_is_included(tmp_path):
    folder = recorded(tmp_path / "run", small(rounds=200))
    truth, _ = salvaged(folder)
    with closing(sqlite3.connect(folder / "run.db", isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("DELETE FROM batches WHERE first = 1")
        killed = shutil.copytree(folder, tmp_path / "killed")
    assert rounds_left_out(killed, truth) == set(range(1, 65))


def test_no_pull_gets_another_machines_name_when_the_earlier_scenario_is_lost(tmp_path):
    folder = recorded(tmp_path / "run", with_devices(["a", "b"], rounds=200, h=2, arms=2), until=64)
    recorded(folder, with_devices(["b", "c"], rounds=200, h=2, arms=2))
    truth, _ = salvaged(folder)
    damage(folder, "DELETE FROM facts WHERE name = 'opening'")
    assert salvaged(folder)[0] == truth
    damage(folder, "DELETE FROM facts WHERE name = 'changes'")
    assert rounds_left_out(folder, truth) == set(range(1, 65))
    assert "Not checked: that scenario.toml" in salvaged(folder)[1]


@pytest.mark.parametrize("lost", ["name = 'changes'", "name IN ('changes', 'scenario')"])
def test_a_change_that_is_lost_with_its_event_is_not_ruled_out(tmp_path, lost):
    before, after = (with_devices(list(ids), rounds=200, h=2, arms=2) for ids in ("abx", "bc"))
    folder = recorded(recorded(tmp_path / "run", before, until=64), after)
    truth, _ = salvaged(folder)
    damage(folder, f"DELETE FROM facts WHERE {lost}")
    damage(folder, "DELETE FROM events")
    assert rounds_left_out(folder, truth) == set(range(1, 65))  # they have a machine too many
    assert "Not known: whether a device was added or removed" in salvaged(folder)[1]


def test_rounds_whose_times_are_lost_get_none(tmp_path):
    folder = recorded(tmp_path / "run", small(rounds=40), until=30)
    with claim(folder, load(small(rounds=40))) as record:
        for round in 1, 11, 21:
            record.database.append("pace", round, 1e9 + 100 * round, 1.0)
        record.database.commit()
    truth, _ = salvaged(folder)
    damage(folder, "UPDATE pace SET time = 5 WHERE round = 11")
    rows, said = salvaged(folder)
    assert said.endswith("Left out: the times of rounds 2 to 20.")
    assert rows == [r[: r.rindex(",") + 1] if 2 <= round_of(r) <= 20 else r for r in truth]


def test_a_covert_run_loses_only_the_damaged_pull(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format_3/covert", tmp_path / "run")
    truth, _ = salvaged(folder)
    damage(folder, "UPDATE pulls SET reward = 9 WHERE number = 4")
    rows, said = salvaged(folder)
    assert (rows, said.endswith("Left out: pull 4.")) == (truth[:3] + truth[4:], True)
