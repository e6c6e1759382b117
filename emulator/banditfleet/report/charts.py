"""The two kinds of picture. templates/parts.html draws them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from banditfleet.report.axes import Axis

_MOST_LANES = 5
_FIRST_CLAIMS = 6
_CHAR_WIDTH = 2.4  # as a percentage of a plot on a phone


@dataclass(frozen=True)
class Curve:
    """`style` holds CSS classes: a colour from c0 to c7, `quiet` or `bad`; `dashed`; `area`."""

    label: str
    x: Sequence[float]
    y: Sequence[float]  # a NaN leaves a gap
    style: str = "c0"
    band: Sequence[tuple[float, float]] = ()  # the low and the high at each x
    dots: Sequence[str] = ()  # what each point says when pointed at


class Mark(NamedTuple):
    """A moment on the x axis."""

    x: float
    kind: str  # a CSS class
    label: str


class Flag(NamedTuple):
    """A mark in place. It has no label if that would cover another."""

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
        """The first few marks have the first claim on room."""
        lanes: list[list[tuple[float, float]]] = [[] for _ in range(_MOST_LANES)]
        # From right to left, so that a later mark's line does not cross an earlier one's label.
        first = sorted(self.marks[:_FIRST_CLAIMS], reverse=True)
        flags = [self._place(mark, lanes) for mark in (*first, *self.marks[_FIRST_CLAIMS:])]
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
