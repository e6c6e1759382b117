"""The results page's generator still runs. Its figures come from `make results`."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_quick_page_has_the_sections_and_plots_of_the_published_one(tmp_path):
    command = sys.executable, "-m", "benchmarks.results", "--quick", "--docs", tmp_path
    subprocess.run(command, cwd=ROOT, check=True)

    def outline(docs):
        page = (docs / "internals/results.md").read_text(encoding="utf-8")
        plots = re.findall(r"\(\.\./(images/results/.+?)\)", page)
        assert sorted(docs / plot for plot in plots) == sorted(docs.glob("images/results/*"))
        return re.findall(r"(?m)^## .*", page), plots

    assert outline(tmp_path) == outline(ROOT / "docs")

    def without_figures(docs):
        return re.sub(r"\d[\d,]*", "", (docs / "guides/drift.md").read_text(encoding="utf-8"))

    assert without_figures(tmp_path) == without_figures(ROOT / "docs")
