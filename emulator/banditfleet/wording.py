"""A run in plain words, which the terminal, the report and a notebook all use."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size

from banditfleet.covert import CovertSummary
from banditfleet.hosting.tasks import AnySummary
from banditfleet.scenario import CovertPlan, FleetPlan, Plan
from banditfleet.summary import Summary
from banditfleet_agent.journal import Event
from banditfleet_agent.roster import Status

STATUSES: tuple[Status, ...] = ("excluded", "suspect", "unreachable", "active")  # gravest first

_MOST_NAMED = 6
_MOST_ROWS = 30


def answer(plan: Plan, summary: AnySummary, events: Iterable[Event]) -> list[str]:
    """What came of the run. The first sentence can stand alone."""
    if isinstance(summary, CovertSummary):
        assert isinstance(plan, CovertPlan)
        return _covert_answer(plan, summary)
    assert isinstance(plan, FleetPlan)
    why = [event.text for event in events if event.kind == "all-excluded"]
    return [_verdict(plan, summary), *why, *_doubts(plan, summary), *_earnings(plan, summary)]


def machine_table(summary: Summary, most: int = _MOST_ROWS) -> tuple[list[list[str]], str]:
    """The headings and a row for each of at most `most` machines, and a note on the others."""
    ids = list(summary.machines) if len(summary.machines) <= most else by_concern(summary)
    rows = [["machine", "status", "excluded at", "rule", "pulls", "mean reward"]]
    for id in ids[:most]:
        machine = summary.machines[id]
        excluded_at = "" if machine.excluded_at is None else f"{machine.excluded_at:,}"
        mean = f"{machine.reward / machine.pulls:.3f}" if machine.pulls else ""
        rows.append(
            [id, machine.status, excluded_at, machine.rule or "", f"{machine.pulls:,}", mean]
        )
    others = [summary.machines[id].status for id in ids[most:]]
    return rows, f"and {len(others):,} more: {census(others)}" if others else ""


def by_concern(summary: Summary) -> list[str]:
    """The machines by status, and then by how early they were excluded or how little they earn."""

    def concern(id: str) -> tuple[int, int, float]:
        machine = summary.machines[id]
        mean = machine.reward / max(machine.pulls, 1)
        return STATUSES.index(machine.status), machine.excluded_at or 0, mean

    return sorted(summary.machines, key=concern)


def census(statuses: Iterable[Status]) -> str:
    counts = Counter(statuses)
    return ", ".join(f"{counts[each]:,} {each}" for each in reversed(STATUSES) if counts[each])


def told(event: Event) -> str:
    return f"{event.machine}: {event.text}" if event.machine else event.text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def named(ids: Sequence[str]) -> str:
    """A few machines by name, or else their number."""
    if len(ids) > _MOST_NAMED:
        return counted(len(ids), "machine")
    return " and ".join(filter(None, [", ".join(ids[:-1]), *ids[-1:]])) or "nobody"


def shortened(name: str, width: int) -> str:
    """It loses its middle, since the names of a group differ only at their ends."""
    if cell_len(name) <= width:
        return name
    end = set_cell_size(name[::-1], width // 2).rstrip()[::-1]
    return f"{set_cell_size(name, width - 1 - cell_len(end)).rstrip()}…{end}"


def amount(value: float) -> str:
    """A sum of rewards, whose decimals matter only while it is small."""
    return f"{value:z,.0f}" if abs(value) >= 100 else f"{value:z.1f}"


def _verdict(plan: FleetPlan, summary: Summary) -> str:
    if summary.outcome == "all-excluded":
        return f"The agent excluded every machine by round {summary.rounds:,}."
    if summary.outcome == "completed":
        return f"The agent excluded {named(summary.excluded)}."
    state = "failed" if summary.outcome == "failed" else "is unfinished"
    return (
        f"The run {state} at round {summary.rounds:,} of {plan.agent.rounds:,}, "
        f"with {named(summary.excluded)} excluded."
    )


def _doubts(plan: FleetPlan, summary: Summary) -> Iterable[str]:
    def having(status: Status) -> list[str]:
        return [id for id, machine in summary.machines.items() if machine.status == status]

    if suspects := having("suspect"):
        yield f"The agent suspects {named(suspects)}, but must keep h = {plan.agent.h} in play."
    if silent := having("unreachable"):
        yield f"At the end {named(silent)} did not answer."


def _earnings(plan: FleetPlan, summary: Summary) -> Iterable[str]:
    if summary.pulls:
        regret = "" if summary.regret is None else f", for a regret of {amount(summary.regret)}"
        if regret and summary.outcome == "all-excluded":
            regret += f" over the {plan.agent.rounds:,} that were planned"
        yield (
            f"The fleet favoured arm {summary.best_arm} and earned "
            f"{summary.reward / summary.pulls:.3f} a pull in {counted(summary.rounds, 'round')}"
            f"{regret}."
        )
    if summary.missed:
        yield f"It missed {counted(summary.missed, 'pull')}."


def _covert_answer(plan: CovertPlan, summary: CovertSummary) -> list[str]:
    effort = f"{counted(summary.pulls, 'pull')} in {counted(summary.steps, 'step')}"
    spent = f"It spent {summary.spent:.3g} nats of its budget η = {plan.eta:g}"
    if summary.spent > plan.eta:
        spent += ', so it was not covert. Only mode = "budgeted" never goes past η'
    if summary.outcome == "identified":
        return [
            f"The agent named arm {summary.best_arm} the best, after {effort}.",
            f"Its stopping rule errs with a chance below δ = {plan.delta:g}.",
            f"{spent}.",
        ]
    if summary.outcome != "undecided":
        state = "failed" if summary.outcome == "failed" else "is unfinished"
        return [f"The run {state}, with no answer after {effort}.", f"{spent}."]
    limit = "max_pulls" if summary.pulls >= plan.max_pulls else "max_steps"
    return [
        f"The agent is undecided after {effort}.",
        f"{spent}.",
        "The best arms tie, so no limit is enough." if plan.tied else f"Raise {limit}, η or δ.",
    ]
