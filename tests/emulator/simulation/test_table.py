"""A sweep's table: the median regret, the best arm, and nothing that says nothing."""

from statistics import median

import numpy as np
import pytest
from rich.console import Console

from banditfleet import simulate
from banditfleet.display.sweep import show, sweep_page
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.ending import best_arms, ends_on
from banditfleet.tasks.fleet.simulator.simulation import simulate_with_curves
from tests.support.commands import eventful, small

COVERT = {"task": "covert", "arms": [1, 0], "warden": [0.3, 1], "eta": 0.1, "delta": 0.01}


class Second:
    def command(self, history):
        return 1


class Uniform:
    def command(self, history):
        return history.random.randrange(history.arms)


class Switching:
    def __init__(self, after, first, then):
        self.after, self.first, self.then = after, first, then

    def command(self, history):
        return self.first if history.round <= self.after else self.then


def switching(after, first, then):
    return {"name": Switching, "options": {"after": after, "first": first, "then": then}}


def shown(sweep, width=200):
    console = Console(width=width)
    with console.capture() as capture:
        console.print(*show(sweep))
    return capture.get()


def test_the_median_and_the_share_are_those_of_the_runs():
    sweep = simulate(small(rounds=30, arms=[0.5, 0.55]), runs=9)
    figures, hits = sweep.cells[0].figures, [row["on_best_arm"] for row in sweep.rows()]
    regrets = sorted(run.regret for run in sweep.runs)
    assert figures.median_regret.value == median(regrets)
    assert figures.median_regret.ends == (regrets[1], regrets[-2])
    assert 0 < figures.on_best_arm.value == sum(hits) / 9 < 1


@pytest.mark.parametrize("allow_drift", [False, True])
def test_a_random_policy_ends_on_the_best_arm_by_chance(allow_drift):
    exclusion = {"rules": "none", "allow_drift": allow_drift}
    sweep = simulate(small(rounds=300), machines=3, exclusion=exclusion, policy=Uniform, runs=40)
    share = sweep.cells[0].figures.on_best_arm
    assert share.low < 1 / 3 < share.high


@pytest.mark.parametrize(
    ("policy", "drift_at", "expected"),
    [
        (switching(299, 0, 1), None, 0),
        (switching(299, 1, 0), None, 1),
        (switching(379, 1, 0), None, 1),  # 21 of the last 40 rounds
        (switching(380, 1, 0), None, 0),  # a tie
        (switching(380, 0, 1), None, 0),
        (switching(381, 0, 1), None, 1),
        (switching(394, 0, 1), 390, 1),  # 6 of the 10 rounds since arm 1 became the best
        (switching(395, 0, 1), 390, 0),
        (switching(379, 0, 1), 100, 1),
    ],
)
def test_only_the_ending_counts(policy, drift_at, expected):
    drift = [{"at": drift_at, "arms": [0.5, 0.9]}] if drift_at else []
    scenario = small(rounds=400, arms=[0.9, 0.5], drift=drift, exclusion={"rules": "none"})
    sweep = simulate(scenario, machines=3, policy=policy)
    assert sweep.cells[0].figures.on_best_arm.value == expected


def test_excluded_machines_do_not_count():
    honest = load(small(rounds=10), overrides={"machines": 3})
    summary, before = simulate(honest).runs[0], np.zeros((3, 3), int)

    def ends_on_first(*statuses):
        commands = [3, 0, 0], [0, 2, 0], [0, 2, 0]
        machines = {
            id: machine.model_copy(update={"status": status, "commands": own})
            for (id, machine), status, own in zip(
                summary.machines.items(), statuses, commands, strict=True
            )
        }
        changed = summary.model_copy(update={"machines": machines})
        return ends_on(best_arms(honest, ()), changed, before)

    assert not ends_on_first("active", "active", "suspect")
    assert ends_on_first("active", "active", "excluded")
    assert not ends_on_first("excluded", "excluded", "excluded")


@pytest.mark.parametrize(
    "scenario",
    [
        small(rounds=111, arms=[0.5, 0.55, 0.5]),
        small(rounds=300, arms=[0.6, 0.5], drift=[{"at": 283, "arms": [0.5, 0.6]}]),
        eventful(rounds=950, arms=[0.5, 0.5, 0.52]),
    ],
)
def test_plain_python_and_the_kernel_agree_on_the_ending(scenario):
    plan = load(scenario)
    plain, compiled = (simulate_with_curves(plan, range(8), None, plain=p) for p in (True, False))
    assert plain == compiled
    assert {run.counts["on_best_arm"] for run in plain} == {0, 1}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 0),
        ({"arms": [0.9, 0.9, 0.1]}, 1),
        ({"drift": [{"at": 19, "arms": [0.1, 0.5, 0.2]}]}, 1),
        ({"arms": [0.1, 0.9], "drift": [{"at": 19, "arms": [0.9, 0.1]}]}, 0),
        ({"drift": [{"at": 20, "arms": [0.1, 0.5, 0.2]}]}, 0),
        ({"overrides": {"machines.evil.arms": [0.0, 0.0, 1.0]}}, 0),
        ({"overrides": {"machines.good-1.arms": [0.0, 1.0, 0.0]}}, None),
    ],
)
def test_the_best_arm_is_that_of_the_honest_machines_at_the_end(keys, expected):
    sweep = simulate(small(rounds=20), policy=Second, **keys)
    assert next(sweep.rows())["on_best_arm"] == expected
    assert ("best arm" in sweep.table()[0]) == (expected is not None)


def test_what_says_nothing_is_left_out():
    honest = simulate(small(), machines=3, runs=3)
    assert honest.table()[0] == ["regret", "median regret", "best arm", "false exclusions"]
    assert not {"Excluded:", "universal"} & set(shown(honest).split())

    unjudged = simulate(small(), exclusion={"rules": "none"})
    assert unjudged.table()[0] == ["regret", "best arm"]
    page = sweep_page(unjudged)
    assert "exclusion" not in shown(unjudged) + " ".join(page["answer"])
    assert len(page["panels"].drawn[0].charts) == 1

    mixed = simulate(small(), vary={"exclusion.rules": ["none", "calibrated"]})
    headings, without, _ = mixed.table()
    assert dict(zip(headings, without, strict=True))["faulty caught"] == "0.0%"

    undecided = shown(simulate(COVERT, max_pulls=3, runs=2))
    assert "undecided" in undecided
    assert not {"exponent", "wrong"} & set(undecided.split())


def test_a_narrow_terminal_cuts_off_no_figure():
    sweep = simulate(small(), runs=6, vary={"h": [1, 2]})
    figures = {word for row in sweep.table() for entry in row for word in entry.split()}
    for width in 30, 60, 80:
        assert figures <= set(shown(sweep, width).split())
