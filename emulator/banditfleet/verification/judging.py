"""Puts a history to each invariant in turn."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from banditfleet.verification import covert, decisions, replay, shape, totals
from banditfleet.verification.covert import CovertHistory
from banditfleet.verification.history import History
from banditfleet_core.drops import printable
from banditfleet_core.errors import InputError

MOST_VIOLATIONS = 5  # of one invariant, since the first usually brings on all the others

_Stage = Mapping[str, Callable[[Any], Iterator[str]]]

# A stage takes for granted what the stages before it have shown.
_FLEET: tuple[_Stage, ...] = (
    {"every round is recorded once": shape.every_round_once},
    {"every pull is counted once": shape.every_pull_once},
    {
        "no excluded machine is selected": decisions.no_excluded_selected,
        "selection follows from the seed": decisions.fair_selection,
        "silence is recorded as such": decisions.silence_is_recorded,
        "verdicts follow from the evidence": decisions.verdicts_follow,
        "emulated pulls can be replayed": replay.pulls_replay,
        "the summary adds up": totals.summary_adds_up,
    },
)
_COVERT: tuple[_Stage, ...] = (
    {"every pull is counted once": covert.every_pull_once},
    {"the strategy follows from the rewards": covert.strategy_follows},
    {"the summary adds up": covert.summary_adds_up},
)


@dataclass(frozen=True)
class Verification:
    """True if the record is sound, so that `assert verify(folder)` is a test."""

    findings: dict[str, list[str] | None]
    """Each invariant's first violations. None if the record was too broken to be put to it."""
    finished: bool

    @property
    def violations(self) -> dict[str, list[str]]:
        return {invariant: found for invariant, found in self.findings.items() if found}

    def __bool__(self) -> bool:
        return not self.violations

    def __str__(self) -> str:
        lines = []
        for invariant, found in self.findings.items():
            lines.append(
                f"{'skipped' if found is None else 'FAILED' if found else 'ok':8}{invariant}"
            )
            lines += [f"{'':10}{violation}" for violation in found or ()]
        if not self:
            lines.append("The record is not sound.")
        elif self.finished:
            lines.append("The record is sound.")
        else:
            lines.append("The record is sound so far. The run is unfinished.")
        return "\n".join(lines)


def judge(history: History | CovertHistory) -> Verification:
    """Check a history, wherever it is kept."""
    findings: dict[str, list[str] | None] = {}
    for stage in _FLEET if isinstance(history, History) else _COVERT:
        fit = not any(findings.values())
        for invariant, check in stage.items():
            findings[invariant] = _first_few(check(history)) if fit else None
    finished = history.summary is not None and history.summary.outcome not in totals.UNFINISHED
    return Verification(findings, finished)


def _first_few(violations: Iterator[str]) -> list[str]:
    try:
        return [printable(violation) for violation in islice(violations, MOST_VIOLATIONS)]
    except InputError as error:  # a part of the record cannot be read
        return [str(error)]
