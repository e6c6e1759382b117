"""What a fleet's run comes to. One scenario and seed give one summary, wherever they run."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from banditfleet.summary import RunSummary
from banditfleet.tasks.fleet.regret import regret, worth
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet_agent.agent import Agent, Totals
from banditfleet_agent.events import Status
from banditfleet_agent.evidence import Evidence
from banditfleet_agent.journal import Batch
from banditfleet_agent.roster import Roster
from banditfleet_agent.saving import Saved
from banditfleet_core.arrays import Floats, Ints, joined
from banditfleet_core.protocol.messages import NO_ARM
from banditfleet_core.protocol.status import Unjudged
from banditfleet_machines.emulated import BanditSettings
from banditfleet_machines.rewards import Rewards

Outcome = Literal["completed", "all-excluded", "no-pulls", "interrupted", "failed"]

LEAST_RECENT_SUM = 1e-3  # what is left of a check's rewards after some 40 more
_MOST_CELLS_UNSHARED = 1_000_000


class MachineSummary(BaseModel):
    model_config = ConfigDict(frozen=True)

    status: Status | Literal["removed"]
    excluded_at: int | None  # the last round whose evidence was used
    rule: str | None  # the rule behind the verdict, if it is excluded or a suspect
    unjudged: Unjudged | None = None  # why the rules could not judge it, if it is active
    pulls: int
    failed: int = 0  # reads that gave no reward. They count among the run's missed pulls.
    readmissions: int = 0  # verdicts that were lifted
    reward: float
    commands: list[int]  # how often it commanded each arm


class Summary(RunSummary):
    outcome: Outcome
    rounds: int  # those played
    pulls: int
    missed: int
    reward: float
    regret: float | None  # None where there is no ground truth
    best_arm: str | None  # see `best_arm`
    machines: dict[str, MachineSummary]
    resumed_at: list[int]

    @property
    def succeeded(self) -> bool:
        return self.outcome == "completed" and self.pulls > 0

    @property
    def excluded(self) -> list[str]:
        """The excluded machines, in the scenario's order."""
        return [id for id, machine in self.machines.items() if machine.status == "excluded"]

    def with_devices(self, absent: Iterable[str], doubts: Mapping[str, Unjudged]) -> "Summary":
        """Add what only a live agent knows: who never showed up, and who else it cannot judge."""
        updates: dict[str, dict[str, str | None]]
        updates = {id: {"unjudged": why} for id, why in doubts.items()}
        updates |= {id: {"status": "unreachable", "unjudged": None} for id in absent}
        changed = {
            id: self.machines[id].model_copy(update=update)
            for id, update in updates.items()
            if self.machines[id].status == "active"
        }
        return self.model_copy(update={"machines": self.machines | changed})


@dataclass(frozen=True)
class Tally:
    """All that a summary is made from. Machines are numbered in the scenario's order."""

    outcome: Outcome
    rounds: int
    evidence: Evidence
    roster: Roster
    pulled: Sequence[Ints | None]
    """For each machine, its pulls by phase and arm really pulled. The last column is no arm.

    It is empty for a machine whose pulls are in another's table: see `table_owners`.
    """
    verdicts: Mapping[int, tuple[int, str]]  # the round and the rule
    unjudged: Mapping[int, Unjudged]
    resumed_at: Sequence[int] | None = (
        None  # if None, the rounds at which the scenario kills the agent
    )
    removed: Mapping[str, Totals] = field(default_factory=dict)


def table_owners(bandits: Sequence[BanditSettings | None]) -> list[int]:
    """For each machine, the one in whose table its pulls are counted.

    A table has a cell for each phase and arm, and normally each machine has its own. If that would
    take much memory, machines with the same means all use the first one's table. That changes only
    the last digit of the regret.
    """
    if sum(bandit.rewards.means.size for bandit in bandits if bandit) <= _MOST_CELLS_UNSHARED:
        return list(range(len(bandits)))
    first: dict[int, int] = {}
    return [
        first.setdefault(id(bandit.rewards), machine) if bandit else machine
        for machine, bandit in enumerate(bandits)
    ]


class Scorekeeper:
    """Counts the arms that were really pulled, batch by batch."""

    def __init__(self, plan: FleetPlan) -> None:
        self._plan = plan
        bandits = [machine.bandit for machine in plan.machines.values()]
        # All machines have the same phases. Without ground truth, nothing is counted.
        self._starts = np.array(bandits[0].rewards.starts if bandits[0] and plan.has_truth else ())
        self._owners, self._table_of = np.unique(table_owners(bandits), return_inverse=True)
        shape = len(self._owners), len(self._starts), len(plan.agent.arms) + 1
        self._tables = np.zeros(shape, np.int64)
        self._is_known = np.full(len(self._owners), plan.has_truth)

    def add(self, batch: Batch) -> None:
        if not len(self._starts):
            return
        entries = []
        for entry in *batch.late, *batch.entries:
            if entry.pulled is not None:
                entries.append(entry)
            elif entry.rewards is not None:  # something other than the emulated machine answered
                self._is_known[self._table_of[entry.machine]] = False
        if not entries:
            return
        machines, rounds, _, rewards, pulled = zip(*entries, strict=True)
        _, phases, columns = self._tables.shape
        rows = (self._table_of[list(machines)] * phases).repeat(list(map(len, rounds)))
        if phases > 1:
            rows += self._starts.searchsorted(joined(rounds, np.int64), "right") - 1
        arms = joined(pulled, np.int64)
        cells = rows * columns + np.where(arms == NO_ARM, columns - 1, arms)
        if any(None in each for each in rewards):
            cells = cells[~np.isnan(joined(rewards, np.float64))]
        np.add.at(self._tables.reshape(-1), cells, 1)

    def save(self) -> Saved:
        known = self._tables[self._is_known]
        rows = known.reshape(-1, known.shape[2]) if known.size else known.reshape(0)
        return {"rows": rows, "lengths": (self._is_known * len(self._starts)).tolist()}

    def restore(self, saved: Saved) -> None:
        self._is_known[:] = saved["lengths"]
        self._tables[self._is_known] = saved["rows"].reshape(-1, *self._tables.shape[1:])

    def summarize(
        self, agent: Agent, unfinished: Outcome, resumed_at: Sequence[int] | None = None
    ) -> Summary:
        """`unfinished` is the outcome to give if the agent has not reached one."""
        tally = Tally(
            agent.outcome or unfinished,
            agent.round,
            agent.evidence,
            agent.roster,
            [self._table(machine) for machine in range(len(self._table_of))],
            agent.verdicts,
            agent.rules.doubts(agent.round).unjudged,
            resumed_at,
            agent.removed,
        )
        return summarize(self._plan, tally)

    def _table(self, machine: int) -> Ints | None:
        if not self._is_known[number := self._table_of[machine]]:
            return None
        table: Ints = self._tables[number]
        return table if self._owners[number] == machine else table[:0]


def summarize(plan: FleetPlan, tally: Tally) -> Summary:
    machines = {id: _summarize_machine(tally, m) for m, id in enumerate(plan.machine_ids)}
    kept = [machine.status != "excluded" for machine in machines.values()]
    best = best_arm(plan, tally.evidence, kept if any(kept) else [True] * len(kept))
    machines |= {id: _removed(tally.removed[id]) for id in plan.all_ids[len(machines) :]}
    pulls = sum(machine.pulls for machine in machines.values())
    agent_kills = [f.at for f in plan.faults if (f.do, f.target) == ("kill", "agent")]
    return Summary(
        outcome="no-pulls" if tally.outcome == "completed" and not pulls else tally.outcome,
        seed=plan.seed,
        rounds=tally.rounds,
        pulls=pulls,
        missed=plan.pulls_due(tally.rounds) - pulls,
        reward=math.fsum(machine.reward for machine in machines.values()),
        regret=_regret(plan, tally),
        best_arm=best,
        machines=machines,
        resumed_at=list(
            [at for at in agent_kills if at < tally.rounds]
            if tally.resumed_at is None
            else tally.resumed_at
        ),
    )


def best_arm(plan: FleetPlan, evidence: Evidence, kept: list[bool]) -> str | None:
    """The arm that the kept machines commanded most. Under drift, the one that leads now.

    That is the one that has lately earned them most, unless none has earned anything for long.
    """
    ranking = evidence.counts[kept].sum(axis=0)
    if plan.agent.exclusion.allow_drift:
        recent = evidence.recent_sums()[kept].sum(axis=0)
        ranking = recent if recent.max() > LEAST_RECENT_SUM else ranking
    return plan.agent.arms[ranking.argmax()] if ranking.any() else None


def favoured_arms(plan: FleetPlan, summary: Summary) -> list[str]:
    """`best_arm` and the arms that tie with it.

    An arm ties if it has the same true means, under drift at the end, or if its commands differ by
    at most one for each machine. If no arm paid anything, all that were commanded tie.
    """
    ids = [id for id in plan.machines if summary.machines[id].status != "excluded"]
    ids = ids or list(plan.machines)
    commands = np.sum([summary.machines[id].commands for id in ids], axis=0)
    best = plan.agent.arms.index(summary.best_arm or plan.agent.arms[0])
    tied = (commands > 0) & (abs(commands - commands[best]) <= len(ids))
    if not any(summary.machines[id].reward for id in ids):
        tied = commands > 0
    bandits = [bandit for name in ids if (bandit := plan.machines[name].bandit)]
    if len(bandits) == len(ids):
        sources = {id(bandit.rewards): bandit.rewards for bandit in bandits}.values()
        tables = [_means_that_count(plan, summary.rounds, each) for each in sources]
        tied |= np.all([(means == means[:, [best]]).all(axis=0) for means in tables], axis=0)
    return [plan.agent.arms[arm] for arm in np.flatnonzero(tied)]


def _means_that_count(plan: FleetPlan, rounds: int, rewards: Rewards) -> Floats:
    """By phase and arm. Under drift, those of the last phase in which any arm paid."""
    if not plan.agent.exclusion.allow_drift:
        return rewards.means
    played = rewards.means[: bisect_right(rewards.starts, max(rounds, 1))]
    paying = played[played.any(axis=1)]
    return paying[-1:]


def _regret(plan: FleetPlan, tally: Tally) -> float | None:
    earned = []
    for machine, pulled in zip(plan.machines.values(), tally.pulled, strict=True):
        if machine.bandit is None or pulled is None:
            return None
        if pulled.size:
            earned.append(float((worth(machine.bandit.rewards.means) * pulled).sum()))
    # With everyone excluded, the pulls that were never made count as earning nothing.
    rounds = plan.agent.rounds if tally.outcome == "all-excluded" else tally.rounds
    return float(regret(plan, rounds, math.fsum(earned)))


def _summarize_machine(tally: Tally, machine: int) -> MachineSummary:
    (round, rule), evidence = tally.verdicts.get(machine, (None, None)), tally.evidence
    return MachineSummary(
        status=tally.roster.status(machine),
        excluded_at=round if tally.roster.excluded[machine] else None,
        rule=rule,
        unjudged=tally.unjudged.get(machine),
        pulls=int(evidence.counts[machine].sum()),
        failed=int(evidence.failures[machine]),
        readmissions=int(tally.roster.readmissions[machine]),
        reward=math.fsum(evidence.sums[machine]),
        commands=evidence.counts[machine].tolist(),
    )


def _removed(totals: Totals) -> MachineSummary:
    return MachineSummary(
        status="removed",
        excluded_at=totals.excluded_at,
        rule=totals.rule,
        pulls=sum(totals.counts),
        failed=totals.failed,
        reward=math.fsum(totals.sums),
        commands=totals.counts,
    )
