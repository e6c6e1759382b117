"""The verifier's own account of a fleet's run, kept from the record alone.

It shares no code with the agent's roster or with the regret of a summary, so a bug in those shows
up as a difference. What the agent's rules decided is taken from the events, except for who is in a
trial, which no event tells.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from banditfleet.tasks.fleet.scenario.plan import FleetPlan, MachinePlan
from banditfleet.tasks.fleet.summary import LEAST_RECENT_SUM, Summary
from banditfleet_agent.agent import RULE_SETS
from banditfleet_agent.events import (
    Convicted,
    Event,
    Excluded,
    Readmitted,
    RunResumed,
    SecondChance,
    Switched,
    Unreachable,
)
from banditfleet_agent.journal import Batch, MachineBatch
from banditfleet_agent.saving import Saved
from banditfleet_core.protocol.messages import NO_ARM
from banditfleet_machines.noise import timeline


@dataclass(frozen=True)
class RecordedRun:
    """The batches are read one by one, so that a long run is never in memory all at once."""

    plan: FleetPlan
    batches: Callable[[], Iterable[Batch]]
    events: Sequence[Event]
    summary: Summary | None = None
    earlier_rules_until: int = 0  # the last round that an earlier release judged by its own rules
    last_round: int = 0  # a long run is worth compiling the rules for
    snapshot: Saved | None = None
    trials_after: int = 0  # the last round that was played by a release without trials


class Trial(NamedTuple):
    """Who is forced in one check, to what, and until when."""

    challenger: int = 0
    machines: Container[str] = ()
    until: int = 0


class Reported:
    """One machine's totals, and its record: the counts and sums that its policy chooses by."""

    def __init__(self, arms: int) -> None:
        self.counts, self.sums, self.failures = [0] * arms, [0.0] * arms, 0
        self.old_sums = [0.0] * arms  # at each check they close a quarter of the way to the sums
        self.failed: list[int] = []  # the commands of its failed reads since the last check
        self.clear_record()
        self._forced: tuple[list[int], list[float]] | None = None  # if its last request was forced
        self._forced_until = 0

    @property
    def record(self) -> tuple[list[int], list[float]]:
        """The counts and sums that its last request carried, with any pulls that it has made."""
        return self._forced or (self.record_counts, self.record_sums)

    def ask(self, trial: Trial | None) -> None:
        """It gets a request, which is forced if there is a trial."""
        if trial is None:
            self._forced = None
        elif trial.until != self._forced_until:
            arms = range(len(self.counts))
            self._forced = [10**6 for _ in arms], [1e6 * (arm == trial.challenger) for arm in arms]
            self._forced_until = trial.until

    def switch(self, one: int, other: int) -> None:
        counts, sums, swapped = self.record_counts, self.record_sums, {one: other, other: one}
        counts[one], counts[other] = counts[other], counts[one]
        sums[one], sums[other] = sums[other], sums[one]
        self.failed = [swapped.get(command, command) for command in self.failed]

    def clear_record(self) -> None:
        arms = len(self.counts)
        self.record_counts, self.record_sums = [0] * arms, [0.0] * arms
        self.failed = []

    def add(self, commands: list[int], rewards: list[float | None]) -> None:
        counts, sums = self.counts, self.sums
        record_counts, record_sums = self.record
        for command, reward in zip(commands, rewards, strict=True):
            if reward is None:
                self.failed += [] if self._forced else [command]
                self.failures += 1
            else:
                counts[command] += 1
                sums[command] += reward
                record_counts[command] += 1
                record_sums[command] += reward

    def start_period(self) -> None:
        """At a check, each failed read joins the record as a pull that earned nothing."""
        while self.failed:
            self.record_counts[self.failed.pop()] += 1
        pairs = zip(self.old_sums, self.sums, strict=True)
        self.old_sums = [old + 0.25 * (total - old) for old, total in pairs]


class Books:
    """Who can be selected, and what each machine has reported. Machines go by their ids."""

    def __init__(self, run: RecordedRun) -> None:
        self._run = run
        self._plans = deque(run.plan.history)
        self.plan = self._plans.popleft()[1]  # the one that holds for the coming round
        self.round = 0
        self.reported = {id: Reported(len(run.plan.arm_names)) for id in run.plan.all_ids}
        self.pool = set(self.plan.machines)  # those that can be selected
        self.excluded: dict[str, int] = {}  # the round of each exclusion
        self.rules: dict[str, str | None] = {}  # the rule behind each verdict that stands
        self.readmissions: Counter[str] = Counter()
        self.unreachable: set[str] = set()
        self.trial = Trial()  # set it before each batch
        self.losses: list[tuple[int, str]] = []  # who stopped answering, and after which round
        self._knows_arms = run.plan.has_truth  # whether every reward's true arm is known
        self._pulled: dict[int, Counter[tuple[int, int]]] = defaultdict(Counter)  # by machine
        self._decided: dict[int, list[tuple[str, Event]]] = defaultdict(list)
        for event in run.events:
            if event.machine in self.reported:
                self._decided[event.round].append((event.machine, event))
        self._take_changes()

    @property
    def next_check(self) -> int:
        settings = self.plan.agent
        return RULE_SETS[settings.exclusion.rules].next_check(settings, self.round)

    def named(self, machines: Iterable[int]) -> list[str]:
        ids = self.plan.machine_ids
        return [ids[machine] for machine in machines]

    @contextmanager
    def entering(self, batch: Batch) -> Iterator[None]:
        """Inside the block, the books are as they were while the batch was being played."""
        self._open(batch)
        yield
        self._close(batch)

    def summary(self, *, is_by_commands: bool = False) -> dict[str, Any]:
        """The fields that a summary must have, if it is written now.

        `is_by_commands` asks for the arm that was commanded most as the best, even under drift.
        """
        settings, reported = self.plan.agent, self.reported
        kept = [id for id in settings.machines if id not in self.excluded]
        machines = {}
        for id, own in reported.items():
            status = "unreachable" if id in self.unreachable else "active"
            if id in self.rules:
                status = "excluded" if id in self.excluded else "suspect"
            machines[id] = {
                "status": status if id in self.plan.machines else "removed",
                "excluded_at": self.excluded.get(id),
                "rule": self.rules.get(id),
                "pulls": sum(own.counts),
                "failed": own.failures,
                "readmissions": self.readmissions[id],
                "reward": math.fsum(own.sums),
                "commands": list(own.counts),
            }
        pulls = sum(sum(own.counts) for own in reported.values())
        ended = "completed" if pulls else "no-pulls"
        played = ended if self.round == settings.rounds else "unfinished"
        return {
            "outcome": played if kept else "all-excluded",
            "seed": settings.seed,
            "rounds": self.round,
            "pulls": pulls,
            "missed": self._run.plan.pulls_due(self.round) - pulls,
            "reward": math.fsum(total for own in reported.values() for total in own.sums),
            "regret": self._regret(self.round if kept else settings.rounds),
            "best_arm": self._best_arm(kept or settings.machines, is_by_commands=is_by_commands),
            "machines": machines,
            "resumed_at": [
                event.round for event in self._run.events if isinstance(event, RunResumed)
            ],
        }

    def _best_arm(self, ids: Sequence[str], *, is_by_commands: bool) -> str | None:
        machines = [self.reported[id] for id in ids]
        ranking = np.sum([own.counts for own in machines], axis=0)
        if self.plan.agent.exclusion.allow_drift and not is_by_commands:
            recent = np.sum([np.subtract(own.sums, own.old_sums) for own in machines], axis=0)
            ranking = np.where(recent.max() > LEAST_RECENT_SUM, recent, ranking)
        return self.plan.arm_names[ranking.argmax()] if ranking.any() else None

    def _regret(self, rounds: int) -> float | None:
        """h ideal pulls for each round, less the true means of the arms that were really pulled.

        A phase is a stretch of rounds with constant means. In it, an ideal pull earns the mean of a
        machine's best arm, averaged over the h best machines that are not faulty.
        """
        if not self._knows_arms:
            return None
        machines, h = list(self._run.plan.machines.values()), self._run.plan.agent.h
        sources = [machine.bandit.rewards for machine in machines if machine.bandit]
        sound = [each for each, m in zip(sources, machines, strict=True) if not self._is_faulty(m)]
        best = np.sort([each.means.max(axis=1) for each in sound or sources], axis=0)
        starts = sources[0].starts
        phases = zip(best[-h:].mean(axis=0), starts, [*starts[1:], rounds + 1], strict=True)
        terms = [h * ideal * max(min(end, rounds + 1) - start, 0) for ideal, start, end in phases]
        for machine, pulled in self._pulled.items():
            for (phase, arm), count in pulled.items():
                means = sources[machine].means[phase]
                terms.append(-count * (means.min() if arm == NO_ARM else means[arm]))
        return math.fsum(terms)

    def _is_faulty(self, machine: MachinePlan) -> bool:
        if self.round > self._run.earlier_rules_until:
            return machine.faulty
        # Under the earlier rules, any noise counted, even at a rate of 0.
        stretches = timeline(machine.bandit.noises if machine.bandit else ())
        return any(noise.kind != "honest" for _, noise in stretches)

    def _count_pulled(self, id: str, entry: MachineBatch) -> None:
        """Count the entry's rewards by their phase and by the arm that really gave them."""
        bandit = self.plan.machines[id].bandit
        if bandit is None or entry.pulled is None:  # a device stands in for the machine
            self._knows_arms = False
            return
        starts, counts = bandit.rewards.starts, self._pulled[entry.machine]
        rewards = entry.rewards or []
        if len(starts) == 1 and None not in rewards:  # the usual case, and several times as fast
            for arm in set(entry.pulled):
                counts[0, arm] += entry.pulled.count(arm)
            return
        for round, reward, arm in zip(entry.rounds, rewards, entry.pulled, strict=True):
            if reward is not None:
                counts[bisect_right(starts, round) - 1, arm] += 1

    def _open(self, batch: Batch) -> None:
        absent, returned = self.named(batch.header.absent), self.named(batch.header.returned)
        for id in self.named(batch.header.readmitted):
            self._readmit(id)
        self.unreachable.update(absent)
        self.unreachable.difference_update(returned)
        self.pool.update(returned)
        self.pool.difference_update(absent)
        trial = self.trial
        for id in self.named(entry.machine for entry in batch.entries):
            is_forced = batch.header.first <= trial.until and id in trial.machines
            self.reported[id].ask(trial if is_forced else None)

    def _close(self, batch: Batch) -> None:
        ids, lost = self.plan.machine_ids, []
        for entry in *batch.late, *batch.entries:
            if entry.machine in batch.excused:
                continue
            id = ids[entry.machine]
            if entry.commands is None or entry.rewards is None:
                lost.append(id)
                continue
            self.reported[id].add(entry.commands, entry.rewards)
            if self._knows_arms:
                self._count_pulled(id, entry)
        if batch.header.last <= self._run.earlier_rules_until:
            for entry in batch.entries:
                self.reported[ids[entry.machine]].failed.clear()  # they never joined a record
            lost += self._lost_to_failed_reads(batch)
        self.losses += [(self.round, id) for id in lost if id not in self.unreachable]
        self.unreachable.update(lost)
        at_check, self.round = batch.header.last == self.next_check, batch.header.last
        self._apply_decisions(at_check=at_check)
        self._take_changes()

    def _apply_decisions(self, *, at_check: bool) -> None:
        automatic = []
        for id, event in self._decided.get(self.round, ()):
            if isinstance(event, Convicted):
                self.rules[id] = event.rule
            if isinstance(event, Excluded):
                self.excluded.setdefault(id, self.round)
            elif is_automatic_readmission(event):
                automatic.append(id)
            elif sits_out(event):
                self.unreachable.add(id)
            elif isinstance(event, Switched):
                if {event.old, event.new} <= set(range(len(self.plan.arm_names))):
                    self.reported[id].switch(event.old, event.new)
            elif isinstance(event, SecondChance):
                own = self.reported[id]
                for command in range(len(own.counts)):
                    if event.command in (None, command):
                        own.record_counts[command], own.record_sums[command] = 0, 0.0
        if self.round % self.plan.agent.period == 0:
            self._start_period()
        if at_check:
            self.pool.difference_update(self.excluded, self.unreachable)
        for id in automatic:
            self._readmit(id)

    def _start_period(self) -> None:
        for own in self.reported.values():
            own.start_period()

    def _take_changes(self) -> None:
        while self._plans and self._plans[0][0] <= self.round:
            before, self.plan = self.plan, self._plans.popleft()[1]
            if not self.plan.agent.judges_like(before.agent):
                self._start_period()
            self.pool.intersection_update(self.plan.machines)
            self.unreachable.intersection_update(self.plan.machines)
            for id in self.plan.machines.keys() - before.machines:
                self._readmit(id)
            for id in self.plan.machines.keys() ^ before.machines:
                del self.readmissions[id]
                self.reported[id].old_sums = list(self.reported[id].sums)

    def _readmit(self, id: str) -> None:
        self.readmissions[id] += 1
        self.excluded.pop(id, None)
        self.rules.pop(id, None)
        self.reported[id].clear_record()
        if id not in self.unreachable:
            self.pool.add(id)

    def _lost_to_failed_reads(self, batch: Batch) -> list[str]:
        """Under the earlier rules, failed reads could make a machine unreachable at any batch."""
        events = self._decided.get(batch.header.first - 1, ())
        recorded = {id for id, event in events if isinstance(event, Unreachable)}
        failing = self.named(e.machine for e in batch.entries if None in (e.rewards or ()))
        return [id for id in failing if id in recorded]


def sits_out(event: Event) -> bool:
    """Whether a machine became unreachable for its failed reads, and not for silence."""
    return isinstance(event, Unreachable) and event.cause is not None


def is_automatic_readmission(event: Event) -> bool:
    """Whether `readmit_after` lifted a verdict, and not an operator or a scheduled fault."""
    return isinstance(event, Readmitted) and event.cause is not None
