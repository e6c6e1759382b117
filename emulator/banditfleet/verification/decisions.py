"""The invariants on what the agent decided."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from banditfleet.verification.history import Books, History
from banditfleet.verification.shape import span
from banditfleet_agent.rules import make_rules
from banditfleet_agent.selection import select
from banditfleet_core.streams import derive

_Entry = tuple[int, str | None, str]  # a round, a machine, and what became of it


def no_excluded_selected(history: History) -> Iterator[str]:
    """No machine is selected after its exclusion."""
    ids, books = history.plan.machine_ids, Books(history)
    for batch in books.follow(history.batches()):
        for machine, rounds, *_ in batch.shares:
            if machine in books.excluded:
                yield (
                    f"{ids[machine]} was excluded at round {books.excluded[machine]:,} "
                    f"and selected in round {rounds[0]:,}."
                )
        if len(books.excluded) == len(ids):
            yield f"{span(*batch.opening[:2])}: played after every machine was excluded."


def fair_selection(history: History) -> Iterator[str]:
    """Each round selects the h machines that the seed draws from the selectable ones."""
    settings, books = history.plan.agent, Books(history)
    key = derive(settings.seed, "selection")
    for batch in books.follow(history.batches()):
        first, last = batch.opening[:2]
        drawn = select(key, first, last, sorted(books.pool), settings.h)
        recorded = {share.machine: share.rounds for share in batch.shares}
        if drawn != recorded:
            round, machine = min(_pairs(drawn) ^ _pairs(recorded))
            id = settings.machines[machine]
            if round in drawn.get(machine, ()):
                yield f"Round {round:,} draws {id}, which has no entry for it."
            else:
                yield f"Round {round:,} has an entry for {id}, which it does not draw."


def silence_is_recorded(history: History) -> Iterator[str]:
    """A machine is unreachable exactly from when it falls silent until it is taken back."""
    ids, books = history.plan.machine_ids, Books(history)
    due: list[_Entry] = []
    for batch in history.batches():
        first, last, absent, returned = batch.opening
        for machine in set(returned) - (books.unreachable - books.excluded.keys()):
            yield f"{ids[machine]} returns in round {first:,}, but was excluded or never away."
        books.open(batch)
        for share in batch.shares:
            if share.machine in books.unreachable and share.rewards is not None:
                yield f"{span(first, last)}: {ids[share.machine]} pulls while unreachable."
        books.count(batch)
        books.sentence()
        due += [(first - 1, ids[machine], "unreachable") for machine in (*absent, *books.lost)]
        due += [(first - 1, ids[machine], "back") for machine in returned]
    kinds = "unreachable", "back"
    yield from _compare(
        due, [(e.round, e.machine, e.kind) for e in history.events if e.kind in kinds]
    )


def verdicts_follow(history: History) -> Iterator[str]:
    """The rules, applied to the recorded pulls, give the recorded verdicts and no others."""
    ids, books = history.plan.machine_ids, Books(history)
    rules = make_rules(history.plan.agent)
    due: dict[_Entry, Any] = {}
    for batch in history.batches():
        books.open(batch)
        books.count(batch)
        if books.at_check and len(books.excluded) < len(ids):
            excluded = books.excluded.keys()
            for verdict in rules.check(books.round, books.evidence, excluded, books.unreachable):
                what = _verdict("excluded" if verdict.excluded else "suspect", verdict.rule)
                due[books.round, ids[verdict.machine], what] = verdict.evidence
        books.sentence()
    recorded = []
    for event in history.verdicts:
        entry = event.round, event.machine, _verdict(event.kind, event.detail.get("rule"))
        recorded.append(entry)
        if entry in due and not is_close(due[entry], event.detail.get("evidence")):
            yield f"Round {event.round:,}: the figures against {event.machine} are wrong."
    yield from _compare(list(due), recorded)


def is_close(ours: object, theirs: object) -> bool:
    """Equal, but for the last digits of floats, in which platforms and orders of adding differ."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(is_close(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(is_close, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-11, abs_tol=1e-6)
    return ours == theirs


def _verdict(kind: str, rule: object) -> str:
    return f"{kind} by the rule {rule}"


def _pairs(selection: dict[int, list[int]]) -> set[tuple[int, int]]:
    return {(round, machine) for machine, rounds in selection.items() for round in rounds}


def _compare(due: list[_Entry], recorded: list[_Entry]) -> Iterator[str]:
    for round, id, what in Counter(recorded) - Counter(due):
        yield f"Round {round:,}: {id} is recorded as {what}, which the pulls do not bear out."
    for round, id, what in Counter(due) - Counter(recorded):
        yield f"Round {round:,}: {id} should be recorded as {what}, and is not."
