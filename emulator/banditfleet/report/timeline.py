"""What became of each machine, and what was done to it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from banditfleet.record.journal import describe_noise
from banditfleet.report.axes import Axis, around
from banditfleet.report.charts import Chart, Curve, Mark
from banditfleet.scenario import FleetPlan
from banditfleet.wording import shortened
from banditfleet_agent.journal import Event
from banditfleet_agent.roster import Status, status
from banditfleet_core.arrays import Floats

_MOST_PIECES = 6_000  # in all rows together
_MOST_PIECES_IN_A_ROW = 300
_NAME_CHARS = 12
_STYLES = {"excluded": "bad", "suspect": "c1", "unreachable": "quiet dashed"}
_FAULTS = ("fault", "injected")


class Stretch(NamedTuple):
    status: Status
    after: int
    last: int


class Row(NamedTuple):
    machine: str
    stretches: list[Stretch]
    faults: list[Event]


def with_turns(plan: FleetPlan, events: Sequence[Event], rounds: int) -> list[Event]:
    """Add what the scenario does with no event on record: a noise that begins, and drift."""
    added, starts = [], set[int]()
    for id, machine in plan.machines.items():
        if machine.bandit:
            starts.update(machine.bandit.rewards.starts[1:])
            noises = machine.bandit.noises
            ends = [at for at, _ in noises[1:]]
            for (at, noise), end in zip(noises, [*ends, rounds], strict=True):
                if at < noise.after < min(end, rounds) and not noise.honest:
                    text = describe_noise(
                        noise.model_dump(exclude_defaults=True, exclude={"after"})
                    )
                    added.append(
                        Event(
                            noise.after, "fault", id, f"its noise begins: {text}", {"do": "turned"}
                        )
                    )
    drifts = sorted(start - 1 for start in starts if start <= rounds)
    added += [Event(at, "drift", None, "The arms' means change.") for at in drifts]
    return sorted([*events, *added], key=lambda event: event.round)


def marks(events: Sequence[Event]) -> list[Mark]:
    """Exclusions, then faults, then drift. Those of one kind and one round share a mark."""
    together: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    for event in events:
        if event.kind == "excluded":
            together["excluded", event.round, "excluded"].append(event.machine or "")
        elif event.kind in _FAULTS:
            verb = event.detail.get("do", event.kind)
            together["fault", event.round, verb].append(event.machine or "")
    found = []
    for (kind, round, verb), ids in sorted(together.items()):
        who = shortened(ids[0], _NAME_CHARS) if len(ids) == 1 else f"{len(ids):,}"
        label = f"{who} {verb}" if verb in ("excluded", "turned", "injected") else f"{verb} {who}"
        found.append(Mark(round, kind, label))
    return found + [Mark(e.round, "quiet", "drift") for e in events if e.kind == "drift"]


def rows(ids: Sequence[str], events: Sequence[Event], rounds: int, axis: Axis) -> list[Row]:
    """A machine that flaps faster than the page can show loses its shortest stretches."""
    by_machine = _by_machine(events)
    most = min(max(_MOST_PIECES // len(ids), 5), _MOST_PIECES_IN_A_ROW)
    table = []
    for id in ids:
        faults = {
            int(axis.at(e.round) * most / 200): e for e in by_machine[id] if e.kind in _FAULTS
        }
        stretches = _coarsened(list(_stretches(by_machine[id], rounds)), most)
        table.append(Row(id, stretches, list(faults.values())))
    return table


def census(events: Sequence[Event], rounds: int, axis: Axis) -> Chart | None:
    """How many machines were not active, over time. None if all always were."""
    moments = np.unique(np.linspace(0, rounds, 400).round())
    counts: dict[str, Floats] = defaultdict(lambda: np.zeros(len(moments)))
    for own in _by_machine(events).values():
        for each in _stretches(own, rounds):
            counts[each.status] += (each.after < moments) & (moments <= each.last)
    curves = [
        Curve(name, moments.tolist(), counts[name].tolist(), style)
        for name, style in _STYLES.items()
        if name in counts
    ]
    y = around("machines", [0, 5, *(max(curve.y) for curve in curves)])
    return Chart(axis, y, curves) if curves else None


def _by_machine(events: Sequence[Event]) -> dict[str | None, list[Event]]:
    by_machine = defaultdict(list)
    for event in events:
        by_machine[event.machine].append(event)
    return by_machine


def _stretches(events: Sequence[Event], rounds: int) -> Iterator[Stretch]:
    flags = dict.fromkeys(("excluded", "suspect", "unreachable"), False)
    current, since = status(**flags), 0
    for event in events:
        if event.kind in flags:
            flags[event.kind] = True
        elif event.kind == "back":
            flags["unreachable"] = False
        if (new := status(**flags)) != current:
            if event.round > since:
                yield Stretch(current, since, event.round)
            current, since = new, event.round
    yield Stretch(current, since, rounds)


def _coarsened(stretches: list[Stretch], most: int) -> list[Stretch]:
    """Keep the first, the last and the longest. Each covers those dropped after it."""
    if len(stretches) <= most:
        return stretches
    inner = sorted(stretches[1:-1], key=lambda each: each.after - each.last)[: most - 2]
    kept = [stretches[0], *sorted(inner, key=lambda each: each.after), stretches[-1]]
    ends = [each.after for each in kept[1:]] + [kept[-1].last]
    return [each._replace(last=end) for each, end in zip(kept, ends, strict=True)]
