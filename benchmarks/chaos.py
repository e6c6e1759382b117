"""How soon `chaos` finds a bug: `python -m benchmarks.chaos [COMMAND]`.

Give the `banditfleet` command of another install, to measure that one.
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.targets import at_most
from tests.support.commands import COMMAND, write
from tests.support.programs import BUGS, firmware_program, paho_program, with_program

SEEDS = 1, 2, 3
PLANTED = "subscribes-once", "cuts-the-batch", "gives-up-when-refused"


def plain_run_s(command: list[str], folder: Path, program: list[str]) -> float:
    scenario, began = write(folder, with_program(program, rounds=1_000)), time.perf_counter()
    subprocess.run([*command, "run", scenario], cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - began


def search_s(command: list[str], folder: Path, program: list[str], seed: int) -> list[float]:
    """The seconds to the first report, and to the shrunk schedule once that is certain."""
    scenario = write(folder, with_program(program, rounds=1_000, seed=seed))
    began, times = time.perf_counter(), {}
    arguments = [*command, "chaos", scenario]
    with subprocess.Popen(arguments, cwd=folder, stdout=subprocess.PIPE, text=True) as chaos:
        for line in chaos.stdout:
            if line.startswith("Run ") and line.endswith((": fails\n", ": in doubt\n")):
                times.setdefault("report", time.perf_counter() - began)
            if "It takes no more than this" in line:
                times["shrunk"] = time.perf_counter() - began
    return [times.get(key, float("inf")) for key in ("report", "shrunk")]


def main(command: list[str]) -> None:
    for bug in PLANTED:
        with TemporaryDirectory() as name:
            folder = Path(name)
            sound, flawed = (
                paho_program(folder, each) if bug in BUGS else firmware_program(each)
                for each in (None, bug)
            )
            run_s = statistics.median(plain_run_s(command, folder, sound) for _ in SEEDS)
            searches = [search_s(command, folder, flawed, seed) for seed in SEEDS]
        report_s, shrunk_s = map(statistics.median, zip(*searches, strict=True))
        detail = f"s against {run_s:.2f} s"
        at_most(f"{bug}: time to the first report", report_s / run_s, 5, f"{report_s:.1f} {detail}")
        at_most(f"{bug}: to the shrunk schedule", shrunk_s / run_s, 25, f"{shrunk_s:.1f} {detail}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(COMMAND))
