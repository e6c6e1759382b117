"""Figures over runs, with 95% confidence intervals.

Runs are independent, but the machines of one run are not. So each interval counts runs.
"""

import math
import re
from collections.abc import Sequence
from statistics import fmean
from statistics import median as middle

import numpy as np
from pydantic import BaseModel, ConfigDict

_TAIL = 0.025


class Estimate(BaseModel):
    """`low` and `high` are None when there are too few runs for an interval."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def ends(self) -> tuple[float, float]:
        """The ends of the interval, or the value twice if there is none."""
        if self.low is None or self.high is None:
            return self.value, self.value
        return self.low, self.high

    def text(self, form: str) -> str:
        """The value, and on a second line the interval, if that has any width.

        `form` is a format such as ",.0f".
        """
        if form == ",.0f" and abs(self.value) < 10 and not self.value.is_integer():
            form = ".2f"
        text = _number(self.value, form)
        if self.low is not None and self.high is not None and self.low < self.high:
            text += f"\n{_number(self.low, form)}–{_number(self.high, form)}"
        return re.sub(r"e\+0?", "e", text)


def _number(value: float, form: str) -> str:
    """A share gets enough decimals that it shows as 0% or 100% only if it is exactly that."""
    if form.endswith("%") and 0 < value < 1:
        margin = 100 * min(value, 1 - value)
        form = f".{next((n for n in range(1, 6) if round(margin, n + 1) >= 10**-n), 6)}%"
    return f"{value:z{form}}"


def mean(
    values: Sequence[float], among: int = 1, least: float = -math.inf, most: float = math.inf
) -> Estimate:
    """The mean, with Student's interval, widened by Bonferroni's rule to cover `among` means.

    The interval is cut off at `least` and `most`, if no value can lie beyond those.
    """
    runs, value = len(values), fmean(values)
    if runs < 2:
        return Estimate(value=value)
    from scipy.special import stdtrit

    error = np.std(values, ddof=1) / math.sqrt(runs)
    margin = stdtrit(runs - 1, 1 - _TAIL / among) * error
    return Estimate(value=value, low=max(value - margin, least), high=min(value + margin, most))


def largest_mean(samples: Sequence[Sequence[float]]) -> Estimate:
    """The largest of several means. If all of their intervals hold, so does this one."""
    means = [mean(sample, among=len(samples)) for sample in samples]
    value = max(each.value for each in means)
    lows = [each.low for each in means if each.low is not None]
    highs = [each.high for each in means if each.high is not None]
    if len(lows) < len(means):
        return Estimate(value=value)
    return Estimate(value=value, low=max(lows), high=max(highs))


def share(hits: float, runs: int) -> Estimate:
    """hits/runs, with Clopper and Pearson's interval. One run may add a fraction of a hit."""
    if runs < 2:
        return Estimate(value=hits)
    from scipy.special import betaincinv

    return Estimate(
        value=hits / runs,
        low=betaincinv(hits, runs - hits + 1, _TAIL) if hits else 0.0,
        high=betaincinv(hits + 1, runs - hits, 1 - _TAIL) if hits < runs else 1.0,
    )


def median(by_run: Sequence[Sequence[float]]) -> Estimate | None:
    """The median of all values, with the sign test's interval if there are enough runs."""
    values = sorted(value for run in by_run for value in run)
    runs = sum(map(bool, by_run))
    if not values:
        return None
    if 0.5**runs > _TAIL:
        return Estimate(value=middle(values))
    from scipy.special import bdtr

    rank = int(np.count_nonzero(bdtr(np.arange(runs), runs, 0.5) <= _TAIL))
    skipped = (rank - 1) * len(values) // runs
    return Estimate(value=middle(values), low=values[skipped], high=values[-1 - skipped])
