"""What a command costs while Numba's cache is empty, in the CPU time of all its processes.

Arguments pick the rows whose names contain them.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.targets import at_most

EXAMPLES = Path(__file__).parents[1] / "examples"
RADIOS = """
rounds = 5_000
h = 2
seed = 1
arms = [0.9, 0.6, 0.2]
machines = [{id = "mote", count = 3}, {id = "rusty", noise = {kind = "defective", rate = 0.4}}]
"""
LARGE = "--set", "machines.good.count=28", "--set", "h=20", "--set", "rounds=2000"
RUNS = {"default": (), "tutorial": ("radios.toml",), "30 machines": LARGE}
SHORT = {
    "default": (),
    "tutorial, 10 runs": ("radios.toml", "--runs", "10"),
    "covert": (EXAMPLES / "covert.toml",),
    "own files": (EXAMPLES / "own_files.toml",),
    "own classes": (EXAMPLES / "own_classes.toml",),
}
LONG = {
    "README": (
        *("--runs", "30", "--set", "machines.evil.noise=null"),
        *("--vary", "machines.flaky.noise.rate=0.01,0.03,0.3"),
    ),
    "tutorial": ("radios.toml", "--runs", "100", "--vary", "machines.rusty.noise.rate=.05,.2,.4"),
}

# The baseline for compiling: Numba's own way, with tuples by value and each function optimized
# and inlined by itself, as its public interface has it.
STOCK_NUMBA = """
from numba.core.compiler import Compiler
from banditfleet_agent.jit import internals

internals.by_reference = lambda kind: kind
internals.CalleeCompiler = internals.KernelCompiler = Compiler

from banditfleet_agent.jit import compiling

compiling._CALLEE_OPTIONS["forceinline"] = True
"""
WITHOUT_NUMBA = "import sys\nsys.modules['numba'] = None"


def command(folder, *arguments, cache=None, prelude=""):
    """Its CPU time, and what it wrote to standard error. The cache is empty unless it is given."""
    work = Path(tempfile.mkdtemp(dir=folder))
    (work / "radios.toml").write_text(RADIOS)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache or work / "cache")}
    if prelude:  # every child imports this too
        (work / "sitecustomize.py").write_text(prelude)
        environment["PYTHONPATH"] = str(work)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    program = [sys.executable, "-m", "banditfleet", *arguments]
    done = subprocess.run(program, cwd=work, env=environment, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return sum(after[:2]) - sum(before[:2]), done.stderr


def compare(measure, target, folder, arguments, **baseline):
    """A first use against the baseline. They take turns, and the best of three counts."""
    pairs = [
        (command(folder, *arguments)[0], command(folder, *arguments, **baseline)[0])
        for _ in range(3)
    ]
    first_s, baseline_s = map(min, zip(*pairs, strict=True))
    at_most(measure, first_s / baseline_s, target, f"{first_s:.2f} s against {baseline_s:.2f} s")


def main(folder, wanted):
    def rows(measure, cases):
        named = {f"{measure}: {name}": arguments for name, arguments in cases.items()}
        return [row for row in named.items() if any(word in row[0] for word in wanted)]

    for measure, arguments in rows("A first run against no Numba", RUNS):
        compare(measure, 1.2, folder, ("run", *arguments), prelude=WITHOUT_NUMBA)

    full = folder / "full"
    if short := rows("A first short simulate against a later", SHORT):
        command(folder, "simulate", "--runs", "100", cache=full)
        command(folder, "simulate", EXAMPLES / "covert.toml", "--runs", "500", cache=full)
    for measure, arguments in short:
        compare(measure, 3, folder, ("simulate", *arguments), cache=full)

    for measure, arguments in rows("A first long simulate against stock Numba", LONG):
        first_s, said = command(folder, "simulate", *arguments)
        stock_s, _ = command(folder, "simulate", *arguments, prelude=STOCK_NUMBA)
        if b"Compiling the simulator" not in said:
            sys.exit(f"{measure}: it did not say that it compiles")
        at_most(measure, first_s / stock_s, 0.5, f"{first_s:.1f} s against {stock_s:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), sys.argv[1:] or [""])
