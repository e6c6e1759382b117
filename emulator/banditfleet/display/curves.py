"""A sweep's curves along the run, with one for each setting."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from banditfleet.display import charts
from banditfleet.display.charts import Axis, Chart, Curve
from banditfleet.simulation.estimates import Estimate
from banditfleet.simulation.grid import Cell, CurveKind
from banditfleet.simulation.result import Sweep, settings_text

MOST_CURVES = 8
_MOST_PANELS = 8

_Points = dict[int, Estimate]


class Panel(NamedTuple):
    title: str  # the settings that its curves share
    charts: list[Chart]


class Panels(NamedTuple):
    drawn: list[Panel]
    left_out: int  # how many settings found no room


def panels(sweep: Sweep, cells: Sequence[Cell]) -> Panels:
    """One panel with a curve for each setting, or several on equal axes if there are too many."""
    groups = {
        title: {label: sweep.mean_curves(cell) for label, cell in group.items()}
        for title, group in _grouped(sweep, cells).items()
    }
    shown = [curves for group in groups.values() for curves in group.values()]
    drawn = {title: Panel(title, []) for title in groups}
    for name, kind in sweep.task.CURVES.items():
        alike = [curves[name] for curves in shown if name in curves]
        is_flat = kind.is_share and not any(at.value for each in alike for at in each.values())
        if not alike or is_flat:
            continue
        axes = _axes(kind, alike)
        for title, group in groups.items():
            lines = [
                _line(label, f"c{place}", curves[name], axes[0])
                for place, (label, curves) in enumerate(group.items())
                if name in curves
            ]
            drawn[title].charts.extend([Chart(*axes, lines)] if lines else [])
    return Panels([panel for panel in drawn.values() if panel.charts], len(cells) - len(shown))


def _grouped(sweep: Sweep, cells: Sequence[Cell]) -> dict[str, dict[str, Cell]]:
    """The cells by their panel's title, and then by their curve's label.

    With several panels, the key that has the most values varies within each panel.
    """
    if len(cells) <= MOST_CURVES:
        return {"": {_label(cell.settings): cell for cell in cells}}
    vary, groups = sweep.grid.vary, defaultdict[str, list[Cell]](list)
    key = max(vary, key=lambda key: (len(vary[key]) <= MOST_CURVES, len(vary[key])))
    for cell in cells:
        groups[settings_text(cell.settings, but=key)].append(cell)
    return {
        title: {_label({key: cell.settings[key]}): cell for cell in _spaced(group)}
        for title, group in list(groups.items())[:_MOST_PANELS]
    }


def _label(settings: dict[str, Any]) -> str:
    """Shortens machines.flaky.noise.rate to rate, and policy.name to policy, unless two collide."""
    short = {key.removesuffix(".name").rpartition(".")[2]: each for key, each in settings.items()}
    return settings_text(short if len(short) == len(settings) else settings)


def _spaced(cells: list[Cell]) -> list[Cell]:
    """As many cells as a panel has room for, evenly spaced from the first to the last."""
    places = {round(n * (len(cells) - 1) / (MOST_CURVES - 1)) for n in range(MOST_CURVES)}
    return [cells[place] for place in sorted(places)]


def _axes(kind: CurveKind, curves: list[_Points]) -> tuple[Axis, Axis]:
    """An axis is logarithmic where a curve would otherwise hug the frame."""
    last = max(map(max, curves))
    linear = charts.exact("round", 0, last, whole=True)
    if kind.is_share:
        rises = [
            next(round for round, at in curve.items() if at.value >= peak / 2)
            for curve in curves
            if (peak := max(at.value for at in curve.values()))
        ]
        y = charts.around(kind.title, [0, 1], charts.percent)
        is_early = rises and min(rises) < last / 20
        return _log_rounds(curves, min(rises) / 8) if is_early else linear, y
    ends = [end for curve in curves for at in curve.values() for end in at.ends]
    finals = [curve[max(curve)].value for curve in curves]
    if min(finals) > 0 and max(finals) >= 50 * min(finals):
        y = charts.decades(f"{kind.title}, on a log scale", [min(finals) / 5, max(ends)])
        return _log_rounds(curves, 0), y
    return linear, charts.around(kind.title, [0, *(max(end, min(0, *finals)) for end in ends)])


def _log_rounds(curves: list[_Points], start: float) -> Axis:
    """A logarithmic axis from the last point up to `start`, or else at the first point."""
    rounds = sorted({round for curve in curves for round in curve})
    first, last = rounds[max(bisect(rounds, start) - 1, 0)], max(rounds[-1], 2)
    axis = charts.decades("round, on a log scale", [first, last])
    ticks = {tick: label for tick, label in axis.ticks.items() if first <= tick <= last}
    return Axis(axis.title, min(first, last - 1), last, ticks or {last: charts.short(last)}, True)


def _line(label: str, style: str, points: _Points, x: Axis) -> Curve:
    shown = {0: Estimate(value=0.0), **points} if x.low == 0 else points
    shown = {round: at for round, at in shown.items() if round >= x.low}
    has_band = any(at.low is not None for at in shown.values())
    band = [at.ends for at in shown.values()] if has_band else []
    return Curve(label, list(shown), [at.value for at in shown.values()], style, band)
