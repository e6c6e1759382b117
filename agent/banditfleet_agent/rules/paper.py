"""`rules = "paper"`: the verdicts of `algorithm2`, put into words."""

from collections.abc import Set

import numpy as np

from banditfleet_agent.evidence import Evidence, leading_command, mean_reward
from banditfleet_agent.rules import algorithm2
from banditfleet_agent.rules.base import Rules, Verdict
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.arrays import Ints


def rule_name(line: int) -> str:
    return f"line-{line}"


class PaperRules(Rules):
    def __init__(self, settings: AgentSettings) -> None:
        super().__init__(settings)
        self._warm_up = algorithm2.warm_up(settings.rounds)
        self._zeta = algorithm2.zeta(settings.exclusion.c1, settings.rounds)
        self._leaders, self._former_leaders = np.zeros((2, len(settings.machines)), dtype=np.int64)

    def next_check(self, after_round: int) -> int:
        check_every = self._settings.exclusion.check_every
        return algorithm2.next_judged_round(after_round, self._warm_up, check_every)

    def check(
        self, round: int, evidence: Evidence, excluded: Set[int], unreachable: Set[int]
    ) -> list[Verdict]:
        counts, sums, active = evidence.counts, evidence.sums, self._active(excluded)
        rounds, c1 = self._settings.rounds, self._settings.exclusion.c1
        lines = np.zeros_like(self._leaders)
        if not algorithm2.judge_round(
            round, rounds, c1, counts, sums, active, self._leaders, self._former_leaders, lines
        ):
            return []
        best = float(algorithm2.fleet_best(counts, sums, active, self._leaders))
        eta = algorithm2.eta(counts, active, self._leaders)
        return [  # line 20
            self._verdict(machine, line, round, evidence, best, eta)
            for machine, line in enumerate(lines.tolist())
            if line
        ]

    def explain_all_excluded(self) -> str:
        return (
            "Algorithm 2 as printed excludes honest machines too: line 15 asks the best command to "
            f"lead by ζ = {self._zeta:.2f} though means lie in [0, 1], and line 13 asks for more "
            'commands of it than so wide a bonus gives, so use rules = "calibrated" at any '
            "horizon that can be run."
        )

    def _reference(self, evidence: Evidence, active: Ints) -> float:
        counts, sums = evidence.counts, evidence.sums
        leaders = np.array([leading_command(counts, sums, each) for each in range(len(counts))])
        return float(algorithm2.fleet_best(counts, sums, active, leaders))

    def _verdict(
        self, machine: int, line: int, round: int, evidence: Evidence, best: float, eta: float
    ) -> Verdict:
        leader, arms = int(self._leaders[machine]), self._settings.arms
        count = evidence.counts.item(machine, leader)
        mean = mean_reward(evidence.sums.item(machine, leader), count)
        value: float
        if line == 12:
            value, threshold = best - mean, eta
            reason = f"its best mean, {mean:.2f}, is η = {eta:.2f} or more below {best:.2f}"
        elif line == 13:
            value, threshold = count, algorithm2.least_count(round)
            reason = f"it gave its leading command {count:,} times, fewer than {threshold:,.1f}"
        elif line == 15:
            value = float(algorithm2.lead(evidence.counts, evidence.sums, machine, leader))
            threshold = self._zeta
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
        return Verdict(machine, rule_name(line), True, reason, numbers)
