"""Checks a fleet's run against `[expect]`, and finds machines that went silent unexplained."""

from collections.abc import Iterable, Iterator, Sequence

from banditfleet.display.text import counted, named
from banditfleet.scenario.plans import Expectation
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.summary import Summary
from banditfleet.tasks.fleet.timeline import timelines
from banditfleet_agent.events import Event, Excluded
from banditfleet_agent.roster import longest_pause
from banditfleet_core.mqtt.impairment import SOUND


def expectations(plan: FleetPlan, summary: Summary, events: Sequence[Event]) -> list[Expectation]:
    checks = _excluded, _active, _caught_within, _back_within, _max_regret, _max_missed
    return [found for check in checks for found in check(plan, summary, events)]


def unexplained(plan: FleetPlan, summary: Summary, events: Sequence[Event]) -> dict[str, int]:
    """The machines that end silent though no fault accounts for it, and since which round."""
    found = {}
    for id, timeline in timelines(events, summary.rounds).items():
        silences, outages = timeline.silences, timeline.outages
        has_bad_link = timeline.has_link_fault or (plan.link(id) or SOUND).can_silence
        if not silences.holds or outages.holds or has_bad_link:
            continue
        lost, _ = silences.spans[-1]
        pause = longest_pause(len(silences.spans)) * plan.agent.exclusion.check_every
        # A machine that went silent during a fault may still be sitting out its pause.
        lost_to_a_fault = any(start <= lost < end for start, end in outages.spans)
        if not (lost_to_a_fault and summary.rounds <= lost + pause):
            found[id] = lost
    return found


def _excluded(plan: FleetPlan, summary: Summary, _: Sequence[Event]) -> Iterator[Expectation]:
    if (expected := plan.expect.excluded) is None:
        return
    if set(expected) == set(summary.excluded):
        yield Expectation("excluded", True, named(expected))
    else:
        got = _listed(summary.excluded)
        yield Expectation("excluded", False, f"expected {_listed(expected)}, but got {got}")


def _active(plan: FleetPlan, summary: Summary, events: Sequence[Event]) -> Iterator[Expectation]:
    """If `expect.active` is left out, a machine may end silent only if a fault explains it."""
    if (expected := plan.expect.active) is None:
        if lost := list(unexplained(plan, summary, events)):
            text = (
                f"expected {named(lost)} to answer at the end. If machines may drop out, "
                "list those that may not in expect.active"
            )
            yield Expectation("active", False, text)
        return
    others = {
        id: machine for id in expected if (machine := summary.machines[id]).status != "active"
    }
    for id, machine in others.items():
        ended = "as a suspect" if machine.status == "suspect" else machine.status
        yield Expectation("active", False, f"expected {id} to end active, but it ended {ended}")
    if expected and not others:
        yield Expectation("active", True, named(expected))


def _caught_within(
    plan: FleetPlan, summary: Summary, events: Sequence[Event]
) -> Iterator[Expectation]:
    turned_after, took = plan.last_honest_rounds(events), {}
    limits = plan.expect.caught_within or {}
    first_excluded = {id: machine.excluded_at for id, machine in summary.machines.items()}
    first_excluded |= {
        e.machine or "": e.round for e in reversed(events) if isinstance(e, Excluded)
    }
    for id, within in limits.items():
        turned, caught = turned_after.get(id, 0), first_excluded.get(id)
        if caught is None:
            but = "it never was"
        elif caught <= turned:
            but = f"it was excluded at round {caught:,}, while still honest"
        elif caught - turned > within:
            but = f"it took {caught - turned:,}"
        else:
            took[id] = caught - turned
            continue
        text = (
            f"expected {id} to be excluded within {within:,} rounds "
            f"of turning after round {turned:,}, but {but}"
        )
        yield Expectation("caught_within", False, text)
    if limits and len(took) == len(limits):
        yield Expectation("caught_within", True, _closest(took, limits))


def _back_within(
    plan: FleetPlan, summary: Summary, events: Sequence[Event]
) -> Iterator[Expectation]:
    by_machine, took = timelines(events, summary.rounds), {}
    limits = plan.expect.back_within or {}
    for id, within in limits.items():
        spans = by_machine[id].unforced_silences()
        free, back = max(spans, key=lambda span: span[1] - span[0], default=(0, 0))
        if back - free <= within:
            took[id] = back - free
            continue
        but = "it never was" if back == summary.rounds else f"it took {back - free:,}"
        text = f"expected {id} to be back within {within:,} rounds of round {free:,}, but {but}"
        yield Expectation("back_within", False, text)
    if limits and len(took) == len(limits):
        yield Expectation("back_within", True, _closest(took, limits))


def _max_regret(plan: FleetPlan, summary: Summary, _: Sequence[Event]) -> Iterator[Expectation]:
    if (most := plan.expect.max_regret) is None:
        return
    if summary.regret is None:
        yield Expectation("max_regret", False, "this run has no ground truth, and so no regret")
    elif summary.regret > most:
        text = f"expected at most {most:,g}, but the regret was {summary.regret:,.1f}"
        yield Expectation("max_regret", False, text)
    else:
        yield Expectation("max_regret", True, f"{summary.regret:,.1f}, of at most {most:,g}")


def _max_missed(plan: FleetPlan, summary: Summary, _: Sequence[Event]) -> Iterator[Expectation]:
    if (most := plan.expect.max_missed) is None:
        return
    if summary.missed > most:
        text = f"expected at most {most:,}, but {summary.missed:,} pulls were missed"
        yield Expectation("max_missed", False, text)
    else:
        yield Expectation("max_missed", True, f"{summary.missed:,}, of at most {most:,}")


def _closest(took: dict[str, int], limits: dict[str, int]) -> str:
    """The account of an expectation that held: the machine that came nearest to its limit."""
    id = min(took, key=lambda id: limits[id] - took[id])
    return f"{id} took {counted(took[id], 'round')}, of at most {limits[id]:,}"


def _listed(ids: Iterable[str]) -> str:
    return ", ".join(ids) or "nobody"
