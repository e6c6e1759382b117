"""Tells what kind of fault an episode is, and says it in words."""

from typing import Literal, NamedTuple

import numpy as np

from banditfleet.sensors.judging.episodes import Span
from banditfleet.sensors.judging.findings import Findings
from banditfleet.sensors.judging.middle import line_through, quantile, sample, wrapped
from banditfleet.sensors.judging.scale import LASTING
from banditfleet.sensors.judging.units import factor, roughly, size
from banditfleet.sensors.reading.series import runs
from banditfleet_core.arrays import Floats, Ints

Kind = Literal["offset", "gain", "drift", "noise", "dropouts", "stuck", "lag"]

_MOSTLY = 0.8  # the share of offsets on one side that makes a sensor read high or low
_LAGS = 64  # tried at once


class Fault(NamedTuple):
    kind: Kind
    did: str  # for an episode that is over: "read 4 above the others"
    has_done: str  # for one that lasts: "has read 4 above the others"
    afterword: str = ""  # follows the times

    def sentence(self, start: str, end: str | None) -> str:
        what = f"{self.did} from {start} to {end}" if end else f"{self.has_done} since {start}"
        return what + self.afterword


def _read(kind: Kind, how: str) -> Fault:
    return Fault(kind, f"read {how}", f"has read {how}")


def _was(kind: Kind, how: str) -> Fault:
    return Fault(kind, f"was {how}", f"has been {how}")


def _did(kind: Kind, what: str, afterword: str = "") -> Fault:
    return Fault(kind, what, f"has {what}", afterword)


def fault_of(found: Findings, sensor: int, span: Span) -> Fault:
    steps = np.arange(span.start, span.stop)
    steps = steps[~np.isnan(found.table.values[sensor, steps])]
    readings = found.table.values[sensor, steps]
    commonest = np.sort(readings)[len(readings) // 2]
    if not found.table.fresh[sensor, steps[1:]].any():
        return _did("stuck", f"reported no change from {_shown(found, commonest)}")

    compared = steps[found.active[steps] & ~np.isnan(found.median[steps])]
    offsets = found.offsets(sensor, compared)
    # A steady offset from a steady quantity does not move either, but that is not being stuck.
    others_move = not len(offsets) or np.ptp(found.median[compared]) > 0
    still = readings == commonest
    share = still[found.active[steps]].mean() if len(offsets) else 1.0  # all rest at night
    is_long = span.lasts or np.diff(runs(still)).max() >= LASTING
    if not len(offsets) or (others_move and is_long and share >= 2 / 3):
        stuck = f"stuck at {_shown(found, commonest)}"
        if still.argmax() < LASTING or not len(offsets):
            return _was("stuck", stuck if share >= 0.95 else f"mostly {stuck}")
        fault = _shape(found, sensor, compared, may_lag=False)
        return fault._replace(kind="stuck", afterword=f", and got {stuck}")
    dropouts = _dropouts(found, sensor, compared, offsets) if others_move else None
    return dropouts or _shape(found, sensor, compared, may_lag=True)


def _shown(found: Findings, value: float) -> str:
    """A value of the table as the log has it."""
    value += found.table.zero
    return f"{round(value, 9) if found.scale.period else value:z.10g}"


def _dropouts(found: Findings, sensor: int, steps: Ints, offsets: Floats) -> Fault | None:
    """Most of the wrong readings are one value."""
    wrong = np.abs(offsets) >= min(found.least_limit, np.abs(offsets).max() / 2)
    readings = found.table.values[sensor, steps]
    value = np.sort(readings[wrong])[wrong.sum() // 2]
    if np.mean(readings[wrong] == value) <= 1 / 2:
        return None
    dropped = readings == value
    verb = "dropped" if offsets[dropped].mean() < 0 else "jumped"
    often = f" in {dropped.mean():.0%} of its readings" if len(runs(dropped)) > 1 else ""
    return _did("dropouts", f"{verb} to {_shown(found, value)}{often}")


def _shape(found: Findings, sensor: int, steps: Ints, *, may_lag: bool) -> Fault:
    """The simplest account of the offsets that leaves much less unexplained than a simpler one."""
    steps = steps[sample(len(steps))]
    offsets, median = found.offsets_together(sensor, steps), found.median[steps]
    offset = quantile(offsets)
    side = "above" if offset > 0 else "below"

    def unexplained(expected: Floats | float) -> float:
        return float(np.abs(offsets - expected).mean())

    as_offset = unexplained(offset)
    if len(steps) >= LASTING // 2 and not found.scale.period and not found.scale.is_still:
        # A share is weighted by the readings' size, so that dawn and dusk count for little.
        share = float((offsets * np.sign(median)).sum() / (np.abs(median).sum() or np.inf))
        as_share, line = unexplained(share * median), line_through(median, offsets)
        in_time = line_through(steps.astype(float), offsets)
        as_line, as_drift = unexplained(line(median)), unexplained(in_time(steps.astype(float)))
        if as_line < min(as_offset, as_share, as_drift) / 2:
            how = "against" if line.slope < -1 else f"{factor(1 + line.slope)} times as much as"
            afterword = f", and is {size(offset)} {side} them" if offset else ""
            return _did("gain", f"moved {how} the others", afterword)
        if as_share < min(0.9 * as_offset, 1.2 * as_drift, 0.9 * unexplained(0)):
            if share >= 1:
                return _read("gain", f"{factor(1 + share)} times as much as the others")
            percent = f"{abs(share):.0%}" if abs(share) >= 0.02 else f"{abs(share):.2%}"
            return _read("gain", f"{percent} {side} the others")

    both_ways = len(steps) > 1 and np.mean(offsets * offset > 0) < _MOSTLY
    if both_ways and may_lag and (lag_s := _lag_s(found, sensor, steps, as_offset)):
        how, clock = ("lagged", "ahead") if lag_s > 0 else ("led", "behind")
        what = f"{how} the others by {roughly(abs(lag_s))}"
        return _did("lag", what, f", as if its clock were {clock}")
    if quantile(np.abs(offsets)) < unexplained(0) / 2:  # most of its readings are right
        wrong = np.abs(offsets)[np.abs(offsets) > unexplained(0)]
        how = f"about {size(quantile(wrong))} off in {len(wrong) / len(steps):.0%} of its readings"
        return _was("noise", how)
    if both_ways:
        is_rough = np.abs(np.diff(offsets)).mean() > as_offset
        how = "noisy" if is_rough else "erratic"
        if abs(offsets.mean()) < _MOSTLY * unexplained(0):
            return _was("noise", f"{how}, about {size(unexplained(0))} off either way,")
        side = "above" if offsets.mean() > 0 else "below"
        return _was("noise", f"{how}, on average {size(offsets.mean())} {side} the others,")
    if len(steps) >= LASTING and (reached := _drifted_to(offsets * np.sign(offset))):
        return _did("drift", f"drifted to {size(reached)} {side} the others")
    return _read("offset", f"{size(offset)} {side} the others")


def _drifted_to(sizes: Floats) -> float:
    """The size at the end, if it grew through the episode and not in one jump. Otherwise 0."""
    quarters = np.array([np.median(part) for part in np.array_split(sizes, 4)])
    rises = np.diff(quarters)
    grew = (rises > -quarters[-1] / 20).all() and quarters[-1] > 1.5 * quarters[0] > 0
    is_gradual = rises.max() < 0.8 * np.ptp(quarters)
    return float(np.median(sizes[-len(sizes) // LASTING :])) if grew and is_gradual else 0.0


def _lag_s(found: Findings, sensor: int, steps: Ints, unexplained: float) -> float:
    """By how long the sensor's readings follow the median's, if that explains them. Otherwise 0."""
    table, readings = found.table, found.table.values[sensor, steps]
    if len(steps) < LASTING:
        return 0.0
    places = table.places[steps]
    longest = max(int(places[-1] - places[0]) // 2, 1)
    near = slice(*np.searchsorted(table.places, [places[0] - longest, places[-1] + longest]))
    has_median = ~np.isnan(found.median[near])
    course = table.places[near][has_median].astype(float), found.median[near][has_median]

    def left_by(lag: int) -> float:
        offsets = wrapped(readings - np.interp(places - lag, *course), found.scale.period)
        return float(np.abs(offsets - offsets.mean()).mean())

    lengths = np.unique(np.geomspace(1, longest, _LAGS).round().astype(int))
    lags = np.c_[lengths, -lengths].ravel()
    left = np.array([left_by(lag) for lag in lags])
    # A daily cycle also fits a day more, so it is the shortest lag that does nearly as well.
    best = lags[(left <= 1.2 * left.min()).argmax()]
    best = min(np.unique(np.linspace(0.7 * best, 1.4 * best, _LAGS).round()), key=left_by)
    return best * table.grid.step / 1e9 if left_by(best) < unexplained / 2 else 0.0
