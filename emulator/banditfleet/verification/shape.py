"""The two invariants that make a record fit to be judged at all."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from banditfleet.verification.history import History
from banditfleet_agent.journal import Batch, Share
from banditfleet_agent.rules import make_rules
from banditfleet_core.messages import NO_ARM, Reward


def every_round_once(history: History) -> Iterator[str]:
    """The batches cover the rounds from 1 on, with no gap and no overlap."""
    settings = history.plan.agent
    next_check = make_rules(settings).next_check
    played = 0
    for batch in history.batches():
        first, last = batch.opening[:2]
        if not isinstance(last, int) or last < first:
            yield f"The batch from round {first:,} ends at {last!r:.20}."
            continue
        if first > played + 1:
            yield f"{span(played + 1, first - 1)}: no record."
        elif first <= played:
            yield f"{span(first, min(last, played))}: recorded twice."
        elif last > settings.rounds:
            yield f"{span(first, last)}: the scenario has only {settings.rounds:,}."
        elif last > (check := next_check(played)):
            yield f"{span(first, last)}: one batch, which skips the check at {check:,}."
        played = max(played, last)


def every_pull_once(history: History) -> Iterator[str]:
    """A round has at most h pulls, each by a different machine, with one command and one reward."""
    settings = history.plan.agent
    adapter = _adapter(len(settings.machines), len(settings.arms))
    for batch in history.batches():
        first, last, absent, returned = batch.opening
        try:
            adapter.validate_python((absent, returned, batch.shares), strict=True)
        except ValidationError as error:
            found = error.errors()[0]
            yield f"{span(first, last)}: {found['input']!r:.40} is impossible. {found['msg']}."
            continue
        shares = Counter(share.machine for share in batch.shares)
        for share in batch.shares:
            flaw = "has two entries" if shares[share.machine] > 1 else _flaw(share, batch)
            if flaw:
                yield f"{span(first, last)}: {settings.machines[share.machine]} {flaw}."
        pulls = Counter(round for share in batch.shares for round in share.rounds)
        for round, count in pulls.most_common(1):
            if count > settings.h:
                yield f"Round {round:,} has {count} pulls, and h is {settings.h}."


def span(first: int, last: int) -> str:
    return f"Round {first:,}" if first == last else f"Rounds {first:,} to {last:,}"


def _adapter(machines: int, arms: int) -> TypeAdapter[Any]:
    machine = Annotated[int, Field(ge=0, lt=machines)]
    command = Annotated[int, Field(ge=0, lt=arms)]
    pulled = Annotated[int, Field(ge=NO_ARM, lt=arms)]
    share = tuple[
        machine, list[int], list[command] | None, list[Reward | None] | None, list[pulled] | None
    ]
    return TypeAdapter(tuple[tuple[machine, ...], tuple[machine, ...], list[share]])


def _flaw(share: Share, batch: Batch) -> str | None:
    _, rounds, commands, rewards, pulled = share
    if any(earlier >= later for earlier, later in pairwise(rounds)):
        return "has a round twice, or out of order"
    if not rounds or rounds[0] < batch.opening.first or rounds[-1] > batch.opening.last:
        return "has rounds of another batch, or none"
    if commands is None and rewards is None and pulled is None:
        return None
    if commands is None or rewards is None or not len(rounds) == len(commands) == len(rewards):
        reported = f"{len(commands or ())} commands and {len(rewards or ())} rewards"
        return f"has {reported} for {len(rounds)} rounds"
    if pulled is not None and len(pulled) != len(rounds):
        return f"has {len(pulled)} pulled arms for {len(rounds)} rounds"
    return None
