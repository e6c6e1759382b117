"""The rule sets that decide who is excluded, and their base class. See docs/rules.md."""

from dataclasses import dataclass
from typing import Any, Self

from banditfleet_agent.events import Event, Excluded, Suspected
from banditfleet_agent.evidence import Evidence, leading_command, mean_reward, start_check
from banditfleet_agent.roster import Roster
from banditfleet_agent.saving import Kept, Saved
from banditfleet_agent.settings import AgentSettings


@dataclass(frozen=True)
class Standings:
    """Each machine's best command over its whole history, and how near it is to a verdict."""

    commands: list[int]
    means: list[float]
    nearness: list[float] | None  # from 0 to 1, under the rules that have such a measure


def next_multiple(after_round: int, step: int) -> int:
    return (after_round // step + 1) * step


class Rules:
    """What every rule set offers the agent. On its own it is `rules = "none"`."""

    def __init__(self, settings: AgentSettings, evidence: Evidence, roster: Roster) -> None:
        self._settings, self._evidence, self._roster = settings, evidence, roster

    @staticmethod
    def next_check(settings: AgentSettings, after_round: int) -> int:
        """The round after which the next check comes. It may lie beyond the run's end."""
        return next_multiple(after_round, settings.exclusion.check_every)

    def check(self, round: int) -> list[Event]:
        """Judge, and mark the convicted in the roster. Call it at each `next_check`, in order."""
        return []

    def start_check(self) -> None:
        """Begin gathering evidence for the next check."""
        start_check(self._evidence)

    def readmit(self, machine: int, after_round: int) -> None:
        """Lift a verdict. Only the calibrated rules can give a machine a clean record."""
        raise NotImplementedError

    def probation(self, machine: int) -> int:
        """The checks that a readmitted machine must yet stay for, before it serves as a peer."""
        return 0

    def take_over(self) -> None:
        """Begin to judge in the middle of a run, whose checks so far were made by other rules."""

    def prepare(self, rounds: int) -> None:
        """Get ready to judge so many rounds as fast as they come."""

    def save(self) -> Saved:
        """All that the rules have learnt, apart from the evidence and the roster."""
        return {}

    def restore(self, saved: Saved) -> None:
        """Take up what rules for the same machines have saved."""

    def inherit(self, before: Self, kept: Kept) -> None:
        """Take up what the rules of a fleet with other devices have learnt."""

    def explain_all_excluded(self) -> str:
        return "Every machine was excluded."

    def standings(self) -> Standings:
        counts, sums = self._evidence.counts, self._evidence.sums
        machines = range(len(counts))
        commands = [leading_command(counts, sums, each) for each in machines]
        cells = sums[machines, commands].tolist(), counts[machines, commands].tolist()
        return Standings(commands, list(map(mean_reward, *cells)), self._nearness())

    def _nearness(self) -> list[float] | None:
        return None

    def _verdict(
        self, round: int, machine: int, rule: str, reason: str, figures: dict[str, Any]
    ) -> Event:
        verdict = Excluded if self._roster.excluded[machine] else Suspected
        return verdict(round, self._settings.machines[machine], reason, rule, figures)
