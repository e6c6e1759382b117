"""What shared code asks of a task, and what a run tells its observer.

A task is a folder beside this file, and a scenario's `task` is the folder's name. Each part of a
`Task` is a module in that folder. It is imported on first use, so that a machine's process loads
no report and a run no simulator. An argument typed `Any` is the task's own kind of that thing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias, cast, get_args

from banditfleet_agent.journal import Event

if TYPE_CHECKING:
    import threading

    from numpy.typing import NDArray
    from rich.console import RenderableType
    from rich.text import Text

    from banditfleet.record.folder import Record
    from banditfleet.record.verify import Verification
    from banditfleet.scenario.documents import Document
    from banditfleet.scenario.keys import TaskKeys
    from banditfleet.scenario.plans import Plan
    from banditfleet.simulation.curves import CurveKind, Run
    from banditfleet.simulation.grid import Grid, Variant
    from banditfleet.simulation.result import Cell
    from banditfleet.tasks.covert.summary import CovertSummary
    from banditfleet.tasks.fleet.summary import Summary
    from banditfleet_agent.coordinator import Coordinator
    from banditfleet_agent.covert.coordinator import CovertCoordinator

# Spelled out, so that an editor can complete `result.summary.`
AnySummary: TypeAlias = "Summary | CovertSummary"
Unfinished = Literal["interrupted", "failed"]
UNFINISHED = get_args(Unfinished)

DEFAULT_TASK = "fleet"
PARTS = ("planning", "hosting", "invariants", "display", "report", "sweep")


class Progress:
    """How far a run has come, sent a few times a second. Each task adds its own fields."""


@dataclass(frozen=True)
class Notice:
    """A warning or a hint. Unlike an event, it is no part of the run's record."""

    text: str


Update = Progress | Event | Notice
Observer = Callable[[Update], None]


def ignore(update: Update) -> None:
    """The `Observer` of a run that nobody watches."""


class Premise(NamedTuple):
    """Whether a run still meets the premise of its guarantee."""

    injections: int  # how many injected noises this takes into account
    breach: str | None  # the cause and the fix, if it does not
    is_new: bool  # the record lacks this breach


class PremiseWarning(UserWarning):
    """A test's faults let the rules exclude an honest machine with a chance above δ."""


class Task(Protocol):
    """Met by the task's package itself."""

    @property
    def planning(self) -> Planning: ...
    @property
    def hosting(self) -> Hosting: ...
    @property
    def invariants(self) -> Invariants: ...
    @property
    def display(self) -> Display: ...
    @property
    def report(self) -> Report: ...
    @property
    def sweep(self) -> TaskSweep: ...


@cache
def task_names() -> tuple[str, ...]:
    """The default first."""
    names = (module.name for module in iter_modules([str(Path(__file__).parent)]) if module.ispkg)
    return tuple(sorted(names, key=lambda name: name != DEFAULT_TASK))


def find_task(name: str) -> Task:
    return cast(Task, import_module(f"{__package__}.{name}"))


class Planning(Protocol):
    """The task's keys, and the plan that they make."""

    @property
    def KEYS(self) -> type[TaskKeys]: ...
    def make_plan(
        self, keys: Any, written: Document, seed: int, folder: Path, earlier: Plan | None
    ) -> Plan:
        """Or raise `ScenarioError`. `earlier` is the plan being overridden, to reuse its files."""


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
    def summary(self, unfinished: Unfinished) -> AnySummary: ...
    def check_premise(self, unsaved: Iterable[Event]) -> Premise | None:
        """By the recorded events and these. None if the run's guarantee has no premise."""


class Hosting(Protocol):
    """A run on the agent's side, and what its record holds."""

    @property
    def SUMMARY(self) -> type[AnySummary]: ...
    def open_run(self, record: Record) -> HostedRun: ...
    def columns(self, record: Record) -> dict[str, NDArray[Any]]:
        """Every pull, as arrays of one length."""

    def export_rows(self, record: Record) -> Iterator[list[str]]:
        """Every pull as a line under `record.export.HEADER`, some at a time."""


class Invariants(Protocol):
    def read_run(self, record: Record, events: list[Event], summary: Any) -> Any:
        """What `check_run` needs. `summary` is the one that the folder states, or None."""

    def check_run(self, run: Any) -> Verification: ...


class Board(Protocol):
    """A run as it goes on. It is shown only once it has had some progress."""

    def on_event(self, event: Event) -> None: ...
    def advance(self, progress: Any, now: float) -> None: ...
    def draw(self, width: int, height: int) -> list[Text]: ...
    def line(self) -> str:
        """The board in one line, for a pipe."""


class Display(Protocol):
    """A run in a terminal or a notebook."""

    @property
    def UNIT(self) -> str:
        """What the task calls a round."""

    def opening_notes(self, plan: Any) -> list[str]: ...
    def open_board(self, plan: Any) -> Board: ...
    def closing_table(self, summary: Any) -> list[RenderableType]: ...
    def answer(self, plan: Any, summary: Any, events: Sequence[Event]) -> list[str]:
        """What came of the run. The first sentence can stand alone."""

    def summary_table(self, summary: Any) -> tuple[list[list[str]], str]:
        """The headings and the rows, and a note on any rows left out."""


class Report(Protocol):
    @property
    def TEMPLATE(self) -> Path: ...
    def page(self, record: Record) -> dict[str, Any]:
        """The template's variables."""


class TaskSweep(Protocol):
    """Many simulated runs: how they are played, scored and shown."""

    # Playing

    def is_compiled(self, plan: Any) -> bool:
        """Whether its runs release the GIL, so that a thread will do for a process."""

    def play(
        self, plan: Any, seeds: Sequence[int], abandoned: threading.Event | None
    ) -> Sequence[Run]:
        """For each seed, on one core: the summary that `run` would give, and the curves."""

    @property
    def placements(self) -> Callable[[Any], Sequence[Any]] | None:
        """For `--universal`: a plan, and then each other placement of its faulty machines."""

    @property
    def play_warden(self) -> Callable[[Grid, Any], dict[str, Any]] | None:
        """For `--warden`: how well a warden does against a plan, by mode."""

    # Scoring

    def ground_truth(self, plan: Any) -> dict[str, Any]:
        """The fields of `Variant` that `row` and `figures` need, since they get no plan."""

    def parse(self, summary: str) -> Any:
        """A run's summary from its JSON."""

    def row(self, variant: Variant, run: Any) -> dict[str, Any]:
        """A run's columns in runs.csv."""

    def figures(self, grid: Grid, placed: Sequence[tuple[Variant, Iterable[Any]]]) -> Any:
        """A cell's figures, from the runs of each of its placements. The first has some.

        They are a pydantic model, whose `columns()` gives each heading an `Estimate` and a format.
        """

    # Showing

    COST: str  # what the task keeps low: both a figure and a column of `row`
    COST_TITLE: str  # as it opens a sentence
    AXIS_TITLES: dict[str, str]  # for the headings that say too little on a chart
    CURVES: dict[str, CurveKind]  # by their columns in curves.csv

    def error_counts(self, cells: Sequence[Cell]) -> Iterator[str]:
        """Sentences for the report, on how many runs went wrong."""

    def notes(self, grid: Grid, cells: Sequence[Cell]) -> Iterator[str]:
        """The terminal's footnotes to the table."""

    def details(self, grid: Grid, cells: Sequence[Cell]) -> Iterator[RenderableType]:
        """What the terminal shows below them."""
