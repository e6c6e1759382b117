"""All that a user's rule may read is the same, however a run is played."""

from functools import reduce

import numpy as np
import pytest

import banditfleet
from banditfleet import InputError
from banditfleet.scenario.loading import check_own_code
from banditfleet.tasks.fleet.simulator import inprocess, simulation
from banditfleet.tasks.fleet.simulator.tables import Tables
from banditfleet_agent.comparison.state import NOT_FOR_RULES
from tests.emulator.tasks.fleet.test_compiled_files import AS_RULE, GOOD, holds, plan_with

FLAKY = """
def reported(noise, pull, reading):
    return math.nan if pull.round % 23 > 12 else reading
"""
STUCK = {"id": "stuck", "noise": {"kind": "stuck-reward", "value": 0.0, "after": 100}}
OUTAGES = [
    {"at": at, "do": do, "target": f"good-{number}"}
    for at, do, number in ((70, "kill", 1), (150, "restart", 1), (300, "partition", 2))
]


def readable(value, path="state"):
    """Each array and number that a rule may read, with its path."""
    if not hasattr(value, "_fields"):
        yield path, np.array(value)
        return
    for name in value._fields:
        if name not in NOT_FOR_RULES:
            yield from readable(getattr(value, name), f"{path}.{name}")


@pytest.mark.parametrize("rounds", [320, 1_280, 2_560])
@pytest.mark.parametrize("drift", [False, True])
def test_the_simulator_fills_all_that_a_rule_may_read(tmp_path, monkeypatch, rounds, drift):
    flaky = {"id": "flaky", "noise": {"kind": "corrupted", "attack": "mine.py"}}
    keys = {"machines": [GOOD | {"count": 5}, STUCK, flaky], "faults": OUTAGES, "h": 5}
    keys |= {"rounds": rounds, "batch": 7}
    keys["exclusion"] = AS_RULE["exclusion"] | {"allow_drift": drift, "readmit_after": 500}
    plan = plan_with(tmp_path, holds("pass")[0] + FLAKY, keys)
    states, new = [], Tables.agent_state
    monkeypatch.setattr(Tables, "agent_state", lambda *a: states.append(new(*a)) or states[-1])
    simulation.simulate_seeds(plan, [1])
    run = inprocess.InProcessRun(plan)
    run.play_through(rounds)
    compiled, plain = dict(readable(states[-1])), readable(run._coordinator.agent.rules.state)
    assert [path for path, value in plain if value.tobytes() != compiled[path].tobytes()] == []
    assert compiled["state.evidence.repeats"].any()


@pytest.mark.parametrize("test", ["repeats[m, 1] >= 20", "failures_in_a_row[m] >= 3"])
def test_a_rule_on_what_came_in_a_row_convicts_alike_both_ways(tmp_path, test):
    flaky = {"id": "flaky", "noise": {"kind": "corrupted", "attack": "mine.py"}}
    source = f"def holds(state, m):\n    return state.evidence.{test}{FLAKY}"
    plan = plan_with(tmp_path, source, AS_RULE | {"machines": [GOOD, STUCK, flaky]})
    plain = inprocess.play(plan)
    assert "mine.py" in [machine.rule for machine in plain.machines.values()]
    assert simulation.simulate_seeds(plan, [1]) == [plain]


@pytest.mark.parametrize("path", NOT_FOR_RULES.values())
def test_run_and_simulate_refuse_a_field_that_the_seed_does_not_fix(tmp_path, path):
    plan = plan_with(tmp_path, *holds(f"if machine > 99: state.{path}"))
    reduce(getattr, path.split("."), Tables(plan).agent_state(1))  # it exists
    for play in banditfleet.run, banditfleet.simulate:
        with pytest.raises(InputError, match=rf"reads state.{path} \(mine.py, line 3\)"):
            play(tmp_path / "s.toml", out=tmp_path / "out")


@pytest.mark.parametrize("read", ["evidence.log.size[0]", "getattr(evidence, 'log').size[0]"])
def test_such_a_field_is_found_in_a_function_that_the_rule_calls(tmp_path, read):
    source = f"def size(evidence):\n    return {read}\n{holds('size(state.evidence)')[0]}"
    with pytest.raises(InputError, match=r"reads state.evidence.log \(mine.py, line 3\)"):
        check_own_code(plan_with(tmp_path, source, AS_RULE))


def test_a_logarithm_is_no_such_field_and_explain_may_read_any(tmp_path):
    source, keys = holds("import numpy as np; return math.log(2) > np.log(3)")
    source += "\ndef explain(verdict):\n    return str(verdict.state.evidence.log.size)"
    plan = plan_with(tmp_path, source, keys)
    check_own_code(plan)
    assert not inprocess.play(plan).excluded
