"""`rules = "calibrated"`: Algorithm 2's tests, with thresholds that hold at finite n."""

import math
from collections.abc import Set
from typing import Any

import numpy as np

from banditfleet_agent.evidence import Evidence, mean_reward
from banditfleet_agent.rules import charges, spans, trial, witnesses
from banditfleet_agent.rules.base import Rules, Verdict
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.arrays import Ints
from banditfleet_core.intervals import interval


class CalibratedRules(Rules):
    def __init__(self, settings: AgentSettings) -> None:
        super().__init__(settings)
        shape = len(settings.machines), len(settings.arms)
        self._terms = trial.terms_of(settings)
        self._levels = spans.span_levels(settings)
        self._windows = len(self._levels) - 1
        self._ledger = spans.open_ledger(Evidence(*shape), self._windows)
        self._panel = witnesses.open_panel(settings)
        self._bench = trial.open_bench(*shape)
        self._convicted: set[int] = set()

    def check(
        self, round: int, evidence: Evidence, excluded: Set[int], unreachable: Set[int]
    ) -> list[Verdict]:
        check = round // self._settings.exclusion.check_every
        ledger = self._ledger = self._ledger._replace(counts=evidence.counts, sums=evidence.sums)
        before = ledger.past_counts[spans.snapshot_at(check - 1, 0)]
        silent = {each for each in unreachable if (evidence.counts[each] == before[each]).all()}
        docket = charges.open_docket(len(evidence.counts))
        docket["immune"][list(self._convicted | silent)] = True
        self._panel.unreachable[:] = False
        self._panel.unreachable[list(unreachable)] = True

        active = self._active(excluded)
        trial.try_fleet(
            check, self._terms, self._levels, ledger, self._panel, active, self._bench, docket
        )
        convicted = np.flatnonzero(docket["rule"] != charges.INNOCENT).tolist()
        verdicts = [self._verdict(machine, docket[machine], check) for machine in convicted]
        self._convicted.update(convicted)
        spans.take_snapshots(ledger, check, self._windows)
        return verdicts

    def _reference(self, evidence: Evidence, active: Ints) -> float:
        highest = np.zeros((len(active), 1))
        for place, machine in enumerate(active):
            cells = zip(
                evidence.sums[machine].tolist(), evidence.counts[machine].tolist(), strict=True
            )
            for total, count in sorted(cells, reverse=True):
                if mean_reward(total, count) > highest[place, 0]:  # or its lower end cannot be
                    lo, _ = interval(total, count, self._level)
                    highest[place, 0] = max(highest[place, 0], lo)
        h, tolerance, *_ = self._terms
        return charges.fleet_reference(highest, active, np.zeros(len(active)), h, tolerance)

    def _verdict(self, machine: int, charge: Any, check: int) -> Verdict:
        rule, command, bound, reference, span, _, excluded = charge.item()
        if rule == charges.WASTEFUL:
            checks, snapshot, level = 1, spans.snapshot_at(check - 1, 0), self._level
        elif span == 0:
            checks, snapshot, level = check, spans.START, self._level
        else:
            checks, snapshot = spans.WINDOW << (span - 1), spans.snapshot_at(check, span - 1)
            level = self._levels[span]
        total, count = spans.since(self._ledger, snapshot, machine, command)
        total, count = float(total), int(count)

        check_every = self._settings.exclusion.check_every
        reason = self._reason(rule, self._settings.arms[command], bound, reference)
        if rule != charges.WASTEFUL and span > 0:
            reason = f"over the last {checks * check_every:,} rounds {reason}"
        numbers = {
            "span": [(check - checks) * check_every + 1, check * check_every],
            "command": command,
            "count": count,
            "mean": mean_reward(total, count),
        }
        if rule == charges.WASTEFUL:
            numbers |= {"index": bound, "rival": reference if math.isfinite(reference) else None}
        else:
            ends = interval(total, count, float(level))
            numbers |= {"interval": list(ends), "reference": reference}
        return Verdict(machine, charges.RULES[rule], excluded, reason, numbers)

    def _reason(self, rule: int, arm: str, bound: float, reference: float) -> str:
        if rule == charges.TRAILING:
            own, fleet = _told_apart(bound, reference + self._terms.tolerance)
            return f"its best command earns at most {own}, the fleet's earns at least {fleet}"
        own, other = _told_apart(bound, reference)
        if rule == charges.OUTVOTED:
            low, high = ("most", "least") if bound < reference else ("least", "most")
            return f"its command {arm} earns at {low} {own}, the fleet's earns at {high} {other}"
        if math.isinf(reference):
            return (
                f"it repeated command {arm} while another was untried, which its policy never does"
            )
        return (
            f"it gave command {arm}, which its policy cannot have picked: "
            f"that index was at most {own}, and another at least {other}"
        )


def _told_apart(one: float, other: float) -> tuple[str, str]:
    """Both numbers, with enough decimals to differ."""
    decimals = next((n for n in range(2, 9) if round(one, n) != round(other, n)), 9)
    return f"{one:.{decimals}f}", f"{other:.{decimals}f}"
