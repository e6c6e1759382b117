"""Checks a run by its record alone, one invariant at a time. See docs/faults.md."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from pydantic import ValidationError

from banditfleet.record.connections import DamagedError
from banditfleet.record.folder import (
    DATABASE_FILE,
    SUMMARY_FILE,
    SWEEP_FILE,
    Record,
    hosting_of,
    read,
)
from banditfleet.record.snapshots import check_rows, has_true_events
from banditfleet.summary import RunSummary
from banditfleet.tasks import task_part
from banditfleet_agent.events import Event
from banditfleet_core.errors import InputError
from banditfleet_core.files import expanded
from banditfleet_core.service_log import printable

MOST_VIOLATIONS = 5  # of one invariant, since the first usually brings on all the others
FILES = "the folder's files can be read and agree"

Stage = Mapping[str, Callable[[Any], Iterator[str]]]  # checks by name, each yielding violations


@dataclass(frozen=True)
class Verification:
    """True if the record is sound, so that `assert verify(folder)` is a test."""

    findings: dict[str, list[str] | None]
    """Each invariant's first violations. None if the record was too unsound to check it."""
    finished: bool
    note: str | None = None
    """What was left unchecked in a run of an earlier release."""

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
        if self.note:
            lines.append(self.note)
        if not self:
            lines.append("The record is not sound.")
        elif self.finished:
            lines.append("The record is sound.")
        else:
            lines.append("The record is sound so far. The run is unfinished.")
        return "\n".join(lines)


class Invariants(Protocol):
    def read_run(self, record: Record, events: list[Event], summary: Any) -> Any:
        """What `check_run` needs. `summary` is the one that the folder states, or None."""

    def check_run(self, run: Any) -> Verification: ...


def check_stages(stages: Iterable[Stage], run: Any) -> Verification:
    """Each stage takes for granted what those before it have shown. `run` has a `summary`."""
    findings: dict[str, list[str] | None] = {}
    for stage in stages:
        sound = not any(findings.values())
        for invariant, check in stage.items():
            findings[invariant] = _first_few(check(run)) if sound else None
    return Verification(findings, is_finished(run.summary))


def is_finished(summary: RunSummary | None) -> bool:
    return summary is not None and summary.finished


def _first_few(violations: Iterator[str]) -> list[str]:
    try:
        return [printable(violation) for violation in islice(violations, MOST_VIOLATIONS)]
    except InputError as error:  # a part of the record cannot be read
        return [str(error)]


def verify(folder: str | Path) -> Verification:
    """Check the record in a run's folder, be the run finished, stopped or going on.

    It changes nothing and imports none of the user's classes. Raises `InputError` if the folder
    holds no run.
    """
    folder = expanded(folder)
    if os.path.isfile(folder / SWEEP_FILE):  # noqa: PTH113 (`read` explains a denied folder)
        raise InputError(
            f"{folder} holds simulated runs, which keep summaries and no pulls to verify. "
            "Name a folder that `run` or `agent` wrote."
        )
    try:
        return _verify(folder)
    except DamagedError as error:
        return Verification({FILES: [printable(str(error), 1000)]}, finished=False)


def _verify(folder: Path) -> Verification:
    # A run that is going on must not get ahead of the record between the two reads.
    written = _summary_text(folder)
    with read(folder) as record:
        check_rows(record.database)
        invariants: Invariants = task_part(record.plan.task_name, "invariants")
        summary_type = hosting_of(record.plan).SUMMARY
        try:
            stored = record.database.get("summary")
            text = written if stored is None else _summary_text(folder)
            events = record.database.events()
            summary = None if text is None else summary_type.model_validate_json(text)
            run = invariants.read_run(record, events, summary)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            problem = f"{SUMMARY_FILE} is damaged: {where}{where and ': '}{first['msg']}."
            return Verification({FILES: [problem]}, finished=False)
        except ValueError as error:
            return Verification({FILES: [f"{DATABASE_FILE} is damaged: {error}."]}, finished=False)
        except InputError as error:
            return Verification({FILES: [str(error)]}, finished=False)
        verification = invariants.check_run(run)
        problems = [] if has_true_events(record.database) else ["The snapshot has wrong events."]
    if stored is not None and summary is None:
        problems.append(f"The run is finished, and {SUMMARY_FILE} is missing.")
    elif stored is not None and summary and not _agrees(summary, stored):
        problems.append(f"{SUMMARY_FILE} is not the summary that {DATABASE_FILE} holds.")
    return replace(verification, findings={FILES: problems, **verification.findings})


def _agrees(summary: RunSummary, stored: object) -> bool:
    """Whether each field that summary.json states is the stored one. A later release has more."""

    def agrees(stated: object, stored: object) -> bool:
        if isinstance(stated, dict) and isinstance(stored, dict):
            return all(key in stored and agrees(stated[key], stored[key]) for key in stated)
        return stated == stored

    return agrees(summary.model_dump(exclude_unset=True), stored)


def _summary_text(folder: Path) -> str | None:
    path = folder / SUMMARY_FILE
    try:
        return path.read_text("utf-8-sig", "replace") if path.is_file() else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
