"""The report's size and memory on large runs: `python -m benchmarks.report`."""

import os
import random
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from banditfleet.display.report import REPORT_FILE
from banditfleet.record.folder import claim
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.hosting import SqliteJournal
from banditfleet_agent.journal import Batch, BatchHeader, MachineBatch
from benchmarks.targets import at_most
from tests.support.commands import COMMAND
from tests.support.records import recorded

BATCH = 1_000

# The largest page: long names, more arms than a heat map shows, and a verdict on every machine.
CROWDED = {
    "rounds": 200,
    "h": 1_000,
    "seed": 1,
    "arms": [arm / 30 for arm in range(30)],
    "exclusion": {"rules": "paper"},
    "machines": [{"id": "x" * 95, "count": 1_000}],
}


def long_run(folder: Path, rounds: int) -> Path:
    """An unfinished record of made-up pulls, since playing that many would take minutes."""
    scenario = {"rounds": rounds + 1, "h": 1, "arms": [0.9, 0.5], "machines": [{"id": "only"}]}
    exclusion = {"rules": "none", "check_every": BATCH}
    draw = random.Random(1)
    with claim(folder, load(scenario | {"exclusion": exclusion}, seed=1)) as record:
        journal = SqliteJournal(record.database, record.plan.machine_ids)
        for first in range(1, rounds, BATCH):
            arms = draw.choices([0, 1], [9, 1], k=BATCH)
            rewards = [float(draw.random() < scenario["arms"][arm]) for arm in arms]
            entry = MachineBatch(0, list(range(first, first + BATCH)), arms, rewards, arms)
            journal.write_batch(Batch(BatchHeader(first, first + BATCH - 1), [entry]), {})
        journal.commit()
    return folder


def report(folder: Path) -> tuple[float, int, float]:
    """The page's megabytes, and the command's peak memory and CPU seconds."""
    process = subprocess.Popen([*COMMAND, "report", folder], stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    return (folder / REPORT_FILE).stat().st_size / 1e6, usage.ru_maxrss, usage.ru_utime


def main() -> None:
    with TemporaryDirectory() as name:
        _, memory, _ = report(long_run(Path(name, "short"), 10**6))
        size, longer_memory, seconds = report(long_run(Path(name, "long"), 10**7))
        detail = f"{longer_memory / 1024:.0f} MB, in {seconds:.0f} s"
        at_most("Report's memory, 10^7 rounds against 10^6", longer_memory / memory, 1.2, detail)
        at_most("Report's size in MB, 10^7 rounds", size, 5)
        size, _, seconds = report(recorded(Path(name, "crowded"), CROWDED))
        at_most("Report's size in MB, 1,000 machines", size, 5, f"in {seconds:.1f} s")


if __name__ == "__main__":
    main()
