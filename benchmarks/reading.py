"""What it costs to read a run, against playing it: `python -m benchmarks.reading`.

Each figure is the CPU time of a whole command and its children, start-up included.
"""

import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.targets import at_most
from tests.support.commands import COMMAND, write

CROWD = {
    "rounds": 2_000,
    "h": 800,
    "seed": 1,
    "arms": [0.9, 0.7, 0.5, 0.3, 0.1],
    "machines": [
        {"id": "good", "count": 900},
        {"id": "bad", "count": 100, "noise": {"kind": "defective", "rate": 0.3}},
    ],
}
RUNS = {
    "2,000 rounds": ["--set=rounds=2_000"],
    "the default run": [],
    "10^6 rounds": ["--set=rounds=1_000_000"],
    "10,000 rounds in lockstep": ["--set=rounds=10_000", "--set=batch=1"],
    "1,000 machines": ["crowd.toml", "--processes=4"],
}


def cpu_s(*command: str, cwd: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, cwd=cwd, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    with TemporaryDirectory() as name:
        write(cwd := Path(name), CROWD, "crowd.toml")
        for number, (title, arguments) in enumerate(RUNS.items()):
            out = f"run-{number}"
            run_s = cpu_s(*COMMAND, "run", *arguments, f"--out={out}", cwd=cwd)
            verify_s = min(cpu_s(*COMMAND, "verify", out, cwd=cwd) for _ in range(2))
            others = {
                "load": [sys.executable, "-c", f"import banditfleet as b; b.load({out!r}).columns"],
                "report": [*COMMAND, "report", out],
                "export": [*COMMAND, "export", out, "--out=pulls.csv"],
            }
            detail = ", ".join(f"{key} {cpu_s(*each, cwd=cwd):.2f}" for key, each in others.items())
            detail = f"{verify_s:.2f} of {run_s:.2f} s; {detail}"
            at_most(f"verify against the run, {title}", verify_s / run_s, 0.25, detail)


if __name__ == "__main__":
    main()
