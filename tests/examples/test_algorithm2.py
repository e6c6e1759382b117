"""The least change under which Algorithm 2 works, and the keys that make it."""

from pathlib import Path

import pytest

from banditfleet import InputError, simulate
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess

EXAMPLE = Path(__file__).parents[2] / "examples" / "algorithm2.toml"
PAPER = {"exclusion.rules": "paper"}


def test_it_is_the_default_scenario_but_for_two_lines():
    assert load(EXAMPLE).differences(load(overrides=PAPER)) == ["exclusion.lines"]


def test_it_keeps_the_honest_and_excludes_the_faulty_on_seeds_that_it_was_not_chosen_on():
    for run in simulate(EXAMPLE, runs=10, seed=20_001).runs:
        assert sorted(run.excluded) == ["evil", "flaky"]
        assert run.machines["evil"].excluded_at > 20_000


def test_neither_line_can_stay():
    sweep = simulate(EXAMPLE, runs=3, vary={"exclusion.lines": [[12, 13, 18], [12, 15, 18]]})
    assert {run.outcome for run in sweep.runs} == {"all-excluded"}


def test_the_agent_and_the_simulator_agree_on_the_keys():
    keys = {"eta_factor": 1, "zeta_factor": 0.05, "lines": [12, 15]}
    plan = load(EXAMPLE, overrides={"rounds": 3_000, "exclusion": {"rules": "paper", **keys}})
    summary = inprocess.play(plan)
    assert summary == simulate(plan).runs[0]
    assert "flaky" in summary.excluded


def test_keys_that_are_left_out_stay_out_of_the_fingerprint():
    """A stored run or sweep resumes only if its fingerprint is the same."""
    keys = {"exclusion.eta_factor", "exclusion.zeta_factor", "exclusion.lines"}
    assert keys.isdisjoint(load(overrides=PAPER).fingerprint())


@pytest.mark.parametrize("rules", ["calibrated", "none"])
@pytest.mark.parametrize(("key", "value"), [("eta_factor", 4), ("zeta_factor", 0), ("lines", [])])
def test_other_rules_refuse_the_keys(rules, key, value):
    with pytest.raises(InputError, match=f'exclusion.{key}: goes only with rules = "paper"'):
        load(overrides={"exclusion.rules": rules, f"exclusion.{key}": value})


def test_a_line_that_excludes_nobody_is_refused():
    with pytest.raises(InputError, match="must be 12, 13, 15 or 18, not 14"):
        load(EXAMPLE, overrides={"exclusion.lines": [14]})
