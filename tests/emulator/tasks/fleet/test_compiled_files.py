"""`simulate` gives no number for a user's file that `run` would stop on or play differently."""

import pytest
import tomli_w

from banditfleet import InputError, RunError
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds, simulate_with_curves

SLOW = "played in plain Python"
GOOD = {"id": "good", "count": 3}
AS_POLICY = {"policy": {"name": "mine.py"}}
AS_ATTACK = {"machines": [GOOD, {"id": "bad", "noise": {"kind": "corrupted", "attack": "mine.py"}}]}
AS_RULE = {"exclusion": {"extra_rules": ["mine.py"]}}
OVERFLOWS = "def holds(s, m):\n    return 3 ** (m + 40) % 13 == 1"


def plan_with(folder, source, keys):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(f"import math\n{source}\n")
    scenario = {"rounds": 900, "h": 3, "seed": 1, "arms": [0.9, 0.6, 0.2], "machines": [GOOD]}
    (folder / "s.toml").write_text(tomli_w.dumps(scenario | keys))
    return load(folder / "s.toml")


def choose(line):
    return f"def choose(policy, turn):\n    {line}\n    return 0", AS_POLICY


def reported(line):
    return f"def reported(noise, pull, reading):\n    {line}\n    return reading", AS_ATTACK


def holds(line):
    return f"def holds(state, machine):\n    {line}\n    return False", AS_RULE


@pytest.mark.parametrize(
    ("file", "error"),
    [
        (choose("math.sqrt(math.log(300 / (turn.counts[0] + 1)))"), "ValueError: math domain"),
        (choose("math.exp(turn.sums[0])"), "OverflowError"),
        (choose("turn.counts[0] += 1"), "counts and sums are read-only"),
        (choose("policy.rounds = 5"), "the setting rounds is read-only"),
        (reported("pull.sums[0] = 0.0"), "counts and sums are read-only"),
        (reported("pull.table[0] = 1.0"), "read-only"),
        (holds("state.evidence.sums[machine] *= 0.5"), "read-only"),
        (holds("state.machines[machine]['leader'] = 1"), "read-only"),
    ],
)
def test_simulate_stops_with_the_error_that_a_run_stops_with(tmp_path, file, error):
    plan = plan_with(tmp_path, *file)
    with pytest.raises(RunError, match=rf"{error}.*\(mine.py, line 3\)") as plain:
        inprocess.play(plan)
    with pytest.raises(RunError) as compiled:
        simulate_seeds(plan, [1])
    assert str(compiled.value) == str(plain.value)


def test_an_agents_compiled_check_leaves_to_python_what_it_cannot_do(tmp_path, request):
    plan = plan_with(tmp_path / "overflows", OVERFLOWS, AS_RULE | {"h": 1})
    plain = inprocess.play(plan)
    request.getfixturevalue("compiled_checks")
    assert plain.excluded
    assert inprocess.play(plan) == plain
    with pytest.raises(RunError, match=r"read-only.*\(mine.py, line 3\)"):
        inprocess.play(plan_with(tmp_path, *holds("state.machines[machine]['leader'] = 1")))


@pytest.mark.usefixtures("compiled_checks")
def test_a_rule_that_cannot_be_compiled_stops_even_a_short_sweep_but_no_run(tmp_path, caplog):
    plan = plan_with(tmp_path, *holds("import os"))
    with pytest.raises(InputError, match="line 3: Numba cannot compile"):
        simulate_with_curves(plan, [1], None, plain=True)
    with caplog.at_level("INFO", "banditfleet.compiling"):
        assert inprocess.play(plan).outcome == "completed"
    assert "run as plain Python, which is slower. mine.py, line 3" in caplog.text


def test_an_index_that_fails_in_the_middle_of_a_streak_stops_the_simulation(tmp_path):
    source = "def index(total, count, e):\n    return (total + 2) / count + 0 / (count - 777)"
    with pytest.raises(RunError, match="ZeroDivisionError"):
        simulate_seeds(plan_with(tmp_path, source, AS_POLICY), [1])


def test_a_sequence_has_no_methods_of_an_array(tmp_path):
    with pytest.raises(InputError, match=r"line 3: .*'sum' of a sequence"):
        simulate_seeds(plan_with(tmp_path, *choose("turn.counts.sum()")), [1])


@pytest.mark.parametrize(
    ("source", "keys", "is_slow"),
    [
        ("def index(t, c, e):\n    return t / c + 2 ** -c + 3 * c ** -1", AS_POLICY, False),
        ("def index(t, c, e):\n    return (t + 2) / c - (c == 777)", AS_POLICY, True),
        ("def choose(policy, turn):\n    return 3 ** turn.number % 7 % 3", AS_POLICY, True),
        (OVERFLOWS, AS_RULE, True),
        (
            "def reported(noise, pull, reading):\n    return reading / 2\n"
            "def leaves_alone(noise, key, first, pulls):\n    return True",
            AS_ATTACK,
            False,
        ),
    ],
)
def test_simulate_gives_what_a_run_gives(tmp_path, capsys, source, keys, is_slow):
    plan = plan_with(tmp_path, source, keys)
    assert simulate_seeds(plan, [1]) == [inprocess.play(plan)]
    assert (SLOW in capsys.readouterr().err) == is_slow


def test_an_attack_gets_the_round_and_its_last_reward_however_it_reads_them(tmp_path):
    source = (
        "def reported(noise, pull, reading):\n    return 1.0 if pull[-2] < 11 else pull[-1] / 2"
    )
    plan = plan_with(tmp_path, source, AS_ATTACK | {"h": 4, "rounds": 12})
    for summary in inprocess.play(plan), *simulate_seeds(plan, [1]):
        assert summary.machines["bad"].reward == 10.75


def test_a_run_in_plain_python_has_the_curves_and_second_chances_of_a_compiled_one(tmp_path):
    greedy = (
        "def choose(policy, turn):\n"
        "    {}\n"
        "    means = [turn.sums[k] / turn.counts[k] if turn.counts[k] else 2.0 for k in range(3)]\n"
        "    return means.index(max(means))"
    )
    stuck = {"id": "stuck", "noise": {"kind": "stuck-reward", "value": 0.0, "after": 100}}
    faults = [{"at": at, "do": do, "target": "good-1"} for at, do in ((9, "kill"), (70, "restart"))]
    keys = AS_POLICY | {"machines": [GOOD | {"count": 6}, stuck], "faults": faults, "rounds": 2_000}
    compiled, plain = (
        simulate_with_curves(plan_with(tmp_path / name, greedy.format(line), keys), [1, 2], None)
        for name, line in (("compiled", "pass"), ("plain", "3 ** turn.number"))
    )
    assert sum(run.counts["second_chances"] for run in compiled) > 0
    for ours, theirs in zip(compiled, plain, strict=True):
        assert ours == theirs
        assert ours.curves["caught"][-1] == 1
