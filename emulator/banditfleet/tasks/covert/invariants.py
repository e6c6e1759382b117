"""The invariants of a covert run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from banditfleet.record.folder import Record
from banditfleet.record.verify import (
    Invariant,
    Verification,
    check_invariants,
    differences,
    is_close,
    is_finished,
    only_stated,
)
from banditfleet.tasks.covert.hosting import read_pulls
from banditfleet.tasks.covert.planning import CovertPlan
from banditfleet.tasks.covert.summary import CovertSummary, settings_of, summarize
from banditfleet_agent.covert.strategy import PullRecord, Strategy
from banditfleet_agent.events import Event, RunResumed
from banditfleet_core.streams import machine_seed
from banditfleet_machines.covert import gaussian_reward, reward_key


@dataclass(frozen=True)
class RecordedCovertRun:
    plan: CovertPlan
    pulls: Callable[[], Iterable[PullRecord]]
    events: Sequence[Event]
    summary: CovertSummary | None = None


class RewardsFollow(Invariant[PullRecord]):
    """The pulls are numbered from 1 with no gap, and each has its arm's reward for that number."""

    name = "every pull is counted once"

    def __init__(self, plan: CovertPlan) -> None:
        self._arms, self._last_number = plan.arms, 0
        self._key = reward_key(machine_seed(plan.seed, plan.machine_ids[0]))

    def before(self, pull: PullRecord) -> Iterator[str]:
        number, self._last_number = self._last_number + 1, pull.number
        if pull.number != number:
            yield f"Pull {number:,} has no record."
        elif pull.arm not in range(len(self._arms)):
            yield f"Pull {number:,} is of arm {pull.arm!r:.20}, which does not exist."
        elif not is_close(
            expected := gaussian_reward(self._arms[pull.arm], self._key, number), pull.reward
        ):
            yield f"Pull {number:,} earned {pull.reward!r:.40}, and its arm gives {expected}."


class StrategyFollows(Invariant[PullRecord]):
    """Each step, arm and cost follows from the rewards before it."""

    name = "the strategy follows from the rewards"

    def __init__(self, plan: CovertPlan) -> None:
        self._strategy, self._has_strayed = Strategy(settings_of(plan)), False

    def before(self, pull: PullRecord) -> Iterator[str]:
        if self._has_strayed:  # every later pull would differ too
            return
        if self._strategy.outcome:
            self._has_strayed = True
            yield f"Pull {pull.number:,} was made after the run was decided."
        elif not is_close(list(expected := self._strategy.observe(pull.reward)), list(pull)):
            self._has_strayed = True
            yield f"The record has {pull}, and the strategy makes {expected}."


class CovertSummaryAddsUp(Invariant[PullRecord]):
    """The summary's figures are the record's."""

    name = "the summary adds up"

    def __init__(self, run: RecordedCovertRun) -> None:
        self._run, self._strategy = run, Strategy(settings_of(run.plan))
        # The strategy's own ledger already counts the pull that it will make next.
        self._ledger = self._strategy.ledger._replace(steps=0, pulls=0, spent=0.0)

    def before(self, pull: PullRecord) -> tuple[()]:
        summary = self._run.summary
        # An unfinished run may have been resumed since its summary was written, and got further.
        if summary and (summary.finished or pull.number <= summary.pulls):
            self._ledger = self._strategy.ledger
            self._strategy.observe(pull.reward)
        return ()

    def at_the_end(self) -> Iterator[str]:
        run, strategy = self._run, self._strategy
        if (summary := run.summary) is None:
            return
        expected = summarize(
            run.plan,
            strategy.outcome or ("interrupted" if summary.finished else summary.outcome),
            strategy.best_arm,
            strategy.ledger if strategy.outcome else self._ledger,
            strategy.counts,
        ).model_dump()
        resumed_at = [event.round for event in run.events if isinstance(event, RunResumed)]
        expected["resumed_at"] = (
            resumed_at if summary.finished else resumed_at[: len(summary.resumed_at)]
        )
        yield from differences(
            only_stated(expected, summary), summary.model_dump(exclude_unset=True)
        )


def read_run(
    record: Record, events: list[Event], summary: CovertSummary | None
) -> RecordedCovertRun:
    plan = cast(CovertPlan, record.plan)
    return RecordedCovertRun(plan, partial(read_pulls, record.database), events, summary)


def check_run(run: RecordedCovertRun) -> Verification:
    prerequisites = RewardsFollow(run.plan), StrategyFollows(run.plan)
    findings = check_invariants(run.pulls(), prerequisites, [CovertSummaryAddsUp(run)])
    return Verification(findings, is_finished(run.summary))
