"""`python -m benchmarks.results`."""

import argparse
import os
import platform
import time
from importlib import import_module
from pathlib import Path

from banditfleet.simulator.threads import usable_cores

SECTIONS = ("attacks", "corruption_budget", "hidden_faults", "wrong_exclusions", "covert")


def main() -> None:
    parser = argparse.ArgumentParser(description="Regenerate the results page and its plots.")
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
    parser.add_argument("--quick", action="store_true", help="few, short runs, to try the code")
    options = parser.parse_args()
    folder = options.docs / "results"
    folder.mkdir(parents=True, exist_ok=True)

    start, sections = time.monotonic(), []
    for name in SECTIONS:
        sections.append(import_module(f"{__package__}.{name}").section(folder, options.quick))
        cpu_s = sum(os.times()[:2])
        print(f"{name}: done after {time.monotonic() - start:.0f} s ({cpu_s:.0f} s of CPU)")
    opening = (
        "# Results\n\n"
        "`make results` writes this page from the simulator. Every run is seeded, so the figures "
        "repeat. "
        f"It took {cpu_s / 60:.1f} minutes of processor time, shared among {usable_cores()} cores "
        f"({platform.system()}, Python {platform.python_version()}). "
        "Intervals and bands are 95% confidence intervals."
    )
    page = "\n\n".join(part.strip() for part in (opening, *sections))
    (options.docs / "results.md").write_text(page + "\n", encoding="utf-8")


main()
