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
from banditfleet_agent.evidence import new_evidence, start_check
from banditfleet_agent.exclusion import Rules
from banditfleet_agent.exclusion.calibrated import CalibratedRules
from banditfleet_agent.exclusion.paper import PaperRules
from banditfleet_agent.journal import Batch, BatchHeader, MachineBatch
from banditfleet_agent.saving import Kept, Saved, arrays, fill, move_rows
from banditfleet_agent.selection import select_woken_first
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.streams import derive

RULE_SETS = {"calibrated": CalibratedRules, "paper": PaperRules, "none": Rules}

_READMITTED = (
    f"it is back with a clean record, and serves as a peer after {PROBATION_CHECKS} checks"
)


class Totals(NamedTuple):
    """What is remembered of a device once it has been removed."""

    counts: list[int]
    sums: list[float]
    failed: int
    excluded_at: int | None
    rule: str | None


class Agent:
    """Each batch is opened, played elsewhere, and closed with what the machines reported."""

    def __init__(self, settings: AgentSettings) -> None:
        self.settings = settings
        self.round = 0
        self.evidence = new_evidence(settings)
        self.roster = roster.new_roster(len(settings.machines))
        self.rules = RULE_SETS[settings.exclusion.rules](settings, self.evidence, self.roster)
        self.verdicts: dict[int, tuple[int, str]] = {}  # the round and the rule
        self.sitting_out: set[int] = set()  # unreachable for their failed reads, not for silence
        self.removed: dict[str, Totals] = {}
        self.numbers = {id: machine for machine, id in enumerate(settings.machines)}
        self._selection_key = derive(settings.seed, "selection")
        self._next_check = self.rules.next_check(settings, 0)
        self._short = False

    @property
    def outcome(self) -> Literal["completed", "all-excluded"] | None:
        if self.verdicts and np.count_nonzero(self.roster.excluded) == len(self.numbers):
            return "all-excluded"
        return "completed" if self.round == self.settings.rounds else None

    @property
    def horizon(self) -> int:
        """The last round that the next batch may reach."""
        return min(self.round + self.settings.batch, self._next_check, self.settings.rounds)

    @property
    def check_is_due(self) -> bool:
        return self.round == self._next_check

    def open(self, header: BatchHeader) -> dict[int, list[int]]:
        """Each selected machine's rounds."""
        self.admit(header)
        return self.select(header, self.roster.pool)

    def select(self, header: BatchHeader, pool: list[int]) -> dict[int, list[int]]:
        """Each machine's rounds in that batch, if these are selectable."""
        if header.asleep or header.busy:
            pool = sorted(set(pool).difference(header.asleep, header.busy))
        key, h = self._selection_key, self.settings.h
        return select_woken_first(key, header.first, header.last, pool, h, header.woken)

    def close(self, batch: Batch) -> list[Event]:
        events = self.count(batch)
        if self.check_is_due:
            decisions = self._check()
            events += decisions + self.pass_check(decisions)
            events += self._readmit_unasked()
        return events

    def replay(self, batch: Batch) -> list[Event]:
        """Go through a recorded batch again."""
        self.admit(batch.header)
        return self.close(batch)

    def admit(self, header: BatchHeader) -> None:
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

    def count(self, batch: Batch) -> list[Event]:
        """Add a batch to the evidence, and tell who came and who went."""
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
        for entry in *batch.late, *batch.entries:
            if entry.machine in batch.excused:
                self.roster.uneven_at[entry.machine] = header.last
            elif not (self._add(entry) or self.roster.unreachable[entry.machine]):
                roster.lose(self.roster, entry.machine)
                events.append(self._event(Unreachable, entry.machine, "it missed its deadline"))
        self.round = header.last
        return events

    def _add(self, entry: MachineBatch) -> bool:
        """Whether the machine answered."""
        machine, rounds, commands, rewards, _ = entry
        in_time = rounds[0] > self.round - self.round % self.settings.period  # for its check
        if commands is None or rewards is None:
            if in_time:
                self.evidence.add_silence(machine, rounds)
            return False
        if in_time:
            self.evidence.add(machine, rounds, commands, rewards)
        else:
            self.evidence.add_unjudged(machine, commands, rewards)
        return True

    def pass_check(self, decisions: Iterable[Event]) -> list[Event]:
        """Put a check's verdicts into force, and tell what that leaves of the fleet."""
        for event in decisions:
            machine = self.numbers.get(event.machine or "")
            if isinstance(event, Convicted) and machine is not None:
                is_excluded = isinstance(event, Excluded)
                (self.roster.excluded if is_excluded else self.roster.suspect)[machine] = True
                self.verdicts[machine] = self.round, event.rule
        events = []
        roster.pass_check(self.roster)
        self._next_check = self.rules.next_check(self.settings, self.round)
        if self.outcome == "all-excluded":
            events.append(self._event(AllExcluded, None, self.rules.explain_all_excluded()))
        pool = int(np.count_nonzero(self.roster.selectable))
        short = pool < self.settings.h and bool(self.roster.missing)
        if short and not self._short:
            text = (
                f"Only {pool} machines take part, fewer than h = {self.settings.h}. "
                "Pulls are being missed, and a faulty machine may not be outvoted."
            )
            events.append(self._event(Short, None, text))
        self._short = short
        return events

    def save(self) -> Saved:
        """Its whole state, between two batches."""
        return {
            "round": self.round,
            "evidence": self.evidence.save(),
            "roster": arrays(self.roster),
            "rules": self.rules.save(),
            "verdicts": [[machine, *each] for machine, each in sorted(self.verdicts.items())],
            "sitting_out": sorted(self.sitting_out),
            "short": self._short,
            "removed": [[id, *each] for id, each in self.removed.items()],
        }

    def restore(self, saved: Saved) -> None:
        self._go_to(saved["round"])
        self.evidence.restore(saved["evidence"])
        fill(arrays(self.roster), saved["roster"])
        self.rules.restore(saved["rules"])
        self.verdicts = {machine: (round, rule) for machine, round, rule in saved["verdicts"]}
        self.sitting_out, self._short = set(saved["sitting_out"]), saved["short"]
        self.removed = {id: Totals(*each) for id, *each in saved["removed"]}

    def changed(self, settings: AgentSettings) -> "Agent":
        """The agent that goes on in this one's place, with other devices, `rounds` or timing."""
        agent = Agent(settings)
        if not settings.judges_like(self.settings):
            # The pulls since the last check were picked and selected under other terms.
            start_check(self.evidence)
            self.roster.returned_at[:] = self.round
        if settings.machines == self.settings.machines:
            agent.restore(self.save())
        else:
            agent._inherit(self)
        return agent

    def totals(self, machine: int) -> Totals:
        (round, rule), evidence = self.verdicts.get(machine, (None, None)), self.evidence
        counts, sums = evidence.counts[machine].tolist(), evidence.sums[machine].tolist()
        excluded_at = round if self.roster.excluded[machine] else None
        return Totals(counts, sums, int(evidence.failures[machine]), excluded_at, rule)

    def _inherit(self, before: "Agent") -> None:
        numbers = {m: self.numbers[id] for id, m in before.numbers.items() if id in self.numbers}
        kept = Kept(list(numbers), list(numbers.values()))
        self._go_to(before.round)
        by_machine = arrays(self.roster)
        by_machine.pop("checks")[:] = before.roster.checks
        self.roster.returned_at[:], self.roster.paused_until[:] = self.round, before.roster.checks
        move_rows(by_machine, arrays(before.roster), kept)
        move_rows(arrays(self.evidence), arrays(before.evidence), kept)
        self.rules.inherit(before.rules, kept)
        self.verdicts = {numbers[m]: each for m, each in before.verdicts.items() if m in numbers}
        self.sitting_out = {numbers[m] for m in before.sitting_out if m in numbers}
        gone = {id: before.totals(m) for id, m in before.numbers.items() if m not in numbers}
        self.removed, self._short = before.removed | gone, before._short
        for id in self.removed.keys() & self.numbers:  # its totals go on, and nothing else does
            totals, evidence, machine = self.removed.pop(id), self.evidence, self.numbers[id]
            evidence.counts[machine], evidence.sums[machine] = totals.counts, totals.sums
            evidence.failures[machine] = totals.failed

    def _go_to(self, round: int) -> None:
        self.round, self._next_check = round, self.rules.next_check(self.settings, round)

    def _check(self) -> list[Event]:
        if self.round % self.settings.period:
            return self.rules.check(self.round)
        events = self._pause_failing() + self.rules.check(self.round)
        self.rules.start_check()
        return events

    def _readmit(self, machine: int) -> None:
        if self.verdicts.pop(machine, None):
            self.rules.readmit(machine, self.round)

    def _readmit_unasked(self) -> list[Event]:
        after = self.settings.exclusion.readmit_after or 0
        due = [m for m in self.verdicts if roster.has_served(self.roster, m, self.round, after)]
        for machine in due:
            self._readmit(machine)
        ids = self.settings.machines
        return [Readmitted(self.round, ids[m], _READMITTED, cause="readmit_after") for m in due]

    def _pause_failing(self) -> list[Event]:
        if not any(map(np.count_nonzero, (self.evidence.new_failures, self.roster.deficit))):
            return []
        before = self.roster.unreachable.copy()
        roster.pause_failing(self.roster, self.evidence)
        failing = roster.listed(self.roster.unreachable & ~before)
        self.sitting_out.update(failing)
        text, ids = "its reads fail more often than not, so it sits out", self.settings.machines
        return [
            Unreachable(self.round, ids[machine], text, cause="failed reads") for machine in failing
        ]

    def _event(self, event_type: type[Event], machine: int | None, text: str) -> Event:
        name = None if machine is None else self.settings.machines[machine]
        return event_type(self.round, name, text)
