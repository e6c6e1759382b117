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
from banditfleet.tasks.fleet.simulator.simulation import is_compiled, simulate_seeds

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


def observe():
    """Runs in a process that imports the copy."""
    plan = load(SCENARIO)
    assert is_compiled(plan)
    plans = plan, load(SCENARIO | {"policy": {"name": "smallest"}})
    return {
        "compiled": [simulate_seeds(each, [1])[0].model_dump() for each in plans],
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

    assert seen["compiled"] == seen["plain"]
    eager, smallest = (summary["machines"] for summary in seen["compiled"])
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
