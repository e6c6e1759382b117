"""Puts a verdict in a person's terms: since when, on which command, and by how much.

None of this decides anything, so the simulator does without it.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from banditfleet_agent.comparison.state import State
from banditfleet_agent.evidence import Evidence
from banditfleet_agent.saving import Kept, Saved
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.arrays import Floats

_MOST_CELLS_AT_A_LEVEL = 1_000_000


class _Bin(NamedTuple):
    """What was added to T and S from round `first` through `last`."""

    first: int
    last: int
    table: Floats  # T and S, by machine and command


class Gap(NamedTuple):
    since: int
    command: int
    size: float  # the machine's mean reward less its peers'


class RecentSums:
    """T and S for each check. Older checks are merged, so memory grows with their logarithm."""

    def __init__(self, cells: int) -> None:
        self._most = min(max(_MOST_CELLS_AT_A_LEVEL // cells, 2), 128)
        self._levels: list[deque[_Bin]] = []

    def add(self, first: int, last: int, evidence: Evidence) -> None:
        new = _Bin(first, last, np.array(evidence.since_last_check(), np.float32))
        for level in self._levels:
            level.append(new)
            if len(level) <= self._most:
                return
            older, newer = level.popleft(), level.popleft()
            new = _Bin(older.first, newer.last, older.table + newer.table)
        self._levels.append(deque([new]))

    def forget(self, machine: int) -> None:
        for level in self._levels:
            for each in level:
                each.table[:, machine] = 0

    def save(self) -> Saved:
        return {
            "spans": [[[each.first, each.last] for each in level] for level in self._levels],
            "tables": np.array([each.table for level in self._levels for each in level]),
        }

    def restore(self, saved: Saved) -> None:
        tables = map(np.array, saved["tables"])
        self._levels = [
            deque(_Bin(first, last, next(tables)) for first, last in level)
            for level in saved["spans"]
        ]

    def inherit(self, before: "RecentSums", kept: Kept, machines: int) -> None:
        def moved(each: _Bin) -> _Bin:
            table = np.zeros_like(each.table, shape=(2, machines, each.table.shape[2]))
            table[:, kept.after] = each.table[:, kept.before]
            return each._replace(table=table)

        self._levels = [deque(map(moved, level)) for level in before._levels]

    def gap(self, machine: int, peers: Sequence[int], *, only_less: bool) -> Gap:
        """The command, and the stretch up to now, on which the machine most clearly differs."""
        bins = [each for level in self._levels for each in reversed(level)]  # the newest first
        own = np.array([each.table[:, machine] for each in bins], np.float64)
        others = np.array([each.table[:, peers].sum(axis=1) for each in bins], np.float64)
        (count, total), (their_count, their_total) = own.swapaxes(0, 1), others.swapaxes(0, 1)
        # Each bin is one stratum of a Mantel–Haenszel estimate, so shared drift cancels.
        both = np.maximum(count + their_count, 1)
        weights = count * their_count / both
        leads = (total * their_count - their_total * count) / both
        weight, lead = np.maximum(weights.cumsum(axis=0), 1e-9), leads.cumsum(axis=0)
        clarity = (-lead if only_less else abs(lead)) / np.sqrt(weight)
        oldest, command = np.unravel_index(clarity.argmax(), clarity.shape)
        since, size = _onset(bins, int(oldest), weights[:, command], leads[:, command])
        return Gap(since, int(command), size)


def _onset(bins: Sequence[_Bin], oldest: int, weights: Floats, leads: Floats) -> tuple[int, float]:
    """The round at which a gap opened, in or just before the `oldest` bin, and the gap's size."""
    # That bin may show the gap only in part, so the size comes from the newer ones if it can.
    whole = oldest if weights[:oldest].sum() > 1 else oldest + 1
    size = float(leads[:whole].sum() / max(weights[:whole].sum(), 1e-9))
    since = bins[oldest].last + 1.0
    for place, (first, last, _) in enumerate(bins[oldest : oldest + 2], oldest):
        expected = size * weights[place]
        share = np.clip(leads[place] / expected, 0, 1) if expected else place == oldest
        since -= share * (last + 1 - first)
    # A fault that was there from the start may not show in the first rounds, by chance. So the gap
    # dates from round 1 if it seems to open early, and the bins before that are within two standard
    # errors of it.
    shortfalls = size * weights - leads
    scatter = np.mean(shortfalls[:whole] ** 2 / np.maximum(weights[:whole], 1e-9))
    by_chance = shortfalls[whole:].sum() ** 2 <= 4 * scatter * weights[whole:].sum()
    return 1 if by_chance and since <= bins[0].last / 4 else round(since), size


Explanation = tuple[str, dict[str, Any]]
"""A sentence, and its figures."""


@dataclass(frozen=True)
class Verdict:
    """What a rule's `explain` is given, before the check has changed any record."""

    settings: AgentSettings
    state: State
    history: RecentSums
    round: int
    machine: int

    def against(self, seats: Sequence[int], *, only_less: bool = False) -> Explanation:
        """How the machine differs from the peers in these seats."""
        others = int(((self.state.peers >= 0) & (self.state.peers != self.machine)).sum())
        return self.against_machines(self.state.peers[seats].tolist(), others, only_less=only_less)

    def against_machines(
        self, peers: Sequence[int], others: int, *, only_less: bool = False
    ) -> Explanation:
        """How the machine differs from `peers`. It was compared with `others` machines in all."""
        gap = self.history.gap(self.machine, peers, only_less=only_less)
        whom = f"{len(peers)} of the {others} others"
        if len(peers) == others:
            whom = {1: "the other", 2: "both others"}.get(others, f"all {others} others")
        sentence = (
            self._in_readings(gap, whom) if self.settings.scale else self._in_rewards(gap, whom)
        )
        return sentence, {
            "span": [min(gap.since, self.round), self.round],
            "command": gap.command,
            "gap": gap.size,
            "peers": [self.settings.machines[peer] for peer in sorted(peers)],
            "others": others,
        }

    def _in_rewards(self, gap: Gap, whom: str) -> str:
        since, command, size = gap
        when = f"since about round {round(since, -1):,}" if since >= 10 else "from the start"
        amount = f"{abs(size):.2f}" if abs(size) >= 0.05 else f"{abs(size):.2g}"
        whose = f"{whom}'" if whom.endswith("s") else f"{whom}'s"
        return (
            f"{when} its command {self.settings.arms[command]} has earned {amount} "
            f"{'more' if size > 0 else 'less'} than {whose} at the same time"
        )

    def _in_readings(self, gap: Gap, whom: str) -> str:
        """Where the rounds have times, the round is later replaced by its time."""
        settings, since = self.settings, min(gap.since, self.round)
        assert settings.scale
        when = f"since about round {since:,}" if since >= 10 else "from the start"
        arm = f" on arm {settings.arms[gap.command]}" if len(settings.arms) > 1 else ""
        return (
            f"{settings.machines[self.machine]} has read {settings.scale.difference(gap.size)} "
            f"{'above' if gap.size > 0 else 'below'} {whom}{arm} {when}"
        )
