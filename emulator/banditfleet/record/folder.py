"""A run's folder: made once, resumed by one agent at a time, and never overwritten."""

import fcntl
import os
import secrets
import time
import tomllib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path

from pydantic import BaseModel

from banditfleet.files import expanded, replacing
from banditfleet.record.database import Database
from banditfleet.scenario import FleetPlan, Plan, load
from banditfleet.scenario.plans import SCENARIO_FILE, TRACE_FILE
from banditfleet_core.errors import InputError, RunError

DATABASE_FILE = "run.db"
SUMMARY_FILE = "summary.json"
LOGS = "logs"

_LOCK_WAIT_S = 2.0  # the agent of a `run` that was just killed takes a moment to let go


@dataclass(frozen=True)
class Record:
    """An open run folder. `plan` has the seed that the run was begun with."""

    folder: Path
    plan: Plan
    database: Database

    def write_summary(self, summary: BaseModel, *, final: bool) -> None:
        """A final summary closes the run for good."""
        with writing(self.folder), replacing(self.folder / SUMMARY_FILE) as draft:
            draft.write_text(summary.model_dump_json(indent=2) + "\n", encoding="utf-8")
        if final:
            self.database.set("summary", summary.model_dump(mode="json"))
        self.database.commit()


def new_folder(parent: Path = Path("runs")) -> Path:
    """A folder named for this moment, which no other run has."""
    name = time.strftime("%Y-%m-%d-%H%M%S")
    with writing(parent):
        parent.mkdir(parents=True, exist_ok=True)
        for copy in count(1):
            with suppress(FileExistsError):
                folder = parent / (name if copy == 1 else f"{name}-{copy}")
                folder.mkdir()
                break
    return folder


@contextmanager
def claim(folder: Path, plan: Plan) -> Iterator[Record]:
    """Open a folder for recording: a new one, or one with this plan's unfinished run."""
    with writing(folder):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Give --out a folder.")
        folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        path = folder / DATABASE_FILE
        if not path.exists():
            _refuse_to_overwrite(folder, plan)
        with closing(Database(path, writable=True)) as database:
            if database.format:
                plan = _check_resumable(folder, plan, database)
                _check_writable(folder)
            elif database.is_empty:  # new, or killed while it was being made
                _begin(folder, plan, database)
            else:
                raise InputError(f"{path} is another program's database. Give --out a new folder.")
            with writing(folder):
                (folder / LOGS).mkdir(exist_ok=True)
            yield Record(folder, plan, database)


@contextmanager
def read(folder: Path) -> Iterator[Record]:
    """Open a run for reading, be it finished, stopped or going on."""
    folder = expanded(folder)
    try:
        found = (folder / DATABASE_FILE).is_file()
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    if not found:
        runs = sorted(folder.glob(f"*/{DATABASE_FILE}"))
        raise InputError(
            f"{folder} is not a run folder, since it has no {DATABASE_FILE}. Name the folder that "
            f"`run` or `agent` printed, such as {runs[-1].parent if runs else 'runs/<time>'}."
        )
    with closing(Database(folder / DATABASE_FILE, writable=False)) as database:
        if not database.format:
            raise InputError(f"The run in {folder} was stopped before it began. Start it again.")
        yield Record(folder, _recorded_plan(folder, database), database)


def _begin(folder: Path, plan: Plan, database: Database) -> None:
    with writing(folder):
        scenario = plan.save(folder).read_text(encoding="utf-8")
    database.create(
        {
            "run": secrets.token_hex(8),
            "version": version("banditfleet"),
            "scenario": scenario,
            "trace": plan.trace.digest if plan.trace else None,
        }
    )


def _recorded_plan(folder: Path, database: Database) -> Plan:
    """The record means nothing under another scenario, so one that was edited is refused."""
    plan = load(folder / SCENARIO_FILE)
    if plan.written != tomllib.loads(database.get("scenario")):
        raise InputError(
            f"{folder / SCENARIO_FILE} was edited after its run began. Undo the change, and make "
            f"it in a copy. The original is in {DATABASE_FILE}, in the table facts."
        )
    if plan.trace and plan.trace.digest != database.get("trace"):
        raise InputError(
            f"{folder / TRACE_FILE} was edited after its run began. Put the original back."
        )
    return _as_judged(plan, database)


def _as_judged(plan: Plan, database: Database) -> Plan:
    """The plan under the defaults that made its record. Those of format 1 ignored drift."""
    if database.format > 1 or not isinstance(plan, FleetPlan):
        return plan
    tolerance = 0.05 if plan.trace or plan.agent.devices else 0.0
    exclusion = {"allow_drift": False, "tolerance": tolerance} | plan.written.get("exclusion", {})
    return load(plan, overrides={"exclusion": exclusion})


def _check_resumable(folder: Path, plan: Plan, database: Database) -> Plan:
    if database.get("summary") is not None:
        raise InputError(
            f"{folder} holds a finished run, which is never overwritten. Give another --out."
        )
    plan, recorded = _as_judged(plan, database), _recorded_plan(folder, database)
    if not plan.seed_given:
        plan = plan.with_seed(recorded.seed)
    if keys := plan.differences(recorded) + _edited_modules(plan, recorded):
        raise InputError(
            f"{folder} holds an unfinished run of a different scenario; it differs in "
            f"{', '.join(keys[:5])}. Resume it with {folder / SCENARIO_FILE}, "
            "or give another --out."
        )
    return plan


def _edited_modules(plan: Plan, recorded: Plan) -> list[str]:
    """The user's modules that are no longer as they were copied into the folder."""
    return [
        str(module)
        for module in plan.modules
        if module in recorded.modules
        and (plan.folder / module).read_bytes() != (recorded.folder / module).read_bytes()
    ]


def _check_writable(folder: Path) -> None:
    for path in folder, folder / DATABASE_FILE, *folder.glob(LOGS), *folder.glob(f"{LOGS}/*.log"):
        if not os.access(path, os.W_OK):
            raise InputError(
                f"{path} is read-only, so its run cannot go on there. Get permission to write "
                "it, or copy the folder and resume the copy."
            )


def _refuse_to_overwrite(folder: Path, plan: Plan) -> None:
    for name in SCENARIO_FILE, TRACE_FILE, SUMMARY_FILE, *map(str, plan.modules):
        if (folder / name).exists():
            raise InputError(
                f"{folder} is not a run folder, and a run would overwrite its {name}. "
                "Give --out a new folder."
            )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock dies with its process, so `kill -9` leaves none behind."""
    with writing(folder):
        handle = os.open(folder, os.O_RDONLY)
    try:
        give_up_at = time.monotonic() + _LOCK_WAIT_S
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > give_up_at:
                raise InputError(
                    f"Another agent is recording to {folder}. Stop it, or give another --out."
                )
            time.sleep(0.05)
        yield
    finally:
        os.close(handle)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write to {folder}: {error.strerror}. Anything recorded is safe. "
            "Make room or get permission there and repeat the command, or give another --out."
        ) from None
