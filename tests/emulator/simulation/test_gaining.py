"""A sweep gains a value: only the new cells are played, and no stored run is lost or moved."""

import os
import shutil
from itertools import count
from pathlib import Path

import pytest

from banditfleet import InputError, RunError, read_sweep, simulate
from tests.support.commands import small, write

STORED = Path(__file__).with_name("sweep-format-2")


def contents(folder):
    """The record's lines are in the order in which the runs happened to finish."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return files | {"runs.jsonl": sorted(files["runs.jsonl"].splitlines())}


def regrets(sweep):
    return {(row["h"], row["seed"]): row["regret"] for row in sweep.rows()}


@pytest.mark.parametrize("values", [[1, 2, 4], [2, 1, 4], [4, 2, 1]])
def test_it_ends_as_a_fresh_sweep_would(values, tmp_path):
    scenario, seen = small(rounds=200, h=None), []  # so the saved scenario has the first h
    simulate(scenario, runs=2, vary={"h": [2, 4], "rounds": [100, 200]}, out=tmp_path / "grown")
    (tmp_path / "grown/.banditfleet-1.part").write_text("as a kill leaves it")
    options = {"runs": 2, "vary": {"h": values, "rounds": [100, 200]}}
    grown = simulate(
        scenario, **options, out=tmp_path / "grown", progress=lambda s: seen.append(s.done)
    )
    fresh = simulate(scenario, **options, out=tmp_path / "fresh")
    assert (seen[0], seen[-1]) == (8, 12)
    assert contents(tmp_path / "grown") == contents(tmp_path / "fresh")
    assert grown.table() == read_sweep(tmp_path / "grown").table() == fresh.table()


def test_a_sweep_of_format_2_gains_a_value_wherever_that_is_cut_short(tmp_path, monkeypatch):
    scenario, options = STORED / "scenario.toml", {"runs": 2, "vary": {"h": [1, 2, 3]}}
    stored, fresh = regrets(read_sweep(STORED)), simulate(scenario, **options)
    assert len(stored) == 2
    table = fresh.table()
    for row in table[2:]:  # the stored runs do not say on which arm they ended
        row[table[0].index("best arm")] = "-"
    sync = os.fsync
    for writes in count():
        left = iter(range(writes))

        def die_after_so_many(file, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt  # and again at each write of the clean-up
            sync(file)

        folder = shutil.copytree(STORED, tmp_path / str(writes))
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", die_after_so_many)
            try:
                simulate(scenario, **options, out=folder)
                break
            except KeyboardInterrupt:
                pass
        assert stored.items() <= regrets(read_sweep(folder)).items() <= regrets(fresh).items()
        assert simulate(scenario, **options, out=folder).table() == table
    assert writes > 5

    # The stored runs have no point at the drift, so a mean that includes them has none.
    sweep = read_sweep(folder)
    assert [121 in sweep.mean_curves(cell)["regret"] for cell in sweep.cells] == [
        True,
        False,
        False,
    ]
    assert sum(point["round"] == 121 for point in sweep.curves()) == 4


def test_a_value_with_runs_cannot_be_left_out(tmp_path):
    simulate(small(), vary={"h": [1, 2]}, out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="holds runs with h = 1, which --vary leaves out"):
        simulate(small(), vary={"h": [2, 3]}, out=tmp_path)
    with pytest.raises(InputError, match="differs in rounds"):
        simulate(small(rounds=5), vary={"h": [1, 2, 3]}, out=tmp_path)
    assert contents(tmp_path) == before


def test_a_new_values_module_is_kept_and_a_value_that_fails_can_go_again(tmp_path):
    scenario, out = write(tmp_path, small(rounds=10)), tmp_path / "out"
    (tmp_path / "mine.py").write_text("class Wild:\n    def command(self, history): return 9")
    simulate(scenario, vary={"policy.name": ["ct-ucb"]}, out=out)
    gained = {"policy.name": ["mine:Wild", "ct-ucb"]}
    (out / "mine.py").write_text("# another file")
    with pytest.raises(InputError, match=r"would overwrite .*mine\.py"):
        simulate(scenario, vary=gained, out=out)
    (out / "mine.py").unlink()
    with pytest.raises(RunError, match="returned 9"):
        simulate(scenario, vary=gained, out=out)
    assert (out / "mine.py").read_text() == (tmp_path / "mine.py").read_text()
    sweep = simulate(scenario, vary={"policy.name": ["ct-ucb"]}, out=out)
    assert sweep.done == sweep.total == 1
