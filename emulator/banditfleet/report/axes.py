"""Scales. A position is a percentage, so a chart fits any width and its text keeps its size."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

_STEPS = 5  # as many labels as a phone has room for
_TICK_ROOM = 15  # in percent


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
    """An axis with just these ends, such as one of rounds."""
    high = high if high > low else low + 1
    step = max(_step(high - low), 1) if whole else _step(high - low)
    ticks = [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    far_out = high > 50 * step  # where 20.2k and 20.4k would be hard to tell apart
    return Axis(
        title, low, high, {t: f"{t:,.0f}" if whole and far_out else short(t) for t in ticks}
    )


def around(title: str, values: Iterable[float], label: Callable[[float], str] = short) -> Axis:
    """The axis with round ends that holds `values`."""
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
