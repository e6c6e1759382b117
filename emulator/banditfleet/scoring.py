"""From counts to a summary. This is the only place that reads the ground truth."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from banditfleet.scenario import FleetPlan
from banditfleet.summary import MachineSummary, Outcome, Summary
from banditfleet_agent.agent import Agent
from banditfleet_agent.journal import Batch
from banditfleet_agent.roster import status
from banditfleet_core.arrays import Floats, Ints


@dataclass(frozen=True)
class Tally:
    """All that a summary is made from. Machines are numbered in the scenario's order."""

    outcome: Outcome
    rounds: int
    counts: Ints  # by machine and command
    sums: Floats
    pulled: Sequence[Ints | None]
    """For each machine, its pulls by phase and arm really pulled. The last column is no arm."""
    verdicts: Mapping[int, tuple[int, str, bool]]  # round, rule, and whether it was excluded
    unreachable: Set[int]
    resumed_at: Sequence[int] | None = None  # None: wherever the scenario kills the agent


class Scorekeeper:
    """Counts the arms that were really pulled, batch by batch."""

    def __init__(self, plan: FleetPlan) -> None:
        self._plan = plan
        columns = len(plan.agent.arms) + 1
        self._starts = [m.bandit.rewards.starts if m.bandit else () for m in plan.machines.values()]
        self._pulled = [[[0] * columns for _ in starts] for starts in self._starts]

    def add(self, batch: Batch) -> None:
        for share in batch.shares:
            starts, table = self._starts[share.machine], self._pulled[share.machine]
            if share.rewards is None or not table:
                continue
            if share.pulled is None:
                table.clear()  # something other than the emulated machine answered
                continue
            for round, arm, reward in zip(share.rounds, share.pulled, share.rewards, strict=True):
                table[bisect_right(starts, round) - 1][arm] += reward is not None

    def summarize(
        self, agent: Agent, unfinished: Outcome, resumed_at: Sequence[int] | None = None
    ) -> Summary:
        """`unfinished` is the outcome to give if the agent has not reached one."""
        tally = Tally(
            agent.outcome or unfinished,
            agent.round,
            agent.evidence.counts,
            agent.evidence.sums,
            [np.array(table, dtype=np.int64) if table else None for table in self._pulled],
            agent.verdicts,
            agent.roster.unreachable,
            resumed_at,
        )
        return summarize(self._plan, tally)


def summarize(plan: FleetPlan, tally: Tally) -> Summary:
    machines = {id: _summarize_machine(tally, m) for m, id in enumerate(plan.machine_ids)}
    kept = [machine.status != "excluded" for machine in machines.values()]
    commands = (tally.counts[kept] if any(kept) else tally.counts).sum(axis=0)
    pulls = int(tally.counts.sum())
    agent_kills = [f.at for f in plan.faults if (f.do, f.target) == ("kill", "agent")]
    return Summary(
        outcome=tally.outcome,
        seed=plan.seed,
        rounds=tally.rounds,
        pulls=pulls,
        missed=tally.rounds * plan.agent.h - pulls,
        reward=math.fsum(machine.reward for machine in machines.values()),
        regret=_regret(plan, tally),
        best_arm=plan.agent.arms[commands.argmax()] if commands.any() else None,
        machines=machines,
        resumed_at=list(
            [at for at in agent_kills if at < tally.rounds]
            if tally.resumed_at is None
            else tally.resumed_at
        ),
    )


def ideal_means(plan: FleetPlan) -> Floats:
    """What one pull should earn in each phase: the mean best arm of the h best sound machines."""
    emulated = [machine for machine in plan.machines.values() if machine.bandit]
    sound = [machine for machine in emulated if not machine.faulty] or emulated
    best = np.array([m.bandit.rewards.means.max(axis=1) for m in sound if m.bandit])
    means: Floats = np.sort(best, axis=0)[-plan.agent.h :].mean(axis=0)
    return means


def worth(means: Floats) -> Floats:
    """A machine's true means, with a last column for a reward from no arm: that of its worst."""
    return np.column_stack([means, means.min(axis=1)])


def _regret(plan: FleetPlan, tally: Tally) -> float | None:
    earned = []
    for machine, pulled in zip(plan.machines.values(), tally.pulled, strict=True):
        if machine.bandit is None or pulled is None:
            return None
        earned.append(float((worth(machine.bandit.rewards.means) * pulled).sum()))
        starts = machine.bandit.rewards.starts
    # With everyone excluded, the pulls that were never made count as earning nothing.
    rounds = plan.agent.rounds if tally.outcome == "all-excluded" else tally.rounds
    lengths = np.diff(np.minimum([*starts, rounds + 1], rounds + 1))
    return plan.agent.h * float(ideal_means(plan) @ lengths) - math.fsum(earned)


def _summarize_machine(tally: Tally, machine: int) -> MachineSummary:
    round, rule, excluded = tally.verdicts.get(machine, (None, None, False))
    return MachineSummary(
        status=status(
            excluded=excluded, suspect=rule is not None, unreachable=machine in tally.unreachable
        ),
        excluded_at=round if excluded else None,
        rule=rule,
        pulls=int(tally.counts[machine].sum()),
        reward=math.fsum(tally.sums[machine]),
        commands=tally.counts[machine].tolist(),
    )
