"""The invariants of a covert run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from banditfleet.record.closeness import differences, is_close
from banditfleet.record.folder import Record
from banditfleet.record.verify import Stage, Verification, check_stages
from banditfleet.summary import UNFINISHED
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


def every_pull_once(run: RecordedCovertRun) -> Iterator[str]:
    """The pulls are numbered from 1 with no gap, and each has its arm's reward for that number."""
    plan = run.plan
    key = reward_key(machine_seed(plan.seed, plan.machine_ids[0]))
    for number, pull in enumerate(run.pulls(), 1):
        if pull.number != number:
            yield f"Pull {number:,} has no record."
            return
        if pull.arm not in range(len(plan.arms)):
            yield f"Pull {number:,} is of arm {pull.arm!r:.20}, which does not exist."
        elif not is_close(due := gaussian_reward(plan.arms[pull.arm], key, number), pull.reward):
            yield f"Pull {number:,} has the reward {pull.reward!r:.40}, and its arm gives {due}."


def strategy_follows(run: RecordedCovertRun) -> Iterator[str]:
    """Each step, arm and cost follows from the rewards before it."""
    strategy = Strategy(settings_of(run.plan))
    for pull in run.pulls():
        if strategy.outcome:
            yield f"Pull {pull.number:,} was made after the run was decided."
            return
        if not is_close(list(due := strategy.observe(pull.reward)), list(pull)):
            yield f"The record has {pull}, and the strategy makes {due}."
            return


def summary_adds_up(run: RecordedCovertRun) -> Iterator[str]:
    """The summary's figures are the record's."""
    if (summary := run.summary) is None:
        return
    strategy = Strategy(settings_of(run.plan))
    ledger = strategy.ledger._replace(steps=0, pulls=0, spent=0.0)
    resumed_at = [event.round for event in run.events if isinstance(event, RunResumed)]
    unfinished = summary.outcome in UNFINISHED
    for pull in run.pulls():
        if unfinished and pull.number > summary.pulls:  # it was resumed since, and got further
            break
        ledger = strategy.ledger
        strategy.observe(pull.reward)
    due = summarize(
        run.plan,
        strategy.outcome or (summary.outcome if unfinished else "interrupted"),
        strategy.best_arm,
        strategy.ledger if strategy.outcome else ledger,
        strategy.counts,
    ).model_dump()
    due["resumed_at"] = resumed_at[: len(summary.resumed_at)] if unfinished else resumed_at
    yield from differences(due, summary.model_dump())


_STAGES: tuple[Stage, ...] = (
    {"every pull is counted once": every_pull_once},
    {"the strategy follows from the rewards": strategy_follows},
    {"the summary adds up": summary_adds_up},
)


def read_run(
    record: Record, events: list[Event], summary: CovertSummary | None
) -> RecordedCovertRun:
    plan = cast(CovertPlan, record.plan)
    return RecordedCovertRun(plan, partial(read_pulls, record.database), events, summary)


def check_run(run: RecordedCovertRun) -> Verification:
    return check_stages(_STAGES, run)
