"""What a fleet's page shows."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from banditfleet import expectations, wording
from banditfleet.hosting.tasks import recorded_summary
from banditfleet.record.folder import Record
from banditfleet.record.journal import describe_noise
from banditfleet.record.pulls import read_pulls
from banditfleet.report import axes, evidence, timeline
from banditfleet.report.charts import Chart, Curve, Tile
from banditfleet.report.heat import heat_maps
from banditfleet.report.network import network
from banditfleet.report.scan import Scan
from banditfleet.scenario import FleetPlan
from banditfleet.summary import Summary
from banditfleet_agent.journal import Event

FEW_MACHINES = 30  # a larger fleet shows its gravest, and folds the others away
OPEN_ROWS = 12
OPEN_CASES = 6
MOST_MACHINES = 1_000


def fleet_page(plan: FleetPlan, record: Record) -> dict[str, Any]:
    summary = recorded_summary(record)
    assert isinstance(summary, Summary)
    recorded = record.database.events()
    events = timeline.with_turns(plan, recorded, summary.rounds)
    verdicts = [event for event in events if event.kind in ("excluded", "suspect")]
    comparisons = [evidence.comparison(plan, event) for event in verdicts[:OPEN_CASES]]
    scan = Scan(plan, summary.rounds, has_truth=summary.regret is not None)
    scan.read(read_pulls(record), comparisons)

    few = len(summary.machines) <= FEW_MACHINES
    ids = list(summary.machines) if few else wording.by_concern(summary)[:MOST_MACHINES]
    rounds = axes.exact("round", 0, summary.rounds, whole=True)
    active = [id for id, machine in summary.machines.items() if machine.status == "active"]
    pooled = [("all active", active)] if active and not few else []  # to hold the gravest against
    finished = summary.outcome in ("completed", "all-excluded")
    return {
        "plan": plan,
        "summary": summary,
        "answer": [*wording.answer(plan, summary, events), *_truth(plan, summary, events)],
        "unmet": expectations.unmet(plan, summary, events) if finished else [],
        "tiles": _tiles(summary),
        "course": _course(summary, scan, rounds, events),
        "timeline": timeline.rows(ids, events, summary.rounds, rounds),
        "census": None if few else timeline.census(events, summary.rounds, rounds),
        "machines": _machine_table(summary, ids, _noises(plan, events)),
        "verdicts": len(verdicts),
        "cases": [
            evidence.case(plan, event, scan, compared)
            for event, compared in zip_longest(verdicts[:MOST_MACHINES], comparisons)
        ],
        "rules": evidence.RULES,
        "heat_maps": heat_maps(plan, scan, [*pooled, *((id, [id]) for id in ids)]),
        "pooled": len(pooled),
        "network": network(record.database.health()),
        "events": events,
        "by_hand": _was_meddled_with(plan, recorded),
        "name_chars": max(map(len, [*ids, *dict(pooled)])),
        "open_rows": len(ids) if few else OPEN_ROWS,
        "open_cases": OPEN_CASES,
    }


def _tiles(summary: Summary) -> list[Tile]:
    tiles = [
        Tile(f"{len(summary.excluded):,} of {len(summary.machines):,}", "machines excluded"),
        Tile(f"{summary.rounds:,}", "rounds"),
        Tile(f"{summary.reward / summary.pulls:.3f}" if summary.pulls else "–", "reward a pull"),
        Tile(f"{summary.missed:,}", "missed pulls"),
    ]
    if summary.regret is not None:
        tiles.insert(2, Tile(wording.amount(summary.regret), "regret"))
    return tiles


def _course(summary: Summary, scan: Scan, rounds: axes.Axis, events: Sequence[Event]) -> Chart:
    if summary.regret is None:
        curve = Curve("", scan.rewards.middles, scan.rewards.means)
        y = axes.around("mean reward of a pull", [0, 1])
    else:
        curve = Curve("", *scan.regret())
        y = axes.around("regret so far", curve.y)
    return Chart(rounds, y, [curve], timeline.marks(events))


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
    for event in expectations.injected_noises(events):
        noises[event.machine or ""] = f"injected: {describe_noise(event.detail)}"
    return noises


def _truth(plan: FleetPlan, summary: Summary, events: Sequence[Event]) -> Iterator[str]:
    """The verdicts beside what the scenario did. A real link can be bad with no noise at all."""
    if plan.trace or plan.agent.devices:
        return
    faulty = {
        id
        for id, turn in expectations.turns(plan, events).items()
        if turn < (summary.machines[id].excluded_at or summary.rounds)
    }
    if wronged := [id for id in summary.excluded if id not in faulty]:
        yield f"Excluded while honest: {wording.named(wronged)}."
    if summary.outcome == "completed":
        machines = summary.machines.items()
        if spared := [id for id, each in machines if id in faulty and each.status != "excluded"]:
            yield f"Faulty and not excluded: {wording.named(spared)}."
        elif faulty and not wronged:
            yield "Every faulty machine was excluded, and no honest one."


def _machine_table(summary: Summary, ids: Sequence[str], noises: dict[str, str]) -> list[list[str]]:
    (headings, *rows), _ = wording.machine_table(summary, len(summary.machines))
    by_id = {row[0]: row for row in rows}
    if not noises:
        return [headings, *(by_id[id] for id in ids)]
    return [[*headings, "noise"], *([*by_id[id], noises.get(id, "")[:200]] for id in ids)]


def _was_meddled_with(plan: FleetPlan, events: Sequence[Event]) -> bool:
    """Whether a fault came from `inject` or from a test, and so is not in the scenario."""
    scheduled = {(fault.at, fault.target) for fault in plan.faults}
    return any(
        event.kind == "injected"
        or (event.kind == "fault" and (event.round, event.machine) not in scheduled)
        for event in events
    )
