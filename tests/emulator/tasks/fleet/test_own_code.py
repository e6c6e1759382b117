"""Users' files and classes give one summary, compiled or not, and a record's readers run none."""

import shutil
from pathlib import Path

import pytest
import tomli_w
from typer.testing import CliRunner

import banditfleet
from banditfleet import InputError, RunError
from banditfleet.cli import app
from banditfleet.scenario.loading import check_own_code, load
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from banditfleet_core.policies import ct_ucb
from banditfleet_machines.noise import defective
from tests.support.commands import eventful, write

EXAMPLES = Path(__file__).parents[4] / "examples"

FILES = {
    "smallest.py": """
def index(total, count, exploration):
    return total / count + exploration / count
""",
    "bumpy.py": """
def index(total, count, exploration):
    return total / count + (exploration + count % 7 * 9) / count
""",
    "weak.py": """
from banditfleet_core.registry import Setting

SETTINGS = {"gain": Setting(float, 0.5, "what it multiplies each reading by.")}

def reported(noise, pull, reading):
    return noise.gain * reading if pull.round > 10 else reading
""",
    "faint.py": """
SUMMARY = "The machine earns less than 0.4 a pull."

def holds(state, machine):
    return state.evidence.sums[machine].sum() < 0.4 * state.evidence.counts[machine].sum() - 5

def explain(verdict):
    return "its rewards are faint", {"pulls": verdict.state.evidence.counts[verdict.machine].sum()}
""",
    "terse.py": """
def holds(state, machine):
    return machine == 0

def explain(verdict):
    return "it came first"
""",
    "classes.py": """
class Fixed:
    def __init__(self, arm):
        self.arm = arm

    def command(self, history):
        return self.arm

class WinStay:
    arm = 0

    def command(self, history):
        return self.arm if history.random.random() < 0.9 else 0

    def update(self, command, reward):
        self.arm = command if reward else (command + 1) % 3

class Grudge:
    def __init__(self, every):
        self.every, self.seen = every, []

    def pull(self, command, history):
        return 2 if sum(reward for _, reward in self.seen) % self.every == 1 else command

    def update(self, command, reward):
        self.seen.append((command, reward))

class Patient:
    pulls = 0

    def command(self, history):
        self.pulls += 1
        return 2 if self.pulls <= 40 else 0
""",
}
GOOD = {"id": "good", "count": 3}


def attack(name, **keys):
    return {"id": "bad", "noise": {"kind": "corrupted", "attack": name, **keys}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One for all tests, so that each file is compiled once."""
    folder = tmp_path_factory.mktemp("own")
    for name, source in FILES.items():
        (folder / name).write_text(source)
    for path in ct_ucb.__file__, defective.__file__, *EXAMPLES.glob("[ts][hl]*.py"):
        shutil.copy(path, folder)
    return folder


def scenario(folder, *machines, **keys):
    document = {"rounds": 1_500, "h": 3, "seed": 1, "arms": [0.9, 0.6, 0.2], **keys}
    (folder / "s.toml").write_text(tomli_w.dumps(document | {"machines": machines or [GOOD]}))
    return folder / "s.toml"


def cli(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exit_code == 0, done.output
    return " ".join(done.output.split())


def played(path):
    plan = load(path)
    check_own_code(plan)
    [summary] = simulate_seeds(plan, [plan.seed])
    assert summary == inprocess.play(plan)
    return summary


def test_copies_of_built_in_files_give_the_built_in_summary(folder):
    stuck = {"id": "stuck", "noise": {"kind": "stuck-command", "arm": 1, "after": 200}}
    flaky = {"id": "bad", "noise": {"kind": "defective", "rate": 0.7}}
    built_in = played(scenario(folder, GOOD, stuck, flaky))
    assert built_in.excluded == ["stuck", "bad"]
    assert built_in.machines["stuck"].rule == "wasteful"
    copy = attack("defective.py", options={"rate": 0.7})
    assert played(scenario(folder, GOOD, stuck, copy, policy={"name": "ct_ucb.py"})) == built_in


@pytest.mark.parametrize("name", ["smallest.py", "ct-ucb", "bumpy.py"])
def test_exploration_sets_the_constant(folder, name):
    eager = played(scenario(folder, policy={"name": name, "exploration": 1e9}))
    assert eager.machines["good-1"].commands == [500, 500, 500]
    keen = played(scenario(folder, GOOD | {"count": 4}, policy={"name": name, "exploration": 2}))
    assert keen.regret < eager.regret / 3
    assert {machine.rule for machine in keen.machines.values()} == {None}


def test_a_window_follows_a_change_that_thompson_sampling_is_slow_to_see(folder):
    window = {"name": "sliding_window.py", "options": {"window": 100}}
    machines = {"id": "window", "policy": window}, {"id": "t", "policy": {"name": "thompson.py"}}
    drift = [{"at": 1_200, "arms": [0.1, 0.6, 0.2]}]
    summary = played(scenario(folder, *machines, h=2, drift=drift, exclusion={"rules": "none"}))
    assert summary.machines["t"].commands[0] > 1_200
    assert summary.machines["window"].commands[1] > summary.machines["t"].commands[1] + 150


def test_state_outlasts_restarts_and_any_batch(folder):
    machines = (
        {"id": "window", "policy": {"name": "sliding_window.py"}},
        {"id": "stay", "policy": {"name": "classes:WinStay"}},
        attack("classes:Grudge", options={"every": 5}, after=100),
    )
    whole = played(scenario(folder, *machines, rounds=500))
    assert whole != played(scenario(folder, *machines[:2], {"id": "bad"}, rounds=500))
    faults = [
        {"at": 256, "do": verb, "target": each["id"]}
        for each in machines
        for verb in ("kill", "restart")
    ]
    assert played(scenario(folder, *machines, rounds=500, faults=faults, batch=7)) == whole


def test_no_honest_machine_is_convicted_for_running_another_policy(folder):
    others = [
        {"id": "fixed", "policy": {"name": "classes:Fixed", "options": {"arm": 2}}},
        {"id": "eager", "policy": {"exploration": 1e6}},
        {"id": "kl", "policy": {"name": "kl-ucb"}},
    ]
    stuck = {"id": "stuck", "noise": {"kind": "stuck-command", "arm": 2}}
    plan = load(
        scenario(folder, GOOD, *others, stuck, rounds=30_000, policy={"name": "thompson.py"})
    )
    for summary in simulate_seeds(plan, range(5)):
        assert {id: m.rule for id, m in summary.machines.items() if m.rule} == {"stuck": "stubborn"}


def test_a_class_without_update_keeps_its_state_at_a_restart(folder):
    faults = [{"at": 64, "do": verb, "target": "good-1"} for verb in ("kill", "restart")]
    policy = {"name": "classes:Patient"}
    summary = played(scenario(folder, policy=policy, rounds=100, faults=faults))
    assert [machine.commands for machine in summary.machines.values()] == [[60, 0, 40]] * 3


def test_a_run_keeps_the_files_and_its_readers_run_none(tmp_path, folder):
    machines = GOOD, attack("weak.py", options={"gain": 0.25})
    machines += ({"id": "stuck", "noise": {"kind": "stuck-command", "arm": 0}},)
    keys = {"policy": {"name": "smallest.py"}, "exclusion": {"extra_rules": ["faint.py"]}}
    path = scenario(folder, *machines, rounds=400, **keys)
    summary = played(path)
    assert {id: m.rule for id, m in summary.machines.items() if m.rule} == {
        "bad": "faint.py",
        "stuck": "wasteful",
    }
    assert load(path).agent.exclusion.honest == 3
    assert banditfleet.run(path, out=tmp_path / "run").summary == summary

    for name in "smallest.py", "weak.py", "faint.py":
        kept = tmp_path / "run" / name
        assert kept.read_text() == FILES[name]
        kept.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{FILES[name]}")
    assert banditfleet.load(tmp_path / "run").summary == summary
    assert "taken as recorded" in cli("verify", tmp_path / "run")
    cli("export", tmp_path / "run", "--out", tmp_path / "pulls.csv")
    cli("report", tmp_path / "run")
    assert "earns less than 0.4 a pull" in (tmp_path / "run/report.html").read_text()
    assert not (tmp_path / "ran").exists()


def test_a_rule_alone_gives_one_summary_and_no_built_in_rule_acts(tmp_path, folder):
    machines = GOOD, attack("weak.py", options={"gain": 0.25})
    machines += ({"id": "stuck", "noise": {"kind": "stuck-command", "arm": 0}},)
    keys = {
        "exclusion": {"rules": "none", "extra_rules": ["faint.py"]},
        "faults": [{"at": 64, "do": "kill", "target": "agent", "for_s": 0.01}],
    }
    path = scenario(folder, *machines, rounds=600, **keys)
    summary = played(path)
    assert {id: m.rule for id, m in summary.machines.items() if m.rule} == {"bad": "faint.py"}
    assert not any(machine.unjudged for machine in summary.machines.values())
    assert inprocess.play(load(path, overrides={"exclusion.rules": "calibrated"})) != summary

    assert banditfleet.run(path, out=tmp_path / "run").summary == summary
    assert "taken as recorded" in cli("verify", tmp_path / "run")
    cli("report", tmp_path / "run")
    assert "It applied only your own rules" in (tmp_path / "run/report.html").read_text()


def test_a_rule_that_never_holds_changes_no_pull_when_it_is_alone(tmp_path):
    (tmp_path / "never.py").write_text("def holds(state, machine):\n    return False\n")
    plan = load(write(tmp_path, eventful()))

    def pulls(**exclusion):
        overrides = {f"exclusion.{key}": value for key, value in exclusion.items()}
        run = inprocess.InProcessRun(load(plan, overrides=overrides))
        run.play_through(plan.agent.rounds)
        return run.second_chances, [each.commands for each in run.summary().machines.values()]

    assert pulls(extra_rules=["never.py"])[0] > 0
    assert pulls(rules="none", extra_rules=["never.py"]) == pulls(rules="none")


def test_a_rule_may_explain_itself_by_a_sentence_alone(tmp_path, folder):
    path = scenario(folder, rounds=64, exclusion={"extra_rules": ["terse.py"]})
    assert "it came first" in cli("run", path, "--out", tmp_path / "run")


def test_a_mistake_in_explain_is_shown_and_changes_no_result(tmp_path):
    (tmp_path / "mine.py").write_text(FILES["terse.py"].replace('"it came first"', "1 / 0"))
    path = scenario(tmp_path, rounds=64, exclusion={"extra_rules": ["mine.py"]})
    shown = cli("run", path, "--out", tmp_path / "run")
    assert "explain failed: ZeroDivisionError: division by zero (mine.py, line 6)" in shown
    assert banditfleet.load(tmp_path / "run").summary == played(path)


def test_a_sweep_keeps_each_file_that_it_compares(tmp_path, folder):
    vary = {"policy.name": ["smallest.py", "thompson.py"]}
    sweep = banditfleet.simulate(scenario(folder, rounds=50), vary=vary, out=tmp_path)
    assert banditfleet.simulate(tmp_path / "scenario.toml", vary=vary).runs == sweep.runs


@pytest.mark.usefixtures("compiled_checks")
def test_a_large_runs_compiled_check_calls_the_users_rule_and_index(folder):
    machines = GOOD | {"count": 22}, attack("weak.py", options={"gain": 0.25})
    machines += ({"id": "stuck", "noise": {"kind": "stuck-command", "arm": 0}},)
    keys = {"policy": {"name": "smallest.py"}, "exclusion": {"extra_rules": ["faint.py"]}}
    summary = played(scenario(folder, *machines, rounds=200, h=20, **keys))
    assert [m.rule for m in summary.machines.values() if m.rule] == ["faint.py", "wasteful"]


def test_an_edited_file_is_compiled_again(tmp_path):
    for arm in 1, 2:
        (tmp_path / "mine.py").write_text(f"def choose(policy, turn):\n    return {arm}\n")
        summary = played(scenario(tmp_path, policy={"name": "mine.py"}, rounds=9))
        assert summary.best_arm == str(arm)


WITH_HELPER = """
from pathlib import Path
from helper import bonus

SCALE = float(Path(__file__).with_name("scale.txt").read_text())

def index(total, count, exploration):
    return total / count + SCALE * bonus(count)
"""


def with_helper(folder, bonus, scale=1, **keys):
    (folder / "mine.py").write_text(WITH_HELPER)
    (folder / "helper.py").write_text(f"def bonus(count):\n    return {bonus} * count ** -1\n")
    (folder / "scale.txt").write_text(str(scale))
    return scenario(folder, policy={"name": "mine.py"}, **keys)


def test_an_edit_to_what_a_file_imports_or_reads_takes_effect(tmp_path, folder):
    for bonus, scale in (2, 1), (64, 1), (64, 8):
        same = {"name": "smallest.py", "exploration": bonus * scale}
        assert played(with_helper(tmp_path, bonus, scale)) == played(scenario(folder, policy=same))


@pytest.mark.parametrize(
    "source",
    [
        "def choose(policy, turn):\n    return pick()\ndef pick(arm=read()):\n    return arm\n",
        "def always(arm):\n    return lambda policy, turn: arm\nchoose = always(read())\n",
    ],
)
def test_an_edit_to_data_that_only_a_function_holds_takes_effect(tmp_path, source):
    read = f"def read():\n    return int(Path({str(tmp_path)!r}, 'arm.txt').read_text())\n"
    (tmp_path / "mine.py").write_text(f"from pathlib import Path\n{read}{source}")
    for arm in "1", "2":
        (tmp_path / "arm.txt").write_text(arm)
        assert played(scenario(tmp_path, policy={"name": "mine.py"}, rounds=9)).best_arm == arm


def test_an_edit_reaches_no_run_that_has_begun(tmp_path):
    source = "class Mine:\n    def command(self, history):\n        return {}\n"
    (tmp_path / "mine.py").write_text(source.format(1))
    plan = load(scenario(tmp_path, policy={"name": "mine:Mine"}, rounds=9))
    (tmp_path / "mine.py").write_text(source.format(2))
    assert banditfleet.run(plan, out=tmp_path / "run").summary.best_arm == "1"
    assert banditfleet.simulate(plan).runs[0].best_arm == "1"
    assert banditfleet.simulate(plan, vary={"h": [1]}).runs[0].best_arm == "1"
    assert (tmp_path / "run/mine.py").read_text() == source.format(1)


def test_a_run_and_a_sweep_go_on_only_with_the_helper_that_they_began_with(tmp_path):
    path, run, sweep = with_helper(tmp_path, 2, rounds=64), tmp_path / "run", tmp_path / "sweep"
    cli("run", path, "--out", run)
    cli("run", path, "--out", run, "--set", "rounds=128")
    assert banditfleet.load(run).summary.rounds == 128
    banditfleet.simulate(path, out=sweep)
    assert (sweep / "helper.py").read_text() == (tmp_path / "helper.py").read_text()
    with pytest.raises(InputError, match=r"differs in helper\.py"):
        banditfleet.run(with_helper(tmp_path, 3, rounds=256), out=run)
    with pytest.raises(InputError, match="one of your modules"):
        banditfleet.simulate(with_helper(tmp_path, 3, rounds=64), runs=2, out=sweep)


def test_an_attack_may_borrow_a_built_in_one(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from banditfleet_machines.noise.frozen import NEEDS_LAST, pulled_arm, reported\n"
    )
    frozen = {"id": "bad", "noise": {"kind": "frozen", "after": 5}}
    own = played(scenario(tmp_path, attack("mine.py", after=5), h=1, rounds=50))
    assert own.machines == played(scenario(tmp_path, frozen, h=1, rounds=50)).machines


def test_a_constant_is_not_taken_for_state_when_its_module_is_imported_again(tmp_path):
    (tmp_path / "arms.py").write_text(
        "import typing\nclass Arms(typing.NamedTuple):\n    best: int\nARMS = Arms(0)\n"
        "class Back:\n    def pull(self, command, history):\n        return 1\n"
    )
    (tmp_path / "mine.py").write_text(
        "from arms import ARMS\ndef choose(policy, turn):\n    return ARMS.best\n"
    )
    path = scenario(tmp_path, GOOD, attack("arms:Back"), policy={"name": "mine.py"}, rounds=9)
    assert played(path).best_arm == "0"


def test_an_attack_knows_the_round_and_its_last_reward(tmp_path):
    (tmp_path / "late.py").write_text(
        "def reported(noise, pull, reading):\n"
        "    return 1.0 if pull.round < 11 else pull.last / 2\n"
    )
    summary = played(scenario(tmp_path, attack("late.py"), h=1, rounds=12))
    assert summary.machines["bad"].reward == 10.75


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("def choose(turn): pass", r"line 1: .* write def choose\(policy, turn\)"),
        ("def index(t, c, e): pass\ndef update(): pass", "update goes only with choose"),
        ("SETTINGS = ['c']\ndef choose(policy, turn): pass", "write SETTINGS as"),
    ],
)
def test_a_file_of_the_wrong_form_is_refused(tmp_path, source, complaint):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=complaint):
        check_own_code(load(scenario(tmp_path, policy={"name": "mine.py"})))


@pytest.mark.parametrize(
    ("line", "kind", "complaint"),
    [
        (
            "return json.loads('0')",
            InputError,
            "mine.py, line 5: Numba cannot compile.*'loads' of json. Keep",
        ),
        ("return helper(turn)", InputError, "mine.py, line 7: Numba cannot compile.*count"),
        ("return policy.mode", InputError, "line 3: .*mode is unknown here, or is a setting"),
        ("global n; n = 1; return n", InputError, "mine.py changes mine.n, which a restart"),
        ("return sorted({'a': 1, 'b': 'x'}, key=str)", InputError, "line 3: .* not support"),
        ("import os", InputError, "mine.py, line 5: Numba cannot compile"),
        ("return random.randrange(2)", InputError, "mine.py draws from Python's random module"),
        ("pass", InputError, "mine.py, line 3: choose returns no number"),
        ("return 'first'", InputError, "mine.py, line 3: choose returns no number"),
        ("if turn.number < 9: return 0", RunError, "mine.py: choose returned None"),
        ("return 3", RunError, "mine.py: choose returned no command"),
        ("return 1 // (9 - turn.number)", RunError, r"ZeroDivisionError.*\(mine.py, line 5\)"),
        ("return turn.counts[3]", RunError, r"IndexError.*\(mine.py, line 5\)"),
        ("return 1 +", InputError, "policy.name: mine.py, line 5: invalid syntax"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, line, kind, complaint):
    (tmp_path / "mine.py").write_text(
        f"import json, random\n\ndef choose(policy, turn):\n    arms = 3\n    {line}\n"
        "def helper(turn):\n    return turn.counts.count(0)\n"
    )
    with pytest.raises(kind, match=complaint):
        played(scenario(tmp_path, policy={"name": "mine.py"}))


@pytest.mark.parametrize(
    ("machine", "keys", "complaint"),
    [
        (GOOD, {"policy": {"name": "absent.py"}}, "policy.name: cannot read absent.py"),
        (GOOD, {"policy": {"name": "../x.py"}}, "not a file beside the scenario"),
        (GOOD, {"policy": {"name": "weak.py"}}, "is no policy; add def index"),
        (GOOD, {"policy": {"name": "thompson.py", "options": {"prio": 1}}}, "prior"),
        (GOOD, {"policy": {"name": "classes:Fixed", "exploration": 1}}, "put it in options"),
        (GOOD, {"exclusion": {"extra_rules": ["weak.py"]}}, "is no rule; add def holds"),
        (attack("faint.py"), {}, "machines.bad.noise: faint.py has no step"),
        (attack("weak.py", options={"gain": "x"}), {}, "weak.py: options.gain: .*number"),
        (attack("shift", options={"gain": 1}), {}, "takes no options"),
        (GOOD | {"policy": {"name": "kl-ucb"}}, {"exclusion": {"rules": "paper"}}, "one policy"),
    ],
)
def test_a_mistake_in_the_scenario_is_found_before_a_run(folder, machine, keys, complaint):
    with pytest.raises(InputError, match=complaint):
        check_own_code(load(scenario(folder, machine, h=1, **keys)))
