"""`rules = "paper"`: Algorithm 2 of Chang and Bloch. Line numbers refer to the paper.

The paper judges before round t on the data up to t−1. Here `round` is that t−1.
Lines 4 and 21 are `selection.select`, and lines 5 and 22 are the policy `ct_ucb`.
A scenario may change the factor 4 in η and in ζ, and leave out any of lines 12, 13, 15 and 18.
"""

import math
from typing import NamedTuple

import numpy as np

from banditfleet_agent.comparison.unjudged import Doubts, doubt_all
from banditfleet_agent.events import Event
from banditfleet_agent.evidence import Evidence, leading_command, mean_reward
from banditfleet_agent.exclusion import Rules, next_multiple
from banditfleet_agent.roster import Roster
from banditfleet_agent.saving import Saved, restore_arrays
from banditfleet_agent.settings import AgentSettings, Exclusion
from banditfleet_core.arrays import Floats, Ints


class PaperTerms(NamedTuple):
    """What stays fixed through a run, in a form that compiled code can take."""

    rounds: int
    check_every: int
    warm_up: int
    eta_factor: float
    zeta: float
    line_12: bool
    line_13: bool
    line_15: bool
    line_18: bool


def terms_of(settings: AgentSettings) -> PaperTerms:
    exclusion = settings.exclusion
    return PaperTerms(
        rounds=settings.rounds,
        check_every=exclusion.check_every,
        warm_up=warm_up(settings.rounds),
        eta_factor=float(exclusion.eta_factor),
        zeta=zeta(exclusion.zeta_factor, exclusion.c1, settings.rounds),
        line_12=12 in exclusion.lines,
        line_13=13 in exclusion.lines,
        line_15=15 in exclusion.lines,
        line_18=18 in exclusion.lines,
    )


def warm_up(rounds: int) -> int:
    """Line 2: nobody is judged while t ≤ √n·ln n. It is at least 2, as line 13 divides by √ln t."""
    return max(2, int(math.sqrt(rounds) * math.log(rounds)))


def next_judged_round(after_round: int, terms: PaperTerms) -> int:
    """The next round after which to call `judge_round`.

    After the warm-up that is every round. It starts one round early, since line 18 compares with
    the round before. Until then it is every `check_every` rounds, as for the other rule sets.
    """
    start = max(terms.warm_up - 1, after_round + 1)
    return min(next_multiple(after_round, terms.check_every), start)


def fleet_best(counts: Ints, sums: Floats, active: Ints, leaders: Ints) -> float:
    """Line 7: the highest mean over all active machines and all commands."""
    best = 0.0
    for machine in active:
        leader = leaders[machine]
        best = max(best, mean_reward(sums[machine, leader], counts[machine, leader]))
    return best


def eta(factor: float, counts: Ints, active: Ints, leaders: Ints) -> float:
    """Equations 7 and 8: η, the largest factor·√(ln T / T) over the leading commands."""
    largest = 0.0
    for machine in active:
        count = counts[machine, leaders[machine]]
        largest = max(largest, math.sqrt(math.log(count) / count) if count else math.inf)
    return factor * largest


def zeta(factor: float, c1: float, rounds: int) -> float:
    """Equation 9: ζ = factor·(√c₁ + √2)/√ln n."""
    if rounds == 1:
        return math.inf
    return factor * (math.sqrt(c1) + math.sqrt(2.0)) / math.sqrt(math.log(rounds))


def least_count(round: int) -> float:
    """The right side of line 13: (t−1)/√ln(t−1)."""
    return round / math.sqrt(math.log(round))


def lead(counts: Ints, sums: Floats, machine: int, leader: int) -> float:
    """The left side of line 15: the leading command's mean less the second highest mean."""
    second = -math.inf
    for command in range(counts.shape[1]):
        if command != leader:
            second = max(second, mean_reward(sums[machine, command], counts[machine, command]))
    return mean_reward(sums[machine, leader], counts[machine, leader]) - second


def judge_round(
    round: int,
    terms: PaperTerms,
    counts: Ints,
    sums: Floats,
    active: Ints,
    leaders: Ints,
    former_leaders: Ints,
    lines: Ints,
) -> int:
    """Lines 6 to 19: find J, the set of machines to exclude, and return its size.

    For each machine in J, `lines` gets the number of the first line that put it there. `leaders`
    and `former_leaders` get each machine's leading command, now and at the previous call.
    """
    for machine in active:
        former_leaders[machine] = leaders[machine]
        leaders[machine] = leading_command(counts, sums, machine)  # line 9
    if round < terms.warm_up or round >= terms.rounds:  # lines 2 and 1
        return 0

    best = fleet_best(counts, sums, active, leaders)  # line 7
    widest_gap = eta(terms.eta_factor, counts, active, leaders)
    convicted = 0  # line 10
    for machine in active:  # line 11
        leader = leaders[machine]
        own_best = mean_reward(sums[machine, leader], counts[machine, leader])  # line 8
        if terms.line_12 and best - own_best >= widest_gap:
            lines[machine] = 12
        elif terms.line_13 and counts[machine, leader] < least_count(round):
            lines[machine] = 13
        elif terms.line_15 and lead(counts, sums, machine, leader) < terms.zeta:
            lines[machine] = 15
        elif terms.line_18 and leader != former_leaders[machine]:
            lines[machine] = 18
        else:
            continue
        convicted += 1
    return convicted


def paper_doubts(terms: PaperTerms, roster: Roster, round: int) -> Doubts:
    """Algorithm 2 needs no peers, so it judges every machine once its warm-up is over."""
    has_judged = terms.warm_up <= min(round, terms.rounds - 1)
    return Doubts() if has_judged else doubt_all(roster, "too-early")


def rule_name(line: int) -> str:
    return f"line-{line}"


def variant(exclusion: Exclusion) -> str:
    """How these settings depart from the paper, in words that follow "Algorithm 2"."""
    factors = [
        f"the factor {factor:g} in {name}"
        for name, factor, printed in (
            ("η", exclusion.eta_factor, Exclusion.eta_factor),
            ("ζ", exclusion.zeta_factor, Exclusion.zeta_factor),
        )
        if factor != printed
    ]
    left_out = [f"line {line}" for line in Exclusion.lines if line not in exclusion.lines]
    changes = [f"with {' and '.join(factors)}"] if factors else []
    changes += [f"without {' or '.join(left_out)}"] if left_out else []
    return " and ".join(changes) or "as printed"


class PaperRules(Rules):
    def __init__(self, settings: AgentSettings, evidence: Evidence, roster: Roster) -> None:
        super().__init__(settings, evidence, roster)
        self._terms = terms_of(settings)
        self._lines_used: set[int] = set()
        self._leaders, self._former_leaders = np.zeros((2, len(settings.machines)), dtype=np.int64)

    @staticmethod
    def next_check(settings: AgentSettings, after_round: int) -> int:
        return next_judged_round(after_round, terms_of(settings))

    def check(self, round: int) -> list[Event]:
        counts, sums = self._evidence.counts, self._evidence.sums
        active = np.flatnonzero(~self._roster.excluded)
        lines = np.zeros_like(self._leaders)
        if not judge_round(
            round, self._terms, counts, sums, active, self._leaders, self._former_leaders, lines
        ):
            return []
        self._lines_used.update(lines[lines > 0].tolist())
        best = float(fleet_best(counts, sums, active, self._leaders))
        widest_gap = eta(self._terms.eta_factor, counts, active, self._leaders)
        self._roster.excluded[lines > 0] = True  # line 20
        return [
            self._explain(machine, line, round, best, widest_gap)
            for machine, line in enumerate(lines.tolist())
            if line
        ]

    def doubts(self, round: int) -> Doubts:
        return paper_doubts(self._terms, self._roster, round)

    def take_over(self) -> None:
        """Line 18 needs the leading commands of the round before."""
        counts, sums = self._evidence.counts, self._evidence.sums
        self._leaders[:] = [leading_command(counts, sums, each) for each in range(len(counts))]

    def save(self) -> Saved:
        return {**self._arrays(), "lines": sorted(self._lines_used)}

    def restore(self, saved: Saved) -> None:
        restore_arrays(self._arrays(), saved)
        self._lines_used = set(saved["lines"])

    def _arrays(self) -> dict[str, Ints]:
        return {"leaders": self._leaders, "former_leaders": self._former_leaders}

    def explain_all_excluded(self) -> str:
        """Name the lines that excluded a machine, and also line 15 if no machine could pass it."""
        terms, lines = self._terms, set(self._lines_used)
        zeta_too_high = terms.zeta > 1 and len(self._settings.arms) > 1
        if terms.line_15 and zeta_too_high:
            lines.add(15)
        demands = {
            12: "line 12 allows no best mean η or more below the fleet's",
            13: "line 13 asks for the leading command t/√ln t times in t rounds",
            15: f"line 15 asks the best command to lead by ζ = {terms.zeta:.2f}"
            + (" though means lie in [0, 1]" if zeta_too_high else ""),
            18: "line 18 allows no change of leading command",
        }
        return (
            f"Algorithm 2 {variant(self._settings.exclusion)} excludes honest machines too: "
            f"{', and '.join(demands[line] for line in sorted(lines))}. "
            'Leave such lines out of exclusion.lines, or use rules = "calibrated".'
        )

    def _explain(self, machine: int, line: int, round: int, best: float, eta: float) -> Event:
        leader, arms, evidence = int(self._leaders[machine]), self._settings.arms, self._evidence
        count = evidence.counts.item(machine, leader)
        mean = mean_reward(evidence.sums.item(machine, leader), count)
        value: float
        if line == 12:
            value, threshold = best - mean, eta
            reason = f"its best mean, {mean:.2f}, is η = {eta:.2f} or more below {best:.2f}"
        elif line == 13:
            value, threshold = count, least_count(round)
            reason = f"it gave its leading command {count:,} times, fewer than {threshold:,.1f}"
        elif line == 15:
            value = float(lead(evidence.counts, evidence.sums, machine, leader))
            threshold = self._terms.zeta
            reason = f"its best command leads by {value:.2f}, less than ζ = {threshold:.2f}"
        else:
            value, threshold = leader, int(self._former_leaders[machine])
            reason = f"its leading command changed from {arms[threshold]} to {arms[leader]}"
        numbers = {
            "span": [1, round],
            "command": leader,
            "count": count,
            "mean": mean,
            "value": value,
            "threshold": threshold,
        }
        return self._verdict(round, machine, rule_name(line), reason, numbers)
