"""How fast `judge` is, and how it grows: `python -m benchmarks.judge`."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.targets import at_most

JUDGE = [sys.executable, "-m", "banditfleet", "judge"]
BASELINE = """
import sys, pandas
table = pandas.read_csv(sys.argv[1], index_col=0)
table.sub(table.median(axis=1), axis=0)
"""
# Writes a log in which a tenth of the sensors go wrong: half by an offset, and half by freezing.
# It runs in a process of its own, since a child's peak memory starts from its parent's.
WRITE = """
import sys
from tests.support.sensor_logs import sound
sensors, steps = map(int, sys.argv[2:])
log = sound(sensors, steps)
for sensor in range(0, sensors, 10):
    start = steps // 10 + sensor * steps // (2 * sensors)
    fault = slice(start, start + steps // 5), f"s{sensor}"
    log.loc[fault] = -1.0 if sensor % 20 else (log.loc[fault] + 6).round(2)
log.to_csv(sys.argv[1], index=False)
"""


def cost(*command: object) -> tuple[float, float, str]:
    """A whole process's CPU seconds, peak megabytes and output."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode in (0, 1), command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output


def judged(log: Path, sensors: int, steps: int) -> tuple[float, float]:
    cost(sys.executable, "-c", WRITE, log, sensors, steps)
    seconds, memory, output = cost(*JUDGE, log, "--json")
    assert output.count('"recovered"') == output.count('"rule"') == sensors // 10
    return seconds, memory


def against_pandas(measure: str, log: Path, seconds: float) -> None:
    baseline, _, _ = cost(sys.executable, "-c", BASELINE, log)
    at_most(f"Time against pandas, {measure}", seconds / baseline, 3, f"{seconds:.1f} s")


def main() -> None:
    small = Path("examples/greenhouse.csv")
    against_pandas("5 sensors × 504 steps", small, cost(*JUDGE, small)[0])
    with TemporaryDirectory() as folder:
        log = Path(folder, "log.csv")
        against_pandas("1,000 sensors × 10,000 steps", log, judged(log, 1_000, 10**4)[0])
        seconds, memory = judged(log, 100, 10**5)
        against_pandas("100 sensors × 100,000 steps", log, seconds)
        longer, more = judged(log, 100, 10**6)
        at_most("Time at ten times the steps", longer / seconds, 12, f"{longer:.0f} s")
        at_most("Peak memory at ten times the steps", more / memory, 12, f"{more:,.0f} MB")


if __name__ == "__main__":
    main()
