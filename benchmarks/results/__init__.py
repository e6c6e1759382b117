"""Writes docs/internals/results.md and its plots.

Each module's `section(folder, quick)` plays its runs, saves its plots in `folder`, and returns one
part of the page.
"""

import time
from importlib import import_module
from pathlib import Path

PAGE, PLOTS = "internals/results.md", "images/results"
SECTIONS = (
    "attacks",
    "algorithm2",
    "verdicts",
    "corruption_budget",
    "hidden_faults",
    "wrong_exclusions",
    "drift",
    "trials",
    "covert",
)
OPENING = (
    "# Results\n\n"
    "`make results` writes this page from the simulator. Every run is seeded, so the figures "
    "repeat on any hardware. Intervals and bands are 95% confidence intervals."
)


def write(docs: Path, quick: bool) -> None:
    for folder in (docs / PLOTS, (docs / PAGE).parent):
        folder.mkdir(parents=True, exist_ok=True)
    start, parts = time.monotonic(), [OPENING]
    for name in SECTIONS:
        parts.append(import_module(f"{__name__}.{name}").section(docs / PLOTS, quick).strip())
        print(f"{name}: done after {time.monotonic() - start:.0f} s")
    (docs / PAGE).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
