"""A fleet's run on the agent's side: its journal, its coordinator, its summary and its pulls."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from banditfleet.record.database import Database
from banditfleet.record.folder import Premise, Record
from banditfleet.record.snapshots import standing_events
from banditfleet.record.times import PaceWriter, time_of_round
from banditfleet.scenario.faults import describe_noise, fault_event
from banditfleet.summary import Unfinished
from banditfleet.tasks.fleet.readings import reading_rows
from banditfleet.tasks.fleet.resuming import ResumedAgent
from banditfleet.tasks.fleet.scenario import premise
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.summary import Summary
from banditfleet.updates import Progress
from banditfleet_agent.coordinator import Coordinator
from banditfleet_agent.events import Convicted, Event, Injected, RunResumed
from banditfleet_agent.exclusion import Standings
from banditfleet_agent.journal import Batch, BatchHeader, MachineBatch, place_late_entries
from banditfleet_agent.roster import flagged
from banditfleet_agent.status import doubts_of_devices, statuses
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.names import csv_cell
from banditfleet_core.protocol.messages import NO_ARM
from banditfleet_core.protocol.status import MachineState
from banditfleet_machines.emulated import injected_noise

SUMMARY = Summary
UNKNOWN = -2  # in a column of arms, where -1 is taken by the protocol's NO_ARM

_ROWS_IN_A_PIECE = 50_000


class SqliteJournal:
    """The coordinator's `Journal`, kept in the run's database."""

    def __init__(
        self, database: Database, machines: Sequence[str], devices: Container[str] = ()
    ) -> None:
        self._database = database
        self._machines, self._devices = machines, devices
        self.between_batches: Callable[[], None] = lambda: None
        self.dated: Callable[[str], str] = str
        self._injected = {machine: injected_noise(memo) for machine, memo in self.memos().items()}

    def memos(self) -> dict[int, str | None]:
        return self._database.memos()

    def unfinished(self) -> BatchHeader | None:
        return self._database.unfinished()

    def write_header(self, header: BatchHeader) -> None:
        self.between_batches()
        self._database.set("opening", header)

    def write_batch(self, batch: Batch, memos: dict[int, str | None]) -> None:
        self._database.write_batch(batch)
        for machine, memo in memos.items():
            self._database.write_memo(machine, memo)
            if self._machines[machine] not in self._devices:  # a device's memo may hold anything
                asked_at = (e.rounds[0] for e in batch.late if e.machine == machine)
                self._note_injection(machine, memo, next(asked_at, batch.header.first))

    def write_events(self, events: Sequence[Event]) -> None:
        self._database.write_events(
            [replace(e, text=self.dated(e.text)) if isinstance(e, Convicted) else e for e in events]
        )

    def commit(self) -> None:
        self._database.commit()

    def _note_injection(self, machine: int, memo: str | None, asked_at: int) -> None:
        """Injected noise goes straight to the machine, so the agent learns of it from the memo."""
        injected = injected_noise(memo)
        if injected and injected != self._injected.get(machine) and injected[0] >= asked_at:
            noise = injected[1].model_dump(exclude_defaults=True, mode="json")
            text = f"its noise is now {describe_noise(noise):.200}"
            event = Injected(injected[0] - 1, self._machines[machine], text, noise)
            self.write_events([event])
        self._injected[machine] = injected


@dataclass(frozen=True)
class FleetProgress(Progress):
    """The lists follow the scenario's order of machines."""

    round: int
    rounds: int | None  # None if the run has no end
    statuses: list[MachineState]
    pulls: list[int]
    standings: Standings | None


class FleetRun:
    """A fleet's `HostedRun`."""

    def __init__(self, plan: FleetPlan, database: Database) -> None:
        self._plan, self._database = plan, database
        self._resumed = resumed = ResumedAgent(plan, database)
        self._pace = PaceWriter(database, plan.timing.round_s)
        journal = SqliteJournal(database, plan.machine_ids, plan.agent.devices)
        journal.between_batches, journal.dated = self._between_batches, self.dated
        self.coordinator = Coordinator(
            plan.agent, database.get("run"), journal, self._observe, resumed.agent
        )
        self._faults = deque(fault for fault in plan.faults if fault.at >= self.round)

    @property
    def round(self) -> int:
        return self.coordinator.agent.round

    @property
    def missing(self) -> set[str]:
        """The machines that were silent when the record ended."""
        agent = self.coordinator.agent
        silent = set(flagged(agent.roster.unreachable)) - agent.sitting_out
        return {self._plan.machine_ids[machine] for machine in silent}

    def progress(self) -> FleetProgress:
        agent = self.coordinator.agent
        standings = agent.rules.standings(agent.round)
        standings.unjudged.update(self.coordinator.dispatcher.doubts)
        return FleetProgress(
            agent.round,
            None if self._plan.is_endless else self._plan.agent.rounds,
            statuses(self.coordinator),
            agent.evidence.counts.sum(axis=1).tolist(),
            standings,
        )

    def summary(self, unfinished: Unfinished) -> Summary:
        resumed_at = [e.round for e in self._standing_events() if isinstance(e, RunResumed)]
        resumed, header = self._resumed, self._database.unfinished()
        if header and header.readmitted:  # the agent is ahead of the record by a readmission
            resumed = ResumedAgent(self._plan, self._database)
        summary = resumed.scorekeeper.summarize(resumed.agent, unfinished, resumed_at)
        absent = (self._plan.machine_ids[machine] for machine in self.coordinator.awaited_devices)
        return summary.with_devices(absent, doubts_of_devices(self.coordinator))

    def check_premise(self, unsaved: Iterable[Event]) -> Premise | None:
        """It goes by the record, so that a resumed run tells of each breach exactly once."""
        if not premise.applies(self._plan.agent):
            return None
        events = [*self._standing_events(), *unsaved]
        injected = premise.injections(events)
        breach = self._plan.breach(injected)
        return Premise(len(injected), breach, breach not in (None, premise.recorded_breach(events)))

    def dated(self, text: str) -> str:
        if self._plan.time_of(1):  # a trace's own times are added wherever the text is shown
            return text
        return self._plan.by_the_clock(text, partial(time_of_round, self._database))

    def _standing_events(self) -> list[Event]:
        return self._database.events(standing_events(self._database))

    def _between_batches(self) -> None:
        self._resumed.snapshot_if_due()
        self._pace.open()

    def _observe(self, batch: Batch) -> None:
        self._resumed.observe(batch)
        self._pace.close(batch.header.first, self.coordinator.clock.lasted_s)
        # A scheduled fault is recorded with the first round that it touched, and so only once.
        while self._faults and self._faults[0].at < batch.header.last:
            self._database.write_events([fault_event(self._faults.popleft())])


def open_run(record: Record) -> FleetRun:
    plan, database = cast(FleetPlan, record.plan), record.database
    if not database.writable:
        needs_verdicts = any(each.agent.judges_by_user_code for _, each in plan.history)
        plan = plan.as_recorded(database.events() if needs_verdicts else ())
    return FleetRun(plan, database)


class Pulls(NamedTuple):
    """Columns of equal length, sorted by round and then by machine."""

    round: Ints
    machine: Ints  # its place in `plan.all_ids`
    arm: Ints  # the command, as its place in `plan.agent.arms`; UNKNOWN if the machine was silent
    reward: Floats  # NaN for a missed pull
    pulled: Ints  # the arm really pulled; NO_ARM for a stuck reward; UNKNOWN if not reported


def _recorded_batches(record: Record) -> Iterator[Batch]:
    """Each entry is in the batch that asked for it, and its machine is a place in `all_ids`."""
    places = {id: place for place, id in enumerate(record.plan.all_ids)}
    # A batch numbers its machines by the scenario that held then, which may since have changed.
    renumbering = deque(
        (round, [places[id] for id in before.machine_ids]) for round, before in record.plan.changes
    )
    for batch in place_late_entries(record.database.batches()):
        while renumbering and renumbering[0][0] < batch.header.first:
            renumbering.popleft()
        if renumbering:
            place = renumbering[0][1]
            header = batch.header._replace(busy=tuple(place[m] for m in batch.header.busy))
            batch = Batch(header, [e._replace(machine=place[e.machine]) for e in batch.entries])
        yield batch


def read_pulls(record: Record) -> Iterator[Pulls]:
    """Every pull in order, in pieces of bounded size that each hold whole rounds."""
    entries: list[MachineBatch] = []
    rows = 0
    for batch in _recorded_batches(record):
        entries += batch.entries
        rows += sum(len(entry.rounds) for entry in batch.entries)
        if rows >= _ROWS_IN_A_PIECE:
            yield _tabulate(entries)
            entries, rows = [], 0
    if rows:
        yield _tabulate(entries)


def _tabulate(entries: Sequence[MachineBatch]) -> Pulls:
    round = _integers(entry.rounds for entry in entries)
    machine = _integers(repeat(entry.machine, len(entry.rounds)) for entry in entries)
    arm = _integers(entry.commands or repeat(UNKNOWN, len(entry.rounds)) for entry in entries)
    pulled = _integers(entry.pulled or repeat(UNKNOWN, len(entry.rounds)) for entry in entries)
    rewards = chain.from_iterable(entry.rewards or [None] * len(entry.rounds) for entry in entries)
    reward = np.array(list(rewards), dtype=np.float64)
    pulled[np.isnan(reward)] = UNKNOWN
    order = np.lexsort((machine, round))
    return Pulls(round[order], machine[order], arm[order], reward[order], pulled[order])


def _integers(lists: Iterable[Iterable[int]]) -> Ints:
    return np.fromiter(chain.from_iterable(lists), dtype=np.int64)


def columns(record: Record) -> dict[str, NDArray[Any]]:
    """The whole table at once, at 40 bytes a row."""
    pieces = [_tabulate([]), *read_pulls(record)]
    return dict(zip(Pulls._fields, map(np.concatenate, zip(*pieces, strict=True)), strict=True))


def export_rows(record: Record) -> Iterator[list[str]]:
    if (plan := cast(FleetPlan, record.plan)).telemetry:
        yield from reading_rows(plan, _recorded_batches(record), record.database.events())
        return
    # Each name is quoted once, which is several times as fast as a csv.writer.
    machines = [csv_cell(id) for id in record.plan.all_ids]
    arms = dict(enumerate(map(csv_cell, record.plan.arm_names))) | {NO_ARM: "", UNKNOWN: ""}
    for pulls in read_pulls(record):
        made = ~np.isnan(pulls.reward)
        kept = (column[made].tolist() for column in pulls)
        yield [
            f"{round},{machines[machine]},{arms[arm]},{reward!r},{arms[pulled]}\n"
            for round, machine, arm, reward, pulled in zip(*kept, strict=True)
        ]
