"""A plan is a scenario that has been checked, with its seed chosen and its defaults filled in."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import tomli_w

from banditfleet.files import replacing
from banditfleet.scenario.documents import Document
from banditfleet.scenario.faults import Fault
from banditfleet.scenario.trace import Trace
from banditfleet_agent.covert.settings import Mode
from banditfleet_agent.settings import AgentSettings, Timing
from banditfleet_core.impairment import Impairment
from banditfleet_machines.emulated import BanditSettings

SCENARIO_FILE = "scenario.toml"
TRACE_FILE = "trace.csv"


@dataclass(frozen=True, eq=False)
class MachinePlan:
    id: str
    bandit: BanditSettings | None  # None for a real device
    link: Impairment | None

    @property
    def faulty(self) -> bool:
        return self.turns_after is not None

    @property
    def turns_after(self) -> int | None:
        """The last round in which the machine is honest, or None if it has no noise."""
        noises = self.bandit.noises if self.bandit else ()
        for position, (at, noise) in enumerate(noises, 1):
            turn = max(at, noise.after)
            if not noise.honest and (position == len(noises) or turn < noises[position][0]):
                return turn
        return None


@dataclass(frozen=True)
class Expect:
    excluded: tuple[str, ...] | None = None
    max_regret: float | None = None
    max_missed: int | None = None
    caught_within: dict[str, int] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class _Plan:
    seed: int
    fleet: str | None
    timing: Timing
    folder: Path = field(repr=False)  # where a trace and `module:Class` are looked up
    written: Document = field(repr=False)  # as the user gave it, so that overrides apply afresh
    resolved: Document = field(repr=False)  # with its defaults, and without its seed
    trace: Trace | None = field(default=None, repr=False)
    classes: tuple[str, ...] = field(default=(), repr=False)  # each `module:Class` that it names

    @property
    def seed_given(self) -> bool:
        """False if the seed was drawn fresh."""
        return "seed" in self.written

    def with_seed(self, seed: int) -> Self:
        return replace(self, seed=seed, written={**self.written, "seed": seed})

    @property
    def modules(self) -> list[Path]:
        """The files in `folder` that hold the user's classes, relative to it."""
        paths = {Path(name.partition(":")[0].replace(".", "/") + ".py") for name in self.classes}
        return sorted(path for path in paths if (self.folder / path).is_file())

    def save(self, folder: Path, *, as_written: bool = False) -> Path:
        """Write a scenario that loads as this plan, beside copies of its trace and its modules."""
        folder.mkdir(parents=True, exist_ok=True)
        document = {"seed": self.seed, **(self.written if as_written else self.resolved)}
        if self.trace:
            document["trace"] = TRACE_FILE
            _copy(self.trace.path, folder / TRACE_FILE)
        for module in self.modules:
            _copy(self.folder / module, folder / module)
        with replacing(folder / SCENARIO_FILE) as draft:
            draft.write_text(tomli_w.dumps(document), encoding="utf-8")
        return folder / SCENARIO_FILE

    def differences(self, other: "_Plan") -> list[str]:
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
        return isinstance(other, _Plan) and not self.differences(other)


@dataclass(frozen=True, eq=False, kw_only=True)
class FleetPlan(_Plan):
    agent: AgentSettings
    machines: dict[str, MachinePlan] = field(repr=False)
    faults: tuple[Fault, ...]
    expect: Expect

    @property
    def machine_ids(self) -> tuple[str, ...]:
        return self.agent.machines

    def with_seed(self, seed: int) -> Self:
        return replace(super().with_seed(seed), agent=replace(self.agent, seed=seed))


@dataclass(frozen=True, eq=False, kw_only=True)
class CovertPlan(_Plan):
    arms: tuple[float, ...]
    warden: tuple[float, ...]
    eta: float
    delta: float
    mode: Mode
    max_steps: int
    max_pulls: int

    @property
    def machine_ids(self) -> tuple[str, ...]:
        return ("sensor",)

    @property
    def tied(self) -> bool:
        return self.arms.count(max(self.arms)) > 1


Plan = FleetPlan | CovertPlan


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(shutil.SameFileError):
        shutil.copyfile(source, target)


def _flatten(table: Document, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
