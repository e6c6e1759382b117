"""Shows a sweep: its table in the terminal, and the sentences and charts of its report."""

import json
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Column, Table
from rich.text import Text

from banditfleet.display import charts
from banditfleet.display.charts import Chart, Curve, Gauge, Span, histogram
from banditfleet.display.curves import MOST_CURVES, panels
from banditfleet.display.text import counted
from banditfleet.scenario.plans import SCENARIO_FILE
from banditfleet.simulation.estimates import Estimate
from banditfleet.simulation.grid import Cell
from banditfleet.simulation.result import Sweep, settings_text

_MOST_SPANS = 40
_MOST_DOTS = 40
_MOST_POINTS = 500
_LABEL_WIDTH = 20  # a longer label may wrap to make room for the figures


class Picture(NamedTuple):
    drawing: Chart | Gauge
    left_out: int  # curves or settings for which there was no room


class _Point(NamedTuple):
    settings: dict[str, Any]
    estimate: Estimate
    text: str


def show(sweep: Sweep) -> Iterator[RenderableType]:
    """For the terminal. Names and values go in as `Text`, so that none is read as markup."""
    if cells := sweep.cells:
        yield _FittedTable(sweep.table(), len(sweep.grid.vary))
        yield Text("\n".join(["", sweep.caption, *sweep.task.notes(sweep.grid, cells)]), "dim")
        yield from sweep.task.details(sweep.grid, cells)


@dataclass(frozen=True)
class _FittedTable:
    """Columns that do not fit the terminal go on in another table, which repeats the labels."""

    rows: list[list[str]]  # the headings come first
    labels: int

    def __rich_console__(
        self, console: Console, options: ConsoleOptions
    ) -> Iterator[RenderableType]:
        unbounded, first = options.update_width(sys.maxsize), self.labels
        for end in range(first + 2, len(self.rows[0]) + 1):
            narrowest = self._part(first, end, label_width=_LABEL_WIDTH)
            if console.measure(narrowest, options=unbounded).maximum > options.max_width:
                yield from (self._part(first, end - 1), "")
                first = end - 1
        yield self._part(first, None)

    def _part(self, first: int, end: int | None, label_width: int | None = None) -> Table:
        rows = (row[: self.labels] + row[first:end] for row in self.rows)
        table = terminal_table(*rows, labels=self.labels)
        for column in table.columns[: self.labels]:
            column.max_width = label_width
        return table


def terminal_table(headings: Sequence[str], *rows: Sequence[str], labels: int) -> Table:
    """Only the first `labels` columns may wrap, so that a narrow terminal cuts off no figure."""
    columns = (
        Column(Text(heading.replace(".", ".\n")), overflow="fold")
        if position < labels
        else Column(Text(heading.replace(" ", "\n")), justify="right", no_wrap=True)
        for position, heading in enumerate(headings)
    )
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in rows:
        texts = [Text(entry) for entry in row]
        for text in texts:
            text.highlight_regex(r"\n.*", "dim")
        table.add_row(*texts)
    return table


def sweep_page(sweep: Sweep) -> dict[str, Any]:
    cells = sweep.cells
    watched = [(settings_text(cell.settings), cell.warden) for cell in cells if cell.warden]
    return {
        "sweep": sweep,
        "seed": sweep.grid.seed,
        "answer": list(_answer(sweep, cells)),
        "panels": panels(sweep, cells),
        "pictures": _pictures(sweep, cells) if sweep.grid.vary else [],
        "spread": _spread(sweep) if not sweep.grid.vary and sweep.done > 1 else None,
        "wardens": [(setting, _roc(watches)) for setting, watches in watched[:MOST_CURVES]],
        "table": sweep.table(),
        "command": _command(sweep),
        "has_class_object": '"__main__:' in json.dumps([sweep.grid.scenario, sweep.grid.vary]),
    }


def _pictures(sweep: Sweep, cells: Sequence[Cell]) -> list[Picture]:
    """A picture for each column of the table.

    It has curves along the numeric key with the most values. If no varied key is numeric, it has
    an interval for each cell.
    """
    vary = sweep.grid.vary
    numeric = [
        key
        for key, values in vary.items()
        if all(type(value) in (int, float) for value in values) and len(set(values)) > 1
    ]
    key = max(numeric, key=lambda key: len(vary[key]), default=None)
    figures: dict[tuple[str, str], list[_Point]] = defaultdict(list)
    for cell, columns in zip(cells, sweep.columns(cells), strict=True):
        for heading, (estimate, form) in columns.items():
            if estimate:
                text = estimate.text(form).replace("\n", ", within ")
                figures[heading, form].append(_Point(cell.settings, estimate, text))
    # A curve keeps its colour from one picture to the next.
    labels = list(dict.fromkeys(settings_text(cell.settings, but=key) for cell in cells))
    drawn = []
    for (heading, form), points in figures.items():
        scale = _scale(sweep.task.AXIS_TITLES.get(heading, heading), form, points)
        if key is None:
            drawn.append(_gauge(scale, points))
        else:
            drawn.append(_chart(charts.through(key, vary[key]), scale, labels, points))
    return drawn


def _chart(x: charts.Axis, y: charts.Axis, labels: list[str], points: list[_Point]) -> Picture:
    by_label = defaultdict(list)
    for point in sorted(points, key=lambda point: point.settings[x.title]):
        by_label[settings_text(point.settings, but=x.title)].append(point)
    curves = []
    for place, label in enumerate(labels[:MOST_CURVES]):
        if own := by_label[label][:: len(by_label[label]) // _MOST_POINTS + 1]:
            at = [point.settings[x.title] for point in own]
            values, band = (
                [point.estimate.value for point in own],
                [point.estimate.ends for point in own],
            )
            dots = [point.text for point in own] if len(own) <= _MOST_DOTS else []
            curves.append(Curve(label, at, values, f"c{place}", band, dots))
    return Picture(Chart(x, y, curves), max(len(labels) - MOST_CURVES, 0))


def _gauge(scale: charts.Axis, points: list[_Point]) -> Picture:
    spans = [
        Span(settings_text(point.settings), point.text, *point.estimate.ends, point.estimate.value)
        for point in points[:_MOST_SPANS]
    ]
    return Picture(Gauge(scale, spans), len(points) - len(spans))


def _scale(title: str, form: str, points: list[_Point]) -> charts.Axis:
    ends = [end for point in points for end in point.estimate.ends]
    if form.endswith("%"):
        return charts.around(title, [0, *ends], charts.percent)
    if min(ends) > 0 and max(ends) >= 50 * min(ends):
        return charts.decades(title, ends)
    return charts.around(title, [0, *ends])


def _answer(sweep: Sweep, cells: Sequence[Cell]) -> Iterator[str]:
    """The sentences at the top of the report."""
    if not cells:
        yield "No run of this sweep has finished yet."
        return
    what = sweep.task.COST_TITLE
    costs = [getattr(cell.figures, sweep.task.COST) for cell in cells]
    runs = sum(cell.runs for cell in cells)
    if len(cells) == 1:
        yield f"{what} is {_with_interval(costs[0])} over {counted(runs, 'run')}."
    else:
        values = [cost.value for cost in costs]
        yield f"{what} ranges from {min(values):,.0f} to {max(values):,.0f}."
        lowest, highest = (
            settings_text(cells[values.index(pick(values))].settings) for pick in (min, max)
        )
        yield f"It is lowest with {lowest}, and highest with {highest}."
    yield from sweep.task.error_counts(sweep.grid, cells)
    if sweep.done < sweep.total:
        yield f"The sweep is unfinished, with {sweep.done:,} of its {sweep.total:,} runs."


def _with_interval(estimate: Estimate) -> str:
    if estimate.high is None:
        return f"{estimate.value:,.0f}"
    return f"{estimate.value:,.0f} ± {estimate.high - estimate.value:,.0f}"


def _spread(sweep: Sweep) -> Chart:
    """A histogram of the runs' regret, or of the task's other cost."""
    key = sweep.task.COST
    values = [row[key] for row in sweep.rows()]
    x = charts.around(key, values)
    counts, edges = np.histogram(values, min(len(values) // 4 + 4, 40), (x.low, x.high))
    curve = histogram("", edges.tolist(), counts.tolist())
    return Chart(x, charts.around("runs", [5, *curve.y]), [curve])


def _roc(watches: dict[str, Any]) -> Chart:
    """The warden's detections against its false alarms, with a curve for each mode."""
    curves = [Curve("guessing", [0, 1], [0, 1], "quiet dashed")]
    for place, (mode, watch) in enumerate(watches.items()):
        false_alarms, detections = zip(*watch["roc"], strict=True)
        label = f"{mode}: error {watch['error']:.2f}"
        curves.append(Curve(label, false_alarms, detections, f"c{place}"))
    x, y = (
        charts.around(title, [0, 1], charts.percent) for title in ("false alarms", "detections")
    )
    return Chart(x, y, curves)


def _command(sweep: Sweep) -> str:
    """The command that repeats the sweep, from within its folder."""
    grid = sweep.grid
    words = ["banditfleet", "simulate", SCENARIO_FILE, "--runs", str(grid.runs)]
    for key, values in grid.vary.items():
        words += ["--vary", f"{key}={','.join(map(_toml, values))}"]
    return shlex.join(words + ["--universal"] * grid.universal + ["--warden"] * bool(sweep.wardens))


def _toml(value: object) -> str:
    """A value on one line, as `--vary` takes it. tomli-w would spread a list over several."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{_toml(key)}={_toml(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
