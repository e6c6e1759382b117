"""One look for the page's plots and tables."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from banditfleet.simulation.estimates import Estimate

_STYLE = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    # Okabe and Ito's colours, which colour-blind readers can tell apart.
    "axes.prop_cycle": "cycler(color=['#0072B2', '#D55E00', '#009E73', '#CC79A7', '#E69F00'])",
    "font.size": 9,
    "grid.color": "0.92",
    "legend.frameon": False,
    "lines.markersize": 4,
    "svg.hashsalt": "banditfleet",  # the same numbers give the same file
}


@contextmanager
def figure(folder: Path, name: str, columns: int = 1) -> Iterator[Any]:
    """The axes, or an array of `columns` of them. The plot is saved as NAME.svg on leaving."""
    with matplotlib.style.context(_STYLE):
        plot = Figure(figsize=(5.5 if columns == 1 else 4.2 * columns, 3.4), layout="constrained")
        yield plot.subplots(1, columns)
        plot.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


def curve(axes: Axes, x: Sequence[float], y: Sequence[Estimate], label: str, **look: Any) -> None:
    """A line through the estimates, in a band of their intervals."""
    (line,) = axes.plot(x, [point.value for point in y], label=label, **{"marker": "o", **look})
    lows, highs = [point.low for point in y], [point.high for point in y]
    axes.fill_between(x, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Markdown, with every column but the first set to the right."""
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def power(number: int) -> str:
    """10⁵ for 100,000."""
    return "10" + str(len(str(number)) - 1).translate(str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"))
