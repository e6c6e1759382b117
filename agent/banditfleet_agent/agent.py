"""The agent's decisions: whom to select, and whom to exclude. No clock, no I/O."""

from typing import Literal

from banditfleet_agent.evidence import Evidence
from banditfleet_agent.journal import Batch, Event, Opening, Share
from banditfleet_agent.roster import Roster
from banditfleet_agent.rules import Verdict, make_rules
from banditfleet_agent.selection import select
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.streams import derive

MOST_NULLS_IN_A_ROW = 10


class Agent:
    """Each batch is opened, played elsewhere, and closed with what the machines reported."""

    def __init__(self, settings: AgentSettings) -> None:
        self.settings = settings
        self.round = 0
        self.evidence = Evidence(len(settings.machines), len(settings.arms))
        self.roster = Roster(len(settings.machines))
        self.rules = make_rules(settings)
        self.verdicts: dict[int, tuple[int, str, bool]] = {}  # round, rule, excluded
        self._selection_key = derive(settings.seed, "selection")
        self._next_check = self.rules.next_check(0)
        self._nulls = [0] * len(settings.machines)
        self._short = False

    @property
    def outcome(self) -> Literal["completed", "all-excluded"] | None:
        if len(self.roster.excluded) == len(self.settings.machines):
            return "all-excluded"
        return "completed" if self.round == self.settings.rounds else None

    @property
    def horizon(self) -> int:
        """The last round that the next batch may reach."""
        return min(self.round + self.settings.batch, self._next_check, self.settings.rounds)

    def open(self, opening: Opening) -> dict[int, list[int]]:
        """Each selected machine's rounds."""
        self.roster.change(opening.absent, opening.returned)
        return select(
            self._selection_key, opening.first, opening.last, self.roster.pool, self.settings.h
        )

    def close(self, batch: Batch) -> list[Event]:
        opening = batch.opening
        events = [self._event("unreachable", m, "it never showed up") for m in opening.absent]
        events += [self._event("back", m, "it answers again") for m in opening.returned]
        for share in batch.shares:
            if (trouble := self._count(share)) and share.machine not in self.roster.unreachable:
                self.roster.lose(share.machine)
                events.append(self._event("unreachable", share.machine, trouble))
        self.round = opening.last
        if self.round == self._next_check:
            events += self._check()
        return events

    def replay(self, batch: Batch) -> list[Event]:
        """Go through a recorded batch again."""
        self.roster.change(batch.opening.absent, batch.opening.returned)
        return self.close(batch)

    def _count(self, share: Share) -> str | None:
        """Add a share to the evidence, and say what makes its machine unreachable, if anything."""
        machine, commands, rewards = share.machine, share.commands, share.rewards
        if commands is None or rewards is None:
            return "it missed its deadline"
        self.evidence.record(machine, commands, rewards)
        if None not in rewards:
            self._nulls[machine] = 0
            return None
        trouble = None
        for command, reward in zip(commands, rewards, strict=True):
            self._nulls[machine] = self._nulls[machine] + 1 if reward is None else 0
            if self._nulls[machine] == MOST_NULLS_IN_A_ROW:
                self._nulls[machine] = 0
                arm = self.settings.arms[command]
                trouble = f"{MOST_NULLS_IN_A_ROW} pulls in a row failed, the last on arm {arm}"
        return trouble

    def _check(self) -> list[Event]:
        roster = self.roster
        verdicts = self.rules.check(self.round, self.evidence, roster.excluded, roster.unreachable)
        events = [self._convict(verdict) for verdict in verdicts]
        roster.pass_check()
        self._next_check = self.rules.next_check(self.round)
        if self.outcome == "all-excluded":
            events.append(self._event("all-excluded", None, self.rules.explain_all_excluded()))
        short = len(roster.pool) < self.settings.h and bool(roster.unreachable - roster.excluded)
        if short and not self._short:
            text = (
                f"Only {len(roster.pool)} machines answer, fewer than h = {self.settings.h}. "
                "Pulls are being missed, and a faulty machine may not be outvoted."
            )
            events.append(self._event("short", None, text))
        self._short = short
        return events

    def _convict(self, verdict: Verdict) -> Event:
        (self.roster.excluded if verdict.excluded else self.roster.suspects).add(verdict.machine)
        self.verdicts[verdict.machine] = self.round, verdict.rule, verdict.excluded
        return Event(
            self.round,
            "excluded" if verdict.excluded else "suspect",
            self.settings.machines[verdict.machine],
            verdict.reason,
            {"rule": verdict.rule, "evidence": verdict.evidence},
        )

    def _event(self, kind: str, machine: int | None, text: str) -> Event:
        name = None if machine is None else self.settings.machines[machine]
        return Event(self.round, kind, name, text)
