"""`python -m benchmarks.results`."""

import argparse
import os
import time
from importlib import import_module
from pathlib import Path

from benchmarks.results import drift

DOCS = Path(__file__).parents[2] / "docs"
SECTIONS = (
    "attacks",
    "algorithm2",
    "verdicts",
    "corruption_budget",
    "hidden_faults",
    "wrong_exclusions",
    "covert",
)


def main() -> None:
    parser = argparse.ArgumentParser(description="Regenerate the docs' measured results.")
    parser.add_argument("--docs", type=Path, default=DOCS)
    parser.add_argument("--quick", action="store_true", help="few, short runs, to try the code")
    options = parser.parse_args()
    folder = options.docs / "images/results"
    for needed in (folder, options.docs / "guides", options.docs / "internals"):
        needed.mkdir(parents=True, exist_ok=True)

    start, sections = time.monotonic(), []
    prose = (DOCS / "guides/drift.md").read_text(encoding="utf-8").partition(drift.HEADING)[0]
    (options.docs / "guides/drift.md").write_text(
        prose + drift.measured(options.quick), encoding="utf-8"
    )
    for name in SECTIONS:
        sections.append(import_module(f"{__package__}.{name}").section(folder, options.quick))
        cpu_s = sum(os.times()[:2])
        print(f"{name}: done after {time.monotonic() - start:.0f} s ({cpu_s:.0f} s of CPU)")
    opening = (
        "# Results\n\n"
        "`make results` writes this page from the simulator. Every run is seeded, so the figures "
        "repeat on any hardware. Intervals and bands are 95% confidence intervals."
    )
    page = "\n\n".join(part.strip() for part in (opening, *sections))
    (options.docs / "internals/results.md").write_text(page + "\n", encoding="utf-8")


main()
