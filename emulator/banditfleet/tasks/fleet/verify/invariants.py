"""The invariants on what a fleet's agent decided, and the one pass that checks them all.

Those on the record's shape are in `shape`, and those on what the machines reported in `replay`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, cast

from banditfleet.record.closeness import is_close
from banditfleet.record.folder import Record
from banditfleet.record.snapshots import differing, read_snapshot
from banditfleet.record.verify import MOST_VIOLATIONS, Verification, is_finished
from banditfleet.tasks.fleet.resuming import EarlierRules, RebuiltAgent
from banditfleet.tasks.fleet.scenario.changes import change_event
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.summary import Summary
from banditfleet.tasks.fleet.verify.books import (
    FleetState,
    Invariant,
    RecordedRun,
    is_readmitted_unasked,
    sits_out,
)
from banditfleet.tasks.fleet.verify.replay import PullsReplay, SummaryAddsUp
from banditfleet.tasks.fleet.verify.shape import LateReplies, Rounds, flaws, span
from banditfleet_agent.events import (
    Back,
    Convicted,
    Event,
    Readmitted,
    ScenarioChanged,
    SecondChance,
    Unreachable,
)
from banditfleet_agent.journal import Batch
from banditfleet_agent.selection import select_woken_first
from banditfleet_core.errors import InputError
from banditfleet_core.service_log import printable
from banditfleet_core.streams import derive

_Entry = tuple[int, str | None, str]  # a round, a machine, and what became of it


class NoExcludedSelected(Invariant):
    """No machine is selected after its exclusion, until it is readmitted."""

    def opened(self, batch: Batch) -> Iterator[str]:
        ids, excluded = self.state.plan.machine_ids, self.state.excluded
        for machine, rounds, *_ in batch.entries:
            if (id := ids[machine]) in excluded:
                yield (
                    f"{id} was excluded at round {excluded[id]:,} "
                    f"and selected in round {rounds[0]:,}."
                )
        if all(id in excluded for id in ids):
            yield f"{span(*batch.header[:2])}: played after every machine was excluded."


class FairSelection(Invariant):
    """Each round selects those that have just woken, and what the seed draws from the rest."""

    def __init__(self, run: RecordedRun, state: FleetState) -> None:
        super().__init__(run, state)
        self._key = derive(run.plan.seed, "selection")

    def opened(self, batch: Batch) -> Iterator[str]:
        settings, header = self.state.plan.agent, batch.header
        selectable = self.state.pool.difference(self.state.named(header.asleep + header.busy))
        pool = [machine for machine, id in enumerate(settings.machines) if id in selectable]
        woken = sorted(set(header.woken).intersection(pool))[: settings.h]
        drawn = select_woken_first(self._key, header.first, header.last, pool, settings.h, woken)
        recorded = {entry.machine: entry.rounds for entry in batch.entries}
        if drawn != recorded:
            round, machine = min(_pairs(drawn) ^ _pairs(recorded))
            id = settings.machines[machine]
            if round in drawn.get(machine, ()):
                yield f"Round {round:,} draws {id}, which has no entry for it."
            else:
                yield f"Round {round:,} has an entry for {id}, which it does not draw."


class SilenceIsRecorded(Invariant):
    """A machine is unreachable exactly from when it falls silent until it is taken back."""

    def __init__(self, run: RecordedRun, state: FleetState) -> None:
        super().__init__(run, state)
        self._due: list[_Entry] = []

    def before(self, batch: Batch) -> Iterator[str]:
        state, header = self.state, batch.header
        self._due += [(header.first - 1, id, "unreachable") for id in state.named(header.absent)]
        for id in state.named(header.returned):
            self._due.append((header.first - 1, id, "back"))
            stays_out = id in state.excluded and id not in state.named(header.readmitted)
            if stays_out or id not in state.unreachable:
                yield f"{id} returns in round {header.first:,}, but was excluded or never away."

    def opened(self, batch: Batch) -> Iterator[str]:
        for id in self.state.named(e.machine for e in batch.entries if e.rewards is not None):
            if id in self.state.unreachable:
                yield f"{span(*batch.header[:2])}: {id} pulls while unreachable."

    def closed(self, batch: Batch) -> tuple[()]:
        self._due += [(batch.header.first - 1, id, "unreachable") for id in self.state.lost]
        return ()

    def at_the_end(self) -> Iterator[str]:
        told = (e for e in self.run.events if isinstance(e, Unreachable | Back) and not sits_out(e))
        return _compare(self._due, [(e.round, e.machine, e.kind) for e in told])


class ReadmissionsAreRecorded(Invariant):
    """Only a convicted machine is readmitted, always with an event, and always when scheduled."""

    def __init__(self, run: RecordedRun, state: FleetState) -> None:
        super().__init__(run, state)
        self._due: list[_Entry] = []

    def before(self, batch: Batch) -> Iterator[str]:
        state, at = self.state, batch.header.first - 1
        lifted = set(state.named(batch.header.readmitted))
        for id in lifted - state.rules.keys():
            yield f"Round {at:,}: {id} is readmitted, but had no verdict."
        scheduled = (id for round, id in state.plan.agent.readmissions if round == at)
        lifted.update(state.rules.keys() & scheduled)
        self._due += [(at, id, "readmitted") for id in lifted]

    def at_the_end(self) -> Iterator[str]:
        readmitted = (event for event in self.run.events if isinstance(event, Readmitted))
        asked = (event for event in readmitted if not is_readmitted_unasked(event))
        return _compare(self._due, [(event.round, event.machine, event.kind) for event in asked])


class ChangesAreRecorded(Invariant):
    """The events tell of each scenario that the run was resumed with, and of no other."""

    def at_the_end(self) -> Iterator[str]:
        told = [
            (event.round, event.detail)
            for event in self.run.events
            if isinstance(event, ScenarioChanged)
        ]
        for (_, before), (round, plan) in pairwise(self.run.plan.history):
            if round > self.state.round:
                yield f"Round {round:,}: the scenario changes, but the record ends before."
            elif (due := (round, change_event(plan, before, round).detail)) in told:
                told.remove(due)
            else:
                yield f"Round {round:,}: the scenario changes, and no event says how."
        for round, _ in told:
            yield f"Round {round:,}: an event tells of a change that never was."


class VerdictsFollow(Invariant):
    """The rules, applied to the recorded pulls, give the recorded decisions and no others.

    Those are the verdicts, the second chances, who sits out, and who is readmitted unasked. The
    snapshot, from which a resume would go on deciding, is the state that they lead to.
    """

    def __init__(self, run: RecordedRun, state: FleetState) -> None:
        super().__init__(run, state)
        earlier = EarlierRules(run.earlier_rounds, run.events)
        self._replay = RebuiltAgent(run.plan.as_recorded(run.events), earlier, run.last_round)
        self._due: dict[_Entry, Any] = {}
        self._snapshot = run.snapshot

    def closed(self, batch: Batch) -> Iterator[str]:
        self._replay.take_changes()
        if self._replay.agent.outcome is None:
            self._due.update(_decisions(self._replay.play(batch)))
        if (saved := self._snapshot) and saved["agent"]["round"] == batch.header.last:
            self._snapshot = None
            self._replay.take_changes(saved["changes"])
            for part in differing(self._replay.save(), saved):
                yield f"The snapshot after round {batch.header.last:,} is wrong in {part}."

    def at_the_end(self) -> Iterator[str]:
        if self._snapshot:
            yield "The snapshot is of a round at which no batch ends."
        due, last = self._due, self.run.earlier_rounds
        events = (
            e for e in self.run.events if not (isinstance(e, Convicted) and 0 < e.round <= last)
        )
        recorded = _decisions(events)
        for entry, detail in recorded:
            if entry in due and not is_close(due[entry], detail):
                yield f"Round {entry[0]:,}: the figures against {entry[1]} are wrong."
        yield from _compare(list(due), [entry for entry, _ in recorded])


def _decisions(events: Iterable[Event]) -> list[tuple[_Entry, Any]]:
    decisions: list[tuple[_Entry, Any]] = []
    for event in events:
        if isinstance(event, Convicted):
            what = f"{event.kind} by the rule {event.rule}"
        elif isinstance(event, SecondChance):
            command = event.command
            cleared = "every command" if command is None else f"command {command!r:.20}"
            what = f"given a second chance on {cleared}"
        elif sits_out(event):
            what = "sitting out for its failed reads"
        elif is_readmitted_unasked(event):
            what = "readmitted after its wait"
        else:
            continue
        decisions.append(((event.round, event.machine, what), event.detail))
    return decisions


def _pairs(selection: dict[int, list[int]]) -> set[tuple[int, int]]:
    return {(round, machine) for machine, rounds in selection.items() for round in rounds}


def _compare(due: list[_Entry], recorded: list[_Entry]) -> Iterator[str]:
    for round, id, what in Counter(recorded) - Counter(due):
        yield f"Round {round:,}: {id} is recorded as {what}, which the pulls do not bear out."
    for round, id, what in Counter(due) - Counter(recorded):
        yield f"Round {round:,}: {id} should be recorded as {what}, and is not."


_SHAPE = "every round is recorded once", "every pull is counted once", "late replies were awaited"
_VERDICTS = "verdicts follow from the evidence"

_INVARIANTS: dict[str, type[Invariant]] = {
    "no excluded machine is selected": NoExcludedSelected,
    "selection follows from the seed": FairSelection,
    "silence is recorded as such": SilenceIsRecorded,
    "readmissions are recorded": ReadmissionsAreRecorded,
    "changes are recorded": ChangesAreRecorded,
    _VERDICTS: VerdictsFollow,
    "emulated pulls can be replayed": PullsReplay,
    "the summary adds up": SummaryAddsUp,
}


def read_run(record: Record, events: list[Event], summary: Summary | None) -> RecordedRun:
    plan, database = cast(FleetPlan, record.plan), record.database
    snapshot = read_snapshot(database)
    return RecordedRun(
        plan,
        database.batches,
        events,
        summary,
        database.earlier_rules_until or 0,
        database.last_round(),
        snapshot.saved if snapshot else None,
    )


def check_run(run: RecordedRun) -> Verification:
    state = FleetState(run)
    findings, note = _findings(run, state), None
    if run.plan.agent.judges_by_user_code:
        note = "Verdicts by your own rules, or by your own index, are taken as recorded."
    elif run.earlier_rounds:
        if findings[_VERDICTS] == [] and state.round <= run.earlier_rounds:
            findings[_VERDICTS] = None
        note = (
            f"The verdicts up to round {run.earlier_rounds:,} are taken as recorded, and not "
            "checked: an earlier release gave them, under its own rules."
        )
    return Verification(findings, is_finished(run.summary), note)


def _findings(run: RecordedRun, state: FleetState) -> dict[str, list[str] | None]:
    """Each invariant on the shape is taken for granted by all that come after it."""
    found: dict[str, list[str]] = {name: [] for name in (*_SHAPE, *_INVARIANTS)}
    checks = [(found[name], kind(run, state)) for name, kind in _INVARIANTS.items()]
    before, opened, closed = (
        [(notes, getattr(each, step)) for notes, each in checks if step in vars(type(each))]
        for step in ("before", "opened", "closed")
    )
    rounds, late = Rounds(run.plan), LateReplies()
    in_rounds, in_pulls, in_late = map(found.__getitem__, _SHAPE)
    try:
        for batch in run.batches():
            _note(in_rounds, rounds.add(batch))
            if not in_rounds:
                _note(in_pulls, flaws(batch, rounds.settings))
            if not (in_rounds or in_pulls):
                _note(in_late, late.add(batch, rounds.settings))
            if not (in_rounds or in_pulls or in_late):
                _show(batch, before)
                state.open(batch)
                _show(batch, opened)
                state.close(batch)
                _show(batch, closed)
    except InputError as error:  # a part of the record cannot be read
        in_rounds.append(str(error))
    for place, name in enumerate(_SHAPE, 1):
        if found[name]:
            return {each: found[each] if each in _SHAPE[:place] else None for each in found}
    for notes, each in checks:
        _note(notes, each.at_the_end())
    return dict(found)


def _show(batch: Batch, steps: list[tuple[list[str], Callable[[Batch], Iterable[str]]]]) -> None:
    for notes, step in steps:
        _note(notes, step(batch))


def _note(notes: list[str], violations: Iterable[str]) -> None:
    for violation in violations:
        if len(notes) < MOST_VIOLATIONS:
            notes.append(printable(violation))
