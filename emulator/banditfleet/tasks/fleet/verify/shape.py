"""The invariants on the shape of a fleet's batches, which all the others take for granted."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import chain
from operator import lt
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet_agent.agent import RULE_SETS
from banditfleet_agent.journal import Batch, MachineBatch
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.protocol.messages import NO_ARM, Reward


class Rounds:
    """The batches cover the rounds from 1 on, with no gap and no overlap."""

    def __init__(self, plan: FleetPlan) -> None:
        self._plans = plan.history[::-1]  # those to come, and last the one that holds
        self._played = 0

    @property
    def settings(self) -> AgentSettings:
        """Those under which the latest batch was played."""
        return self._plans[-1][1].agent

    def add(self, batch: Batch) -> Iterator[str]:
        (first, last), played, plans = batch.header[:2], self._played, self._plans
        if not isinstance(last, int) or last < first:
            yield f"The batch from round {first:,} ends at {last!r:.20}."
            return
        while len(plans) > 1 and plans[-2][0] < first:
            plans.pop()
        settings, self._played = self.settings, max(played, last)
        if first > played + 1:
            yield f"{span(played + 1, first - 1)}: no record."
        elif first <= played:
            yield f"{span(first, min(last, played))}: recorded twice."
        elif last > settings.rounds:
            yield f"{span(first, last)}: the scenario has only {settings.rounds:,}."
        elif last > (check := RULE_SETS[settings.exclusion.rules].next_check(settings, played)):
            yield f"{span(first, last)}: one batch, which skips the check at {check:,}."
        elif len(plans) > 1 and last > plans[-2][0]:
            yield f"{span(first, last)}: one batch, which skips the change at {plans[-2][0]:,}."


def flaws(batch: Batch, settings: AgentSettings) -> Iterator[str]:
    """A round has at most h pulls, each by a different machine, with one command and one reward."""
    first, last, *listed = batch.header
    try:
        adapter = _adapter(len(settings.machines), len(settings.arms))
        found_in = [*listed, batch.excused], [*batch.entries, *batch.late]
        adapter.validate_python(found_in, strict=True)
    except ValidationError as error:
        found = error.errors()[0]
        yield f"{span(first, last)}: {found['input']!r:.40} is impossible. {found['msg']}."
        return
    seen = set()
    for entry in batch.entries:
        if flaw := "has two entries" if entry.machine in seen else _flaw(entry, first, last):
            yield f"{span(first, last)}: {settings.machines[entry.machine]} {flaw}."
        seen.add(entry.machine)
    if len(batch.entries) > settings.h:
        pulls = Counter(chain.from_iterable(entry.rounds for entry in batch.entries))
        for round, count in pulls.most_common(1):
            if count > settings.h:
                yield f"Round {round:,} has {count} pulls, and h is {settings.h}."


class LateReplies:
    """A late entry fills, once, the place that was kept for it. Its machine was busy till then."""

    def __init__(self) -> None:
        self._awaited: dict[int, list[int]] = {}

    def add(self, batch: Batch, settings: AgentSettings) -> Iterator[str]:
        busy, ids = batch.header.busy, settings.machines
        if not (self._awaited or busy or batch.late or batch.excused):
            return
        rounds = span(*batch.header[:2])
        for machine in set(busy) - self._awaited.keys():
            yield f"{rounds}: {ids[machine]} is left out as busy, with no request open."
        self._awaited = awaited = {m: asked for m, asked in self._awaited.items() if m in busy}
        for entry in batch.late:
            if awaited.pop(entry.machine, None) != entry.rounds:
                yield f"{rounds}: {ids[entry.machine]} has a late entry that was not awaited."
            elif flaw := _flaw(entry, 1, batch.header.first):
                yield f"{rounds}: the late entry of {ids[entry.machine]} {flaw}."
        silent = {entry.machine: entry.rounds for entry in batch.entries if entry.rewards is None}
        for machine in batch.excused:
            if machine in silent:
                awaited[machine] = silent[machine]
            else:
                yield f"{rounds}: {ids[machine]} is excused, but was not silent."


def span(first: int, last: int) -> str:
    return f"Round {first:,}" if first == last else f"Rounds {first:,} to {last:,}"


@cache
def _adapter(machines: int, arms: int) -> TypeAdapter[Any]:
    machine = Annotated[int, Field(ge=0, lt=machines)]
    command = Annotated[int, Field(ge=0, lt=arms)]
    pulled = Annotated[int, Field(ge=NO_ARM, lt=arms)]
    entry = tuple[
        machine, list[int], list[command] | None, list[Reward | None] | None, list[pulled] | None
    ]
    return TypeAdapter(tuple[list[tuple[machine, ...]], list[entry]])


def _flaw(entry: MachineBatch, first: int, last: int) -> str | None:
    _, rounds, commands, rewards, pulled = entry
    if not all(map(lt, rounds, rounds[1:])):
        return "has a round twice, or out of order"
    if not rounds or rounds[0] < first or rounds[-1] > last:
        return "has rounds of another batch, or none"
    if commands is None and rewards is None and pulled is None:
        return None
    if commands is None or rewards is None or not len(rounds) == len(commands) == len(rewards):
        reported = f"{len(commands or ())} commands and {len(rewards or ())} rewards"
        return f"has {reported} for {len(rounds)} rounds"
    if pulled is not None and len(pulled) != len(rounds):
        return f"has {len(pulled)} pulled arms for {len(rounds)} rounds"
    return None
