"""A sweep compiles only if all its runs together gain from that, and gives the same either way."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from banditfleet import simulate
from banditfleet.scenario.loading import load
from banditfleet.simulation import payback
from banditfleet.tasks.fleet import sweep as fleets
from banditfleet.tasks.fleet.simulator import simulation
from banditfleet_agent.jit.kernels import LOAD_S, Kernel
from tests.support.commands import small, write

EXAMPLES = Path(__file__).parents[3] / "examples"
SHORT = small(rounds=300)

FIRST_USE = """
import sys, banditfleet
for scenario in sys.argv[1:]:
    print("".join(banditfleet.simulate(scenario, runs=2).json_parts()).strip())
assert "numba" not in sys.modules
"""


def test_a_first_short_sweep_gives_the_compiled_answer_without_numba(tmp_path):
    scenarios = write(tmp_path, small()), EXAMPLES / "covert.toml"
    empty = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", FIRST_USE, *scenarios]
    first = subprocess.run(command, env=empty, capture_output=True, text=True)
    assert (first.returncode, first.stderr) == (0, "")
    later = ("".join(simulate(each, runs=2).json_parts()).strip() for each in scenarios)
    assert first.stdout.strip() == "\n".join(later)


def never_compiled(): ...


@pytest.fixture
def missing(tmp_path, monkeypatch):
    """A kernel that fleets seem to need, and that is in no cache. The real ones are."""
    kernel = Kernel(never_compiled, compile_s=10.0)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(fleets, "kernels", lambda plan: [kernel])
    return kernel


@pytest.fixture
def ways(monkeypatch):
    """For each run that has been begun, whether it was in plain Python."""
    seen, real = [], simulation.simulate_with_curves

    def noted(plan, seeds, abandoned, *, plain):
        seen.extend([plain] * len(seeds))
        return real(plan, seeds, abandoned, plain=plain)

    monkeypatch.setattr(simulation, "simulate_with_curves", noted)
    return seen


def test_the_whole_sweep_decides_and_only_its_missing_runs(missing, ways, tmp_path, monkeypatch):
    monkeypatch.setattr(fleets, "plain_run_s", lambda plan: 1.0)
    vary = {"h": [1, 2, 3]}
    simulate(SHORT, vary=vary, runs=4)
    assert ways == [False] * 12
    for runs in 3, 4:
        simulate(SHORT, vary=vary, runs=runs, out=tmp_path / "sweep")
    assert ways[12:] == [True] * 12


def test_short_sweeps_compile_once_they_have_lost_as_much_time(missing, ways):
    missing.add_loss(LOAD_S + 5)
    simulate(SHORT)
    assert missing.lost_s() > 5
    missing.add_loss(5)
    simulate(SHORT)
    assert ways == [True, False]


@pytest.mark.usefixtures("missing")
def test_runs_that_prove_slow_make_the_rest_compile(monkeypatch):
    monkeypatch.setattr(fleets, "plain_run_s", lambda plan: 0.1)
    plan = load(SHORT)
    sweep = payback.Payback([plan], [range(50)])
    sweep.count(plan, 5, 0.5)
    assert not sweep.should_compile()
    sweep.count(plan, 5, 4.0)
    assert sweep.should_compile()


def test_a_run_that_outlasts_the_compiler_is_played_again_compiled(missing, ways, monkeypatch):
    monkeypatch.setattr(fleets, "plain_run_s", lambda plan: 0.0)
    missing.compile_s, plan = 0.01, load(small(rounds=10**6))
    assert simulate(plan).runs == simulation.simulate_seeds(plan, [plan.seed])
    assert ways == [True, False]


def test_without_numba_no_lost_time_and_no_slow_run_ends_plain_python(missing, ways, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(fleets, "plain_run_s", lambda plan: 1e-9)
    missing.compile_s = 1e-6
    missing.add_loss(100.0)
    simulate(SHORT, runs=3)
    assert ways == [True] * 3


def test_a_long_sweep_says_on_standard_error_that_it_compiles(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "banditfleet", "simulate", "--runs", "1000"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        said = process.stderr.readline()
        process.kill()
    assert said.startswith("Compiling the simulator.")
