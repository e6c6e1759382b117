"""A warden who watches the side signal and decides whether anything is being pulled.

It knows the scenario, arms included, and has trained on other runs of it. It does not know this
run's seed or its number of steps τ. Up to a fixed horizon it adds up the log-likelihood ratios

    Σ_t ln(1 + Σ_a π_t(a)·(q_a(Z_t)/q₀(Z_t) − 1)),

where π_t(a) is the chance that step t pulls arm a, and raises the alarm above a threshold.

A horizon is millions of steps, nearly all null, which is too many to simulate one by one. So the
steps are grouped into periods, within which π is constant, and the readings Z into bins a quarter
of a standard deviation wide. The sum then depends only on how many readings of each period fell in
each bin. Those counts are drawn directly, from their exact distribution.

A run's timetable is its number of pulls in each period, for each arm.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean

import numpy as np
from pydantic import BaseModel, ConfigDict

from banditfleet.tasks.covert.planning import CovertPlan, can_run
from banditfleet.tasks.covert.simulation import simulate_seeds, timetables
from banditfleet_agent.covert.strategy import MODES, Mode
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.streams import derive

_MOST_TRIALS, _FEWEST_TRIALS = 2_000, 20
# Long runs get only as many trials as make this many pulls. With tied arms, 2,000 would take hours.
_TRAINING_PULLS = 20_000_000
_PERIODS = 60
_BIN_WIDTH = 0.25  # rounding readings to this loses 0.5% of the signal's information
_TAIL = 5.0  # the bins reach this many standard deviations past the means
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
    """What the warden gets to see: for each period, the number of readings in each bin."""

    def __init__(self, means: Iterable[float], ends: Ints) -> None:
        self.means = np.array(means)
        self.lengths = np.diff(ends, prepend=0)
        low, high = self.means.min(initial=0) - _TAIL, self.means.max(initial=0) + _TAIL
        self.centres = np.arange(low, high + _BIN_WIDTH, _BIN_WIDTH)
        self._null = self._bin_chances(0.0)
        self._pulled = np.array([self._bin_chances(mean) for mean in self.means])

    def draw(self, timetable: Ints, random: np.random.Generator) -> Ints:
        """Random counts of readings, by period and bin, for a run with this timetable."""
        readings = random.multinomial(self.lengths - timetable.sum(axis=1), self._null)
        readings += random.multinomial(timetable, self._pulled).sum(axis=1)
        return readings

    def _bin_chances(self, mean: float) -> Floats:
        """The chance that a reading from N(mean, 1) falls in each bin."""
        borders = (self.centres[1:] + self.centres[:-1]) / 2
        below = [math.erfc((mean - border) / math.sqrt(2)) / 2 for border in borders]
        return np.diff([0.0, *below, 1.0])


def warden_floor(eta: float) -> float:
    """No warden's false alarms plus misses go below this if the KL is within η (Pinsker)."""
    return max(0.0, 1 - math.sqrt(eta / 2))


def evidence_table(signal: SideSignal, mean_timetable: Floats) -> Floats:
    """The log-likelihood ratio of one reading, by period and bin."""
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
    training_runs = timetables(plan, training, ends, threads)
    table = evidence_table(signal, training_runs.mean(axis=0))

    def scores(runs: Ints) -> Floats:
        return np.sort([np.sum(signal.draw(timetable, random) * table) for timetable in runs])

    idle = np.zeros_like(training_runs)
    # Choose the threshold on the training runs. One chosen on the test runs would fit their noise,
    # and the error measured could then fall below the floor.
    threshold = _best_threshold(scores(idle), scores(training_runs))
    quiet, active = scores(idle), scores(timetables(plan, testing, ends, threads))
    false_alarms, misses = _share_above(quiet, threshold), 1 - _share_above(active, threshold)
    cuts = np.quantile(np.concatenate([quiet, active]), np.linspace(1, 0, _ROC_POINTS - 1))
    return Watch(
        horizon=horizon,
        trials=trials,
        false_alarms=false_alarms,
        misses=misses,
        error=false_alarms + misses,
        standard_error=math.sqrt(sum(p * (1 - p) for p in (false_alarms, misses)) / trials),
        floor=warden_floor(plan.eta),
        roc=[(_share_above(quiet, cut), _share_above(active, cut)) for cut in [*cuts, -math.inf]],
    )


def watch_modes(
    plan: CovertPlan, trials: int | None = None, threads: int | None = None
) -> dict[Mode, Watch]:
    """`watch` for each mode that can run on this instance, whichever mode `plan` names."""
    modes = (mode for mode in MODES if can_run(mode, plan.warden))
    return {mode: watch(replace(plan, mode=mode), trials, threads) for mode in modes}


def period_ends(horizon: int) -> Ints:
    """The last step of each period. They grow geometrically, as π changes fastest at first."""
    ends = {min(round(horizon ** (period / _PERIODS)), horizon) for period in range(1, _PERIODS)}
    return np.array(sorted({*ends, horizon}))


def _affordable_trials(plan: CovertPlan, threads: int | None) -> int:
    seeds = [derive(plan.seed, "warden", "pilot", str(trial)) for trial in range(4)]
    pulls = fmean(run.pulls for run in simulate_seeds(plan, seeds, threads))
    return min(max(int(_TRAINING_PULLS / max(pulls, 1)), _FEWEST_TRIALS), _MOST_TRIALS)


def _best_threshold(quiet: Floats, active: Floats) -> float:
    """The threshold with the fewest false alarms plus misses on these sorted scores.

    It lies halfway between two scores. If it lay just above the highest quiet one, new quiet runs
    would often exceed it by chance.
    """
    candidates = np.unique(np.concatenate([quiet, active]))
    quiet_below = np.searchsorted(quiet, candidates, "right")
    active_below = np.searchsorted(active, candidates, "right")
    best = np.argmin(active_below - quiet_below)
    return float(candidates[best : best + 2].mean())


def _share_above(scores: Floats, threshold: float) -> float:
    return float(np.mean(scores > threshold))
