"""A plan is a scenario that has been checked, with its seed chosen and its defaults filled in."""

import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, cast

import tomli_w

from banditfleet.scenario.documents import Document
from banditfleet.scenario.faults import Fault
from banditfleet.scenario.keys import TaskKeys
from banditfleet.scenario.trace import Trace
from banditfleet.tasks import task_part
from banditfleet_agent.events import Event
from banditfleet_agent.settings import Timing
from banditfleet_core.files import replacing
from banditfleet_core.mqtt.impairment import Impairment
from banditfleet_core.protocol.topics import client_user, machine_user
from banditfleet_core.usercode.loading import UserModules
from banditfleet_machines.machine import Player
from banditfleet_machines.telemetry import Telemetry

SCENARIO_FILE = "scenario.toml"
TRACE_FILE = "trace.csv"

CLIENT_PLACEHOLDERS = "broker", "host", "port", "username", "password", "topic", "folder"


class Expectation(NamedTuple):
    """A key of `[expect]`, whether the run met it, and a sentence on what happened."""

    key: str
    held: bool
    account: str

    def __str__(self) -> str:
        return f"{self.key}: {self.account}."

    @property
    def heading(self) -> str:
        return "Met expectation," if self.held else "Unmet expectation,"


@dataclass(frozen=True)
class Program:
    """A user's program that the run starts: a device, or a client."""

    command: tuple[str, ...]  # a container may leave it to its image
    cwd: Path
    image: str | None = None
    build: Path | None = None
    is_client: bool = False  # it speaks no protocol of ours. Only a client has the next three.
    reads_telemetry: bool = False
    topics: tuple[str, ...] = ()  # the filters that it may read and write
    env: Mapping[str, str] = field(default_factory=dict)

    def user(self, id: str) -> str:
        """Its name at the broker."""
        return client_user(id) if self.is_client else machine_user(id)

    def key(self, id: str) -> str:
        """Its place in the scenario."""
        return f"{'clients' if self.is_client else 'machines'}.{id}"

    @property
    def is_container(self) -> bool:
        return bool(self.image or self.build)


class Change(NamedTuple):
    """A run was stopped after `round`, and resumed with another plan than the one `before`."""

    round: int
    before: "Plan"


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan(ABC):
    task_name: ClassVar[str]

    seed: int
    fleet: str | None
    timing: Timing
    folder: Path = field(repr=False)  # where a trace and the user's modules are looked up
    written: Document = field(repr=False)  # as the user gave it. Overrides apply to this.
    resolved: Document = field(repr=False)  # with its defaults, and without its seed
    trace: Trace | None = field(default=None, repr=False)
    # Each `module:Class` that it names, and the method that the class must have.
    classes: dict[str, str] = field(default_factory=dict, repr=False)
    files: tuple[str, ...] = field(default=(), repr=False)  # each `file.py` that it names
    modules: UserModules = field(default_factory=UserModules, repr=False)
    faults: tuple[Fault, ...] = ()
    devices: frozenset[str] = field(default=frozenset(), repr=False)  # all that are not emulated
    programs: dict[str, Program] = field(default_factory=dict, repr=False)  # clients among them
    telemetry: Telemetry | None = field(default=None, repr=False)
    changes: tuple[Change, ...] = field(default=(), repr=False)  # of its run, the oldest first

    @property
    @abstractmethod
    def machine_ids(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def arm_names(self) -> tuple[str, ...]: ...

    @property
    def history(self) -> list[tuple[int, Self]]:
        """Each plan that its run has had, with the last round before it. This plan comes last."""
        plans = [*(cast(Self, change.before) for change in self.changes), self]
        return list(zip([0, *(change.round for change in self.changes)], plans, strict=True))

    @property
    def is_endless(self) -> bool:
        """Whether its run goes on until it is stopped."""
        return False

    @property
    def all_ids(self) -> tuple[str, ...]:
        """Its machines, and then the devices that were removed from its run."""
        earlier = (id for change in self.changes for id in change.before.machine_ids)
        return tuple(dict.fromkeys([*self.machine_ids, *earlier]))

    def with_changes(self, changes: tuple[Change, ...]) -> Self:
        return replace(self, changes=changes)

    def forbidden_changes(self, before: Self, played: int) -> list[str]:
        """The keys that differ from `before` and may not, in a run resumed after round `played`."""
        return self.differences(before)

    def goes_beyond(self, before: Self) -> bool:
        """Whether this plan has rounds left to play after a complete run of `before`."""
        return False

    def change_event(self) -> Event:
        """The event that describes the last of its run's changes."""
        raise NotImplementedError

    @property
    def emulated_ids(self) -> list[str]:
        return [id for id in self.machine_ids if id not in self.devices]

    @property
    def clients(self) -> list[str]:
        return [id for id, program in self.programs.items() if program.is_client]

    @property
    def fleet_faults(self) -> list[Fault]:
        """All but those of the clients, which change no pull."""
        clients = set(self.clients)
        return [fault for fault in self.faults if fault.target not in clients]

    @property
    def hardware(self) -> frozenset[str]:
        """The devices that a run only waits for. It cannot start them, or apply faults to them."""
        return self.devices.difference(self.programs)

    @abstractmethod
    def player(self, id: str) -> Callable[[], Player]:
        """A factory for an emulated machine's player. It pickles, and runs no code until called."""

    def import_own_code(self) -> None:  # noqa: B027 (a task need not take any)
        """Import the user's files and classes, and raise `InputError` if one has the wrong form."""

    def check_repeatable(self) -> None:  # noqa: B027
        """Try the user's code out, and raise `InputError` if a seed would not fix its result."""

    def link(self, id: str) -> Impairment | None:
        """How a machine's or a client's link degrades its messages, or None if it does not."""
        return None

    def is_risky(self, link: Impairment) -> bool:
        """Whether the link may well make a sound machine miss a deadline."""
        return link.can_silence

    def breach(self, injected: Iterable[Fault] = ()) -> str | None:
        """Why the task's guarantee does not hold and what to set, or None if it holds.

        Each noise that was injected into the run is given as a `set-noise` fault.
        """
        return None

    def simulator_warning(self) -> str | None:
        """A warning, if the simulator leaves something out that could change the summary."""
        return None

    def time_of(self, round: int) -> datetime | None:
        """The round's time in the trace, if that is replayed in order."""
        return None

    def dated(self, text: str) -> str:
        """`text`, with the trace's time after each round that it names."""

        def with_time(match: re.Match[str]) -> str:
            time = self.time_of(int(match[1].replace(",", "")))
            return f"{match[0]} ({time.isoformat(' ')})" if time else match[0]

        return re.sub(r"\bround (\d{1,3}(?:,\d{3}){0,3})\b", with_time, text)

    def with_time(
        self, event: Event, time_of: Callable[[int], datetime | None] | None = None
    ) -> Event:
        """`event`, with the trace's time in its text and in its `time`, or that of `time_of`."""
        if (time := (time_of or self.time_of)(event.round)) is None:
            return event
        return replace(event, text=self.dated(event.text), time=time.isoformat(" "))

    @property
    def seed_given(self) -> bool:
        """False if the scenario has no seed, so that one was drawn at random."""
        return "seed" in self.written

    def with_seed(self, seed: int) -> Self:
        return replace(self, seed=seed, written={**self.written, "seed": seed})

    def save(self, folder: Path, *, as_written: bool = False, name: str = SCENARIO_FILE) -> Path:
        """Write a scenario that loads as this plan, beside copies of its trace and its modules."""
        folder.mkdir(parents=True, exist_ok=True)
        if self.trace:
            _copy(self.trace.path, folder / TRACE_FILE)
        self.save_modules(folder)
        with replacing(folder / name) as draft:
            draft.write_text(self.text(as_written=as_written), encoding="utf-8")
        return folder / name

    def save_modules(self, folder: Path) -> None:
        if folder.resolve() == self.folder:
            return
        for path, source in self.modules.sources.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with replacing(folder / path) as draft:
                draft.write_bytes(source)

    def text(self, *, as_written: bool = False) -> str:
        """The scenario that `save` writes."""
        document = {"seed": self.seed, **(self.written if as_written else self.resolved)}
        return tomli_w.dumps(document | ({"trace": TRACE_FILE} if self.trace else {}))

    def differences(self, other: "Plan") -> list[str]:
        """The keys whose values differ. A trace counts by what it holds, not by where it is."""
        ours, theirs = self.fingerprint(), other.fingerprint()
        return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]

    def fingerprint(self) -> dict[str, Any]:
        """Every value that defines the plan, by its dotted key."""
        document = {"seed": self.seed, **self.resolved}
        if self.trace:
            document["trace"] = self.trace.digest
        return dict(_flatten(document))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and not self.differences(other)


class Planning(Protocol):
    """A task's keys, and the plan that they make."""

    @property
    def KEYS(self) -> type[TaskKeys]: ...
    def make_plan(
        self, keys: Any, written: Document, seed: int, folder: Path, earlier: Plan | None
    ) -> Plan:
        """The plan for these keys. Raises `ScenarioError` if they do not fit together.

        `earlier` is the plan that is being overridden, if any. Its files are not read again.
        """


def planning_of(task: str) -> Planning:
    return cast(Planning, task_part(task, "planning"))


def _copy(source: Path, target: Path) -> None:
    if not (target.exists() and target.samefile(source)):
        with replacing(target) as draft:
            shutil.copyfile(source, draft)


def _flatten(table: Document, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
