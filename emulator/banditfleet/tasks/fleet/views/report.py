"""What a fleet's page shows: the run's course, each machine's timeline, and the heat maps."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from banditfleet.display import charts, text
from banditfleet.display.charts import Axis, Chart, Curve, Mark, Tile
from banditfleet.record.folder import Record, recorded_summary
from banditfleet.record.times import time_of_round
from banditfleet.scenario.faults import describe_noise
from banditfleet.tasks.fleet.expectations import expectations
from banditfleet.tasks.fleet.hosting import read_pulls
from banditfleet.tasks.fleet.scenario.plan import FleetPlan, injected_noises
from banditfleet.tasks.fleet.summary import Summary
from banditfleet.tasks.fleet.timeline import Stretch, timelines
from banditfleet.tasks.fleet.views import display, explanations
from banditfleet.tasks.fleet.views.explanations import Clock, Scan
from banditfleet_agent.events import (
    Convicted,
    Drifted,
    Event,
    Excluded,
    FaultApplied,
    Injected,
    Readmitted,
    ScenarioChanged,
    SecondChance,
)
from banditfleet_agent.exclusion import paper
from banditfleet_core.arrays import Floats

TEMPLATE = Path(__file__).with_name("template.html")

FEW_MACHINES = 30  # a larger fleet lists its worst machines, and collapses the rest
OPEN_ROWS = 12
OPEN_VERDICTS = 6
MOST_CHARTED_VERDICTS = 100
MOST_MACHINES = 1_000
_MOST_ARMS = 24
_MOST_CELLS = 16_000
_MOST_PIECES = 6_000  # stretches and marks, in all rows of the timeline together
_MOST_PIECES_IN_A_ROW = 300
_NAME_CHARS = 12
_STYLES = {"excluded": "bad", "suspect": "c1", "unreachable": "quiet dashed"}
_PAST_VERBS = ("excluded", "turned", "injected", "added", "removed")


def page(record: Record) -> dict[str, Any]:
    plan, summary = cast(FleetPlan, record.plan), cast(Summary, recorded_summary(record))
    recorded = record.database.events()
    time_of = _clock(plan, record)
    planned = with_planned_changes(plan, recorded, summary.rounds)
    events = [plan.with_time(event, time_of) for event in planned]
    verdicts = [event for event in events if isinstance(event, Convicted)]
    comparisons = [
        explanations.comparison(plan, event) for event in verdicts[:MOST_CHARTED_VERDICTS]
    ]
    scan = Scan(plan, summary.rounds, has_truth=summary.regret is not None)
    scan.read(read_pulls(record), comparisons)

    few = len(summary.machines) <= FEW_MACHINES
    ids = list(summary.machines) if few else display.by_concern(summary)[:MOST_MACHINES]
    rounds = explanations.round_axis(plan, time_of, 0, summary.rounds)
    active = [id for id, machine in summary.machines.items() if machine.status == "active"]
    pooled = [("all active", active)] if active and not few else []  # to compare the worst with
    turns = plan.last_honest_rounds(events)
    return {
        "plan": plan,
        "summary": summary,
        "answer": [
            *display.answer(plan, summary, events),
            *_against_ground_truth(plan, summary, events),
        ],
        "paper_variant": paper.variant(plan.agent.exclusion),
        "expectations": expectations(plan, summary, events) if summary.finished else [],
        "tiles": _tiles(plan, summary),
        "course": _course(plan, summary, scan, rounds, events),
        "timeline": timeline_rows(ids, events, summary.rounds, rounds),
        "census": None if few else inactive_chart(events, summary.rounds, rounds),
        "machines": _machine_table(plan, summary, ids, _noises(plan, events)),
        "verdicts": len(verdicts),
        "explanations": [
            explanations.explain(
                plan, time_of, event, scan, compared, turns.get(event.machine or "")
            )
            for event, compared in zip_longest(verdicts[:MOST_MACHINES], comparisons)
        ],
        "heat_maps": heat_maps(plan, scan, [*pooled, *((id, [id]) for id in ids)]),
        "pooled": len(pooled),
        "events": [event for event in events if not isinstance(event, SecondChance)],
        "chances": [event for event in events if isinstance(event, SecondChance)],
        "by_hand": _has_unscheduled_faults(plan, recorded),
        "name_chars": max(map(len, [*ids, *dict(pooled)])),
        "open_rows": len(ids) if few else OPEN_ROWS,
        "open_verdicts": OPEN_VERDICTS,
    }


def _clock(plan: FleetPlan, record: Record) -> Clock:
    """A trace's times, or else a paced run's own, if the scenario speaks of readings."""
    if plan.time_of(1) or not plan.agent.scale:
        return plan.time_of
    return lambda round: time_of_round(record.database, max(round, 1))


def _tiles(plan: FleetPlan, summary: Summary) -> list[Tile]:
    mean = display.mean_text(plan, summary.reward / summary.pulls) if summary.pulls else "–"
    tiles = [
        Tile(f"{len(summary.excluded):,} of {len(summary.machines):,}", "machines excluded"),
        Tile(f"{summary.rounds:,}", "rounds"),
        Tile(mean, "mean reading" if plan.agent.scale else "reward a pull"),
        Tile(f"{summary.missed:,}", "missed pulls"),
    ]
    if failed := display.failed_reads(summary):
        tiles.append(Tile(f"{failed:,}", "failed reads"))
    if summary.regret is not None:
        tiles.insert(2, Tile(text.amount(summary.regret), "regret"))
    return tiles


def _course(
    plan: FleetPlan, summary: Summary, scan: Scan, rounds: Axis, events: Sequence[Event]
) -> Chart:
    if summary.regret is None:
        curve = Curve("", scan.rewards.middles, scan.rewards.means)
        chart = explanations.reward_chart(plan, "mean reward of a pull", rounds, [curve], [0, 1])
        return replace(chart, marks=marks(events))
    curve = Curve("", *scan.regret())
    return Chart(rounds, charts.around("regret so far", curve.y), [curve], marks(events))


def _noises(plan: FleetPlan, events: Sequence[Event]) -> dict[str, str]:
    """The noise of each machine that had any."""
    noises = {
        id: "; then ".join(
            describe_noise(noise.model_dump(exclude_defaults=True))
            for _, noise in machine.bandit.noises
        )
        for id, machine in plan.machines.items()
        if machine.bandit and machine.faulty
    }
    for event in injected_noises(events):
        noises[event.machine or ""] = f"injected: {describe_noise(event.noise)}"
    return noises


def _against_ground_truth(
    plan: FleetPlan, summary: Summary, events: Sequence[Event]
) -> Iterator[str]:
    """Compare the verdicts with the faults that the scenario planted.

    That says nothing if machines have their own means, since one may then be bad without any noise.
    """
    if plan.has_own_arms or not plan.has_truth:
        return
    faulty = {
        id
        for id, turn in plan.last_honest_rounds(events).items()
        if turn < (summary.machines[id].excluded_at or summary.rounds)
    }
    if honest := [id for id in summary.excluded if id not in faulty]:
        yield f"Excluded while honest: {text.named(honest)}."
    if summary.outcome == "completed":
        caught = {event.machine for event in events if isinstance(event, Excluded)}
        if missed := [id for id in summary.machines if id in faulty - caught]:
            yield f"Faulty and not excluded: {text.named(missed)}."
        elif faulty and not honest:
            yield "Every faulty machine was excluded, and no honest one."


def _machine_table(
    plan: FleetPlan, summary: Summary, ids: Sequence[str], noises: dict[str, str]
) -> list[list[str]]:
    (headings, *rows), _ = display.summary_table(plan, summary, len(summary.machines))
    by_id = {row[0]: row for row in rows}
    if not noises:
        return [headings, *(by_id[id] for id in ids)]
    return [[*headings, "noise"], *([*by_id[id], noises.get(id, "")[:200]] for id in ids)]


def _has_unscheduled_faults(plan: FleetPlan, events: Sequence[Event]) -> bool:
    """Whether a fault came from `inject`, `readmit` or a test, and so is not in the scenario."""
    scheduled = {(fault.at, fault.target) for fault in plan.faults}
    for event in events:
        match event:
            case Injected():
                return True
            case FaultApplied() | Readmitted(cause=None):
                if (event.round, event.machine) not in scheduled:
                    return True
    return False


class HeatMap(NamedTuple):
    title: str
    arms: list[str]
    rows: list[tuple[str, list[int | None]]]  # in hundredths; None where there is nothing to tell
    readings: dict[str, list[str]] | None = None  # by row: what to show in place of those


def heat_maps(plan: FleetPlan, scan: Scan, rows: Sequence[tuple[str, list[str]]]) -> list[HeatMap]:
    """Each row is a label and the machines that it pools.

    With too many arms, it shows those commanded most; with too many cells, the first rows.
    """
    arms = np.sort(np.argsort(-scan.counts.sum(axis=0), kind="stable")[:_MOST_ARMS])
    labels, groups = zip(*rows[: _MOST_CELLS // len(arms)], strict=True)
    places = {id: place for place, id in enumerate(plan.all_ids)}
    counts, sums = (
        np.array([table[[places[id] for id in group]].sum(axis=0) for group in groups])
        for table in (scan.counts, scan.sums)
    )
    with np.errstate(invalid="ignore"):
        tables = {
            "mean reward": sums / counts,
            "share of the machine's commands": counts / counts.sum(axis=1, keepdims=True),
        }
    names = [plan.agent.arms[arm] for arm in arms]
    means, shares = (
        HeatMap(title, names, list(zip(labels, map(_hundredths, table[:, arms]), strict=True)))
        for title, table in tables.items()
    )
    if scale := plan.agent.scale:
        number = replace(scale, unit="").level
        cells = ([*map(number, row)] for row in tables["mean reward"][:, arms].tolist())
        title = f"mean reading, {scale.unit}" if scale.unit else "mean reading"
        means = means._replace(title=title, readings=dict(zip(labels, cells, strict=True)))
    return [means, shares]


def _hundredths(values: Floats) -> list[int | None]:
    return [None if math.isnan(value) else round(100 * value) for value in values.tolist()]


class Row(NamedTuple):
    machine: str
    stretches: list[Stretch]
    faults: list[Event]
    chances: list[Event]


def with_planned_changes(plan: FleetPlan, events: Sequence[Event], rounds: int) -> list[Event]:
    """Add what the scenario does and the record omits: a noise that begins, and drift."""
    added, starts = list[Event](), set[int]()
    for id, machine in plan.machines.items():
        if machine.bandit:
            starts.update(machine.bandit.rewards.starts[1:])
            noises = machine.bandit.noises
            ends = [at for at, _ in noises[1:]]
            for (at, noise), end in zip(noises, [*ends, rounds], strict=True):
                if at < noise.after < min(end, rounds) and noise.faulty:
                    keys = noise.model_dump(exclude_defaults=True, exclude={"after"})
                    text = f"its noise begins: {describe_noise(keys)}"
                    added.append(FaultApplied(noise.after, id, text, do="turned"))
    drifts = sorted(start - 1 for start in starts if start <= rounds)
    added += [Drifted(at, None, "The arms' means change.") for at in drifts]
    return sorted([*events, *added], key=lambda event: event.round)


def marks(events: Sequence[Event]) -> list[Mark]:
    """Exclusions, then faults, then drift. Those of one kind and one round share a mark."""
    together: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    for event in events:
        match event:
            case Excluded():
                together["excluded", event.round, "excluded"].append(event.machine or "")
            case Readmitted():
                together["fault", event.round, "readmit"].append(event.machine or "")
            case Injected():
                together["fault", event.round, "injected"].append(event.machine or "")
            case FaultApplied(do=verb) if verb != "readmit":
                together["fault", event.round, verb].append(event.machine or "")
            case ScenarioChanged():
                for verb, moved in ("added", event.added), ("removed", event.removed):
                    for id in moved:
                        together["fault", event.round, verb].append(id)
    found = []
    for (kind, round, verb), ids in sorted(together.items()):
        who = text.shortened(ids[0], _NAME_CHARS) if len(ids) == 1 else f"{len(ids):,}"
        label = f"{who} {verb}" if verb in _PAST_VERBS else f"{verb} {who}"
        found.append(Mark(round, kind, label))
    return found + [Mark(e.round, "quiet", "drift") for e in events if isinstance(e, Drifted)]


def timeline_rows(
    ids: Sequence[str], events: Sequence[Event], rounds: int, axis: Axis
) -> list[Row]:
    """A machine that flaps faster than the page can show loses its shortest stretches.

    Faults that would cover each other share one mark, and so do second chances.
    """
    by_machine = timelines(events, rounds)
    most = min(max(_MOST_PIECES // len(ids), 5), _MOST_PIECES_IN_A_ROW)
    table = []
    for id in ids:
        own = by_machine[id]
        faults, chances = (
            {int(axis.at(e.round) * most / 200): e for e in own.events if isinstance(e, types)}
            for types in ((FaultApplied, Injected), SecondChance)
        )
        stretches = _coarsened(own.stretches(), most)
        table.append(Row(id, stretches, list(faults.values()), list(chances.values())))
    return table


def inactive_chart(events: Sequence[Event], rounds: int, axis: Axis) -> Chart | None:
    """How many machines were not active, over time. None if all always were."""
    moments = np.unique(np.linspace(0, rounds, 400).round())
    counts: dict[str, Floats] = defaultdict(lambda: np.zeros(len(moments)))
    for own in timelines(events, rounds).values():
        for each in own.stretches():
            counts[each.status] += (each.after < moments) & (moments <= each.last)
    curves = [
        Curve(name, moments.tolist(), counts[name].tolist(), style)
        for name, style in _STYLES.items()
        if name in counts
    ]
    y = charts.around("machines", [0, 5, *(max(curve.y) for curve in curves)])
    return Chart(axis, y, curves) if curves else None


def _coarsened(stretches: list[Stretch], most: int) -> list[Stretch]:
    """Keep the first stretch, the last and the longest. Each extends over the dropped ones."""
    if len(stretches) <= most:
        return stretches
    inner = sorted(stretches[1:-1], key=lambda each: each.after - each.last)[: most - 2]
    kept = [stretches[0], *sorted(inner, key=lambda each: each.after), stretches[-1]]
    ended_before = {later.after: each.last for each, later in pairwise(stretches)}
    ends = [ended_before[each.after] for each in kept[1:]] + [kept[-1].last]
    return [each._replace(last=end) for each, end in zip(kept, ends, strict=True)]
