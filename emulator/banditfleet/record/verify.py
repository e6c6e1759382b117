"""Checks a run by its record alone. Each task says which invariants its records must meet."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from banditfleet.record.connections import DamagedError
from banditfleet.record.folder import (
    DATABASE_FILE,
    SUMMARY_FILE,
    SWEEP_FILE,
    Record,
    hosting_of,
    read,
)
from banditfleet.record.snapshots import has_true_events, read_snapshot
from banditfleet.summary import RunSummary
from banditfleet.tasks import task_part
from banditfleet_agent.events import Event
from banditfleet_core.errors import InputError
from banditfleet_core.files import expanded
from banditfleet_core.service_log import printable

Step = TypeVar("Step")  # a fleet's batch, or a covert run's pull
Findings = dict[str, list[str] | None]

_MOST_VIOLATIONS = 5  # of one invariant, since the first usually causes all the others
_FILES = "the folder's files can be read and agree"


@dataclass(frozen=True)
class Verification:
    """True if the record is sound, so that `assert verify(folder)` is a test."""

    findings: Findings
    """Each invariant's first violations, or None if it could not be checked."""
    finished: bool
    note: str | None = None
    """What was taken as recorded and not checked, and whether the latest rounds may be lost."""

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


class Invariant(Generic[Step]):
    """A rule that a sound record meets. It is shown each step in turn, and yields violations."""

    name: ClassVar[str]

    def before(self, step: Step) -> Iterable[str]:
        """The verifier's books are as the previous step left them."""
        return ()

    def during(self, step: Step) -> Iterable[str]:
        """The step has been opened in the books, but its results are not counted yet."""
        return ()

    def at_the_end(self) -> Iterable[str]:
        return ()


class Invariants(Protocol):
    """What a task's `invariants` module provides."""

    def read_run(self, record: Record, events: list[Event], summary: Any) -> Any:
        """What `check_run` needs. `summary` is the one in summary.json, or None."""

    def check_run(self, run: Any) -> Verification: ...


def check_invariants(
    steps: Iterable[Step],
    prerequisites: Sequence[Invariant[Step]],
    others: Sequence[Invariant[Step]],
    in_books: Callable[[Step], AbstractContextManager[object]] = nullcontext,
) -> Findings:
    """Check them all in one pass over the steps.

    Each prerequisite is relied on by every invariant after it, so if it fails those are skipped.
    Prerequisites are only asked `before` a step. `in_books` opens a step, and then counts it.
    """
    found: dict[str, list[str]] = {each.name: [] for each in (*prerequisites, *others)}

    def note(invariant: Invariant[Step], violations: Iterable[str]) -> None:
        for violation in violations:
            if len(found[invariant.name]) < _MOST_VIOLATIONS:
                found[invariant.name].append(printable(violation))

    try:
        for step in steps:
            for each in prerequisites:
                note(each, each.before(step))
                if found[each.name]:
                    break
            else:
                for each in others:
                    note(each, each.before(step))
                with in_books(step):
                    for each in others:
                        note(each, each.during(step))
    except InputError as error:  # a part of the record cannot be read
        found[prerequisites[0].name].append(str(error))
    findings: Findings = dict.fromkeys(found)
    for each in prerequisites:
        findings[each.name] = found[each.name]
        if found[each.name]:
            return findings
    for each in others:
        note(each, each.at_the_end())
    return {**found}


def is_finished(summary: RunSummary | None) -> bool:
    return summary is not None and summary.finished


def verify(folder: str | Path) -> Verification:
    """Check the record in a run's folder, whether the run is finished, stopped or still going.

    It changes nothing and imports none of the user's classes. Raises `InputError` if the folder
    holds no run.
    """
    folder = expanded(folder)
    if os.path.isfile(folder / SWEEP_FILE):  # noqa: PTH113 (`Path.is_file` may raise)
        raise InputError(
            f"{folder} holds simulated runs, which keep summaries and no pulls to verify. "
            "Name a folder that `run` or `agent` wrote."
        )
    try:
        return _verify(folder)
    except DamagedError as error:
        return Verification({_FILES: [printable(str(error), 1000)]}, finished=False)


def _verify(folder: Path) -> Verification:
    # The summary comes first, so that in a live run it is never newer than the record.
    written = _summary_text(folder)
    with read(folder) as record:
        record.database.check(after={"snapshot": record.database.end("snapshot")})
        read_snapshot(record.database)  # which checks it, and allows for a live agent replacing it
        record.database.check_pages()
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
            return Verification({_FILES: [problem]}, finished=False)
        except ValueError as error:
            return Verification({_FILES: [f"{DATABASE_FILE} is damaged: {error}."]}, finished=False)
        except InputError as error:
            return Verification({_FILES: [str(error)]}, finished=False)
        verification = invariants.check_run(run)
        problems = [] if has_true_events(record.database) else ["The snapshot has wrong events."]
        is_converted = record.database.earlier_rules_until is not None
        note = " ".join(filter(None, [verification.note, record.database.wal_warning()]))
    if stored is not None and summary is None:
        problems.append(f"The run is finished, and {SUMMARY_FILE} is missing.")
    elif stored is not None and summary and not _agrees(summary, stored, is_converted):
        problems.append(f"{SUMMARY_FILE} is not the summary that {DATABASE_FILE} holds.")
    return replace(
        verification, findings={_FILES: problems, **verification.findings}, note=note or None
    )


def _agrees(summary: RunSummary, stored: object, is_converted: bool) -> bool:
    """Whether summary.json is the stored summary. Converting a record adds fields to that."""

    def agrees(stated: object, stored: object) -> bool:
        if is_converted and isinstance(stated, dict) and isinstance(stored, dict):
            return all(key in stored and agrees(stated[key], stored[key]) for key in stated)
        return stated == stored

    return agrees(summary.model_dump(exclude_unset=True), stored)


def _summary_text(folder: Path) -> str | None:
    path = folder / SUMMARY_FILE
    try:
        return path.read_text("utf-8-sig", "replace") if path.is_file() else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def is_close(ours: object, theirs: object) -> bool:
    """Equal, except in the last digits of floats, which depend on the platform."""
    if isinstance(ours, np.ndarray) or isinstance(theirs, np.ndarray):
        return _arrays_are_close(np.asarray(ours), np.asarray(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(is_close(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(is_close, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-11, abs_tol=1e-6)
    return ours == theirs


def _arrays_are_close(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if ours.dtype.names:
        return all(_arrays_are_close(ours[name], theirs[name]) for name in ours.dtype.names)
    if ours.dtype.kind != "f":
        return bool((ours == theirs).all())
    share = 1e-4 if ours.dtype == np.float32 else 1e-11
    return np.allclose(ours, theirs, rtol=share, atol=1e-30, equal_nan=True)


def only_stated(expected: Mapping[str, Any], summary: BaseModel) -> dict[str, Any]:
    """`expected`, less any field that was added to summaries after this one was written."""
    added_since = type(summary).model_fields.keys() - summary.model_fields_set
    return {key: value for key, value in expected.items() if key not in added_since}


def differences(
    expected: Mapping[str, Any], stated: Mapping[str, Any], at: str = ""
) -> Iterator[str]:
    """A sentence for each field of a summary that is not what the record leads to."""
    for key in {**expected, **stated}:
        ours, theirs = expected.get(key), stated.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from differences(ours, theirs, f"{at}{key}.")
        elif not is_close(ours, theirs):
            yield f"{at}{key} is {theirs!r:.80} in the summary, and {ours!r:.80} by the record."
