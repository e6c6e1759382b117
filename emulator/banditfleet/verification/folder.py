"""From a run's folder to the history in it."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from banditfleet.covert.summary import CovertSummary
from banditfleet.files import expanded
from banditfleet.record.covert_journal import read_pulls
from banditfleet.record.folder import DATABASE_FILE, SUMMARY_FILE, Record, read
from banditfleet.record.journal import SqliteJournal
from banditfleet.scenario import FleetPlan
from banditfleet.summary import Summary
from banditfleet.sweep import SWEEP_FILE
from banditfleet.verification.covert import CovertHistory
from banditfleet.verification.history import History
from banditfleet.verification.judging import Verification, judge
from banditfleet_agent.journal import Event
from banditfleet_core.errors import InputError

FILES = "the folder's files can be read and agree"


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
    # A run that is going on must not get ahead of the record between the two reads.
    written = _summary_text(folder)
    with read(folder) as record:
        try:
            stored = record.database.get("summary")
            history = _history(record, written if stored is None else _summary_text(folder))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            part = SUMMARY_FILE if error.title.endswith("Summary") else "An event"
            problem = f"{part} is damaged: {where}{where and ': '}{first['msg']}."
            return Verification({FILES: [problem]}, finished=False)
        except ValueError as error:
            return Verification({FILES: [f"{DATABASE_FILE} is damaged: {error}."]}, finished=False)
        except InputError as error:
            return Verification({FILES: [str(error)]}, finished=False)
        verification = judge(history)
    problems = []
    if stored is not None and history.summary is None:
        problems.append(f"The run is finished, and {SUMMARY_FILE} is missing.")
    elif stored is not None and history.summary and history.summary.model_dump() != stored:
        problems.append(f"{SUMMARY_FILE} is not the summary that {DATABASE_FILE} holds.")
    return replace(verification, findings={FILES: problems, **verification.findings})


def _summary_text(folder: Path) -> str | None:
    path = folder / SUMMARY_FILE
    try:
        return path.read_text("utf-8-sig", "replace") if path.is_file() else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _history(record: Record, summary: str | None) -> History | CovertHistory:
    plan, database = record.plan, record.database
    events = TypeAdapter(list[Event]).validate_python(map(vars, database.events()))
    if isinstance(plan, FleetPlan):
        journal = SqliteJournal(database, plan.machine_ids)
        stated = None if summary is None else Summary.model_validate_json(summary)
        return History(plan, journal.batches, events, stated)
    covert = None if summary is None else CovertSummary.model_validate_json(summary)
    return CovertHistory(plan, partial(read_pulls, database), events, covert)
