"""`banditfleet.simulate`: its runs, its figures and what it refuses."""

import re
from statistics import fmean, median

import numpy as np
import pytest

import banditfleet
from banditfleet import InputError, RunError, covert, simulate
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet.tasks.fleet.sweep import interchangeable, placements
from tests.support.commands import small

WORST = {"kind": "corrupted", "attack": "worst-arm"}
COVERT = {"task": "covert", "seed": 3, "arms": [1, 0], "warden": [0.3, 1], "eta": 0.1, "delta": 0.1}


@pytest.mark.parametrize("seed", [7, 8])
def test_a_seed_gives_what_a_real_broker_gives(seed, tmp_path):
    over_mqtt = banditfleet.run(small(), seed=seed, out=tmp_path / "run").summary
    assert over_mqtt.excluded == ["evil"]
    assert simulate(small(), runs=2).runs[seed - 7] == over_mqtt


def test_each_combination_is_played_on_the_same_seeds():
    vary = {"exclusion.rules": ["none", "paper"], "rounds": np.array([300, 400])}
    sweep = simulate(small(), runs=2, vary=vary, overrides={"h": 1})
    settings = [{"exclusion.rules": r, "rounds": n} for r in ("none", "paper") for n in (300, 400)]
    assert [cell.settings for cell in sweep.cells] == settings
    assert sweep.runs == [
        inprocess.play(load(small(h=1), seed=seed, overrides=each))
        for each in settings
        for seed in (7, 8)
    ]
    assert [(row["rounds"], row["seed"]) for row in sweep.rows()][:3] == [
        (300, 7),
        (300, 8),
        (400, 7),
    ]


def test_a_varied_key_may_be_absent_from_the_scenario():
    assert [run.rounds for run in simulate(small(rounds=None), vary={"rounds": [5]}).runs] == [5]


def test_the_figures_follow_from_the_runs():
    slight = {"id": "slight", "noise": {"kind": "defective", "rate": 0.001}}
    late = {"id": "late", "noise": {**WORST, "after": 2_000}}  # the run ends as it turns
    sweep = simulate(small(machines=[*small()["machines"], slight, late]), runs=9)
    figures = sweep.cells[0].figures
    assert figures.regret.value == fmean(run.regret for run in sweep.runs)
    assert figures.regret.low < figures.regret.value < figures.regret.high
    assert figures.universal_regret == figures.regret
    assert (figures.caught.value, figures.wronged.value) == (0.5, 0)
    assert figures.caught_at.value == median(run.machines["evil"].excluded_at for run in sweep.runs)
    assert {id: m.caught.value for id, m in figures.machines.items()} == {"evil": 1, "slight": 0}


def test_a_machine_excluded_before_it_turns_is_wronged_and_not_caught():
    keys = {"exclusion.rules": "paper", "machines.evil.noise.after": 1_999}
    sweep = simulate(small(), runs=2, overrides=keys)
    assert [(row["caught"], row["wronged"]) for row in sweep.rows()] == [(0, 4)] * 2
    assert sweep.cells[0].figures.wronged.value == 1


def test_a_noise_that_never_acts_is_no_fault():
    idle = [
        {"kind": "defective", "rate": 0},
        {"kind": "defective", "pmf": [1, 0, 0]},
        {"kind": "corrupted", "attack": "poison", "commands": 0},
        {**WORST, "budget": 0},
    ]
    sweep = simulate(small(), vary={"machines.evil.noise": [*idle, {**WORST, "budget": 1}]})
    assert [row["faulty"] for row in sweep.rows()] == [0, 0, 0, 0, 1]


def test_every_placement_comes_once():
    machines = [{"id": "good", "count": 2}, {"id": "evil", "count": 2, "noise": WORST}]
    stuck = {"id": "stuck", "noise": {"kind": "stuck-reward", "value": 1}}
    plan = load(small(machines=[*machines, stuck]))
    kinds = [
        tuple(machine.bandit.noises[0][1].kind for machine in placed.machines.values())
        for placed in placements(plan)
    ]
    assert kinds[0] == ("honest", "honest", "corrupted", "corrupted", "stuck-reward")
    assert len(kinds) == len(set(kinds)) == 30  # 5! / (2!·2!)
    assert all(sorted(each) == sorted(kinds[0]) for each in kinds)


def test_machines_with_their_own_arms_are_not_interchangeable():
    machines = [{"id": "good", "count": 3}, {"id": "own", "arms": [0.1, 0.2, 0.3]}]
    assert interchangeable(load(small(reward_sd=0.1)))
    assert not interchangeable(load(small(machines=machines)))


def test_universal_regret_finds_the_machine_where_a_fault_hurts_most(tmp_path):
    worst_arms = {"a": 0.8, "b": 0.0, "c": 0.5}
    rows = "".join(f"{id},0,1\n{id},1,{reward}\n" for id, reward in worst_arms.items())
    (tmp_path / "t.csv").write_text("machine,arm,reward\n" + rows)
    scenario = small(arms=None, trace=tmp_path / "t.csv", exclusion={"rules": "none"})
    on_a, on_b = ({"machines": [{"id": id, "noise": WORST}]} for id in "ab")
    assert simulate(scenario | on_a).cells[0].figures.universal_regret is None

    sweep = simulate(scenario | on_a, runs=3, universal=True)
    figures = sweep.cells[0].figures
    assert figures.worst_placement == ["b"]
    direct = simulate(scenario | on_b, runs=3).cells[0].figures.regret
    assert figures.universal_regret.value == direct.value > 2 * figures.regret.value
    assert sweep.runs == simulate(scenario | on_a, runs=3).runs
    assert [row["placement"] for row in sweep.rows()] == list("aaabbbccc")


def test_a_covert_sweep():
    sweep = simulate(COVERT, runs=20, vary={"mode": ["budgeted", "open"]})
    assert sweep.runs[:20] == covert.simulate_seeds(load(COVERT), range(3, 23))
    hidden, seen = (cell.figures for cell in sweep.cells)
    assert hidden.max_spent <= 0.1 < seen.spent.low
    assert hidden.steps.value == fmean(run.steps for run in sweep.runs[:20]) > seen.steps.high
    assert hidden.measured_exponent.low < hidden.exponent < hidden.measured_exponent.high


def test_the_table_owns_up_to_runs_that_were_cut_short():
    headings, *rows = simulate(COVERT, runs=2, vary={"max_pulls": [10**6, 3]}).table()
    assert (headings[-1], [row[-1][:6] for row in rows]) == ("undecided", ["-", "100.0%"])


def test_a_notebook_shows_a_table_in_which_names_stay_text():
    sweep = simulate(small(), runs=2, vary={"fleet": ["<script>"]})
    page = sweep._repr_html_()
    assert "<td>&lt;script&gt;</td>" in page
    assert f"<td>{sweep.cells[0].figures.regret.value:,.0f}<br>" in page


def test_users_classes_are_played_and_their_errors_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "class Fixed:\n"
        "    def __init__(self, arm): self.arm = arm\n"
        "    def command(self, history): return self.arm\n"
    )
    scenario = small(rounds=100, policy={"name": "mine:Fixed"})
    sweep = simulate(scenario, runs=2, vary={"policy.options.arm": [0, 2]})
    assert [run.best_arm for run in sweep.runs] == list("0022")
    with pytest.raises(RunError, match=r"mine:Fixed\.command returned 9"):
        simulate(scenario, runs=4, overrides={"policy.options.arm": 9})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"runs": 0}, "--runs must be at least 1"),
        ({"runs": 10**9}, "at most 1,000,000 runs"),
        ({"vary": {"h": [1, 9]}}, "h: is 9, above the number of machines"),
        ({"vary": {"h": [1, 1]}}, "each of them once"),
        ({"vary": {"h": []}}, "one or more values"),
        ({"vary": {"h": 2}}, "needs a list of values"),
        ({"vary": {"round": [1]}}, 'did you mean "rounds"?'),
        ({"vary": {"rounds": range(1, 201), "seed": range(200)}}, "makes 40,000 combinations"),
        ({"overrides": {"machines.good.device": True}}, "A real device cannot be simulated"),
        ({"overrides": {"policy.name": "absent:Policy"}}, "there is no module absent"),
        ({"overrides": {"policy.name": "random:Random"}}, "add def command(self, history)"),
        ({"overrides": {"machines.evil.noise.attack": "random:Random"}}, "add def pull(self, com"),
        (
            {"overrides": {"machines.evil.noise": {"kind": "shift"}}},
            'as overridden: machines.evil.noise.kind: "shift" is an attack; write kind = "corr',
        ),
        ({"overrides": {"machines.good.count": 1_000}, "universal": True}, "at most 1,000 place"),
        ({"warden": True}, 'is for a scenario with task = "covert"'),
        ({"scenario": COVERT, "universal": True}, "--universal is for fleets"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, expected, tmp_path):
    with pytest.raises(InputError, match=re.escape(expected)):
        simulate(**{"scenario": small(), "out": tmp_path / "out", **options})
    assert not (tmp_path / "out").exists()


def test_a_sweep_cannot_vary_into_another_task():
    vary = {key: [value] for key, value in (dict.fromkeys(small()) | COVERT).items()}
    with pytest.raises(InputError, match="a sweep has one task"):
        simulate(small(), vary=vary)
