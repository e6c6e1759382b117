"""Axes, line charts and gauges, as the data that templates/parts.html draws."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

_STEPS = 5  # as many labels as a phone has room for
_TICK_ROOM = 15  # the least distance between two ticks, in percent of the axis


def short(value: float) -> str:
    """A tick's label: 0.25, 500, 20k, 1.5M, 1e-8."""
    for suffix, size in ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3):
        if size <= abs(value) < 1e15:
            return f"{value / size:g}{suffix}"
    return f"{value:zg}".replace("e-0", "e-")


def percent(value: float) -> str:
    return f"{100 * value:zg}%"


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]
    logarithmic: bool = False

    def at(self, value: float) -> float:
        """From 0 at `low` to 100 at `high`. A value beyond an end lands on it."""
        low, high = self.low, self.high
        value = min(max(value, low), high)
        if self.logarithmic:
            low, high, value = math.log(low), math.log(high), math.log(value)
        return round(100 * (value - low) / (high - low), 2)


def exact(title: str, low: float, high: float, *, whole: bool = False) -> Axis:
    """An axis that ends exactly at `low` and `high`, such as one of rounds."""
    high = high if high > low else low + 1
    step = max(_step(high - low), 1) if whole else _step(high - low)
    ticks = [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    far_out = high > 50 * step  # where 20.2k and 20.4k would be hard to tell apart
    return Axis(
        title, low, high, {t: f"{t:,.0f}" if whole and far_out else short(t) for t in ticks}
    )


def around(title: str, values: Iterable[float], label: Callable[[float], str] = short) -> Axis:
    """The shortest axis that holds `values` and ends at round numbers."""
    finite = [value for value in values if math.isfinite(value)] or [0.0]
    low, high = min(finite), max(finite)
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-300):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if abs(low) > 1e-300 else (0, 1)
    step = _step(high - low)
    steps = range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    return Axis(
        title, steps[0] * step, steps[-1] * step, {n * step: label(n * step) for n in steps}
    )


def decades(title: str, values: Iterable[float], label: Callable[[float], str] = short) -> Axis:
    """The logarithmic axis that holds `values`, which are positive."""
    powers = [math.log10(value) for value in values]
    first = math.floor(min(powers) + 1e-9)
    last = max(math.ceil(max(powers) - 1e-9), first + 1)
    ticks = [10.0**n for n in range(first, last + 1, math.ceil((last - first) / _STEPS))]
    return Axis(title, 10.0**first, 10.0**last, {tick: label(tick) for tick in ticks}, True)


def through(title: str, values: Iterable[float]) -> Axis:
    """The axis from the least of two or more `values` to the greatest, with ticks on them."""
    ordered = sorted(values)
    low, high = ordered[0], ordered[-1]
    axis = Axis(title, low, high, {low: short(low)}, logarithmic=low > 0 and high >= 10 * low)
    for value in ordered[1:]:
        if axis.at(value) - axis.at(max(axis.ticks)) >= _TICK_ROOM:
            axis.ticks[value] = short(value)
    return axis


def _step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / _STEPS))
    return next(n * power for n in (1, 2, 5, 10) if span / (n * power) <= _STEPS + 1e-9)


_MOST_LANES = 5
_PLACED_FIRST = 6
_CHAR_WIDTH = 3.0  # as a percentage of a plot on a phone


@dataclass(frozen=True)
class Curve:
    """`style` holds CSS classes: a colour from c0 to c7, `quiet` or `bad`; `dashed`; `area`."""

    label: str
    x: Sequence[float]
    y: Sequence[float]  # a NaN leaves a gap
    style: str = "c0"
    band: Sequence[tuple[float, float]] = ()  # the low and the high at each x
    dots: Sequence[str] = ()  # each point's tooltip


class Mark(NamedTuple):
    """A moment on the x axis."""

    x: float
    kind: str  # a CSS class
    label: str


class Flag(NamedTuple):
    """A mark as it is drawn. Labels are stacked in lanes, and one that finds no room is dropped."""

    at: float
    mark: Mark
    lane: int
    label: str
    leftward: bool


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    curves: Sequence[Curve]
    marks: Sequence[Mark] = ()
    shade: tuple[float, float] | None = None
    periods: Sequence[tuple[float, float]] = ()  # stretches of x to point out

    def line(self, curve: Curve) -> str:
        """SVG path data, in a box of 100 by 100."""
        steps, move = [], "M"
        for x, y in zip(curve.x, curve.y, strict=True):
            if math.isnan(y):
                move = "M"
            else:  # h0 gives a lone point its round cap
                steps.append(f"{move}{self._point(x, y)}{'h0' * (move == 'M')}")
                move = "L"
        return "".join(steps)

    def outline(self, curve: Curve) -> str:
        """The corners of the curve's band."""
        ends = list(zip(curve.x, curve.band, strict=True))
        lower = [self._point(x, low) for x, (low, _) in ends]
        return " ".join(lower + [self._point(x, high) for x, (_, high) in reversed(ends)])

    @cached_property
    def flags(self) -> list[Flag]:
        """The marks are in order of importance, so the first few are placed before the rest."""
        lanes: list[list[tuple[float, float]]] = [[] for _ in range(_MOST_LANES)]
        # From right to left, so that a later mark's line does not cross an earlier one's label.
        first = sorted(self.marks[:_PLACED_FIRST], reverse=True)
        flags = [self._place(mark, lanes) for mark in (*first, *self.marks[_PLACED_FIRST:])]
        bare = {(flag.mark.kind, round(flag.at)): flag for flag in flags if not flag.label}
        return [*bare.values(), *(flag for flag in flags if flag.label)]

    @property
    def lanes(self) -> int:
        return max((flag.lane for flag in self.flags), default=0)

    def _place(self, mark: Mark, lanes: list[list[tuple[float, float]]]) -> Flag:
        at, label = self.x.at(mark.x), mark.label
        width = _CHAR_WIDTH * (len(label) + 1)
        start, end = (at - width, at) if at + width > 100 and at > 50 else (at, at + width)
        for lane, taken in enumerate(lanes, 1):
            if all(end < left or start > right for left, right in taken):
                taken.append((start, end))
                return Flag(at, mark, lane, label, start < at)
        return Flag(at, mark, 0, "", False)

    def _point(self, x: float, y: float) -> str:
        return f"{self.x.at(x):g},{100 - self.y.at(y):.4g}"


class Span(NamedTuple):
    """One row of a gauge. An infinite end is drawn as running off the scale."""

    label: str
    text: str
    low: float
    high: float
    point: float | None = None
    style: str = "c0"


class Gauge(NamedTuple):
    """Intervals, one under another on one scale."""

    axis: Axis
    spans: Sequence[Span]


class Tile(NamedTuple):
    """A figure that heads a page or a section."""

    value: str
    label: str


def histogram(label: str, edges: Sequence[float], counts: Iterable[float]) -> Curve:
    heights = [0.0, *(count for count in counts for _ in range(2)), 0.0]
    return Curve(label, [edge for edge in edges for _ in range(2)], heights, "c0 area")
