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

    def text(self, form: str) -> str:
        """The value, and the interval on a second line. `form` is a format such as ",.0f"."""
        text = f"{self.value:{form}}"
        if self.low is not None and self.high is not None:
            text += f"\n{self.low:{form}}–{self.high:{form}}"
        return re.sub(r"e\+0?", "e", text)


def mean(values: Sequence[float], among: int = 1) -> Estimate:
    """Student's interval, widened by Bonferroni's rule to hold for `among` means at once."""
    runs, value = len(values), fmean(values)
    if runs < 2:
        return Estimate(value=value)
    from scipy.special import stdtrit

    error = np.std(values, ddof=1) / math.sqrt(runs)
    margin = stdtrit(runs - 1, 1 - _TAIL / among) * error
    return Estimate(value=value, low=value - margin, high=value + margin)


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
    """Clopper and Pearson's interval. A run that is partly a hit counts as that part."""
    if runs < 2:
        return Estimate(value=hits)
    from scipy.special import betaincinv

    return Estimate(
        value=hits / runs,
        low=betaincinv(hits, runs - hits + 1, _TAIL) if hits else 0.0,
        high=betaincinv(hits + 1, runs - hits, 1 - _TAIL) if hits < runs else 1.0,
    )


def median(by_run: Sequence[Sequence[int]]) -> Estimate | None:
    """The median of all values, between the order statistics that the sign test gives."""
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
