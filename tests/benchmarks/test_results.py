"""The results page's generator still runs. Its figures come from `make results`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import PAGE, PLOTS, write

DOCS = Path(__file__).parents[2] / "docs"


def prose(docs):
    page = (docs / PAGE).read_text(encoding="utf-8")
    return [re.sub(r"-?\d[\d,.]*", "0", line) for line in page.splitlines() if line[:1] != "|"]


def plots(docs):
    return sorted(plot.name for plot in (docs / PLOTS).iterdir())


def test_a_quick_page_has_the_prose_and_plots_of_the_published_one(tmp_path, monkeypatch):
    # Fitting the margins draws each plot a second time, and only moves what is drawn.
    monkeypatch.setattr(Figure, "get_layout_engine", lambda _: None)
    write(tmp_path, quick=True)
    assert prose(tmp_path) == prose(DOCS)
    shown = re.findall(rf"{PLOTS}/(.+?)\)", (DOCS / PAGE).read_text(encoding="utf-8"))
    assert plots(tmp_path) == plots(DOCS) == sorted(shown)
