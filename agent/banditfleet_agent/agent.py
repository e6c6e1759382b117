"""The agent's decisions: whom to select, and whom to exclude. No clock, no I/O."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from banditfleet_agent import roster
from banditfleet_agent.comparison.readmission import PROBATION_CHECKS
from banditfleet_agent.events import (
    AllExcluded,
    Back,
    Convicted,
    Event,
    Excluded,
    Readmitted,
    Short,
    Unreachable,
)
from banditfleet_agent.evidence import new_evidence, start_period
from banditfleet_agent.exclusion import Rules
from banditfleet_agent.exclusion.calibrated import CalibratedRules
from banditfleet_agent.exclusion.paper import PaperRules
from banditfleet_agent.journal import Batch, BatchHeader
from banditfleet_agent.saving import Kept, Saved, arrays, move_rows, restore_arrays
from banditfleet_agent.selection import select_woken_first
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.streams import derive

RULE_SETS = {"calibrated": CalibratedRules, "paper": PaperRules, "none": Rules}

_READMITTED = (
    f"it is back with a clean record, and serves as a peer after {PROBATION_CHECKS} checks"
)


class Totals(NamedTuple):
    """One machine's figures for the summary. They are kept even after a device is removed."""

    counts: list[int]
    sums: list[float]
    failed: int
    excluded_at: int | None
    rule: str | None


class Agent:
    """`open` selects the machines for a batch, and `close` takes what they reported.

    Machines are known by number, which is their position in `settings.machines`. The state follows
    from the settings and the batches alone, so replaying a run's batches rebuilds it.
    """

    def __init__(self, settings: AgentSettings) -> None:
        self.settings = settings
        self.round = 0  # the last one played
        self.evidence = new_evidence(settings)
        self.roster = roster.new_roster(len(settings.machines))
        rules = "calibrated" if settings.exclusion.compares else settings.exclusion.rules
        self.rules = RULE_SETS[rules](settings, self.evidence, self.roster)
        self.verdicts: dict[int, tuple[int, str]] = {}  # by machine: the round and the rule
        self.sitting_out: set[int] = set()  # unreachable because their reads fail, not for silence
        self.removed: dict[str, Totals] = {}  # by id: the devices that have left the fleet
        self.numbers = {id: machine for machine, id in enumerate(settings.machines)}
        self._selection_key = derive(settings.seed, "selection")
        self._next_check = self.rules.next_check(settings, 0)
        self._was_short = False  # whether the last check found fewer than h machines answering

    @property
    def outcome(self) -> Literal["completed", "all-excluded"] | None:
        """None while the run goes on."""
        if self.verdicts and np.count_nonzero(self.roster.excluded) == len(self.numbers):
            return "all-excluded"
        return "completed" if self.round == self.settings.rounds else None

    @property
    def batch_limit(self) -> int:
        """The last round that the next batch may reach."""
        limit = min(self.round + self.settings.batch, self._next_check, self.settings.rounds)
        forced_until = self.rules.forced_until  # a request is forced in all its rounds, or in none
        return min(limit, forced_until) if forced_until > self.round else limit

    @property
    def check_is_due(self) -> bool:
        return self.round == self._next_check

    def open(self, header: BatchHeader) -> dict[int, list[int]]:
        """Begin a batch, and return the rounds in which each machine is selected."""
        self.apply_header(header)
        return self.select(header, self.roster.pool)

    def select(self, header: BatchHeader, pool: list[int]) -> dict[int, list[int]]:
        """What `open` would return if `pool` were the selectable machines. It changes nothing."""
        if header.asleep or header.busy:
            pool = sorted(set(pool).difference(header.asleep, header.busy))
        key, h = self._selection_key, self.settings.h
        return select_woken_first(key, header.first, header.last, pool, h, header.woken)

    def close(self, batch: Batch) -> list[Event]:
        """End a batch: add its pulls to the evidence, and apply the rules if a check is due."""
        events = self.add_batch(batch)
        if self.check_is_due:
            decisions = self._check()
            events += decisions + self.finish_check(decisions)
            events += self._readmit_after_wait()
        return events

    def replay(self, batch: Batch) -> list[Event]:
        """Open and close a recorded batch, without drawing its selections again."""
        self.apply_header(batch.header)
        return self.close(batch)

    def apply_header(self, header: BatchHeader) -> None:
        """Update the roster with what a batch's header says of the machines."""
        for machine in header.readmitted:
            self._readmit(machine)
        for machine in header.absent:
            roster.mark_absent(self.roster, machine)
        for machine in header.returned:
            roster.take_back(self.roster, machine, header.first - 1)
        for machine in *header.asleep, *header.woken:
            self.roster.sleeps[machine] = True
        for machine in *header.asleep, *header.woken, *header.busy:
            self.roster.uneven_at[machine] = header.last

    def add_batch(self, batch: Batch) -> list[Event]:
        """Add a batch's pulls to the evidence. Returns events for who left and who came back."""
        header = batch.header
        events = []
        for machine in header.absent:
            text = "it has not woken" if self.roster.sleeps[machine] else "it never showed up"
            events.append(self._event(Unreachable, machine, text))
        events += (self._event(Readmitted, m, _READMITTED) for m in header.readmitted)
        for machine in header.returned:
            sat_out = machine in self.sitting_out
            text = "it has sat out its time, and is tried again" if sat_out else "it answers again"
            events.append(self._event(Back, machine, text))
            self.sitting_out.discard(machine)
        # A late entry may belong to a period that the rules have already judged.
        judged_up_to = self.round - self.round % self.settings.period
        in_time, excused = [], set(batch.excused)
        for entry in *batch.late, *batch.entries:
            if entry.machine in excused:
                self.roster.uneven_at[entry.machine] = header.last
                is_forced = self.evidence.is_forced(entry.machine, header.first)
                self.evidence.owes_forced[entry.machine] = is_forced
                continue
            is_silent = entry.commands is None or entry.rewards is None
            if entry.rounds[0] > judged_up_to:
                in_time.append(entry)
            elif not is_silent:
                self.evidence.add_unjudged(entry)
            if is_silent and not self.roster.unreachable[entry.machine]:
                roster.mark_silent(self.roster, entry.machine)
                events.append(self._event(Unreachable, entry.machine, "it missed its deadline"))
        self.evidence.add(in_time)
        self.round = header.last
        return events

    def finish_check(self, decisions: Iterable[Event]) -> list[Event]:
        """Put a check's verdicts into force. Returns an event if too few machines are left.

        The verdicts come as events, so that they can also be taken from a record.
        """
        for event in decisions:
            machine = self.numbers.get(event.machine or "")
            if isinstance(event, Convicted) and machine is not None:
                if isinstance(event, Excluded):
                    self.roster.excluded[machine] = True
                else:
                    self.roster.suspect[machine] = True
                self.verdicts[machine] = self.round, event.rule
        events = []
        roster.finish_check(self.roster)
        if self.settings.telemetry:
            roster.forgive_all(self.roster)
        self._next_check = self.rules.next_check(self.settings, self.round)
        if self.outcome == "all-excluded":
            events.append(self._event(AllExcluded, None, self.rules.explain_all_excluded()))
        selectable = int(np.count_nonzero(self.roster.selectable))
        is_short = selectable < self.settings.h and bool(self.roster.missing)
        outvotes = not self.settings.telemetry or type(self.rules) is not Rules
        if is_short and outvotes and not self._was_short:
            text = (
                f"Only {selectable} machines take part, fewer than h = {self.settings.h}. "
                "Pulls are being missed, and a faulty machine may not be outvoted."
            )
            events.append(self._event(Short, None, text))
        self._was_short = is_short
        return events

    def save(self) -> Saved:
        """The agent's whole state. Call this only between two batches."""
        return {
            "round": self.round,
            "evidence": self.evidence.save(),
            "roster": arrays(self.roster),
            "rules": self.rules.save(),
            "verdicts": [[machine, *each] for machine, each in sorted(self.verdicts.items())],
            "sitting_out": sorted(self.sitting_out),
            "short": self._was_short,
            "removed": [[id, *each] for id, each in self.removed.items()],
        }

    def restore(self, saved: Saved) -> None:
        self._go_to(saved["round"])
        self.evidence.restore(saved["evidence"])
        restore_arrays(arrays(self.roster), saved["roster"])
        self.rules.restore(saved["rules"])
        self.verdicts = {machine: (round, rule) for machine, round, rule in saved["verdicts"]}
        self.sitting_out = set(saved["sitting_out"])
        self._was_short = saved["short"]
        self.removed = {id: Totals(*each) for id, *each in saved["removed"]}

    def with_settings(self, settings: AgentSettings) -> "Agent":
        """A new agent that continues this one's run, with other devices, `rounds` or timing.

        This one must not be used afterwards.
        """
        agent = Agent(settings)
        if not settings.judges_like(self.settings):
            # The pulls since the last check were made under the old settings, so the rules must
            # not judge them under the new. They stay in the totals.
            start_period(self.evidence)
            self.rules.end_trial()
            self.roster.returned_at[:] = self.round
        if settings.machines == self.settings.machines:
            agent.restore(self.save())
        else:
            agent._inherit(self)
        return agent

    def totals(self, machine: int) -> Totals:
        round, rule = self.verdicts.get(machine, (None, None))
        evidence = self.evidence
        counts, sums = evidence.counts[machine].tolist(), evidence.sums[machine].tolist()
        excluded_at = round if self.roster.excluded[machine] else None
        return Totals(counts, sums, int(evidence.failures[machine]), excluded_at, rule)

    def _inherit(self, before: "Agent") -> None:
        """Take over the state of an agent whose fleet had other devices, and so other numbers."""
        new_number = {m: self.numbers[id] for id, m in before.numbers.items() if id in self.numbers}
        kept = Kept(list(new_number), list(new_number.values()))
        self._go_to(before.round)
        self._was_short = before._was_short

        # These values are for the new devices. The kept machines' rows then overwrite them.
        self.roster.returned_at[:] = self.round
        self.roster.paused_until[:] = before.roster.checks
        by_machine = arrays(self.roster)
        by_machine.pop("checks")[:] = before.roster.checks  # the one array that is not by machine
        move_rows(by_machine, arrays(before.roster), kept)
        move_rows(arrays(self.evidence), arrays(before.evidence), kept)
        self.rules.inherit(before.rules, kept)
        self.verdicts = {new_number[m]: v for m, v in before.verdicts.items() if m in new_number}
        self.sitting_out = {new_number[m] for m in before.sitting_out if m in new_number}

        gone = {id: before.totals(m) for id, m in before.numbers.items() if m not in new_number}
        self.removed = before.removed | gone
        # A device that was removed and is now added again gets back its totals, and nothing else.
        for id in self.removed.keys() & self.numbers:
            totals, machine = self.removed.pop(id), self.numbers[id]
            self.evidence.counts[machine] = totals.counts
            self.evidence.sums[machine] = self.evidence.old_sums[machine] = totals.sums
            self.evidence.failures[machine] = totals.failed

    def _go_to(self, round: int) -> None:
        self.round, self._next_check = round, self.rules.next_check(self.settings, round)

    def _check(self) -> list[Event]:
        """Apply the rules. At the end of a period, also look at failed reads and begin the next."""
        if self.round % self.settings.period:
            return self.rules.check(self.round)
        events = self._pause_failing() + self.rules.check(self.round)
        self.rules.start_period()
        return events

    def _readmit(self, machine: int) -> None:
        if self.verdicts.pop(machine, None):
            self.rules.readmit(machine, self.round)

    def _readmit_after_wait(self) -> list[Event]:
        """Readmit the machines whose wait under `exclusion.readmit_after` is over."""
        wait = self.settings.exclusion.readmit_after or 0
        due = [
            m for m in self.verdicts if roster.readmission_is_due(self.roster, m, self.round, wait)
        ]
        for machine in due:
            self._readmit(machine)
        ids = self.settings.machines
        return [Readmitted(self.round, ids[m], _READMITTED, cause="readmit_after") for m in due]

    def _pause_failing(self) -> list[Event]:
        if not any(map(np.count_nonzero, (self.evidence.new_failures, self.roster.deficit))):
            return []  # the usual case, which spares a slow loop over every machine and arm
        was_unreachable = self.roster.unreachable.copy()
        roster.pause_failing(self.roster, self.evidence)
        paused = roster.flagged(self.roster.unreachable & ~was_unreachable)
        self.sitting_out.update(paused)
        text, ids = "its reads fail more often than not, so it sits out", self.settings.machines
        return [Unreachable(self.round, ids[m], text, cause="failed reads") for m in paused]

    def _event(self, event_type: type[Event], machine: int | None, text: str) -> Event:
        name = None if machine is None else self.settings.machines[machine]
        return event_type(self.round, name, text)
