"""For each conviction, the numbers that decided it and the rule in plain words."""

import math
from dataclasses import dataclass
from typing import Any

from banditfleet.report import axes
from banditfleet.report.charts import Chart, Curve, Gauge, Span
from banditfleet.report.scan import Comparison, Scan
from banditfleet.scenario import FleetPlan
from banditfleet_agent.journal import Event

RULES = {
    "trailing": "Even the machine's best command earns less than the fleet's best.",
    "outvoted": "So many machines dispute what its command earns that one of them must be honest.",
    "wasteful": "The machine gave a command that its own policy cannot have picked.",
    "line-12": "The machine's best mean is η or more below the fleet's best mean.",
    "line-13": "The machine gave its leading command fewer than t/√ln t times in t rounds.",
    "line-15": "Another command's mean is less than ζ below that of the leading one.",
    "line-18": "The machine's leading command differs from that of the round before.",
}

_PULLS_IN_A_BIN = 40
_BINS = (6, 24)
_ABOUT_SHARES = ("wasteful", "line-13")


@dataclass(frozen=True)
class Case:
    event: Event
    gauge: Gauge
    trend: Chart | None


def comparison(plan: FleetPlan, event: Event) -> Comparison:
    """What to gather for a case's trend: its span, and twice as long before it."""
    rule, evidence = event.detail["rule"], event.detail["evidence"]
    first, last = evidence["span"]
    rounds_in_a_bin = _PULLS_IN_A_BIN * len(plan.machines) // plan.agent.h
    after = max(last - max(3 * (last - first + 1), _BINS[0] * rounds_in_a_bin), 0)
    bins = min(max((last - after) // rounds_in_a_bin, _BINS[0]), _BINS[1])
    command = evidence["command"] if rule in ("outvoted", *_ABOUT_SHARES) else None
    machine = plan.machine_ids.index(event.machine)
    return Comparison(machine, after, last, bins, command, share=rule in _ABOUT_SHARES)


def case(plan: FleetPlan, event: Event, scan: Scan, compared: Comparison | None) -> Case:
    rule, evidence = event.detail["rule"], event.detail["evidence"]
    arm = plan.agent.arms[evidence["command"]]
    if rule in ("trailing", "outvoted"):
        title, spans = "mean reward", _intervals(plan, rule, arm, evidence)
    elif rule == "wasteful":
        title, spans = "index", _indices(arm, evidence)
    elif rule == "line-18":
        title, spans = "mean reward", _leaders(plan, event, scan)
    else:
        title, spans = _against_threshold(rule, evidence["value"], evidence["threshold"])
    ends = [end for span in spans for end in (span.low, span.high)]
    if math.inf in ends:  # leave it room to run
        finite = [end for end in ends if math.isfinite(end)]
        reach = max(finite) + max((max(finite) - min(finite)) / 3, 0.02)
        ends.append(min(reach, 1) if title == "mean reward" else reach)
    trend = _trend(event, arm, compared) if compared else None
    return Case(event, Gauge(axes.around(title, ends), spans), trend)


def _intervals(plan: FleetPlan, rule: str, arm: str, evidence: dict[str, Any]) -> list[Span]:
    (lo, hi), reference = evidence["interval"], evidence["reference"]
    gap = max(reference - hi, lo - reference, 1e-9)
    form = f".{max(math.ceil(-math.log10(gap)), 2)}f"  # enough decimals to show the gap
    label = f"its command {arm}, in {evidence['count']:,} pulls"
    own = Span(label, f"{lo:{form}} to {hi:{form}}", lo, hi, evidence["mean"], "bad")
    fleet = "the fleet's best command" if rule == "trailing" else f"the fleet's command {arm}"
    if tolerance := plan.agent.exclusion.tolerance:
        fleet += f", less the tolerance of {tolerance:g}"
    if reference > evidence["mean"]:
        return [own, Span(fleet, f"at least {reference:{form}}", reference, math.inf)]
    margin = max((hi - reference) / 3, 0.02)
    return [own, Span(fleet, f"at most {reference:{form}}", max(reference - margin, 0), reference)]


def _indices(arm: str, evidence: dict[str, Any]) -> list[Span]:
    index, rival = evidence["index"], evidence["rival"]
    own = Span(f"the index of its command {arm}", f"at most {index:.3f}", 0, index, style="bad")
    if rival is None:
        return [own, Span("that of an untried command", "infinite", 0, math.inf)]
    return [own, Span("that of another command", f"at least {rival:.3f}", rival, math.inf)]


def _leaders(plan: FleetPlan, event: Event, scan: Scan) -> list[Span]:
    """An excluded machine pulls no more, so its last means are those that it was judged on."""
    machine, evidence = plan.machine_ids.index(event.machine), event.detail["evidence"]
    spans = []
    for key, when, style in ("threshold", "before", "c0"), ("value", "now", "bad"):
        command = evidence[key]
        mean = scan.sums[machine, command] / max(scan.counts[machine, command], 1)
        label = f"its leading command {when}, {plan.agent.arms[command]}"
        spans.append(Span(label, f"{mean:.3f}", 0, mean, style=style))
    return spans


def _against_threshold(rule: str, value: float, threshold: float) -> tuple[str, list[Span]]:
    title, own, limit, form = {
        "line-12": ("mean reward", "its gap to the fleet's best", "η, the limit", ".3f"),
        "line-13": ("commands", "its leading command", "the least allowed", ",.0f"),
        "line-15": ("mean reward", "its best command's lead", "ζ, the least allowed", ".3f"),
    }[rule]
    return title, [
        Span(own, f"{value:{form}}", 0, value, style="bad"),
        Span(limit, f"{threshold:{form}}", 0, threshold),
    ]


def _trend(event: Event, arm: str, compared: Comparison) -> Chart:
    own, others = compared.own, compared.others
    first, last = event.detail["evidence"]["span"]
    rule = event.detail["rule"]
    if rule in _ABOUT_SHARES:
        y = axes.around(f"share of command {arm}", [0, 1], axes.percent)
    else:
        title = f"mean reward of command {arm}" if rule == "outvoted" else "mean reward of a pull"
        y = axes.around(title, [*own.means, *others.means])
    curves = [
        Curve("the others", others.middles, others.means),
        Curve(event.machine or "", own.middles, own.means, "bad"),
    ]
    x = axes.exact("round", int(own.edges[0]), last, whole=True)
    return Chart(x, y, curves, shade=(first - 1, last))
