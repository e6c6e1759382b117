"""Fleets on a real Dask cluster on loopback. `test_three_hosts` has what needs a network."""

import os
import signal

import psutil
import pytest

from banditfleet import InputError, RunError, load, run, run_async, simulate
from banditfleet.record.folder import read
from banditfleet.runtime.children.cluster import scheduler
from banditfleet.updates import Notice
from banditfleet_agent.dispatcher import RESENDS_PER_DEADLINE
from tests.support.clusters import Cluster
from tests.support.commands import is_alive, recorded_round, small, started, wait_until, write

pytestmark = pytest.mark.xdist_group("loopback-cluster")

COVERT = {"task": "covert", "seed": 3, "arms": [1, 0], "warden": [0.3, 1], "eta": 0.1, "delta": 0.1}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """It keeps one worker. A test adds those that it harms."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_workers(1)
        yield cluster


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_lost_workers_machines_start_again_with_their_faults(cluster, start_fleet, harm):
    (worker,) = cluster.add_workers(1).values()
    # The two workers get every other machine, so each has one machine with each fault.
    verbs = ["freeze", "freeze", "partition", "partition", "kill", "kill"]
    undo = {"freeze": "thaw", "partition": "heal", "kill": "restart"}
    keys = {"rounds": 600, "h": 8, "seed": 2, "arms": [0.9, 0.4], "deadline_s": 3, "machines": 8}
    fleet = await start_fleet(scheduler=cluster.address, **keys)
    await fleet.advance(100)
    for number, verb in enumerate(verbs, 1):
        await fleet.apply(verb, f"node-{number}")
    processes = psutil.Process(worker.pid).children(recursive=True)
    assert len(processes) >= 4  # the fork server, and the three that were not killed

    worker.send_signal(harm)
    await fleet.advance(300)
    wait_until(lambda: not any(map(is_alive, processes)), timeout_s=30)
    worker.kill()
    for number, verb in enumerate(verbs, 1):
        await fleet.apply(undo[verb], f"node-{number}")
    result = await fleet.finish()
    assert result.summary == simulate(fleet.folder / "replay.toml", runs=1).runs[0]
    assert [result.summary.machines[f"node-{number}"].pulls for number in (7, 8)] == [600, 600]
    wait_until(lambda: len(cluster.client.nthreads()) == 1)


def test_a_run_that_is_suspended_for_longer_than_the_lease_misses_no_pull(cluster, tmp_path):
    path, out = write(tmp_path, small(rounds=10**6, round_s=0.05, deadline_s=3)), tmp_path / "out"
    worker = psutil.Process(*cluster.client.run(os.getpid).values())

    def has_asked_past_a_deadline():
        with read(out) as record:
            resends = (each.resends for each in record.database.health().values())
        return max(resends) > 1.2 * RESENDS_PER_DEADLINE

    with started("run", path, "--scheduler", cluster.address, "--out", out, cwd=tmp_path) as run:
        wait_until(lambda: recorded_round(out))
        run.send_signal(signal.SIGSTOP)
        wait_until(lambda: not any(map(is_alive, worker.children())))
        wait_until(has_asked_past_a_deadline)
        waiting_at = recorded_round(out)
        run.send_signal(signal.SIGCONT)
        wait_until(lambda: recorded_round(out) > waiting_at + 1)
        run.terminate()
        assert run.wait(120) == 130
    assert load(out).summary.missed == 0


def test_a_worker_that_hangs_from_the_start_is_named_and_left_out(cluster, tmp_path, monkeypatch):
    ((address, worker),) = cluster.add_workers(1).items()
    worker.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(scheduler, "ANSWER_S", 5)
    updates = []
    run(small(rounds=9), scheduler=cluster.address, out=tmp_path / "out", watch=updates.append)
    worker.kill()
    notice = Notice(f"The worker {address} is left out for now. It does not answer.")
    assert updates.count(notice) == 1
    wait_until(lambda: len(cluster.client.nthreads()) == 1)


async def test_a_run_keeps_its_worker_from_looking_idle_and_leaves_nothing(cluster, start_fleet):
    before = set(cluster.folder.rglob("banditfleet-*"))  # of workers that were killed
    fleet = await start_fleet(small(rounds=50), scheduler=cluster.address)
    assert set(cluster.folder.rglob("banditfleet-*")) > before
    wait_until(lambda: any(cluster.client.processing().values()))
    assert cluster.client.submit(pow, 2, 5).result(timeout=60) == 32  # its one thread is free
    await fleet.finish()
    wait_until(lambda: not any(cluster.client.processing().values()))
    wait_until(lambda: set(cluster.folder.rglob("banditfleet-*")) <= before)


async def test_a_covert_run(cluster, tmp_path):
    result = await run_async(COVERT, scheduler=cluster.address, out=tmp_path / "out")
    assert result.summary == simulate(COVERT, runs=1).runs[0]


def test_a_class_that_fails_on_a_worker_leaves_its_traceback_here(cluster, tmp_path):
    source = "class Mine:\n  def command(self, history):\n    return 0 // (history.round - 9_000)"
    (tmp_path / "mine.py").write_text(source)
    path = write(tmp_path, small(rounds=9_999, policy={"name": "mine:Mine"}))
    with pytest.raises(RunError, match=r"On the worker tcp://.*ZeroDivisionError"):
        run(path, scheduler=cluster.address, out=tmp_path / "out")
    assert "history.round - 9_000" in (tmp_path / "out/logs/machines.log").read_text()


def test_a_worker_with_another_version_is_named(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "version", lambda _: "99.0")
    with pytest.raises(RunError, match=r"worker tcp://\S+ has banditfleet .* Install 99\.0"):
        run(small(), scheduler=cluster.address, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_run_waits_for_a_worker_and_can_be_resumed_after_losing_the_cluster(
    tmp_path, monkeypatch
):
    scenario = small(faults=[{"at": 300, "do": "disconnect", "target": "good-1"}])
    with Cluster(tmp_path) as cluster:
        where = {"scheduler": cluster.address, "out": tmp_path / "out"}
        monkeypatch.setattr(scheduler, "NO_WORKERS_S", 0)
        with pytest.raises(RunError, match="dask worker tcp://"):
            run(scenario, **where)
        monkeypatch.undo()

        def watch(update):
            if isinstance(update, Notice) and "no worker yet" in update.text:
                cluster.add_workers(1)
                cluster.client.close()
            elif getattr(update, "kind", "") == "fault":
                cluster.scheduler.kill()
                monkeypatch.setattr(scheduler, "ANSWER_S", 0.5)

        with pytest.raises(RunError, match=r"connection to the scheduler at .* was lost"):
            run(scenario, **where, watch=watch)
    assert load(tmp_path / "out").summary.rounds == 300
    expected = simulate(scenario, runs=1).runs[0].model_copy(update={"resumed_at": [300]})
    assert run(scenario, out=tmp_path / "out").summary == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scheduler": object()}, "scheduler_address"),
        ({"scheduler": ""}, "tls://HOST:8786"),
        ({"scheduler": "tls://head"}, "tls://HOST:8786"),
        ({"scheduler": "tcp://127.0.0.1:70000"}, "tls://HOST:8786"),
        ({"scheduler": "tls://127.0.0.1:1"}, "DASK_DISTRIBUTED__COMM__TLS__CA_FILE"),
        ({"scheduler": "tcp://127.0.0.1:1", "compose": True}, "containers or on a cluster"),
    ],
)
def test_bad_options(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        run(small(), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
