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


def _caught_late(plan: FleetPlan, summary: Summary, events: Iterable[Event]) -> Iterator[str]:
    # An injected noise is recorded without its defaults, so an honest one has no kind.
    injections = [event for event in events if event.kind == "injected" and "kind" in event.detail]
    for id, within in (plan.expect.caught_within or {}).items():
        turns = [max(e.round, e.detail.get("after", 0)) for e in injections if e.machine == id]
        if (scheduled := plan.machines[id].turns_after) is not None:
            turns.append(scheduled)
        turned, caught = min(turns, default=0), summary.machines[id].excluded_at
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
