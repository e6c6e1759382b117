"""Holds a finished run to its scenario's `[expect]` table."""

from collections.abc import Iterable, Iterator

from banditfleet.scenario import FleetPlan
from banditfleet.summary import Summary
from banditfleet_agent.journal import Event


def unmet(plan: FleetPlan, summary: Summary, events: Iterable[Event] = ()) -> list[str]:
    """One plain sentence for each expectation that the run fails."""
    expect = plan.expect
    accounts = []
    if expect.excluded is not None and set(expect.excluded) != set(summary.excluded):
        accounts.append(
            f"excluded: expected {_listed(expect.excluded)}, but got {_listed(summary.excluded)}."
        )
    if expect.max_regret is not None:
        if summary.regret is None:
            accounts.append("max_regret: this run has no ground truth, and so no regret.")
        elif summary.regret > expect.max_regret:
            accounts.append(
                f"max_regret: expected at most {expect.max_regret:,g}, "
                f"but the regret was {summary.regret:,.1f}."
            )
    if expect.max_missed is not None and summary.missed > expect.max_missed:
        accounts.append(
            f"max_missed: expected at most {expect.max_missed:,}, "
            f"but {summary.missed:,} pulls were missed."
        )
    return [*accounts, *_caught_late(plan, summary, events)]


def injected_noises(events: Iterable[Event]) -> Iterator[Event]:
    """An injected noise is recorded without its defaults, so an honest one has no kind."""
    return (event for event in events if event.kind == "injected" and "kind" in event.detail)


def turns(plan: FleetPlan, events: Iterable[Event]) -> dict[str, int]:
    """The last honest round of each machine that gets a noise, by the scenario or by hand."""
    found = {id: at for id, each in plan.machines.items() if (at := each.turns_after) is not None}
    for event in injected_noises(events):
        id, at = event.machine or "", max(event.round, event.detail.get("after", 0))
        found[id] = min(at, found.get(id, at))
    return found


def _caught_late(plan: FleetPlan, summary: Summary, events: Iterable[Event]) -> Iterator[str]:
    turned_after = turns(plan, events)
    for id, within in (plan.expect.caught_within or {}).items():
        turned, caught = turned_after.get(id, 0), summary.machines[id].excluded_at
        expected = (
            f"caught_within: expected {id} to be excluded within {within:,} rounds "
            f"of turning after round {turned:,}"
        )
        if caught is None:
            yield f"{expected}, but it never was."
        elif caught <= turned:
            yield f"{expected}, but it was excluded at round {caught:,}, while still honest."
        elif caught - turned > within:
            yield f"{expected}, but it took {caught - turned:,}."


def _listed(ids: Iterable[str]) -> str:
    return ", ".join(ids) or "nobody"
