"""A policy, a noise model and a rule are one file each, and need no edit anywhere else."""

import importlib
import json
import os
import shutil
import subprocess
import sys

from banditfleet import InputError
from banditfleet.scenario.loading import json_schema, load
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet.tasks.fleet.simulator.tables import Tables
from banditfleet_agent.exclusion.calibrated import rule_holds, rule_names
from banditfleet_agent.jit.compiling import compiled
from banditfleet_core.policies import index
from banditfleet_machines.noise import reported
from banditfleet_machines.noise_types import Pull

PACKAGES = ["banditfleet", *(f"banditfleet_{n}" for n in ("agent", "broker", "core", "machines"))]

FILES = {
    "banditfleet_core/policies/eager.py": """
from banditfleet_core.registry import Setting

SETTINGS = {"bonus": Setting(float, 1.0, "how much it favours the least tried command.")}

def exploration(run):
    return run.bonus

def index(total, count, exploration):
    return total / count + exploration / count
""",
    "banditfleet_core/policies/smallest.py": """
def index(total, count, exploration):
    return (total + exploration) / count
""",
    "banditfleet_machines/noise/weak_signal.py": """
from banditfleet_core.registry import Setting
from banditfleet_machines.noise_types import Fraction

ATTACK = True
SETTINGS = {"gain": Setting(Fraction, 0.5, "what it multiplies each reading by.")}

def reported(noise, pull, reading):
    return noise.gain * reading
""",
    "banditfleet_agent/rules/faint.py": """
ORDER = -1
SUMMARY = "The machine earns less than 0.3 a pull."

def holds(state, machine):
    return state.evidence.sums[machine, 0] < 0.3 * state.evidence.counts[machine, 0]

def explain(verdict):
    return "its rewards are faint", {}
""",
}

WEAK = {"kind": "corrupted", "attack": "weak-signal", "gain": 0.25}
SCENARIO = {
    "rounds": 600,
    "h": 3,
    "seed": 1,
    "arms": [1.0, 0.0],
    "policy": {"name": "eager", "bonus": 1e9},
    "machines": [
        {"id": "good", "count": 3},
        {"id": "weak", "noise": WEAK},
        {"id": "brief", "noise": WEAK | {"budget": 2}},
    ],
}


def complaint(overrides):
    try:
        load(SCENARIO, overrides=overrides)
    except InputError as error:
        return str(error)


def call_each(state, noise, rule):
    """The three calls by which the simulator reaches a policy, a noise model and a rule."""
    machine, counts, sums = state.machines[0], state.evidence.counts[0], state.evidence.sums[0]
    pull = Pull(0, 0, 1, counts, sums, 0, 0, sums, 1, 0.0)
    return (
        index(machine["policy"], machine["exploration"], 3.0, 4),
        reported(noise.model, noise, pull, 0.5),
        rule_holds(rule, state, 0),
        rule_holds(rule, state, 1),
    )


def compiled_answers(plan):
    """Those calls on the simulator's own tables. Compiling all of it would take far longer."""
    tables = Tables(plan)
    state = tables.agent_state(1)
    state.evidence.counts[0, 0] = 10  # with no reward
    weak = tables.world.stretches[tables.machines[plan.machine_ids.index("weak")]["stretch"]]
    return compiled(call_each, allocates=False)(state, weak, rule_names(plan.agent).index("faint"))


def observe():
    """Runs in a process that imports the copy."""
    plan = load(SCENARIO)
    plans = plan, load(SCENARIO | {"policy": {"name": "smallest"}})
    return {
        "compiled": compiled_answers(plan),
        "plain": [inprocess.play(each).model_dump() for each in plans],
        "schema": json_schema()["definitions"],
        "no gain": complaint({"machines.weak.noise": WEAK | {"gain": None}}),
        "stray bonus": complaint({"policy.name": "ct-ucb"}),
    }


def test_new_files_take_effect_compiled_and_not(tmp_path):
    for name in PACKAGES:
        (folder,) = importlib.import_module(name).__path__
        shutil.copytree(folder, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path, source in FILES.items():
        (tmp_path / path).write_text(source)
    copy = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    seen = json.loads(subprocess.check_output([sys.executable, __file__], env=os.environ | copy))

    assert seen["compiled"] == [(3 + 1e9) / 4, 0.25 * 0.5, True, False]
    eager, smallest = (summary["machines"] for summary in seen["plain"])
    best, worst = eager["good-1"]["commands"]
    assert best - worst in (0, 1)  # so large a bonus takes the commands in turn
    best, worst = smallest["good-1"]["commands"]
    assert best > 10 * worst
    assert eager["weak"]["reward"] == 0.25 * eager["weak"]["commands"][0] > 0
    assert eager["brief"]["reward"] == eager["brief"]["commands"][0] - 2 * 0.75
    assert {id: m["rule"] for id, m in eager.items() if m["excluded_at"]} == {"weak": "faint"}

    assert "gain" in seen["schema"]["Noise"]["properties"]
    assert "bonus" in seen["schema"]["PolicyKeys"]["properties"]
    assert 'attack = "weak-signal" needs gain, such as gain = 0.5' in seen["no gain"]
    assert 'policy.bonus: "ct-ucb" takes no bonus' in seen["stray bonus"]


if __name__ == "__main__":
    json.dump(observe(), sys.stdout)
