"""The rule sets that decide who is excluded, and their base class. See docs/reference/rules.md."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from banditfleet_agent.comparison.unjudged import Doubts, Unjudged, doubt_all
from banditfleet_agent.events import Event, Excluded, Suspected
from banditfleet_agent.evidence import Evidence, start_period
from banditfleet_agent.roster import Roster
from banditfleet_agent.saving import Kept, Saved
from banditfleet_agent.settings import AgentSettings


@dataclass(frozen=True)
class Standings:
    """For the live view, by machine: its best command so far, and how near it is to a verdict."""

    commands: list[int]
    means: list[float]  # that command's mean reward
    nearness: list[float] | None  # from 0 to 1, or None if the rules have no such measure
    unjudged: dict[int, Unjudged] = field(default_factory=dict)


def next_multiple(after_round: int, step: int) -> int:
    return (after_round // step + 1) * step


class Rules:
    """The base class of the rule sets. By itself it has no rule, and excludes nobody."""

    def __init__(self, settings: AgentSettings, evidence: Evidence, roster: Roster) -> None:
        self._settings, self._evidence, self._roster = settings, evidence, roster

    @staticmethod
    def next_check(settings: AgentSettings, after_round: int) -> int:
        """The round after which the next check comes. It may lie beyond the run's end."""
        return next_multiple(after_round, settings.exclusion.check_every)

    def check(self, round: int) -> list[Event]:
        """Apply the rules, and mark the convicted in the roster. Call it at each `next_check`."""
        return []

    def start_period(self) -> None:
        """Call this after the check that ends a period, to begin collecting pulls for the next."""
        start_period(self._evidence)

    @property
    def forced_until(self) -> int:
        """The last round of this check in which a trial forces any machine, or 0."""
        return 0

    @property
    def challenger(self) -> int:
        """The arm to which it forces them."""
        return 0

    def end_trial(self) -> None:
        """End the trial that is going on, if any."""

    def doubts(self, round: int) -> Doubts:
        """The machines that answer and have no verdict, but are not known to be sound."""
        return doubt_all(self._roster, "no-rules")

    def explain_dispute(self, round: int, machine: int, seats: Sequence[int]) -> str:
        """How the machine differs from the peers that `doubts` says dispute it."""
        raise NotImplementedError

    def quorum(self) -> tuple[list[int], int]:
        """The peers, and with how many of them a machine must share rounds to be judged."""
        return [], 0

    def readmit(self, machine: int, after_round: int) -> None:
        """Lift a verdict. Only the calibrated rules can give a machine a clean record."""
        raise NotImplementedError

    def probation(self, machine: int) -> int:
        """How many more checks a readmitted machine must pass before it serves as a peer."""
        return 0

    def take_over(self) -> None:
        """Start in the middle of a run, after earlier rounds were replayed without `check`."""

    def prepare(self, rounds: int, *, live: bool, binary: bool) -> None:
        """Say that this many rounds are about to be judged, so that the rules may compile first.

        They are `live` unless they come from a record, and `binary` if rewards may all be 0 or 1.
        """

    def save(self) -> Saved:
        """The rules' own state, without the evidence and the roster."""
        return {}

    def restore(self, saved: Saved) -> None:
        """Load what `save` returned for the same machines."""

    def inherit(self, before: Self, kept: Kept) -> None:
        """Take over the state of the rules from before devices were added or removed."""

    def explain_all_excluded(self) -> str:
        return "Every machine was excluded."

    def standings(self, round: int) -> Standings:
        counts, sums = self._evidence.counts, self._evidence.sums
        means = np.divide(sums, counts, out=np.zeros_like(sums), where=counts > 0)
        commands, best_means = means.argmax(axis=1).tolist(), means.max(axis=1).tolist()
        return Standings(commands, best_means, self._nearness(), self.doubts(round).unjudged)

    def _nearness(self) -> list[float] | None:
        return None

    def _verdict(
        self, round: int, machine: int, rule: str, reason: str, figures: dict[str, Any]
    ) -> Event:
        verdict = Excluded if self._roster.excluded[machine] else Suspected
        return verdict(round, self._settings.machines[machine], reason, rule, figures)
