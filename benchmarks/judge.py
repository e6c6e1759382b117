"""`judge` against pandas, in time and in memory: `python -m benchmarks.judge`."""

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
LONG_BASELINE = """
import sys, pandas
table = pandas.read_csv(sys.argv[1]).pivot(index="time", columns="sensor", values="value")
table.sub(table.median(axis=1), axis=0)
"""
FOLDER_BASELINE = """
import sys, pathlib, pandas
files = sorted(pathlib.Path(sys.argv[1]).iterdir())
table = pandas.concat(pandas.read_csv(file, index_col=0) for file in files)
table.sub(table.median(axis=1), axis=0)
"""
BASELINES = {"wide": BASELINE, "long": LONG_BASELINE, "daily files": FOLDER_BASELINE}
# Writes a log in which a tenth of the sensors go wrong: half by an offset, and half by freezing.
# It runs in a process of its own, since a child's peak memory starts from its parent's.
WRITE = """
import os, sys
from tests.support.sensor_logs import sound
path, shape, sensors, steps = *sys.argv[1:3], *map(int, sys.argv[3:])
log = sound(sensors, steps)
for sensor in range(0, sensors, 10):
    start = steps // 10 + sensor * steps // (2 * sensors)
    fault = slice(start, start + steps // 5), f"s{sensor}"
    log.loc[fault] = -1.0 if sensor % 20 else (log.loc[fault] + 6).round(2)
if shape == "long":
    log = log.melt("time", var_name="sensor").sort_values("time", kind="stable")
if shape == "daily files":
    os.mkdir(path)
    for day, rows in log.groupby(log["time"].dt.date):
        rows.to_csv(f"{path}/{day}.csv", index=False)
else:
    log.to_csv(path, index=False)
"""
LOGS = [
    ("wide", 5, 500),
    ("wide", 5, 10**6),
    ("wide", 1_000, 10**4),
    ("wide", 100, 10**5),
    ("long", 20, 10**5),
    ("daily files", 5, 144_000),  # 1,000 of them
    ("wide", 100, 10**6),
]


def cost(*command: object) -> tuple[float, float, str]:
    """A whole process's CPU seconds, peak megabytes and output."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode in (0, 1), command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output


def compare(log: Path, shape: str, sensors: int, steps: int) -> None:
    """Each side's best of a few runs, taken in turn."""
    cost(sys.executable, "-c", WRITE, log, shape, sensors, steps)
    baseline = BASELINES[shape]
    ours, theirs = [], []
    for _ in range(1 if sensors * steps > 10**7 else 3):
        seconds, memory, output = cost(*JUDGE, log, "--json")
        assert output.count('"recovered"') == output.count('"rule"') == -(-sensors // 10)
        ours.append((seconds, memory))
        theirs.append(cost(sys.executable, "-c", baseline, log)[:2])
    (seconds, memory), (their_seconds, their_memory) = min(ours), min(theirs)
    size = f"{sensors:,} × {steps:,}, {shape}"
    at_most(f"Time against pandas, {size}", seconds / their_seconds, 2, f"{seconds:.1f} s")
    at_most(f"Peak memory against pandas, {size}", memory / their_memory, 2, f"{memory:,.0f} MB")


def main() -> None:
    for shape, sensors, steps in LOGS:
        with TemporaryDirectory() as folder:
            compare(Path(folder, "log"), shape, sensors, steps)


if __name__ == "__main__":
    main()
