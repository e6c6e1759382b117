import os
import signal
import threading
from functools import partial

import pytest

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import simulation
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from banditfleet_core.errors import InputError

PAIR = {"rounds": 200, "h": 1, "arms": [0.9, 0.1], "machines": [{"id": "a"}, {"id": "b"}]}


def test_threads_change_neither_results_nor_their_order():
    plan, seeds = load(), [5, 3, 8, 1]
    summaries = simulate_seeds(plan, seeds, threads=3)
    assert summaries == simulate_seeds(plan, seeds, threads=1)
    assert [summary.seed for summary in summaries] == seeds
    assert all(summary.excluded == ["flaky", "evil"] for summary in summaries)
    assert simulate_seeds(plan, []) == []


def test_a_users_class_picks_the_commands(tmp_path, monkeypatch):
    (tmp_path / "last.py").write_text("class Last:\n    def command(self, history): return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    (summary,) = simulate_seeds(load(PAIR | {"policy": {"name": "last:Last"}}), [1])
    assert summary.regret == pytest.approx(200 * 0.8)


def test_a_killed_machine_is_unreachable():
    plan = load(PAIR | {"faults": [{"at": 64, "do": "kill", "target": "b"}]})
    assert simulate_seeds(plan, [1])[0].machines["b"].status == "unreachable"


def test_a_real_device_is_refused():
    with pytest.raises(InputError, match="real device"):
        simulate_seeds(load(PAIR | {"machines": [{"id": "a"}, {"id": "b", "device": True}]}), [1])


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_runs_that_are_under_way(threads, monkeypatch):
    compiled_for, reached, once = simulation._SIMULATOR.compiled_for, [], threading.Lock()

    def interrupted_play(play, *arguments):
        reached.append(play(*arguments))
        if reached[-1] > 10**6 and once.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        return reached[-1]

    def interrupted(*sample, announce):
        return partial(interrupted_play, compiled_for(*sample))

    monkeypatch.setattr(simulation._SIMULATOR, "compiled_for", interrupted)
    with pytest.raises(KeyboardInterrupt):
        simulate_seeds(load(overrides={"rounds": 10**9}), range(100), threads)
    assert max(reached) < 10**9
