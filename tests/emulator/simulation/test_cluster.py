"""Sweeps on a real Dask scheduler and worker processes, on loopback."""

import sys

import pytest

from banditfleet import InputError, RunError, read_sweep, simulate
from banditfleet.runtime.children.cluster import scheduler
from banditfleet.scenario.loading import load
from tests.support.clusters import Cluster
from tests.support.commands import small, wait_until, write

COVERT = {"task": "covert", "seed": 3, "arms": [1, 0], "warden": [0.3, 1], "eta": 0.1, "delta": 0.1}


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


def test_a_cluster_gives_the_same_results_though_a_worker_is_killed(cluster, tmp_path):
    workers = cluster.add_workers(2)
    scenario, options = small(rounds=400_000), {"runs": 60, "vary": {"h": [1, 2]}}
    expected = simulate(scenario, **options)
    killed_at = []

    def kill_a_busy_worker(sweep):
        if sweep.done and not killed_at:
            for address in [at for at, tasks in cluster.client.processing().items() if tasks][:1]:
                workers[address].kill()
                killed_at.append(sweep.done)

    out = tmp_path / "out"
    sweep = simulate(
        scenario, **options, scheduler=cluster.address, out=out, progress=kill_a_busy_worker
    )
    assert 0 < killed_at[0] < sweep.total
    assert sweep.runs == expected.runs
    assert sweep.cells == expected.cells
    assert len((out / "runs.jsonl").read_text().splitlines()) == sweep.total
    wait_until(lambda: len(cluster.client.nthreads()) == 1)

    options = {"runs": 5, "vary": {"delta": [0.1, 0.01]}}
    on_cluster = simulate(COVERT, **options, scheduler=cluster.address)
    assert on_cluster.runs == simulate(COVERT, **options).runs


def test_a_cluster_with_no_worker_or_no_scheduler_says_so(cluster, tmp_path, monkeypatch):
    simulate(small(), runs=2, out=tmp_path / "out")
    options = {"runs": 4, "out": tmp_path / "out", "scheduler": cluster.address}
    monkeypatch.setattr(scheduler, "NO_WORKERS_S", 0)
    with pytest.raises(RunError, match="dask worker tcp://"):
        simulate(small(), **options)

    cluster.client.close()
    monkeypatch.undo()

    def kill_the_scheduler(sweep):
        cluster.scheduler.kill()
        monkeypatch.setattr(scheduler, "ANSWER_S", 0.2)

    with pytest.raises(RunError, match=r"The cluster at .* failed"):
        simulate(small(), **options, progress=kill_the_scheduler)
    assert read_sweep(tmp_path / "out").done == 2

    with pytest.raises(RunError, match="No Dask scheduler answers"):
        simulate(small(), **options)


@pytest.mark.parametrize(
    "address", ["", "tcp://127.0.0.1", "tcp://127.0.0.1:x", "mqtt://127.0.0.1:1"]
)
def test_a_malformed_address(address):
    with pytest.raises(InputError, match="tcp://HOST:8786"):
        simulate(small(), scheduler=address)


def test_without_dask_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"banditfleet\[dask\]"):
        simulate(small(), scheduler="tcp://127.0.0.1:1")


def test_a_worker_plays_each_scenario_with_the_modules_that_came_with_it(cluster, tmp_path):
    cluster.add_workers(1)
    source = "class Mine:\n  def command(self, history):\n    import arm\n    return arm.ARM"
    for arm in 1, 2:
        (tmp_path / "mine.py").write_text(source)
        (tmp_path / "arm.py").write_text(f"ARM = {arm}")
        plan = load(write(tmp_path, small(rounds=9, policy={"name": "mine:Mine"})))
        (tmp_path / "arm.py").write_text("ARM = 0")  # in the worker's own working folder
        assert simulate(plan, scheduler=cluster.address).runs[0].best_arm == str(arm)
