"""The invariants of a fleet's record: its shape, the agent's decisions, the machines' pulls."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, pairwise
from operator import lt
from typing import Annotated, Any, cast

from pydantic import Field, TypeAdapter, ValidationError

from banditfleet.record.folder import Record
from banditfleet.record.snapshots import flatten, read_snapshot
from banditfleet.record.verify import (
    Invariant,
    Verification,
    check_invariants,
    differences,
    is_close,
    is_finished,
    only_stated,
)
from banditfleet.tasks.fleet.resuming import EarlierRules, RebuiltAgent
from banditfleet.tasks.fleet.scenario.plan import FleetPlan, change_event
from banditfleet.tasks.fleet.summary import Summary
from banditfleet.tasks.fleet.verify.books import (
    Books,
    RecordedRun,
    Trial,
    is_automatic_readmission,
    sits_out,
)
from banditfleet_agent.agent import RULE_SETS
from banditfleet_agent.comparison.unjudged import DEVICE_REASONS
from banditfleet_agent.coordinator import hello
from banditfleet_agent.events import (
    Back,
    Convicted,
    Event,
    Injected,
    Readmitted,
    ScenarioChanged,
    SecondChance,
    Switched,
    Unreachable,
)
from banditfleet_agent.journal import Batch, MachineBatch
from banditfleet_agent.selection import select_woken_first
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.protocol.messages import NO_ARM, MessageError, Request, Reward
from banditfleet_core.protocol.status import Unjudged
from banditfleet_core.streams import derive
from banditfleet_machines.emulated import EmulatedBandit
from banditfleet_machines.noise import Noise

_Decision = tuple[int, str | None, str]  # a round, a machine, and what the agent decided about it

_RUN = "verified"  # the run's id, as the replayed machines are told it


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
        database.trials_after,
    )


def check_run(run: RecordedRun) -> Verification:
    rounds, books = EveryRoundOnce(run.plan), Books(run)
    verdicts, replay = VerdictsFollow(run, books), EmulatedPullsFollow(run, books)
    shape = rounds, EveryPullOnce(rounds), LateRepliesWereAwaited(rounds)
    others = (
        NoExcludedSelected(run, books),
        SelectionFollows(run, books),
        SilenceIsRecorded(run, books),
        ReadmissionsAreRecorded(run, books),
        ChangesAreRecorded(run, books),
        verdicts,
        replay,
        SummaryAddsUp(run, books, verdicts),
    )
    findings, notes = check_invariants(run.batches(), shape, others, books.entering), []
    if findings[replay.name] == [] and not replay.has_replayed:
        findings[replay.name] = None
    if replay.with_user_code:
        notes.append("The pulls of machines that run your own code are taken as recorded.")
    if run.plan.agent.judges_by_user_code:
        notes.append("Verdicts by your own rules, or by your own index, are taken as recorded.")
    if until := run.earlier_rules_until:
        if findings[VerdictsFollow.name] == [] and books.round <= until:
            findings[VerdictsFollow.name] = None
        notes.append(
            f"The verdicts up to round {until:,} are taken as recorded, and not checked: an "
            "earlier release gave them, under its own rules."
        )
    return Verification(findings, is_finished(run.summary), " ".join(notes) or None)


# The shape of the batches, on which all the other invariants rely


class EveryRoundOnce(Invariant[Batch]):
    """The batches cover the rounds from 1 on, with no gap and no overlap."""

    name = "every round is recorded once"

    def __init__(self, plan: FleetPlan) -> None:
        self._plans = plan.history[::-1]  # the last of these is in force
        self._played = 0

    @property
    def settings(self) -> AgentSettings:
        """The settings under which the latest batch was played."""
        return self._plans[-1][1].agent

    def before(self, batch: Batch) -> Iterator[str]:
        (first, last), played, plans = batch.header[:2], self._played, self._plans
        if not isinstance(last, int) or last < first:
            yield f"The batch from round {first:,} ends at {last!r:.20}."
            return
        while len(plans) > 1 and plans[-2][0] < first:
            plans.pop()
        settings, self._played = self.settings, max(played, last)
        if first > played + 1:
            yield f"{_span(played + 1, first - 1)}: no record."
        elif first <= played:
            yield f"{_span(first, min(last, played))}: recorded twice."
        elif last > settings.rounds:
            yield f"{_span(first, last)}: the scenario has only {settings.rounds:,}."
        elif last > (check := RULE_SETS[settings.exclusion.rules].next_check(settings, played)):
            yield f"{_span(first, last)}: one batch, which skips the check at {check:,}."
        elif len(plans) > 1 and last > plans[-2][0]:
            yield f"{_span(first, last)}: one batch, which skips the change at {plans[-2][0]:,}."


class EveryPullOnce(Invariant[Batch]):
    """A round has at most h pulls, each by a different machine, with one command and one reward."""

    name = "every pull is counted once"

    def __init__(self, rounds: EveryRoundOnce) -> None:
        self._rounds = rounds

    def before(self, batch: Batch) -> Iterator[str]:
        settings = self._rounds.settings
        first, last, *listed = batch.header
        try:
            checker = _value_checker(len(settings.machines), len(settings.arms))
            values = [*listed, batch.excused], [*batch.entries, *batch.late]
            checker.validate_python(values, strict=True)
        except ValidationError as error:
            found = error.errors()[0]
            yield f"{_span(first, last)}: {found['input']!r:.40} is impossible. {found['msg']}."
            return
        seen = set()
        for entry in batch.entries:
            if flaw := "has two entries" if entry.machine in seen else _flaw(entry, first, last):
                yield f"{_span(first, last)}: {settings.machines[entry.machine]} {flaw}."
            seen.add(entry.machine)
        if len(batch.entries) > settings.h:
            pulls = Counter(chain.from_iterable(entry.rounds for entry in batch.entries))
            for round, count in pulls.most_common(1):
                if count > settings.h:
                    yield f"Round {round:,} has {count} pulls, and h is {settings.h}."


@cache
def _value_checker(machines: int, arms: int) -> TypeAdapter[Any]:
    """For a batch's lists of machines and its entries: each value's type and range."""
    machine = Annotated[int, Field(ge=0, lt=machines)]
    command = Annotated[int, Field(ge=0, lt=arms)]
    pulled = Annotated[int, Field(ge=NO_ARM, lt=arms)]
    entry = tuple[
        machine, list[int], list[command] | None, list[Reward | None] | None, list[pulled] | None
    ]
    return TypeAdapter(tuple[list[tuple[machine, ...]], list[entry]])


def _flaw(entry: MachineBatch, first: int, last: int) -> str | None:
    _, rounds, commands, rewards, pulled = entry
    if not all(map(lt, rounds, rounds[1:])):
        return "has a round twice, or out of order"
    if not rounds or rounds[0] < first or rounds[-1] > last:
        return "has rounds of another batch, or none"
    if commands is None and rewards is None and pulled is None:
        return None
    if commands is None or rewards is None or not len(rounds) == len(commands) == len(rewards):
        reported = f"{len(commands or ())} commands and {len(rewards or ())} rewards"
        return f"has {reported} for {len(rounds)} rounds"
    if pulled is not None and len(pulled) != len(rounds):
        return f"has {len(pulled)} pulled arms for {len(rounds)} rounds"
    return None


class LateRepliesWereAwaited(Invariant[Batch]):
    """A late entry answers a request that was left open, and its machine was busy until then."""

    name = "late replies were awaited"

    def __init__(self, rounds: EveryRoundOnce) -> None:
        self._rounds = rounds
        self._awaited: dict[int, list[int]] = {}  # the rounds of each machine's open request

    def before(self, batch: Batch) -> Iterator[str]:
        busy, ids = batch.header.busy, self._rounds.settings.machines
        if not (self._awaited or busy or batch.late or batch.excused):
            return
        rounds = _span(*batch.header[:2])
        for machine in set(busy) - self._awaited.keys():
            yield f"{rounds}: {ids[machine]} is left out as busy, with no request open."
        self._awaited = awaited = {m: asked for m, asked in self._awaited.items() if m in busy}
        for entry in batch.late:
            if awaited.pop(entry.machine, None) != entry.rounds:
                yield f"{rounds}: {ids[entry.machine]} has a late entry that was not awaited."
            elif flaw := _flaw(entry, 1, batch.header.first):
                yield f"{rounds}: the late entry of {ids[entry.machine]} {flaw}."
        silent = {entry.machine: entry.rounds for entry in batch.entries if entry.rewards is None}
        for machine in batch.excused:
            if machine in silent:
                awaited[machine] = silent[machine]
            else:
                yield f"{rounds}: {ids[machine]} is excused, but was not silent."


# What the agent decided


class FleetInvariant(Invariant[Batch]):
    """An invariant that compares the record with the verifier's books."""

    def __init__(self, run: RecordedRun, books: Books) -> None:
        self.run, self.books = run, books


class NoExcludedSelected(FleetInvariant):
    """No machine is selected after its exclusion, until it is readmitted."""

    name = "no excluded machine is selected"

    def during(self, batch: Batch) -> Iterator[str]:
        ids, excluded = self.books.plan.machine_ids, self.books.excluded
        for machine, rounds, *_ in batch.entries:
            if (id := ids[machine]) in excluded:
                yield (
                    f"{id} was excluded at round {excluded[id]:,} "
                    f"and selected in round {rounds[0]:,}."
                )
        if all(id in excluded for id in ids):
            yield f"{_span(*batch.header[:2])}: played after every machine was excluded."


class SelectionFollows(FleetInvariant):
    """Each round selects the devices that have just woken, and then those that the seed draws."""

    name = "selection follows from the seed"

    def __init__(self, run: RecordedRun, books: Books) -> None:
        super().__init__(run, books)
        self._key = derive(run.plan.seed, "selection")

    def during(self, batch: Batch) -> Iterator[str]:
        settings, header = self.books.plan.agent, batch.header
        selectable = self.books.pool.difference(self.books.named(header.asleep + header.busy))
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


class SilenceIsRecorded(FleetInvariant):
    """A machine is unreachable exactly from when it falls silent until it is taken back."""

    name = "silence is recorded as such"

    def __init__(self, run: RecordedRun, books: Books) -> None:
        super().__init__(run, books)
        self._expected: list[_Decision] = []

    def before(self, batch: Batch) -> Iterator[str]:
        books, header = self.books, batch.header
        self._expected += [
            (header.first - 1, id, "unreachable") for id in books.named(header.absent)
        ]
        for id in books.named(header.returned):
            self._expected.append((header.first - 1, id, "back"))
            stays_out = id in books.excluded and id not in books.named(header.readmitted)
            if stays_out or id not in books.unreachable:
                yield f"{id} returns in round {header.first:,}, but was excluded or never away."

    def during(self, batch: Batch) -> Iterator[str]:
        for id in self.books.named(e.machine for e in batch.entries if e.rewards is not None):
            if id in self.books.unreachable:
                yield f"{_span(*batch.header[:2])}: {id} pulls while unreachable."

    def at_the_end(self) -> Iterator[str]:
        expected = self._expected + [(round, id, "unreachable") for round, id in self.books.losses]
        events = (e for e in self.run.events if isinstance(e, Unreachable | Back))
        return _compare(expected, [(e.round, e.machine, e.kind) for e in events if not sits_out(e)])


class ReadmissionsAreRecorded(FleetInvariant):
    """Only a convicted machine is readmitted, always with an event, and always when scheduled."""

    name = "readmissions are recorded"

    def __init__(self, run: RecordedRun, books: Books) -> None:
        super().__init__(run, books)
        self._expected: list[_Decision] = []

    def before(self, batch: Batch) -> Iterator[str]:
        books, at = self.books, batch.header.first - 1
        lifted = set(books.named(batch.header.readmitted))
        for id in lifted - books.rules.keys():
            yield f"Round {at:,}: {id} is readmitted, but had no verdict."
        scheduled = (id for round, id in books.plan.agent.readmissions if round == at)
        lifted.update(books.rules.keys() & scheduled)
        self._expected += [(at, id, "readmitted") for id in lifted]

    def at_the_end(self) -> Iterator[str]:
        readmitted = (event for event in self.run.events if isinstance(event, Readmitted))
        asked = (event for event in readmitted if not is_automatic_readmission(event))
        return _compare(
            self._expected, [(event.round, event.machine, event.kind) for event in asked]
        )


class ChangesAreRecorded(FleetInvariant):
    """Each change of scenario has its event, and no other change has one."""

    name = "changes are recorded"

    def at_the_end(self) -> Iterator[str]:
        recorded = [
            (event.round, event.detail)
            for event in self.run.events
            if isinstance(event, ScenarioChanged)
        ]
        for (_, before), (round, plan) in pairwise(self.run.plan.history):
            if round > self.books.round:
                yield f"Round {round:,}: the scenario changes, but the record ends before."
            elif (expected := (round, change_event(plan, before, round).detail)) in recorded:
                recorded.remove(expected)
            else:
                yield f"Round {round:,}: the scenario changes, and no event says how."
        for round, _ in recorded:
            yield f"Round {round:,}: an event tells of a change that never was."


class VerdictsFollow(FleetInvariant):
    """The rules, applied to the recorded pulls, give the recorded decisions and no others.

    Decisions are verdicts, switches, second chances, sitting out for failed reads, and
    `readmit_after`. The snapshot must also be the state that the pulls lead to, since a resume
    decides from it.
    """

    name = "verdicts follow from the evidence"

    def __init__(self, run: RecordedRun, books: Books) -> None:
        super().__init__(run, books)
        earlier = EarlierRules(run.earlier_rules_until, run.events)
        plan = run.plan.as_recorded(run.events)
        self._rebuilt = RebuiltAgent(plan, earlier, run.trials_after, run.last_round)
        self._expected: dict[_Decision, Any] = {}
        self._snapshot = run.snapshot

    def unjudged(self) -> dict[str, Unjudged]:
        self._rebuilt.take_changes()
        agent = self._rebuilt.agent
        found = agent.rules.doubts(agent.round).unjudged
        return {agent.settings.machines[machine]: reason for machine, reason in found.items()}

    def before(self, batch: Batch) -> Iterator[str]:
        self._rebuilt.take_changes()
        self.books.trial = trial = self._trial()
        if batch.header.first <= trial.until < batch.header.last:
            yield f"{_span(*batch.header[:2])}: one batch, though a trial forces only some."
        if self._rebuilt.agent.outcome is None:
            self._expected.update(_decisions(self._rebuilt.play(batch)))
        if (saved := self._snapshot) and saved["agent"]["round"] == batch.header.last:
            self._snapshot = None
            self._rebuilt.take_changes(saved["changes"])
            stored = dict(flatten(saved))
            for part, expected in flatten(self._rebuilt.save()):
                if not is_close(expected, stored.get(part)):
                    yield f"The snapshot after round {batch.header.last:,} is wrong in {part}."

    def _trial(self) -> Trial:
        agent = self._rebuilt.agent
        if agent.round >= agent.rules.forced_until:
            return Trial()
        forced = self.books.named(agent.evidence.forced_until.nonzero()[0].tolist())
        return Trial(agent.rules.challenger, set(forced), agent.rules.forced_until)

    def at_the_end(self) -> Iterator[str]:
        if self._snapshot:
            yield "The snapshot is of a round at which no batch ends."
        expected, last = self._expected, self.run.earlier_rules_until
        events = (
            e for e in self.run.events if not (isinstance(e, Convicted) and 0 < e.round <= last)
        )
        recorded = _decisions(events)
        for entry, detail in recorded:
            if entry in expected and not is_close(expected[entry], detail):
                yield f"Round {entry[0]:,}: the figures against {entry[1]} are wrong."
        yield from _compare(list(expected), [entry for entry, _ in recorded])


def _decisions(events: Iterable[Event]) -> list[tuple[_Decision, Any]]:
    """The events that follow from the pulls, each with its detail. Only these are compared."""
    decisions: list[tuple[_Decision, Any]] = []
    for event in events:
        if isinstance(event, Convicted):
            what = f"{event.kind} by the rule {event.rule}"
        elif isinstance(event, SecondChance):
            command = event.command
            cleared = "every command" if command is None else f"command {command!r:.20}"
            what = f"given a second chance on {cleared}"
        elif isinstance(event, Switched):
            what = "switching arms"
        elif sits_out(event):
            what = "sitting out for its failed reads"
        elif is_automatic_readmission(event):
            what = "readmitted after its wait"
        else:
            continue
        decisions.append(((event.round, event.machine, what), event.detail))
    return decisions


# What the machines reported


class EmulatedPullsFollow(FleetInvariant):
    """An emulated machine's pulls are those that its seed, its noise and its record produce.

    So a pull that was lost, repeated or altered shows, even if the totals add up. Devices cannot
    be replayed. Nor is a machine with a user's class, since `verify` must run no user's code.
    """

    name = "emulated pulls can be replayed"

    def __init__(self, run: RecordedRun, books: Books) -> None:
        super().__init__(run, books)
        emulated = {id: each.bandit for id, each in run.plan.machines.items() if each.bandit}
        self._bandits = {
            id: EmulatedBandit(settings)
            for id, settings in emulated.items()
            if not (settings.custom_policy or any(n.is_custom for _, n in settings.noises))
        }
        self.with_user_code = emulated.keys() - self._bandits.keys()
        self.has_replayed = False
        self._joined: FleetPlan | None = None
        self._memos: dict[str, str | None] = {}
        injections = (event for event in run.events if isinstance(event, Injected))
        self._injected = {(event.machine, event.round + 1): event.noise for event in injections}

    def during(self, batch: Batch) -> Iterator[str]:
        if (plan := self.books.plan) is not self._joined:
            self._joined = plan
            for id, bandit in self._bandits.items():
                bandit.join(hello(plan.agent, _RUN, id))
        for entry in *batch.late, *batch.entries:
            if (id := plan.machine_ids[entry.machine]) in self._bandits and entry.rewards:
                yield from self._replay(id, entry)

    def _replay(self, id: str, entry: MachineBatch) -> Iterator[str]:
        _, rounds, commands, rewards, pulled = entry
        bandit, own = self._bandits[id], self.books.reported[id]
        if commands is None or rewards is None or pulled is None:  # a device stands in for it
            del self._bandits[id]
            return
        request = Request(
            run=_RUN,
            session=0,
            number=rounds[0],
            rounds=rounds,
            counts=own.record[0],
            sums=own.record[1],
            pulls=sum(own.counts) + own.failures,
            memo=self._memos.get(id),
        )
        try:
            if (noise := self._injected.get((id, rounds[0]))) is not None:
                bandit.inject(Noise.model_validate(noise))
        except (ValueError, MessageError):
            yield f"Round {rounds[0]:,}: {id} cannot have taken the recorded noise."
        expected, self.has_replayed = bandit.play(request), True
        self._memos[id] = expected.memo
        if expected[:3] != (commands, rewards, pulled):
            del self._bandits[id]  # every later pull would differ too
            ours = zip(expected.commands, expected.rewards, expected.pulled or (), strict=True)
            theirs = zip(commands, rewards, pulled, strict=True)
            yield next(
                f"Round {round:,}: {id} is recorded with (command, reward, arm) = "
                f"{recorded}, and the scenario's machine gives {replayed}."
                for round, replayed, recorded in zip(rounds, ours, theirs, strict=True)
                if replayed != recorded
            )


class SummaryAddsUp(FleetInvariant):
    """The summary's figures are the record's, and pulls + missed = rounds·h."""

    name = "the summary adds up"

    def __init__(self, run: RecordedRun, books: Books, verdicts: VerdictsFollow) -> None:
        super().__init__(run, books)
        self._verdicts = verdicts
        self._expected: dict[str, Any] | None = None

    def before(self, batch: Batch) -> tuple[()]:
        summary = self.run.summary
        # An unfinished run may have been resumed since its summary was written, and got further.
        if summary and not summary.finished and batch.header.last > summary.rounds:
            self._expected = self._expected or self._from_the_books(summary)
        return ()

    def at_the_end(self) -> Iterator[str]:
        run = self.run
        if (summary := run.summary) is None:
            return
        expected = only_stated(self._expected or self._from_the_books(summary), summary)
        unjudged = self._verdicts.unjudged()
        for id in expected["machines"].keys() & summary.machines:
            # In an unfinished run, this too depends on the batch that was under way.
            reason = summary.machines[id].unjudged
            if summary.finished and not (reason in DEVICE_REASONS and id in run.plan.devices):
                reason = unjudged.get(id)
            expected["machines"][id]["unjudged"] = reason
            expected["machines"][id] = only_stated(expected["machines"][id], summary.machines[id])
        stated = summary.model_dump(exclude_unset=True)
        if not summary.finished:
            expected["outcome"] = (
                summary.outcome if expected["outcome"] == "unfinished" else expected["outcome"]
            )
            expected["resumed_at"] = expected["resumed_at"][: len(summary.resumed_at)]
            # A machine may have come or gone with the batch that was under way, and never recorded.
            for machine in *expected["machines"].values(), *stated["machines"].values():
                machine["status"] = machine["status"].replace("unreachable", "active")
        if summary.rounds <= run.earlier_rules_until:
            # Its release had no outcome "no-pulls".
            expected["outcome"] = expected["outcome"].replace("no-pulls", "completed")
        if summary.pulls + summary.missed != run.plan.pulls_due(summary.rounds):
            yield f"pulls + missed is {summary.pulls + summary.missed:,}, which is not rounds·h."
        yield from differences(expected, stated)

    def _from_the_books(self, summary: Summary) -> dict[str, Any]:
        """A release that knew of no `unjudged` took the most commanded arm for the best."""
        is_earlier = not any("unjudged" in m.model_fields_set for m in summary.machines.values())
        return self.books.summary(is_by_commands=is_earlier)


def _pairs(selection: dict[int, list[int]]) -> set[tuple[int, int]]:
    return {(round, machine) for machine, rounds in selection.items() for round in rounds}


def _compare(expected: list[_Decision], recorded: list[_Decision]) -> Iterator[str]:
    for round, id, what in Counter(recorded) - Counter(expected):
        yield f"Round {round:,}: {id} is recorded as {what}, which the pulls do not bear out."
    for round, id, what in Counter(expected) - Counter(recorded):
        yield f"Round {round:,}: {id} should be recorded as {what}, and is not."


def _span(first: int, last: int) -> str:
    return f"Round {first:,}" if first == last else f"Rounds {first:,} to {last:,}"
