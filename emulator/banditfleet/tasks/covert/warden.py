"""A warden who watches the side signal and decides whether anything is being pulled.

It knows the scenario, arms included, and has trained on other runs of it. It does not know this
run's seed or τ. Up to a fixed horizon it adds the log-likelihood ratios

    Σ_t ln(1 + Σ_a π_t(a)·(q_a(Z_t)/q₀(Z_t) − 1)),

where π_t(a) is the chance that step t pulls arm a, and raises the alarm above a threshold.

A horizon is millions of steps, nearly all null. But π is constant within a period, and the signal
is read to a quarter of a standard deviation, so the sum depends only on how many readings of each
period fell in each cell. Those counts are drawn directly, from their exact distribution.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean

import numpy as np
from pydantic import BaseModel, ConfigDict

from banditfleet.tasks.covert.planning import CovertPlan, check_mode
from banditfleet.tasks.covert.simulation import simulate_seeds, timetables
from banditfleet_agent.covert.strategy import MODES, Mode
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.streams import derive

_MOST_TRIALS, _FEWEST_TRIALS = 2_000, 20
_TRAINING_PULLS = 20_000_000  # long runs get fewer trials: 2,000 with tied arms would take hours
_PERIODS = 60
_CELL = 0.25  # rounding to this loses 0.5% of the signal's information
_TAIL = 5.0  # standard deviations; the outermost cells take all that lies beyond
_ROC_POINTS = 101


class Watch(BaseModel):
    """How well the warden did against one mode."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    horizon: int
    """The steps that it watches: the 99th percentile of τ in training."""
    trials: int
    """It was tested on this many runs, and on as many stretches with no pull."""
    false_alarms: float
    misses: float
    error: float
    """False alarms plus misses, at the threshold that was best in training. Guessing scores 1."""
    standard_error: float
    floor: float
    """1 − √(η/2), the least error of any warden against an agent that keeps within η."""
    roc: list[tuple[float, float]]
    """The rates of false alarms and of detections, as the threshold falls."""


class SideSignal:
    """What the warden gets to see: for each period, the number of readings in each cell."""

    def __init__(self, means: Iterable[float], ends: Ints) -> None:
        self.means = np.array(means)
        self.lengths = np.diff(ends, prepend=0)
        low, high = self.means.min(initial=0) - _TAIL, self.means.max(initial=0) + _TAIL
        self.centres = np.arange(low, high + _CELL, _CELL)
        self._null = self._chances(0.0)
        self._pulled = np.array([self._chances(mean) for mean in self.means])

    def draw(self, timetable: Ints, random: np.random.Generator) -> Ints:
        """The signal under `timetable`, the pulls by period and arm. Every other step is null."""
        readings = random.multinomial(self.lengths - timetable.sum(axis=1), self._null)
        readings += random.multinomial(timetable, self._pulled).sum(axis=1)
        return readings

    def _chances(self, mean: float) -> Floats:
        borders = (self.centres[1:] + self.centres[:-1]) / 2
        below = [math.erfc((mean - border) / math.sqrt(2)) / 2 for border in borders]
        return np.diff([0.0, *below, 1.0])


def warden_floor(eta: float) -> float:
    """No warden's false alarms plus misses go below this if the KL is within η (Pinsker)."""
    return max(0.0, 1 - math.sqrt(eta / 2))


def evidence_table(signal: SideSignal, mean_timetable: Floats) -> Floats:
    """The log-likelihood ratio of one reading, by period and cell."""
    rates = mean_timetable / signal.lengths[:, None]
    means = signal.means[:, None]
    ratios = np.exp(means * signal.centres - means**2 / 2)
    table: Floats = np.log1p(np.maximum(rates @ (ratios - 1), -1 + 1e-12))
    return table


def watch(plan: CovertPlan, trials: int | None = None, threads: int | None = None) -> Watch:
    """Train a warden on `trials` runs of `plan`, and test it on as many others.

    By default that is 2,000, or fewer if a run takes more than 10,000 pulls.
    """
    trials = trials or _affordable_trials(plan, threads)
    training, testing = (
        [derive(plan.seed, "warden", purpose, str(trial)) for trial in range(trials)]
        for purpose in ("training", "testing")
    )
    steps = [run.steps for run in simulate_seeds(plan, training[:500], threads)]
    horizon = sorted(steps)[math.ceil(0.99 * len(steps)) - 1]
    ends = period_ends(horizon)
    signal = SideSignal(plan.warden, ends)
    random = np.random.default_rng(derive(plan.seed, "warden", "signal"))
    lessons = timetables(plan, training, ends, threads)
    table = evidence_table(signal, lessons.mean(axis=0))

    def scores(runs: Ints) -> Floats:
        return np.sort([np.sum(signal.draw(timetable, random) * table) for timetable in runs])

    idle = np.zeros_like(lessons)
    # The best threshold on the test runs themselves would be lucky, and dip below the floor.
    threshold = _best_threshold(scores(idle), scores(lessons))
    quiet, active = scores(idle), scores(timetables(plan, testing, ends, threads))
    false_alarms, misses = _above(quiet, threshold), 1 - _above(active, threshold)
    cuts = np.quantile(np.concatenate([quiet, active]), np.linspace(1, 0, _ROC_POINTS - 1))
    return Watch(
        horizon=horizon,
        trials=trials,
        false_alarms=false_alarms,
        misses=misses,
        error=false_alarms + misses,
        standard_error=math.sqrt(sum(p * (1 - p) for p in (false_alarms, misses)) / trials),
        floor=warden_floor(plan.eta),
        roc=[(_above(quiet, cut), _above(active, cut)) for cut in [*cuts, -math.inf]],
    )


def watch_modes(
    plan: CovertPlan, trials: int | None = None, threads: int | None = None
) -> dict[Mode, Watch]:
    """`watch` for each mode that can run on this instance, whichever mode `plan` names."""
    watches = {}
    for mode in MODES:
        try:
            check_mode(mode, plan.warden)
        except ValueError:
            continue
        watches[mode] = watch(replace(plan, mode=mode), trials, threads)
    return watches


def period_ends(horizon: int) -> Ints:
    """The last step of each period. They grow geometrically, as π changes fastest at first."""
    ends = {min(round(horizon ** (period / _PERIODS)), horizon) for period in range(1, _PERIODS)}
    return np.array(sorted({*ends, horizon}))


def _affordable_trials(plan: CovertPlan, threads: int | None) -> int:
    seeds = [derive(plan.seed, "warden", "pilot", str(trial)) for trial in range(4)]
    pulls = fmean(run.pulls for run in simulate_seeds(plan, seeds, threads))
    return min(max(int(_TRAINING_PULLS / max(pulls, 1)), _FEWEST_TRIALS), _MOST_TRIALS)


def _best_threshold(quiet: Floats, active: Floats) -> float:
    """Halfway between two scores: one that hugs the quiet ones would be passed by chance."""
    candidates = np.unique(np.concatenate([quiet, active]))
    passed, missed = (np.searchsorted(scores, candidates, "right") for scores in (quiet, active))
    best = np.argmin(missed - passed)
    return float(candidates[best : best + 2].mean())


def _above(scores: Floats, threshold: float) -> float:
    return float(np.mean(scores > threshold))
