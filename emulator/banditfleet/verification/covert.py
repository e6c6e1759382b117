"""The invariants of a covert run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from banditfleet.covert.summary import CovertSummary, settings_of, summarize
from banditfleet.scenario import CovertPlan
from banditfleet.verification.decisions import is_close
from banditfleet.verification.totals import UNFINISHED, differences
from banditfleet_agent.covert.conductor import machine_seed
from banditfleet_agent.covert.strategy import Pull, Strategy
from banditfleet_agent.journal import Event
from banditfleet_machines.gaussian import gaussian_reward, reward_key


@dataclass(frozen=True)
class CovertHistory:
    plan: CovertPlan
    pulls: Callable[[], Iterable[Pull]]
    events: Sequence[Event]
    summary: CovertSummary | None = None


def every_pull_once(history: CovertHistory) -> Iterator[str]:
    """The pulls are numbered from 1 with no gap, and each has its arm's reward for that number."""
    plan = history.plan
    key = reward_key(machine_seed(plan.seed, plan.machine_ids[0]))
    for number, pull in enumerate(history.pulls(), 1):
        if pull.number != number:
            yield f"Pull {number:,} has no record."
            return
        if pull.arm not in range(len(plan.arms)):
            yield f"Pull {number:,} is of arm {pull.arm!r:.20}, which does not exist."
        elif not is_close(due := gaussian_reward(plan.arms[pull.arm], key, number), pull.reward):
            yield f"Pull {number:,} has the reward {pull.reward!r:.40}, and its arm gives {due}."


def strategy_follows(history: CovertHistory) -> Iterator[str]:
    """Each step, arm and charge to the budget follows from the rewards before it."""
    strategy = Strategy(settings_of(history.plan))
    for pull in history.pulls():
        if strategy.outcome:
            yield f"Pull {pull.number:,} was made after the run was decided."
            return
        if not is_close(list(due := strategy.observe(pull.reward)), list(pull)):
            yield f"The record has {pull}, and the strategy makes {due}."
            return


def summary_adds_up(history: CovertHistory) -> Iterator[str]:
    """The summary's figures are the record's."""
    if (summary := history.summary) is None:
        return
    strategy = Strategy(settings_of(history.plan))
    ledger = strategy.ledger._replace(steps=0, pulls=0, spent=0.0)
    resumed_at = [event.round for event in history.events if event.kind == "resumed"]
    unfinished = summary.outcome in UNFINISHED
    for pull in history.pulls():
        if unfinished and pull.number > summary.pulls:  # it was resumed since, and got further
            break
        ledger = strategy.ledger
        strategy.observe(pull.reward)
    due = summarize(
        history.plan,
        strategy.outcome or (summary.outcome if unfinished else "interrupted"),
        strategy.best_arm,
        strategy.ledger if strategy.outcome else ledger,
        strategy.counts,
    ).model_dump()
    due["resumed_at"] = resumed_at[: len(summary.resumed_at)] if unfinished else resumed_at
    yield from differences(due, summary.model_dump())
