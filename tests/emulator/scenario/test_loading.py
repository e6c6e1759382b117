"""Good scenarios: their defaults, and plans that survive being saved."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from banditfleet.scenario.faults import Fault
from banditfleet.scenario.loading import check_own_code, load, parse_noise
from banditfleet.tasks.fleet.scenario.plan import Expect
from banditfleet_core.errors import InputError
from banditfleet_machines.noise import Noise

EXAMPLES = sorted((Path(__file__).parents[3] / "examples").glob("*.toml"))
DEFECTIVE = {"kind": "defective", "rate": 0.3}


def fleet(**keys):
    machines = [{"id": "m", "count": 3}]
    return load({"rounds": 1000, "h": 2, "arms": [0.9, 0.1], "machines": machines, **keys})


def test_the_default_scenario():
    plan = load()
    assert plan.machine_ids == ("good-1", "good-2", "good-3", "flaky", "evil")
    assert [m.turns_after for m in plan.machines.values()] == [None, None, None, 0, 20_000]
    assert (plan.seed, plan.agent.rounds, plan.agent.h, plan.agent.batch) == (1, 100_000, 3, 64)
    assert plan.agent.policy.exploration == pytest.approx(6.25 * 11.512925)
    assert plan.machines["evil"].bandit.rewards.means.tolist() == [[0.9, 0.7, 0.5, 0.3, 0.1]]
    assert (plan.agent.exclusion.tolerance, plan.expect) == (0, Expect())


def test_a_machines_own_arms_replace_the_fleets():
    plan = fleet(machines=[{"id": "m"}, {"id": "own", "count": 2, "arms": [0.2, 0.8]}])
    means = [machine.bandit.rewards.means.tolist() for machine in plan.machines.values()]
    assert means == [[[0.9, 0.1]], [[0.2, 0.8]], [[0.2, 0.8]]]
    assert (plan.has_own_arms, fleet().has_own_arms) == (True, False)


@pytest.mark.parametrize(("arms", "names"), [(None, ("0", "1")), (["lo", "hi"], ("lo", "hi"))])
def test_the_fleet_needs_no_means_if_each_machine_has_its_own(arms, names):
    machines = [{"id": "a", "arms": [1, 0]}, {"id": "b", "arms": [0, 1]}]
    assert fleet(arms=arms, machines=machines).agent.arms == names


def test_the_papers_rules_imply_its_policy_unless_one_is_set():
    paper = {"exclusion.rules": "paper"}
    assert load(load(), overrides=paper).resolved["policy"]["lambda"] == 2
    policy = load(overrides={**paper, "policy.lambda": 0}).resolved["policy"]
    assert (policy["lambda"], policy["alpha"]) == (0, 0.5)


@pytest.mark.parametrize(("arms", "names"), [(2, ("0", "1")), (["lo", "hi"], ("lo", "hi"))])
def test_an_all_device_fleet(arms, names):
    plan = fleet(arms=arms, machines=[{"id": "d", "count": 2, "device": True}], round_s=0.5)
    assert (plan.agent.arms, plan.agent.devices) == (names, {"d-1", "d-2"})
    assert plan.machines["d-1"].bandit is None
    assert not plan.machines["d-1"].faulty
    assert plan.agent.exclusion.tolerance == 0.05
    assert (plan.timing.start_timeout_s, plan.agent.batch) == (600, 1)


@pytest.mark.parametrize(
    ("keys", "allowed"),
    [
        ({}, False),
        ({"drift": [{"at": 10, "arms": [0.2, 0.8]}]}, True),
        ({"machines": [{"id": "d", "count": 2, "device": True}]}, True),
    ],
)
def test_the_rules_allow_for_drift_where_there_can_be_any(keys, allowed):
    exclusion = fleet(**keys).agent.exclusion
    tolerance = 0.05 if allowed and "drift" not in keys else 0
    assert (exclusion.allow_drift, exclusion.tolerance) == (allowed, tolerance)
    assert (
        fleet(**keys, exclusion={"allow_drift": not allowed}).agent.exclusion.allow_drift
        is not allowed
    )


STUCK = {"kind": "stuck-reward", "value": 1.0}


@pytest.mark.parametrize(
    ("other", "count", "honest"),
    [
        ({"noise": {"kind": "defective", "rate": 0.3}}, 2, 1),
        ({"device": True}, 2, 3),
        ({"noise": STUCK}, 2, 3),
        ({"noise": {"kind": "frozen", "after": 5}}, 2, 3),
        ({"noise": STUCK}, 3, 1),  # no majority is honest
    ],
)
def test_a_majority_is_taken_to_be_honest_where_rewards_may_be_false(other, count, honest):
    machines = [{"id": "good", "count": 3}, {"id": "other", "count": count} | other]
    assert fleet(h=1, machines=machines).agent.exclusion.honest == honest


def test_so_it_is_when_a_fault_falsifies_rewards_later():
    faults = [{"at": 5, "do": "set-noise", "target": "m-1", "noise": STUCK}]
    plan = fleet(h=1, machines=[{"id": "m", "count": 5}], faults=faults)
    assert plan.agent.exclusion.honest == 3


@pytest.mark.parametrize(("arms", "honest"), [(1, 3), (2, 1)])
def test_and_in_a_trace_of_sensors_that_measure_one_thing(tmp_path, arms, honest):
    rows = [f"m{machine},{arm},0.5" for machine in range(5) for arm in range(arms)]
    (tmp_path / "log.csv").write_text("\n".join(["machine,arm,reward", *rows]))
    plan = load({"rounds": 10, "h": 1, "trace": str(tmp_path / "log.csv")})
    assert plan.agent.exclusion.honest == honest


def test_machines_with_their_own_arms_are_not_held_to_the_same():
    assert fleet().agent.exclusion.same_arms
    own = [{"id": "a"}, {"id": "b", "arms": [0.1, 0.9]}]
    assert not fleet(machines=own).agent.exclusion.same_arms


def test_drift_starts_after_its_round():
    rewards = fleet(drift=[{"at": 10, "arms": [0.2, 0.8]}]).machines["m-1"].bandit.rewards
    assert (rewards.starts, rewards.means.tolist()) == ((1, 11), [[0.9, 0.1], [0.2, 0.8]])


def test_faults_are_sorted_and_groups_expanded():
    plan = fleet(
        faults=[
            {"at": 30, "do": "restart", "target": "m-2"},
            {"at": 20, "do": "kill", "target": "m"},
            {"at": 10, "do": "freeze", "target": "broker", "for_s": 1},
        ],
        expect={"excluded": ["m"], "caught_within": {"m": 5}},
    )
    kills = [Fault(20, "kill", id) for id in plan.machine_ids]
    assert plan.faults == (Fault(10, "freeze", "broker", 1), *kills, Fault(30, "restart", "m-2"))
    assert plan.expect.excluded == plan.machine_ids
    assert plan.expect.caught_within == dict.fromkeys(plan.machine_ids, 5)


@pytest.mark.parametrize(
    ("first", "second", "turns_after"),
    [
        ({}, DEFECTIVE, 100),
        ({}, {**DEFECTIVE, "after": 150}, 150),
        ({**DEFECTIVE, "after": 99}, {}, 99),
        ({**DEFECTIVE, "after": 100}, {}, None),
        ({**DEFECTIVE, "rate": 0}, {}, None),
        ({**DEFECTIVE, "rate": 0}, DEFECTIVE, 100),
    ],
)
def test_when_a_machine_turns(first, second, turns_after):
    fault = {"at": 100, "do": "set-noise", "target": "m", "noise": second}
    machine = fleet(h=1, machines=[{"id": "m", "noise": first}], faults=[fault]).machines["m"]
    assert machine.bandit.noises == ((0, Noise(**first)), (100, Noise(**second)))
    assert machine.turns_after == turns_after


def test_a_fresh_seed_is_drawn_once():
    plan = fleet()
    assert len({plan.seed, fleet().seed, fleet().seed}) > 1
    assert not plan.seed_given
    assert load(plan, overrides={"h": 1}).seed == plan.seed
    reseeded = plan.with_seed(2**40)
    assert (reseeded.agent.seed, reseeded.seed_given) == (2**40, True)
    assert reseeded.differences(plan) == ["seed"]


def test_values_as_python_users_give_them():
    assert fleet(seed=np.int64(1), rounds=1e3, arms=np.array([0.9, 0.1])) == fleet(seed=1)
    assert fleet(seed=1, arms=(0.9, np.float64(0.1)), batch=None) == fleet(seed=1)


def test_a_file_from_windows(tmp_path):
    path = tmp_path / "s.toml"
    path.write_text(load().save(tmp_path).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load(path) == load()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_a_saved_or_pickled_plan_is_the_same_plan(example, tmp_path):
    plan = load(example)
    saved = load(plan.save(tmp_path))
    assert saved == plan == pickle.loads(pickle.dumps(plan))
    assert getattr(saved, "agent", None) == getattr(plan, "agent", None)
    check_own_code(saved)


def test_loading_runs_no_code_of_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loud.py").write_text("raise ValueError('imported')")
    plan = fleet(policy={"name": "loud:Policy"})
    with pytest.raises(InputError, match="imported"):
        check_own_code(plan)


def test_noise_on_the_command_line():
    assert parse_noise('{kind="defective", rate=0.3}') == Noise(**DEFECTIVE)
    with pytest.raises(InputError, match='noise: rat: unknown key; did you mean "rate"'):
        parse_noise('{kind="defective", rat=0.3}')
    with pytest.raises(InputError, match="must be a table"):
        parse_noise("defective")


def test_loading_imports_nothing_heavy():
    code = "import sys, banditfleet.scenario.loading as s; s.load(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numba", "scipy", "matplotlib", "amqtt", "aiomqtt", "rich"} & set(modules)
