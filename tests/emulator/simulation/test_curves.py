"""Regret and the share caught along each run."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet import read_sweep, simulate
from banditfleet.display.curves import panels
from banditfleet.scenario.loading import load
from banditfleet.simulation.grid import curve_rounds
from banditfleet.tasks.fleet.simulator import inprocess
from tests.support.commands import small

STUCK = {"kind": "stuck-reward", "value": 0.0}
FLEET = {
    "rounds": 2_000,
    "h": 3,
    "seed": 1,
    "arms": [0.5, 0.9, 0.1],
    "policy": {"name": "kl-ucb"},  # it does not look at n, so a shorter run is a longer one's start
    "machines": [
        {"id": "good", "count": 4},
        {"id": "early", "noise": STUCK},
        {"id": "late", "noise": STUCK | {"after": 100}},
    ],
}


@given(st.integers(1, 10**9))
def test_the_points_end_with_the_run(rounds):
    points = curve_rounds(rounds)
    assert (points[0] >= 1, points[-1]) == (True, rounds)
    assert min(rounds, 75) * 0.6 <= len(points) <= 100


def test_a_point_is_the_summary_of_a_run_that_ends_there():
    faults = [
        {"at": at, "do": do, "target": "good-1"} for at, do in ((50, "kill"), (140, "restart"))
    ]
    scenario = FLEET | {"drift": [{"at": 120, "arms": [0.7, 0.6, 0.1]}], "faults": faults}
    points = list(simulate(scenario).curves())
    for point in points[28::18]:
        shorter = inprocess.play(load(scenario, overrides={"rounds": point["round"]}))
        assert point["regret"] == pytest.approx(shorter.regret, abs=1e-4)
        assert point["caught"] == len(shorter.excluded) / 2
    assert {point["caught"] for point in points} == {0, 0.5, 1}


def test_regret_goes_on_once_everyone_is_excluded():
    sweep = simulate(FLEET, overrides={"exclusion.rules": "paper"})
    *_, before, last = sweep.curves()
    assert sweep.runs[0].rounds < before["round"]
    assert last["regret"] == pytest.approx(sweep.runs[0].regret, abs=1e-4)
    assert last["regret"] - before["regret"] == pytest.approx(2.7 * (2_000 - before["round"]))


def test_a_readmitted_machine_is_not_caught_until_its_next_verdict():
    faults = [{"at": 980, "do": "readmit", "target": "early"}]
    caught = {at["round"]: at["caught"] for at in simulate(FLEET | {"faults": faults}).curves()}
    assert (caught[980], caught[1_009], caught[2_000]) == (1, 0.5, 1)


def test_a_false_exclusion_counts_though_it_was_lifted():
    machines = [{"id": "good", "count": 4}, {"id": "weak", "arms": [0.0, 0.0, 0.0]}]
    faults = [{"at": 1_999, "do": "readmit", "target": "weak"}]
    keys = {"machines": machines, "faults": faults, "exclusion": {"same_arms": True}}
    sweep = simulate(FLEET | keys)
    assert (sweep.runs[0].excluded, sweep.cells[0].figures.wronged.value) == ([], 1)


def test_the_file_is_tidy_and_the_same_after_a_resume(tmp_path):
    keys = {"vary": {"machines.early.id": ["early", "=1+1"]}, "out": tmp_path}
    simulate(FLEET, runs=1, **keys)
    sweep = simulate(FLEET, runs=2, **keys)
    with (tmp_path / "curves.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["machines.early.id", "seed", "round", "regret", "caught"]
    assert {tuple(row[:2]) for row in rows} == {(id, s) for id in ("early", "'=1+1") for s in "12"}
    kept = list(read_sweep(tmp_path).curves())
    assert [row[1:] for row in rows] == [list(map(str, point.values()))[1:] for point in kept]
    assert kept == list(sweep.curves()) == list(simulate(FLEET, runs=2, vary=keys["vary"]).curves())


def test_the_mean_curves_end_at_the_tables_figures():
    sweep = simulate(FLEET, runs=5)
    [cell] = sweep.cells
    curves = sweep.mean_curves(cell)
    assert curves["regret"][2_000].ends == pytest.approx(cell.figures.regret.ends)
    assert curves["caught"][2_000].value == cell.figures.caught.value
    assert all(0 <= at.low <= at.high <= 1 for at in curves["caught"].values())


def test_with_no_faulty_machine_nothing_is_caught():
    sweep = simulate(FLEET | {"machines": [{"id": "good", "count": 3}]})
    assert {point["caught"] for point in sweep.curves()} == {None}
    assert list(sweep.mean_curves(sweep.cells[0])) == ["regret"]


@pytest.mark.parametrize(
    ("vary", "curves", "left_out"),
    [
        ({"rounds": [1, 2, 300]}, [3], 0),
        ({"h": [1, 2], "rounds": [1, 2, 3, 4, 5]}, [5, 5], 0),
        ({"rounds": range(1, 21)}, [8], 12),
    ],
)
def test_many_settings_are_spread_over_panels_with_one_scale(vary, curves, left_out):
    sweep = simulate(small(), vary=vary)
    drawn = panels(sweep, sweep.cells)
    regrets = [panel.charts[0] for panel in drawn.drawn]
    assert ([len(chart.curves) for chart in regrets], drawn.left_out) == (curves, left_out)
    assert all((chart.x, chart.y) == (regrets[0].x, regrets[0].y) for chart in regrets)
    assert regrets[0].curves[-1].label == f"rounds = {max(vary['rounds'])}"
    assert all(chart.line(curve) for chart in regrets for curve in chart.curves)


def test_each_change_of_the_world_has_a_point_in_its_own_cell(tmp_path):
    healed = {"at": 1_503, "do": "set-noise", "target": "late", "noise": {"kind": "honest"}}
    drift = [{"at": 1, "arms": [0.9, 0.5, 0.1]}, {"at": 1_701, "arms": [0.9, 0.5, 0.1]}]
    scenario = FLEET | {"drift": drift, "faults": [healed]}
    simulate(scenario, runs=2, vary={"drift.0.at": [777, 1_111]}, out=tmp_path)
    sweep = read_sweep(tmp_path)
    rows = list(csv.DictReader((tmp_path / "curves.csv").read_text().splitlines()))
    drawn = panels(sweep, sweep.cells).drawn[0].charts[0].curves
    for at, cell, curve in zip((777, 1_111), sweep.cells, drawn, strict=True):
        rounds = sorted([*curve_rounds(2_000), 100, at, 1_503])
        assert list(sweep.mean_curves(cell)["regret"]) == list(curve.x[1:]) == rounds
        own = [row for row in rows if (row["drift.0.at"], row["seed"]) == (str(at), "1")]
        regrets = {int(row["round"]): float(row["regret"]) for row in own}
        assert list(regrets) == rounds
        shorter = inprocess.play(
            load(FLEET | {"drift": drift}, overrides={"drift.0.at": at, "rounds": at})
        )
        assert regrets[at] == pytest.approx(shorter.regret, abs=1e-4)


def test_a_restless_world_gets_a_bounded_number_of_points_and_keeps_its_rare_changes():
    points = set(curve_rounds(10**6, [range(7, 2 * 10**6, 7), [0, 123_456]]))
    added = sorted(points - set(curve_rounds(10**6)))
    assert 95 < len(added) <= 101
    assert (added[0], 123_456 in added, added[-1], max(points)) == (7, True, 999_999, 10**6)
