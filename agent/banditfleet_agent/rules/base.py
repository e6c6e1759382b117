"""What every rule set offers the agent. On its own it is `rules = "none"`."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from banditfleet_agent.evidence import Evidence, leading_command, mean_reward
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.arrays import Ints
from banditfleet_core.intervals import history_level, interval


@dataclass(frozen=True)
class Verdict:
    """A conviction. The machine is excluded, or else a suspect that stays selectable."""

    machine: int
    rule: str
    excluded: bool
    reason: str
    evidence: dict[str, Any]


@dataclass(frozen=True)
class Standings:
    """Each machine's leading command over its whole history, and what the rules hold it to."""

    commands: list[int]
    means: list[float]
    lo: list[float]
    hi: list[float]
    reference: float | None


def next_multiple(after_round: int, step: int) -> int:
    return (after_round // step + 1) * step


class Rules:
    """Rules that convict nobody."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._level = history_level(
            len(settings.machines), len(settings.arms), settings.exclusion.delta
        )

    def next_check(self, after_round: int) -> int:
        """The round after which the next check comes. It may lie beyond the run's end."""
        return next_multiple(after_round, self._settings.exclusion.check_every)

    def check(
        self, round: int, evidence: Evidence, excluded: Set[int], unreachable: Set[int]
    ) -> list[Verdict]:
        """The new verdicts. Call it once at every round that `next_check` names, in order."""
        return []

    def explain_all_excluded(self) -> str:
        return "Every machine was excluded."

    def standings(self, evidence: Evidence, excluded: Set[int]) -> Standings:
        machines = range(len(evidence.counts))
        commands = [leading_command(evidence.counts, evidence.sums, each) for each in machines]
        sums = evidence.sums[machines, commands].tolist()
        counts = evidence.counts[machines, commands].tolist()
        ends = [interval(*cell, self._level) for cell in zip(sums, counts, strict=True)]
        active = self._active(excluded)
        return Standings(
            commands,
            list(map(mean_reward, sums, counts)),
            [lo for lo, _ in ends],
            [hi for _, hi in ends],
            self._reference(evidence, active) if len(active) else None,
        )

    def _reference(self, evidence: Evidence, active: Ints) -> float | None:
        return None

    def _active(self, excluded: Set[int]) -> Ints:
        machines = range(len(self._settings.machines))
        return np.array([each for each in machines if each not in excluded], dtype=np.int64)
