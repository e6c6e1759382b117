"""The invariant on the summary."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from banditfleet.scenario import FleetPlan
from banditfleet.scoring import ideal_means
from banditfleet.verification.decisions import is_close
from banditfleet.verification.history import Books, History
from banditfleet_agent.journal import Batch
from banditfleet_core.messages import NO_ARM

UNFINISHED = ("interrupted", "failed")


def summary_adds_up(history: History) -> Iterator[str]:
    """The summary's figures are the record's, and pulls + missed = rounds·h."""
    if (summary := history.summary) is None:
        return
    plan, books, earnings = history.plan, Books(history), _Earnings(history.plan)
    batches = iter(history.batches())
    stated = summary.model_dump()
    if summary.outcome in UNFINISHED:  # it may have been resumed since, and got further
        batches = takewhile(lambda batch: batch.opening.last <= summary.rounds, batches)
    for batch in books.follow(batches):
        earnings.add(batch)
    due = _totals(history, books, earnings)
    if summary.outcome in UNFINISHED:
        due["outcome"] = summary.outcome if due["outcome"] == "unfinished" else due["outcome"]
        due["resumed_at"] = due["resumed_at"][: len(summary.resumed_at)]
        # A machine may have come or gone with the batch that was under way, and so never recorded.
        for machine in *due["machines"].values(), *stated["machines"].values():
            machine["status"] = machine["status"].replace("unreachable", "active")
    if summary.pulls + summary.missed != summary.rounds * plan.agent.h:
        yield f"pulls + missed is {summary.pulls + summary.missed:,}, which is not rounds·h."
    yield from differences(due, stated)


def differences(due: Mapping[str, Any], stated: Mapping[str, Any], at: str = "") -> Iterator[str]:
    for key in {**due, **stated}:
        ours, theirs = due.get(key), stated.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from differences(ours, theirs, f"{at}{key}.")
        elif not is_close(ours, theirs):
            yield f"{at}{key} is {theirs!r:.80} in the summary, and {ours!r:.80} by the record."


class _Earnings:
    """The true means of the arms that were really pulled."""

    def __init__(self, plan: FleetPlan) -> None:
        self._plan = plan
        self._rewards = [m.bandit.rewards for m in plan.machines.values() if m.bandit]
        self._known = not plan.agent.devices
        self._pulls: Counter[tuple[int, int, int]] = Counter()  # by machine, phase and arm

    def add(self, batch: Batch) -> None:
        for machine, rounds, _, rewards, pulled in batch.shares:
            if rewards is not None and pulled is None:
                self._known = False
            elif rewards is not None and pulled is not None and self._known:
                starts = self._rewards[machine].starts
                self._pulls.update(
                    (machine, bisect_right(starts, round) - 1, arm)
                    for round, reward, arm in zip(rounds, rewards, pulled, strict=True)
                    if reward is not None
                )

    def regret(self, rounds: int) -> float | None:
        if not self._known:
            return None
        starts = self._rewards[0].starts
        phases = zip(ideal_means(self._plan), starts, [*starts[1:], rounds + 1], strict=True)
        terms = [
            self._plan.agent.h * ideal * max(min(end, rounds + 1) - start, 0)
            for ideal, start, end in phases
        ]
        for (machine, phase, arm), count in self._pulls.items():
            means = self._rewards[machine].means[phase]
            terms.append(-count * (means.min() if arm == NO_ARM else means[arm]))
        return math.fsum(terms)


def _totals(history: History, books: Books, earnings: _Earnings) -> dict[str, Any]:
    settings, counts, sums = history.plan.agent, books.evidence.counts, books.evidence.sums
    rules = {e.machine: e.detail.get("rule") for e in history.verdicts if e.round <= books.round}
    kept = [machine for machine in range(len(counts)) if machine not in books.excluded]
    commands = (counts[kept] if kept else counts).sum(axis=0)
    machines = {}
    for machine, id in enumerate(settings.machines):
        status = "unreachable" if machine in books.unreachable else "active"
        if id in rules:
            status = "excluded" if machine in books.excluded else "suspect"
        machines[id] = {
            "status": status,
            "excluded_at": books.excluded.get(machine),
            "rule": rules.get(id),
            "pulls": int(counts[machine].sum()),
            "reward": math.fsum(sums[machine]),
            "commands": counts[machine].tolist(),
        }
    played = "completed" if books.round == settings.rounds else "unfinished"
    return {
        "outcome": played if kept else "all-excluded",
        "seed": settings.seed,
        "rounds": books.round,
        "pulls": int(counts.sum()),
        "missed": books.round * settings.h - int(counts.sum()),
        "reward": math.fsum(sums.flat),
        "regret": earnings.regret(books.round if kept else settings.rounds),
        "best_arm": settings.arms[commands.argmax()] if commands.any() else None,
        "machines": machines,
        "resumed_at": [event.round for event in history.events if event.kind == "resumed"],
    }
