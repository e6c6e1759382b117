"""`simulate` takes a scenario's keys as keywords, and class objects in place of their names."""

import importlib
import random
import sys

import pytest

from banditfleet import InputError, read_sweep, simulate, write_report
from banditfleet.scenario.keywords import load_keywords
from tests.support.commands import small, write

KEYS = {"rounds": 20, "h": 3, "arms": [0.9, 0.5, 0.1], "machines": 3, "seed": 1}


def always(arm):
    class Always:
        def command(self, history):
            return arm

    return Always


class Last:
    def __init__(self, back=1):
        self.back = back

    def command(self, history):
        return history.arms - self.back

    def pull(self, command, history):
        return history.arms - self.back


def best_arms(sweep):
    return "".join(run.best_arm for run in sweep.runs)


def test_keywords_are_the_scenario_or_change_it():
    spelt_out = simulate(KEYS | {"machines": [{"id": "node", "count": 3}]}).runs
    assert simulate(**KEYS).runs == simulate(small(), **KEYS).runs == spelt_out
    sizes = simulate(**KEYS, vary={"machines": [3, 5]}).runs
    assert [len(run.machines) for run in sizes] == [3, 5]


def test_a_class_stands_for_a_policy_or_an_attack():
    assert best_arms(simulate(**KEYS, policy=Last)) == "2"
    assert best_arms(simulate(**KEYS, policy={"name": Last, "options": {"back": 2}})) == "1"
    [run] = simulate(**KEYS, policy=always(0), overrides={"machines.node-2.noise": Last}).runs
    assert run.regret == pytest.approx(20 * 0.8)


def test_classes_of_one_name_are_kept_apart_also_in_a_folder(tmp_path):
    def sweep(*policies):
        return simulate(**KEYS, vary={"policy": policies}, out=tmp_path)

    sweep(always(2), always(1))
    assert best_arms(sweep("ct-ucb", always(2), always(1)))[1:] == "21"
    names = [cell.settings["policy"] for cell in read_sweep(tmp_path).cells]
    assert names == ["ct-ucb", "__main__:Always", "__main__:Always_2"]
    assert "this folder has no copy of it" in write_report(tmp_path).read_text()
    with pytest.raises(InputError, match="one of your modules or classes"):
        sweep("ct-ucb", always(1), always(2))


def test_a_class_beside_the_scenario_goes_by_name_while_its_file_gives_it(tmp_path, monkeypatch):
    source = "class Fixed:\n    ARM = 1\n    def command(self, history): return self.ARM"
    (tmp_path / "fixed_arm.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    fixed = importlib.import_module("fixed_arm").Fixed
    scenario = write(tmp_path, small(rounds=10))
    try:
        sweep = simulate(scenario, policy=fixed, out=tmp_path / "out")
        assert (best_arms(sweep), sweep.grid.scenario["policy.name"]) == ("1", "fixed_arm:Fixed")
        assert (tmp_path / "out/fixed_arm.py").read_text() == source
        assert list(load_keywords(scenario, {"policy": fixed}).classes) == ["fixed_arm:Fixed"]
        fixed.ARM = 2
        assert best_arms(simulate(scenario, policy=fixed)) == "2"
    finally:
        del sys.modules["fixed_arm"]


def test_a_class_object_is_checked_like_any_other():
    class Drawing:
        def command(self, history):
            return random.randrange(2) if history.round > 10**6 else 0

    class Counting:
        pulls = 0

        def command(self, history):
            Counting.pulls += 1
            return 0

    with pytest.raises(InputError, match="draws from a global generator"):
        simulate(**KEYS, policy=Drawing)
    with pytest.raises(InputError, match=r"changes .*Counting\.pulls"):
        simulate(**KEYS, policy=Counting)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (KEYS | {"policy": Last, "scheduler": "never dialled"}, "cannot be sent to a cluster"),
        (KEYS | {"policy": Last()}, "policy: give the class Last and not an object"),
        (KEYS | {"policy": dict}, "lacks a method"),
        (KEYS | {"round": 5}, 'did you mean "rounds"'),
        ({"rounds": 5}, "the keywords are the whole scenario"),
    ],
)
def test_a_mistake_is_named(keys, expected):
    with pytest.raises(InputError, match=expected):
        simulate(**keys)


def test_a_real_run_refuses_a_class_that_its_processes_cannot_import():
    with pytest.raises(InputError, match="policy: other processes cannot import Always"):
        load_keywords(None, KEYS | {"policy": always(0)})
