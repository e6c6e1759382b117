import numpy as np
import pytest
from rich.console import Console
from scipy.stats import ks_2samp

from banditfleet.scenario.loading import load
from banditfleet.tasks.covert import warden
from banditfleet.tasks.covert.simulation import simulate_seeds, timetables
from banditfleet.tasks.covert.summary import aggregate
from banditfleet.tasks.covert.sweep import tables
from banditfleet.tasks.covert.warden import (
    SideSignal,
    evidence_table,
    period_ends,
    watch,
    watch_modes,
)
from tests.support.covert import scenario

pytestmark = pytest.mark.xdist_group("warden")

PLAN = load(scenario("A", delta=1e-2))


@pytest.fixture(scope="module")
def watches():
    # Only `budgeted` is close enough to guessing to need many trials, and its runs are short.
    return watch_modes(PLAN, trials=250) | {"budgeted": watch(PLAN, trials=1000)}


def test_the_warden_catches_open_and_stays_above_its_floor_against_budgeted(watches):
    assert watches["budgeted"].floor == pytest.approx(0.776, abs=5e-4)
    assert watches["open"].error < 0.12
    assert watches["open"].error < watches["paper"].error < watches["paper"].floor
    assert watches["budgeted"].floor < watches["budgeted"].error


def test_the_warden_beats_guessing_even_against_budgeted(watches):
    assert watches["budgeted"].error < 1 - 2 * watches["budgeted"].standard_error


def test_each_roc_curve_rises_from_corner_to_corner(watches):
    for found in watches.values():
        assert (found.roc[0], found.roc[-1]) == ((0, 0), (1, 1))
        assert (np.diff(found.roc, axis=0) >= 0).all()
        best = min(1 + false_alarms - detections for false_alarms, detections in found.roc)
        assert best == pytest.approx(found.error, abs=0.04)


def test_drawing_counts_is_the_same_as_watching_every_step():
    random, means = np.random.default_rng(1), np.array([0.8, -0.5])
    ends, timetable = np.array([10, 100, 400]), np.array([[3, 1], [8, 0], [10, 12]])
    signal = SideSignal(means, ends)
    table = evidence_table(signal, timetable)
    drawn = [np.sum(signal.draw(timetable, random) * table) for _ in range(4000)]

    lengths = np.diff(ends, prepend=0)
    shifts = [
        np.repeat([*means, 0], [*pulls, length - pulls.sum()])
        for pulls, length in zip(timetable, lengths, strict=True)
    ]
    z = random.normal(np.concatenate(shifts), size=(4000, 400))
    rates = np.repeat(timetable / lengths[:, None], lengths, axis=0)
    watched = np.log1p((rates * np.expm1(z[..., None] * means - means**2 / 2)).sum(-1)).sum(-1)
    assert ks_2samp(drawn, watched).pvalue > 0.01


def test_a_timetable_holds_each_pull_in_its_period():
    plan = load(scenario("A", mode="open"))
    [run], [timetable] = simulate_seeds(plan, [3]), timetables(plan, [3], np.array([1, 5, 10**6]))
    assert timetable.sum(axis=1).tolist() == [1, 4, run.pulls - 5]
    assert timetable.sum(axis=0).tolist() == run.counts


@pytest.mark.parametrize("horizon", [1, 2, 59, 10**6, 10**18 - 1])
def test_periods_cover_the_horizon(horizon):
    ends = period_ends(horizon)
    assert ends[-1] == horizon
    assert np.diff(ends, prepend=0).min() >= 1


def test_a_warden_who_sees_nothing_can_only_guess():
    blind = watch_modes(load(scenario("A", warden=[0.0, 0.0])), trials=50)
    assert {mode: found.error for mode, found in blind.items()} == {"budgeted": 1, "open": 1}


def test_a_warden_who_sees_every_pull_never_errs_however_few_its_trials():
    plain = load(scenario("A", warden=[10.0, -10.0], mode="open"))
    assert [watch(plain.with_seed(seed), 5).error for seed in range(5)] == [0] * 5


def test_long_runs_get_fewer_trials(monkeypatch):
    monkeypatch.setattr(warden, "_TRAINING_PULLS", 30_000)
    tied = scenario("A", arms=[1.0, 1.0], mode="open")
    trials = [watch(load(tied | {"max_pulls": pulls})).trials for pulls in (500, 3_000)]
    assert trials == [60, 20]


def test_a_watch_repeats_with_its_seed():
    assert watch(PLAN, 30) == watch(PLAN, 30) != watch(PLAN.with_seed(2), 30)


def test_the_tables_set_each_figure_beside_its_bound(watches):
    plan = load(scenario("A", mode="open"))
    console = Console(width=80, record=True)
    console.print(tables(plan, aggregate(plan, simulate_seeds(plan, range(5))), watches))
    text = console.export_text()
    for expected in "γ* = 0.0798024", "0.679070", "0 of 5", "Not covert", "0.776":
        assert expected in text
    assert f"{watches['paper'].error:.3f}" in text
