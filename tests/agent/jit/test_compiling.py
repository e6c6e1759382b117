import importlib
import subprocess
import sys

import numba
import numpy as np
import pytest

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet_agent.exclusion import calibrated
from banditfleet_agent.jit.compiling import compiled
from banditfleet_core import streams
from banditfleet_core.policies import kl_ucb

ENTRY = """
import step
from banditfleet_agent.jit.compiling import compiled

def answer():
    return step.step()

answer = compiled(answer)
"""


def draw_and_solve(key, position, total, count):
    return streams.bits(key, position), kl_ucb.index(total, count, 8.5)


def test_compiled_steps_give_the_same_bits():
    fast = compiled(draw_and_solve)
    rng = np.random.default_rng(1)
    for _ in range(3_000):
        count = int(10 ** rng.uniform(0, 9))
        case = *rng.integers(2**63 - 1, size=2).tolist(), rng.beta(0.3, 0.3) * count, count
        assert fast(*case) == draw_and_solve(*case)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A folder that cannot take a cache. Permissions would not stop root, so a file does."""
    (tmp_path / "entry.py").write_text(ENTRY)
    (tmp_path / "__pycache__").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def run(step, cache_home):
        (tmp_path / "step.py").write_text(f"def step():\n    return {step}\n")
        monkeypatch.setenv("HOME", str(cache_home))
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
        importlib.invalidate_caches()
        answer = importlib.import_module("entry").answer
        result = f"{answer()} {'cached' if answer.stats.cache_hits else 'compiled'}"
        del sys.modules["entry"], sys.modules["step"]
        return result

    return run


def test_a_read_only_install_caches_until_a_shared_source_changes(install, tmp_path):
    answers = [install(step, tmp_path / "cache") for step in (1, 1, 22)]
    assert answers == ["1 compiled", "1 cached", "22 compiled"]


def test_it_runs_with_nowhere_to_cache(install, tmp_path):
    assert install(1, tmp_path / "entry.py" / "cache") == "1 compiled"


PLAY = """
import logging, sys
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess

logging.basicConfig(level=logging.INFO)
print(inprocess.play(load(overrides={"rounds": 50_000})).model_dump_json())
print("numba" in sys.modules, "scipy.linalg" in sys.modules)
"""


def test_a_later_agent_loads_its_checks_without_the_compiler_and_decides_alike(monkeypatch):
    monkeypatch.setattr(calibrated, "can_compile", lambda: False)
    plan = load(overrides={"rounds": 50_000})
    summary = inprocess.play(plan)
    assert summary.excluded == ["flaky", "evil"]
    later = subprocess.run([sys.executable, "-c", PLAY], capture_output=True, text=True, check=True)
    assert later.stdout.splitlines() == [summary.model_dump_json(), "True False"]
    assert "Compiling" not in later.stderr
