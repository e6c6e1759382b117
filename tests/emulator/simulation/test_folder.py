"""A sweep's folder resumes, keeps what was finished, and takes no other sweep's runs."""

import csv
import json
import random
import signal

import pytest

from banditfleet import InputError, read_sweep, simulate
from tests.support.commands import banditfleet, room_for, small, started, wait_until, write

VARY = {"exclusion.rules": ["calibrated", "paper"]}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def recorded(folder):
    path = folder / "runs.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def test_the_rows_are_tidy_and_stay_text(tmp_path):
    keys = {"machines.evil.id": "=1+1"}
    sweep = simulate(small(), runs=2, vary={"arms": [[0.9, 0.1]]}, overrides=keys, out=tmp_path)
    with (tmp_path / "runs.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["arms"], row["seed"], row["excluded"]) for row in rows] == [
        ("[0.9, 0.1]", seed, "'=1+1") for seed in "78"
    ]
    assert [float(row["regret"]) for row in rows] == [run.regret for run in sweep.runs]
    assert read_sweep(tmp_path).cells == sweep.cells
    assert json.loads((tmp_path / "summary.json").read_text()) == sweep.overview()


def test_a_tilde_is_the_home_folder_or_else_part_of_a_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~old.csv").write_text("machine,arm,reward\na,0,1\n")
    write(tmp_path, {"rounds": 1, "h": 1, "trace": "~old.csv"}, "~old.toml")
    simulate("~old.toml", out="~/out")
    assert read_sweep("~/out").done == recorded(tmp_path / "out") == 1


def test_the_saved_scenario_repeats_the_sweep(tmp_path):
    sweep = simulate(small(seed=None), vary=VARY, out=tmp_path)
    assert simulate(tmp_path / "scenario.toml", vary=VARY).runs == sweep.runs


def test_more_runs_add_to_a_sweep_with_a_fresh_seed_and_a_torn_record(tmp_path):
    seed = simulate(small(seed=None), runs=2, vary=VARY, out=tmp_path).grid.seed
    record = tmp_path / "runs.jsonl"
    record.write_bytes(record.read_bytes()[:-20])
    seen = []
    sweep = simulate(
        small(seed=None), runs=3, vary=VARY, out=tmp_path, progress=lambda s: seen.append(s.done)
    )
    assert (seen[0], seen[-1], recorded(tmp_path)) == (3, 6, 6)
    assert (
        sweep.runs
        == read_sweep(tmp_path).runs
        == simulate(small(seed=seed), runs=3, vary=VARY).runs
    )


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_sweep_resumes_and_plays_no_run_twice(stop, code, tmp_path):
    scenario, out = write(tmp_path, small(rounds=250_000)), tmp_path / "out"
    with started("simulate", scenario, "--runs", 300, "--out", out, cwd=tmp_path) as process:
        wait_until(lambda: recorded(out) >= 3)
        process.send_signal(stop)
        table, messages = process.communicate()
    assert process.returncode == code
    kept = read_sweep(out).done
    assert 3 <= kept < 300
    if stop == signal.SIGINT:
        assert "regret" in table
        assert "Repeat the command" in messages

    before = recorded(out)
    sweep = simulate(scenario, runs=300, out=out)
    assert recorded(out) - before == 300 - kept
    assert [run.seed for run in sweep.runs] == list(range(7, 307))
    assert sweep.runs[:30] == simulate(scenario, runs=30).runs
    assert len((out / "runs.csv").read_text().splitlines()) == 301


def test_a_full_disk_loses_nothing(tmp_path):
    simulate(small(), out=tmp_path / "out")  # which also fills the compiler's cache
    done = banditfleet(
        *("simulate", write(tmp_path, small()), "--runs", 40, "--out", "out"),
        cwd=tmp_path,
        **room_for(5_000),
    )
    assert (done.returncode, "Anything recorded is safe" in done.stderr) == (1, True)
    assert 1 < read_sweep(tmp_path / "out").done < 40
    assert simulate(small(), runs=40, out=tmp_path / "out").runs == simulate(small(), runs=40).runs


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"seed": 8}, "differs in seed"),
        ({"overrides": {"h": 1}}, "differs in h"),
        ({"vary": {}}, "differs in --vary"),
        ({"universal": True}, "differs in --universal"),
        ({"runs": 1}, "with --runs 2"),
    ],
)
def test_a_different_sweep_is_refused(change, expected, tmp_path):
    options = {"runs": 2, "vary": VARY, "out": tmp_path}
    simulate(small(), **options)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=expected):
        simulate(small(), **options | change)
    assert contents(tmp_path) == before


def test_an_edited_policy_is_a_different_sweep(tmp_path):
    scenario = write(tmp_path, small(rounds=10, policy={"name": "mine:Fixed"}))
    (tmp_path / "mine.py").write_text("class Fixed:\n    def command(self, history): return 0")
    simulate(scenario, out=tmp_path / "out")
    (tmp_path / "mine.py").write_text("class Fixed:\n    def command(self, history): return 1")
    with pytest.raises(InputError, match="one of your modules"):
        simulate(scenario, runs=2, out=tmp_path / "out")


READ = "int(pathlib.Path(__file__).with_name('arm.txt').read_text())"


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("mine.py", f"ARM = {READ}\ndef choose(policy, turn): return ARM"),
        ("mine:Mine", f"class Mine:\n    def command(self, history): return {READ}"),
    ],
)
def test_a_sweep_is_resumed_only_while_its_policy_reads_the_same_data(name, source, tmp_path):
    (tmp_path / "mine.py").write_text(f"import pathlib\n{source}")
    (tmp_path / "arm.txt").write_text("0")
    scenario = write(tmp_path, small(rounds=10))
    options = {"vary": {"policy.name": ["ct-ucb", name]}, "out": tmp_path / "out"}
    simulate(scenario, **options)
    before = contents(tmp_path / "out")
    (tmp_path / "arm.txt").write_text("1")
    for runs in 1, 2:
        with pytest.raises(
            InputError, match=f"seed 7, that now gives another result.* {name} reads"
        ):
            simulate(scenario, runs=runs, **options)
    assert contents(tmp_path / "out") == before
    (tmp_path / "arm.txt").write_text("0")
    assert simulate(scenario, runs=2, **options).done == recorded(tmp_path / "out") == 4


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("sweep.json", '"format": 3', '"format": 4', "newer format"),
        ("sweep.json", '"version": "', '"version": "0', "is damaged"),
        ("sweep.json", '"format": 3', '"format": 1', "is damaged"),
        ("runs.jsonl", '"regret":', '"regret":1', "line 1 is damaged"),
        ("sweep.json", "{", "", "is damaged"),
        ("sweep.json", '"task": "fleet"', '"task": "protocol"', "is damaged"),
        ("runs.jsonl", "outcome", "", "line 1 is damaged"),
    ],
)
def test_a_folder_that_cannot_be_trusted_is_left_alone(name, old, new, expected, tmp_path):
    simulate(small(), out=tmp_path)
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    before = contents(tmp_path)
    with pytest.raises(InputError, match=expected):
        simulate(small(), out=tmp_path)
    assert contents(tmp_path) == before


def test_another_versions_sweep_is_not_resumed(tmp_path, monkeypatch):
    simulate(small(), out=tmp_path)
    monkeypatch.setattr("banditfleet.simulation.folder.version", lambda name: "9")
    with pytest.raises(InputError, match="the version of banditfleet"):
        simulate(small(), out=tmp_path)


def test_another_sweeps_line_is_refused(tmp_path):
    for h in 2, 3:
        simulate(small(h=h), out=tmp_path / str(h))
    (tmp_path / "3/runs.jsonl").replace(tmp_path / "2/runs.jsonl")
    with pytest.raises(InputError, match="line 1 is damaged"):
        read_sweep(tmp_path / "2")


def test_a_flipped_bit_never_gives_a_wrong_run(tmp_path):
    runs, luck = simulate(small(), runs=3, out=tmp_path).runs, random.Random(0)
    for path in [tmp_path / "runs.jsonl", tmp_path / "sweep.json"] * 100:
        whole = path.read_bytes()
        damaged = bytearray(whole)
        damaged[luck.randrange(len(whole) - 1)] ^= 1 << luck.randrange(8)
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"is damaged|newer format"):
            read_sweep(tmp_path)
        path.write_bytes(whole)
    assert read_sweep(tmp_path).runs == runs


def test_other_files_are_never_overwritten(tmp_path):
    (tmp_path / "runs.csv").write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        simulate(small(), out=tmp_path)
    with pytest.raises(InputError, match="is a file"):
        simulate(small(), out=tmp_path / "runs.csv")
    with pytest.raises(InputError, match="not a sweep's folder"):
        read_sweep(tmp_path)
    assert contents(tmp_path) == {"runs.csv": b"mine"}


def test_one_sweep_at_a_time_writes_to_a_folder(tmp_path):
    with pytest.raises(InputError, match="is in use"):
        simulate(small(), out=tmp_path, progress=lambda _: simulate(small(), out=tmp_path))
