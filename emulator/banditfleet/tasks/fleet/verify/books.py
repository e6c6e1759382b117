"""A fleet's record as `verify` sees it: what it holds, and the fleet's state by it alone."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.summary import Summary
from banditfleet_agent.agent import RULE_SETS
from banditfleet_agent.events import (
    Convicted,
    Event,
    Excluded,
    Readmitted,
    SecondChance,
    Unreachable,
)
from banditfleet_agent.journal import Batch
from banditfleet_agent.saving import Saved


@dataclass(frozen=True)
class RecordedRun:
    """The batches are read one by one, so that a long run is never in memory all at once."""

    plan: FleetPlan
    batches: Callable[[], Iterable[Batch]]
    events: Sequence[Event]
    summary: Summary | None = None
    earlier_rounds: int = 0  # those that an earlier release played, under other rules
    last_round: int = 0  # tells whether compiled rules are worth loading
    snapshot: Saved | None = None

    @property
    def verdicts(self) -> list[Event]:
        return [event for event in self.events if isinstance(event, Convicted)]


class Reported:
    """One machine's totals, and the record that its policy is handed."""

    def __init__(self, arms: int) -> None:
        self.counts, self.sums, self.failures = [0] * arms, [0.0] * arms, 0
        self.clear_record()

    def clear_record(self) -> None:
        arms = len(self.counts)
        self.record_counts, self.record_sums = [0] * arms, [0.0] * arms
        self.failed: list[int] = []  # the commands of its failed reads since the last check

    def add(self, commands: list[int], rewards: list[float | None]) -> None:
        counts, sums = self.counts, self.sums
        record_counts, record_sums = self.record_counts, self.record_sums
        for command, reward in zip(commands, rewards, strict=True):
            if reward is None:
                self.failed.append(command)
                self.failures += 1
            else:
                counts[command] += 1
                sums[command] += reward
                record_counts[command] += 1
                record_sums[command] += reward

    def start_check(self) -> None:
        while self.failed:
            self.record_counts[self.failed.pop()] += 1


class FleetState:
    """Who could be selected, and what each machine reported. Machines go by their ids.

    It shares no code with the agent's roster. What the agent decided is taken from the events.
    """

    def __init__(self, run: RecordedRun) -> None:
        self._plans = deque(run.plan.history)
        self.plan = self._plans.popleft()[1]  # the one that holds for the coming round
        self.round = 0
        self.reported = {id: Reported(len(run.plan.arm_names)) for id in run.plan.all_ids}
        self.pool = set(self.plan.machines)
        self.excluded: dict[str, int] = {}  # and after which round
        self.rules: dict[str, str | None] = {}  # behind each verdict that stands
        self.readmissions: Counter[str] = Counter()
        self.unreachable: set[str] = set()
        self.lost: list[str] = []  # those that the last batch made unreachable
        self._earlier_rounds = run.earlier_rounds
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

    def open(self, batch: Batch) -> None:
        absent, returned = self.named(batch.header.absent), self.named(batch.header.returned)
        for id in self.named(batch.header.readmitted):
            self._readmit(id)
        self.unreachable.update(absent)
        self.unreachable.difference_update(returned)
        self.pool.update(returned)
        self.pool.difference_update(absent)

    def close(self, batch: Batch) -> None:
        ids, lost = self.plan.machine_ids, []
        for machine, _, commands, rewards, _ in *batch.late, *batch.entries:
            if machine in batch.excused:
                continue
            if commands is None or rewards is None:
                lost.append(ids[machine])
            else:
                self.reported[ids[machine]].add(commands, rewards)
        if batch.header.last <= self._earlier_rounds:
            for entry in batch.entries:
                self.reported[ids[entry.machine]].failed.clear()  # they never joined a record
            lost += self._lost_to_failed_reads(batch)
        self.lost = [id for id in lost if id not in self.unreachable]
        self.unreachable.update(self.lost)
        at_check, self.round = batch.header.last == self.next_check, batch.header.last
        self._apply_decisions(at_check=at_check)
        self._take_changes()

    def _apply_decisions(self, *, at_check: bool) -> None:
        unasked = []
        for id, event in self._decided.get(self.round, ()):
            if isinstance(event, Convicted):
                self.rules[id] = event.rule
            if isinstance(event, Excluded):
                self.excluded.setdefault(id, self.round)
            elif is_readmitted_unasked(event):
                unasked.append(id)
            elif sits_out(event):
                self.unreachable.add(id)
            elif isinstance(event, SecondChance):
                own = self.reported[id]
                for command in range(len(own.counts)):
                    if event.command in (None, command):
                        own.record_counts[command], own.record_sums[command] = 0, 0.0
        if self.round % self.plan.agent.period == 0:
            self._start_check()
        if at_check:
            self.pool.difference_update(self.excluded, self.unreachable)
        for id in unasked:
            self._readmit(id)

    def _start_check(self) -> None:
        for own in self.reported.values():
            own.start_check()

    def _take_changes(self) -> None:
        while self._plans and self._plans[0][0] <= self.round:
            before, self.plan = self.plan, self._plans.popleft()[1]
            if not self.plan.agent.judges_like(before.agent):
                self._start_check()
            self.pool.intersection_update(self.plan.machines)
            self.unreachable.intersection_update(self.plan.machines)
            for id in self.plan.machines.keys() - before.machines:
                self._readmit(id)
            for id in self.plan.machines.keys() ^ before.machines:
                del self.readmissions[id]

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
        told = {id for id, event in events if isinstance(event, Unreachable)}
        failing = self.named(e.machine for e in batch.entries if None in (e.rewards or ()))
        return [id for id in failing if id in told]


class Invariant:
    """It is shown each batch in turn, and yields its violations."""

    def __init__(self, run: RecordedRun, state: FleetState) -> None:
        self.run, self.state = run, state

    def before(self, batch: Batch) -> Iterable[str]:
        """The state is as the batch before left it."""
        return ()

    def opened(self, batch: Batch) -> Iterable[str]:
        """The agent has opened the batch, and heard nothing yet."""
        return ()

    def closed(self, batch: Batch) -> Iterable[str]:
        """The batch is counted, and the decisions and changes after it are in force."""
        return ()

    def at_the_end(self) -> Iterable[str]:
        return ()


def sits_out(event: Event) -> bool:
    """Whether a machine became unreachable for its failed reads, and not for silence."""
    return isinstance(event, Unreachable) and event.cause is not None


def is_readmitted_unasked(event: Event) -> bool:
    return isinstance(event, Readmitted) and event.cause is not None
