"""A run's folder: how it is made, resumed by one agent at a time, read and copied."""

import fcntl
import os
import secrets
import shutil
import stat
import time
import tomllib
from collections.abc import Iterable, Iterator, Set
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Protocol, cast

from numpy.typing import NDArray
from pydantic import BaseModel

from banditfleet.record import legacy
from banditfleet.record.connections import DamagedError, side_file
from banditfleet.record.database import Database
from banditfleet.record.snapshots import covered
from banditfleet.scenario.loading import load, load_beside
from banditfleet.scenario.plans import SCENARIO_FILE, TRACE_FILE, Change, Plan
from banditfleet.summary import RunSummary, Unfinished
from banditfleet.tasks import task_part
from banditfleet.updates import Progress
from banditfleet_agent.coordinator import Coordinator
from banditfleet_agent.covert.coordinator import CovertCoordinator
from banditfleet_agent.events import Event
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.files import expanded, flush, replacing
from banditfleet_core.mqtt import revocations
from banditfleet_core.mqtt.credentials import log
from banditfleet_core.mqtt.endpoint import account_secret_file
from banditfleet_core.protocol.topics import machine_user

DATABASE_FILE = "run.db"
SUMMARY_FILE = "summary.json"
SWEEP_FILE = "sweep.json"  # a sweep's folder has this, and no database
LOGS = "logs"

_CHECKED_WHOLE_BYTES = 32_000_000
_LOCK_WAIT_S = 2.0  # the agent of a `run` that was just killed takes a moment to let go


@dataclass(frozen=True)
class Record:
    """An open run folder. `plan` is the run's latest, with its seed and any earlier plans."""

    folder: Path
    plan: Plan
    database: Database

    def write_summary(self, summary: BaseModel, *, final: bool) -> None:
        """A `final` summary also goes into the database, and marks the run finished."""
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
        for attempt in count(1):
            with suppress(FileExistsError):
                folder = parent / (name if attempt == 1 else f"{name}-{attempt}")
                folder.mkdir()
                break
    return folder


@contextmanager
def claim(folder: Path, plan: Plan) -> Iterator[Record]:
    """Open a folder for recording: a new one, or one with a run that can go on with this plan."""
    busy = f"Another agent is recording to {folder}. Stop it, or give another --out."
    with locked(folder, busy, _LOCK_WAIT_S):
        path, changed = folder / DATABASE_FILE, False
        if path.exists():
            plan, changed = _check_existing(folder, plan)
            with writing(folder):
                legacy.drop_backup(path)
        else:
            _refuse_to_overwrite(folder, plan)
        _lock_out_and_let_in(plan, plan.changes[-1].before if changed else plan)
        with closing(Database(path, writable=True)) as database:
            if database.is_empty:  # new, or killed while it was being made
                _begin(folder, plan, database)
            if database.get("trials_after") is None:  # an earlier release began the run
                database.begin_recording(durable=True)
                database.set("trials_after", database.trials_after)
                database.commit()
            if changed:
                _record_change(folder, plan, database)
            if plan.changes:  # a crash may have come between recording a change and this
                with writing(folder), replacing(folder / SCENARIO_FILE) as draft:
                    draft.write_text(database.get("changes")[-1][1], encoding="utf-8")
            with writing(folder):
                (folder / LOGS).mkdir(exist_ok=True)
            yield Record(folder, plan, database)


@contextmanager
def read(folder: Path) -> Iterator[Record]:
    """Open a run for reading, whether it is finished, stopped or still going."""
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
        if not database.has_run:
            _refuse_emptied(folder)
            raise InputError(f"The run in {folder} was stopped before it began. Start it again.")
        yield Record(folder, recorded_plan(folder, database), database)


def copy(source: Path, target: Path) -> str | None:
    """Copy a run's folder, even while its run goes on. The copy appears whole or not at all.

    Returns a warning if the source may have lost its latest rounds.
    """
    target = expanded(target)
    with read(source) as record:
        if os.path.lexists(target):
            raise InputError(f"{target} already exists. Name a new folder for the copy.")
        if target.resolve().is_relative_to(record.folder.resolve()):
            raise InputError(f"{target} is inside {record.folder}. Name a folder outside it.")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(".part", ".banditfleet-", target.parent) as drafts:
                draft = Path(drafts, "run")
                _copy_files(record, draft)
                for path in *draft.rglob("*"), draft:
                    if not path.is_symlink():
                        flush(path)
                draft.rename(target)
            flush(target.parent)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
            raise RunError(
                f"Cannot copy {record.folder} to {target}: {cause}. "
                "Make room, get permission or name another folder, and repeat the command."
            ) from None
        return record.database.wal_warning()


def _copy_files(record: Record, draft: Path) -> None:
    """The database comes last, since it may be ahead of the other files but never behind them."""
    source = record.database.path
    side_files = (side_file(source, kind) for kind in ("wal", "shm", "journal", "backup"))
    _copy_tree(record.folder, draft, skip={source, *side_files})
    (draft / DATABASE_FILE).touch(source.stat().st_mode | stat.S_IWUSR)
    record.database.copy_to(draft / DATABASE_FILE)
    with closing(Database(draft / DATABASE_FILE, writable=False)) as copied:
        if copied.get("run") != record.database.get("run"):
            raise RunError(f"The run in {record.folder} changed its scenario just now. Try again.")
        if copied.get("summary") != record.database.get("summary"):  # it has finished meanwhile
            shutil.copyfile(record.folder / SUMMARY_FILE, draft / SUMMARY_FILE)


def _copy_tree(source: Path, target: Path, skip: Set[Path] = frozenset()) -> None:
    """Read-only files become writable. A link is followed only if it leads to a file."""
    target.mkdir(source.stat().st_mode | stat.S_IRWXU)
    for path in source.iterdir():
        if path in skip or path.match(".banditfleet-*.part"):  # a file that is being written
            continue
        if path.is_file():
            (target / path.name).touch(path.stat().st_mode | stat.S_IWUSR)
            shutil.copyfile(path, target / path.name)
        elif path.is_symlink():
            (target / path.name).symlink_to(path.readlink())
        elif path.is_dir():
            _copy_tree(path, target / path.name)


class Premise(NamedTuple):
    """Whether a run's noise is still of the kind that its guarantee assumes."""

    injections: int  # how many injected noises this takes into account
    breach: str | None  # if it is not, the cause and the fix
    is_new: bool  # no event tells of this breach yet


class HostedRun(Protocol):
    """The agent's side of a run, rebuilt from the record so far, which may be read-only."""

    @property
    def coordinator(self) -> Coordinator | CovertCoordinator: ...
    @property
    def round(self) -> int:
        """The last recorded round, or step."""

    @property
    def missing(self) -> Set[str]:
        """The machines that were silent when the record ended."""

    def progress(self) -> Progress: ...
    def summary(self, unfinished: Unfinished) -> RunSummary: ...
    def dated(self, text: str) -> str:
        """`text`, with the time in place of a round where the scenario asks for that."""

    def check_premise(self, unsaved: Iterable[Event]) -> Premise | None:
        """Judge by the recorded events and `unsaved`. None if the run has no such guarantee."""


class Hosting(Protocol):
    """What a task's `hosting` module provides: its run in the agent's process, and its pulls."""

    @property
    def SUMMARY(self) -> type[RunSummary]: ...
    def open_run(self, record: Record) -> HostedRun: ...
    def columns(self, record: Record) -> dict[str, NDArray[Any]]:
        """Every pull, as arrays of one length."""

    def export_rows(self, record: Record) -> Iterator[list[str]]:
        """Every pull as a line of CSV under `record.export.header`, in lists of bounded size."""


def hosting_of(plan: Plan) -> Hosting:
    return cast(Hosting, task_part(plan.task_name, "hosting"))


def recorded_summary(record: Record) -> RunSummary:
    """A finished run's summary as it was stored, or else that of the rounds so far."""
    hosting = hosting_of(record.plan)
    if (stored := record.database.get("summary")) is None:
        return hosting.open_run(record).summary("interrupted")
    return hosting.SUMMARY.model_validate(stored)


def _begin(folder: Path, plan: Plan, database: Database) -> None:
    with writing(folder):
        scenario = plan.save(folder).read_text(encoding="utf-8")
    database.create(
        {
            "run": secrets.token_hex(8),
            "version": version("banditfleet"),
            "scenario": scenario,
            "trials_after": 0,
            "trace": plan.trace.digest if plan.trace else None,
        }
    )


def recorded_plan(folder: Path, database: Database) -> Plan:
    """The run's plan. An edited scenario or trace is refused, since the record would not fit it."""
    plan = load(folder / SCENARIO_FILE, recorded=True)
    scenarios = [(0, database.get("scenario")), *(database.get("changes") or ())]
    documents = [tomllib.loads(text) for _, text in scenarios]
    if plan.written not in documents:
        raise InputError(
            f"{folder / SCENARIO_FILE} was edited after its run began. Undo the change, and make "
            f"it in a copy. The original is in {DATABASE_FILE}, in the table facts."
        )
    if plan.trace and plan.trace.digest != database.get("trace"):
        raise InputError(
            f"{folder / TRACE_FILE} was edited after its run began. Put the original back."
        )
    if len(scenarios) == 1:
        return plan
    plan = load_beside(plan, documents[0])
    for (round, _), document in zip(scenarios[1:], documents[1:], strict=True):
        plan = load_beside(plan, document).with_changes((*plan.changes, Change(round, plan)))
    return plan


def _check_existing(folder: Path, plan: Plan) -> tuple[Plan, bool]:
    """The plan to go on with, and whether it differs from the recorded one."""
    path, changed = folder / DATABASE_FILE, False
    if side_file(path, "backup").exists():
        _check_writable(folder)
        with writing(folder):
            legacy.restore_backup(path, _is_whole)
    with closing(Database(path, writable=False)) as database:  # so that a refusal changes nothing
        if database.has_run:
            plan, changed = _check_resumable(folder, plan, database)
            _check_writable(folder)
        elif database.is_empty:
            _refuse_emptied(folder)
        else:
            raise InputError(f"{path} is another program's database. Give --out a new folder.")
    return plan, changed


def _is_whole(path: Path) -> bool:
    """It opens the file as the agent will, since that applies any journal, even a stale one."""
    try:
        with closing(Database(path, writable=True)) as database:
            database.check()
            database.check_pages()
            return database.has_run
    except InputError:
        return False


def _check_resumable(folder: Path, plan: Plan, database: Database) -> tuple[Plan, bool]:
    recorded = recorded_plan(folder, database)
    summary, is_same_task = database.get("summary"), plan.task_name == recorded.task_name
    if summary is not None and not (
        is_same_task and summary["outcome"] == "completed" and plan.goes_beyond(recorded)
    ):
        raise InputError(
            f"{folder} holds a finished run, which is never overwritten. Give another --out."
        )
    _check_for_damage(database)
    if is_same_task and database.earlier_rules_until is not None:
        plan = legacy.with_earlier_defaults(plan, recorded)
    if not plan.seed_given:
        plan = plan.with_seed(recorded.seed)
    played = database.last_round()
    keys = plan.differences(recorded)
    if changed := bool(keys and is_same_task):
        plan = plan.with_changes((*recorded.changes, Change(played, recorded)))
        keys = plan.forbidden_changes(recorded, played)
    if keys := keys + _edited_modules(plan, recorded):
        raise InputError(
            f"{folder} holds {'a finished' if summary else 'an unfinished'} run of a different "
            f"scenario; it differs in {', '.join(keys[:5])}. Resume it with "
            f"{folder / SCENARIO_FILE}, or give another --out."
        )
    if not changed:
        return plan.with_changes(recorded.changes), False
    if hosting_of(plan).open_run(Record(folder, plan, database)).coordinator.finished:
        raise InputError(
            f"The run in {folder} would have only excluded machines left. Keep or add another."
        )
    return plan, True


def _check_for_damage(database: Database) -> None:
    """A large record is checked only from its snapshot on, so that resuming it stays quick."""
    is_large = database.path.stat().st_size > _CHECKED_WHOLE_BYTES
    if is_large and (ends := covered(database)):
        database.check(after=ends)
    else:
        database.check()
        database.check_pages()


def _record_change(folder: Path, plan: Plan, database: Database) -> None:
    """Record that the run goes on with another scenario.

    The run gets a new id, since a device takes new settings only when it joins a new run.
    """
    round, before = plan.changes[-1]
    memos = {before.machine_ids[m]: memo for m, memo in database.memos().items() if memo}
    now = dict(enumerate(map(memos.get, plan.machine_ids)))
    database.begin_recording(durable=True)
    for machine in database.memos().keys() | {machine for machine, memo in now.items() if memo}:
        database.write_memo(machine, now.get(machine))
    database.set("changes", [*(database.get("changes") or ()), [round, plan.text()]])
    database.set("run", secrets.token_hex(8))
    if header := database.unfinished():  # it will be planned again, but keeps its readmissions
        asked = [before.machine_ids[machine] for machine in header.readmitted]
        database.set("readmitting", sorted({*asked, *(database.get("readmitting") or ())}))
    database.set("opening", None)
    database.set("summary", None)
    database.write_events([plan.change_event()])
    with writing(folder):
        (folder / SUMMARY_FILE).unlink(missing_ok=True)
    database.commit()


def _lock_out_and_let_in(plan: Plan, before: Plan) -> None:
    """Tell this account's brokers of the real devices that the run has, and that it has lost.

    It comes before the change is recorded, so that no crash leaves a removed device its login.
    """
    real = {id for _, each in plan.history for id in each.hardware}
    present = set(map(machine_user, real.intersection(plan.machine_ids)))
    removed = set(map(machine_user, before.hardware.difference(plan.machine_ids)))
    # Without a secret, no device has a password from this account.
    if (present or removed) and os.path.lexists(secret := account_secret_file()):
        try:
            revocations.update(
                revocations.file_for(secret),
                lambda known: known.moving(removed=removed, present=present),
            )
        except RunError as error:  # the run may be on a broker with logins of its own
            log.warning("%s", error)


def _edited_modules(plan: Plan, recorded: Plan) -> list[str]:
    """The user's modules that are no longer as they were copied into the folder."""
    kept = recorded.modules.sources
    return [path for path, now in plan.modules.sources.items() if kept.get(path, now) != now]


def _check_writable(folder: Path) -> None:
    for path in folder, folder / DATABASE_FILE, *folder.glob(LOGS), *folder.glob(f"{LOGS}/*.log"):
        if not os.access(path, os.W_OK):
            raise InputError(
                f"{path} is read-only, so its run cannot go on there. Get permission to write "
                "it, or copy the folder and resume the copy."
            )


def _refuse_emptied(folder: Path) -> None:
    """An empty database counts as damaged if other files show that a run did take place."""
    for name in SUMMARY_FILE, f"{LOGS}/agent.log", f"{DATABASE_FILE}-wal":
        if (folder / name).exists():
            raise DamagedError(folder / DATABASE_FILE, f"it holds no run, though there is a {name}")


def _refuse_to_overwrite(folder: Path, plan: Plan) -> None:
    for name in SCENARIO_FILE, TRACE_FILE, SUMMARY_FILE, *plan.modules.sources:
        if (folder / name).exists():
            raise InputError(
                f"{folder} is not a run folder, and a run would overwrite its {name}. "
                "Give --out a new folder."
            )


@contextmanager
def locked(folder: Path, busy: str, wait_s: float = 0) -> Iterator[None]:
    """Make the folder and lock it. The lock dies with its process, so `kill -9` leaves none."""
    with writing(folder):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Give --out a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    try:
        give_up_at = time.monotonic() + wait_s
        while True:
            with writing(folder), suppress(BlockingIOError):
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() >= give_up_at:
                raise InputError(busy)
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
