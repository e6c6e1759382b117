"""A sweep's figures against the settings that it varies."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from banditfleet.report import axes
from banditfleet.report.charts import Chart, Curve, Gauge, Span
from banditfleet.sweep import Cell, Estimate
from banditfleet.sweep.result import value_text

MOST_CURVES = 8

_MOST_SPANS = 40
_MOST_DOTS = 40
_MOST_POINTS = 500
_TITLES = {
    "faulty caught": "share of faulty machines caught",
    "median round": "median round of exclusion",
    "runs wronging": "share of runs that convicted an honest machine",
    "spent": "mean divergence spent, in nats",
    "wrong": "share of wrong answers",
}


class Picture(NamedTuple):
    drawing: Chart | Gauge
    left_out: int  # curves or settings for which there was no room


class _Point(NamedTuple):
    settings: dict[str, Any]
    estimate: Estimate
    text: str

    @property
    def ends(self) -> tuple[float, float]:
        value, low, high = self.estimate.value, self.estimate.low, self.estimate.high
        return (value, value) if low is None or high is None else (low, high)


def pictures(vary: dict[str, list[Any]], cells: Sequence[Cell]) -> list[Picture]:
    """One for each figure: curves along the numeric key with most values, or else intervals."""
    numeric = [
        key
        for key, values in vary.items()
        if all(type(value) in (int, float) for value in values) and len(set(values)) > 1
    ]
    key = max(numeric, key=lambda key: len(vary[key]), default=None)
    figures: dict[tuple[str, str], list[_Point]] = defaultdict(list)
    for cell in cells:
        for heading, (estimate, form) in cell.figures.columns().items():
            if estimate:
                text = estimate.text(form).replace("\n", ", within ")
                figures[heading, form].append(_Point(cell.settings, estimate, text))
    # A curve keeps its colour from one picture to the next.
    labels = list(dict.fromkeys(setting_text(cell.settings, but=key) for cell in cells))
    drawn = []
    for (heading, form), points in figures.items():
        scale = _scale(_TITLES.get(heading, heading), form, points)
        if key is None:
            drawn.append(_gauge(scale, points))
        else:
            drawn.append(_chart(axes.through(key, vary[key]), scale, labels, points))
    return drawn


def setting_text(settings: dict[str, Any], but: str | None = None) -> str:
    return ", ".join(f"{key} = {value_text(each)}" for key, each in settings.items() if key != but)


def _chart(x: axes.Axis, y: axes.Axis, labels: list[str], points: list[_Point]) -> Picture:
    by_label = defaultdict(list)
    for point in sorted(points, key=lambda point: point.settings[x.title]):
        by_label[setting_text(point.settings, but=x.title)].append(point)
    curves = []
    for place, label in enumerate(labels[:MOST_CURVES]):
        if own := by_label[label][:: len(by_label[label]) // _MOST_POINTS + 1]:
            at = [point.settings[x.title] for point in own]
            values, band = [point.estimate.value for point in own], [point.ends for point in own]
            dots = [point.text for point in own] if len(own) <= _MOST_DOTS else []
            curves.append(Curve(label, at, values, f"c{place}", band, dots))
    return Picture(Chart(x, y, curves), max(len(labels) - MOST_CURVES, 0))


def _gauge(scale: axes.Axis, points: list[_Point]) -> Picture:
    spans = [
        Span(setting_text(point.settings), point.text, *point.ends, point.estimate.value)
        for point in points[:_MOST_SPANS]
    ]
    return Picture(Gauge(scale, spans), len(points) - len(spans))


def _scale(title: str, form: str, points: list[_Point]) -> axes.Axis:
    ends = [end for point in points for end in point.ends]
    if form.endswith("%"):
        return axes.around(title, [0, *ends], axes.percent)
    if min(ends) > 0 and max(ends) >= 50 * min(ends):
        return axes.decades(title, ends)
    return axes.around(title, [0, *ends])
