"""For each verdict: the machine beside its peers, the numbers that decided it, and the rule.

Every rule's evidence has a `span` and a `command`. Whatever else it has adds to the picture.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np

from banditfleet.display import charts
from banditfleet.display.charts import Axis, Chart, Curve, Gauge, Mark, Span
from banditfleet.display.text import counted, named, shortened
from banditfleet.tasks.fleet.hosting import UNKNOWN, Pulls
from banditfleet.tasks.fleet.regret import regret, worth
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet_agent.events import Convicted
from banditfleet_agent.exclusion.calibrated import RULES
from banditfleet_core.arrays import Flags, Floats, Ints

_PAPER_RULES = {
    "line-12": "The machine's best mean is η or more below the fleet's best mean.",
    "line-13": "The machine gave its leading command fewer than t/√ln t times in t rounds.",
    "line-15": "Another command's mean is less than ζ below that of the leading one.",
    "line-18": "The machine's leading command differs from that of the round before.",
}

Clock = Callable[[int], datetime | None]
"""A round's time, if it has one."""

_PULLS_IN_A_BIN = 20
_BINS_IN_A_SPAN = (3, 16)
_NAME_CHARS = 24


class Bins:
    """Sums over stretches of rounds. Bin i has those after `edges[i]`, up to `edges[i + 1]`."""

    def __init__(self, after: int, last: int, count: int) -> None:
        self.edges: Ints = np.unique(np.linspace(after, last, count + 1).round().astype(np.int64))
        self.totals: Floats = np.zeros(len(self.edges) - 1)
        self.counts: Floats = np.zeros(len(self.edges) - 1)

    def add(self, rounds: Ints, values: Floats | Flags) -> None:
        """`rounds` lie within the bins."""
        bins = np.searchsorted(self.edges, rounds) - 1
        self.totals += np.bincount(bins, values, len(self.totals))
        self.counts += np.bincount(bins, minlength=len(self.totals))

    @property
    def middles(self) -> list[float]:
        return list((self.edges[:-1] + 1 + self.edges[1:]) / 2)

    @property
    def means(self) -> list[float]:
        """NaN where a bin is empty."""
        return list(self.totals / np.where(self.counts > 0, self.counts, np.nan))


class Comparison:
    """One machine beside its peers, over time. Each pair has the machine's bins and the peers'."""

    def __init__(
        self, machine: int, peers: Flags, command: int, after: int, last: int, bins: int
    ) -> None:
        """`peers` has a flag for each machine of the fleet."""
        self.rewards, self.command_rewards, self.command_shares = (
            (Bins(after, last, bins), Bins(after, last, bins)) for _ in range(3)
        )
        self._machine, self._peers, self._command = machine, peers, command

    def add(self, pulls: Pulls) -> None:
        start, end = np.searchsorted(pulls.round, self.rewards[0].edges[[0, -1]], "right")
        span = Pulls._make(column[start:end] for column in pulls)
        for side, rows in enumerate((span.machine == self._machine, self._peers[span.machine])):
            round, reward = span.round[rows], span.reward[rows]
            given = span.arm[rows] == self._command
            self.rewards[side].add(round, reward)
            self.command_rewards[side].add(round[given], reward[given])
            self.command_shares[side].add(round, given)


class Scan:
    """One pass over a fleet's pulls. What it keeps does not grow with the rounds."""

    def __init__(self, plan: FleetPlan, rounds: int, *, has_truth: bool) -> None:
        shape = len(plan.all_ids), len(plan.agent.arms)
        self.counts: Ints = np.zeros(shape, dtype=np.int64)
        self.sums: Floats = np.zeros(shape)
        self.rewards = Bins(0, rounds, 100)
        self._earned = Bins(0, rounds, 600)
        self._plan = plan
        self._truth = _TrueMeans(plan) if has_truth else None

    def read(self, pieces: Iterable[Pulls], comparisons: Sequence[Comparison]) -> None:
        for piece in pieces:
            made = ~np.isnan(piece.reward)
            pulls = Pulls._make(column[made] for column in piece)
            np.add.at(self.counts, (pulls.machine, pulls.arm), 1)
            np.add.at(self.sums, (pulls.machine, pulls.arm), pulls.reward)
            self.rewards.add(pulls.round, pulls.reward)
            if self._truth:
                self._earned.add(pulls.round, self._truth.worth(pulls))
            for comparison in comparisons:
                comparison.add(pulls)

    def regret(self) -> tuple[list[float], list[float]]:
        """Some rounds, and the regret up to each."""
        rounds = self._earned.edges
        earned = np.cumsum([0, *self._earned.totals])
        return rounds.tolist(), regret(self._plan, rounds, earned).tolist()


class _TrueMeans:
    """Looks up what each pull counts for in the regret."""

    def __init__(self, plan: FleetPlan) -> None:
        sources = [machine.bandit.rewards for machine in plan.machines.values() if machine.bandit]
        distinct = {id(source.means): source.means for source in sources}
        places = {key: place for place, key in enumerate(distinct)}
        self._table_of = np.array([places[id(source.means)] for source in sources])
        self._tables = np.array([worth(means) for means in distinct.values()])
        self._starts = np.array(sources[0].starts)

    def worth(self, pulls: Pulls) -> Floats:
        assert UNKNOWN not in pulls.pulled
        phases = np.searchsorted(self._starts, pulls.round, "right") - 1
        values: Floats = self._tables[self._table_of[pulls.machine], phases, pulls.pulled]
        return values


@dataclass(frozen=True)
class Explanation:
    event: Convicted
    summary: str  # of the rule
    peers: str  # those that the verdict rests on, if it names any
    gauge: Gauge | None
    charts: list[Chart]


def comparison(plan: FleetPlan, event: Convicted) -> Comparison:
    """What to gather for a verdict's charts: its span, and up to twice as long before it."""
    evidence, ids = event.evidence, plan.all_ids
    first, last = evidence["span"]
    rounds_in_a_bin = _PULLS_IN_A_BIN * len(ids) // plan.agent.h
    inside = int(np.clip((last - first + 1) // rounds_in_a_bin, *_BINS_IN_A_SPAN))
    step = (last - first + 1) / inside  # so that no bin straddles the span's start
    bins = inside + min(2 * inside, int((first - 1) / step))
    peers = set(evidence.get("peers", ids)) - {event.machine}
    flags = np.array([id in peers for id in ids])
    after = round(last - bins * step)
    return Comparison(ids.index(event.machine), flags, evidence["command"], after, last, bins)


def explain(
    plan: FleetPlan,
    time_of: Clock,
    event: Convicted,
    scan: Scan,
    compared: Comparison | None,
    turned: int | None,
) -> Explanation:
    """`turned` is the machine's last honest round, where the scenario tells it."""
    rule, peers = event.rule, event.evidence.get("peers")
    return Explanation(
        event,
        _summary(plan, rule),
        named(peers) if peers else "",
        _gauge(plan, event, scan),
        _charts(plan, time_of, event, compared, turned) if compared else [],
    )


def _summary(plan: FleetPlan, rule: str) -> str:
    if rule in plan.agent.exclusion.extra_rules:
        summary = plan.modules.outline(rule).get("SUMMARY")
        return summary if isinstance(summary, str) else ""
    return str(RULES[rule].SUMMARY if rule in RULES else _PAPER_RULES.get(rule, ""))


def round_axis(plan: FleetPlan, time_of: Clock, after: int, last: int) -> Axis:
    """An axis of rounds. If those have times, its ticks give them."""
    axis = charts.exact("round", after, last, whole=True)
    first, end = time_of(after), time_of(last)
    if first is None or end is None:
        return axis
    days = (end - first).total_seconds() / 86_400
    form = "%d %b" if days > 5 else "%d %b %H:%M" if days > 0.25 else "%H:%M:%S"
    times = {round: time_of(int(round)) for round in axis.ticks}
    ticks = {round: f"{time:{form}}" for round, time in times.items() if time}
    title = "time in the trace" if plan.time_of(1) else f"time ({first:%Z})"
    return replace(axis, title=f"{title}, from {first:%d %b %Y}", ticks=ticks)


def reward_chart(
    plan: FleetPlan, title: str, x: Axis, curves: Sequence[Curve], span: Iterable[float]
) -> Chart:
    """Curves of rewards, on an axis that holds `span`. With a range, they become readings."""
    if scale := plan.agent.scale:
        title = title.replace("reward", "reading", 1) + (f", {scale.unit}" if scale.unit else "")
        curves = [replace(curve, y=[*map(scale.reading, curve.y)]) for curve in curves]
        span = [value for curve in curves for value in curve.y]
    return Chart(x, charts.around(title, span), curves)


def _charts(
    plan: FleetPlan, time_of: Clock, event: Convicted, compared: Comparison, turned: int | None
) -> list[Chart]:
    """The mean reward, and one more chart: what the command earned, or how often it was given."""
    evidence = event.evidence
    arm, (first, last) = plan.agent.arms[evidence["command"]], evidence["span"]
    after, step = compared.rewards[0].edges[0].item(), np.diff(compared.rewards[0].edges).max()
    x = round_axis(plan, time_of, after if after > step else 0, last)
    about_rewards = "gap" in evidence or _is_by_earlier_rules(evidence)
    marks = [Mark(first - 1, "excluded", "estimated start")] if "gap" in evidence else []
    if turned is not None and x.low <= turned < last and (turned or first > 1):
        marks.append(Mark(turned, "fault", "true start"))
    peers = counted(len(evidence["peers"]), "peer") if "peers" in evidence else "the others"

    def chart(title: str, sides: tuple[Bins, Bins], *, shares: bool = False) -> Chart:
        own, theirs = sides
        curves = [
            Curve(peers, theirs.middles, theirs.means),
            Curve(shortened(event.machine or "", _NAME_CHARS), own.middles, own.means, "bad"),
        ]
        values = [*own.means, *theirs.means] if about_rewards else [0, 1]
        if shares:
            drawn = Chart(x, charts.around(title, values, charts.percent), curves)
        else:
            drawn = reward_chart(plan, title, x, curves, values)
        return replace(drawn, marks=marks, shade=(first - 1, last))

    rewards = chart("mean reward of a pull", compared.rewards)
    if len(plan.agent.arms) == 1:
        return [rewards]
    if about_rewards:
        return [chart(f"mean reward of command {arm}", compared.command_rewards), rewards]
    return [rewards, chart(f"share of command {arm}", compared.command_shares, shares=True)]


def _gauge(plan: FleetPlan, event: Convicted, scan: Scan) -> Gauge | None:
    rule, evidence = event.rule, event.evidence
    arm = plan.agent.arms[evidence["command"]]
    if _is_by_earlier_rules(evidence):
        title, spans = "mean reward", _intervals(plan, rule, arm, evidence)
    elif rule == "wasteful":
        title, spans = "index", _indices(arm, evidence)
    elif rule == "line-18":
        title, spans = "mean reward", _leaders(plan, event, scan)
    elif rule in _PAPER_RULES:
        title, spans = _against_threshold(rule, evidence["value"], evidence["threshold"])
    else:
        return None
    ends = [end for span in spans for end in (span.low, span.high)]
    if math.inf in ends:  # extend the axis, so that an open-ended span has some length
        finite = [end for end in ends if math.isfinite(end)]
        reach = max(finite) + max((max(finite) - min(finite)) / 3, 0.02)
        ends.append(min(reach, 1) if title == "mean reward" else reach)
    return Gauge(charts.around(title, ends), spans)


def _is_by_earlier_rules(evidence: dict[str, Any]) -> bool:
    """A stored verdict may come from rules that compared confidence intervals."""
    return "interval" in evidence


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


def _leaders(plan: FleetPlan, event: Convicted, scan: Scan) -> list[Span]:
    """For line 18: its leading command before and now. Its final means are those at the verdict."""
    machine, evidence = plan.machine_ids.index(event.machine), event.evidence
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
