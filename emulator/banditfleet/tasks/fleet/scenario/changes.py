"""What a stopped run may change when it resumes, and how that is told. See docs/operating.md."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from banditfleet_agent.events import Event, ScenarioChanged
from banditfleet_agent.settings import Timing
from banditfleet_core.names import listing, members

if TYPE_CHECKING:
    from banditfleet.tasks.fleet.scenario.plan import FleetPlan

_TIMING = "batch", *(field.name for field in fields(Timing))
_WITH_DEVICES = "machines", "faults", "h", "exclusion.honest"


def fixed_differences(plan: FleetPlan, before: FleetPlan, played: int) -> list[str]:
    """Each comes with its reason, if the key can change in other runs."""
    free = {*_TIMING, "rounds"}
    fixed = dict(_objections(plan, before, played))
    if _moved(plan, before):
        free.update(_WITH_DEVICES)
    return [
        f"{key} ({fixed[key]})" if key in fixed else key
        for key in plan.differences(before)
        if key in fixed or not (key in free or key.startswith("expect."))
    ]


def _objections(plan: FleetPlan, before: FleetPlan, played: int) -> Iterator[tuple[str, str]]:
    moved, rules = _moved(plan, before), plan.agent.exclusion.rules
    if before.is_endless and plan.agent.rounds <= played:
        yield "rounds", f"it has played {played:,}"
    elif not before.is_endless and plan.agent.rounds < before.agent.rounds:
        yield "rounds", f"they can only rise, from {before.agent.rounds:,}"
    if plan.trace and plan.trace.course:
        yield "rounds", "they set the speed of a trace that is replayed in order"
    if rules == "paper":
        yield from ((key, "Algorithm 2 fixes that") for key in ("rounds", "machines"))
    elif not moved or not moved <= plan.devices | before.devices:
        yield "machines", "only devices can be added or removed"
    elif _entries(plan, moved) != _entries(before, moved):
        yield "machines", "those that stay must stay as they are"
    staying = [[f for f in each.faults if f.target not in moved] for each in (plan, before)]
    if staying[0] != staying[1]:
        yield "faults", "only those of an added or removed device can change"


def _moved(plan: FleetPlan, before: FleetPlan) -> set[str]:
    return plan.machines.keys() ^ before.machines.keys()


def _entries(plan: FleetPlan, left_out: set[str]) -> dict[str, dict[str, Any]]:
    """Each machine's keys, however it is grouped."""
    return {
        id: {**entry, "id": id, "count": None}
        for entry in plan.resolved.get("machines", ())
        for id in members(entry["id"], entry.get("count"))
        if id not in left_out
    }


def change_event(plan: FleetPlan, before: FleetPlan, round: int) -> Event:
    added = [id for id in plan.machines if id not in before.machines]
    removed = [id for id in before.machines if id not in plan.machines]
    now, then = plan.fingerprint(), before.fingerprint()
    keys = {
        key: [then.get(key), now.get(key)]
        for key in plan.differences(before)
        if key not in ("machines", "faults")
    }
    parts = [f"{listing(added)} added"] if added else []
    parts += [f"{listing(removed)} removed"] if removed else []
    parts += (f"{key} from {_shown(old)} to {_shown(new)}" for key, (old, new) in keys.items())
    text = f"The scenario changes: {'; '.join(parts)}."
    return ScenarioChanged(round, None, text, added, removed, keys)


def _shown(value: object) -> str:
    return "none" if value is None else f"{value:,}" if isinstance(value, int) else f"{value!s:.80}"
