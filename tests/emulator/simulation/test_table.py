"""A sweep's table: the median regret, the best arm, and nothing that says nothing."""

from statistics import median

import pytest
from rich.console import Console

from banditfleet import simulate
from banditfleet.display.sweep import show, sweep_page
from tests.support.commands import small

COVERT = {"task": "covert", "arms": [1, 0], "warden": [0.3, 1], "eta": 0.1, "delta": 0.01}


class Second:
    def command(self, history):
        return 1


def shown(sweep, width=200):
    console = Console(width=width)
    with console.capture() as capture:
        console.print(*show(sweep))
    return capture.get()


def test_the_median_and_the_share_are_those_of_the_runs():
    sweep = simulate(small(rounds=30, arms=[0.5, 0.55]), runs=9)
    figures, hits = sweep.cells[0].figures, [run.best_arm == "1" for run in sweep.runs]
    regrets = sorted(run.regret for run in sweep.runs)
    assert figures.median_regret.value == median(regrets)
    assert figures.median_regret.ends == (regrets[1], regrets[-2])
    assert 0 < figures.on_best_arm.value == sum(hits) / 9 < 1
    assert [row["on_best_arm"] for row in sweep.rows()] == hits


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
