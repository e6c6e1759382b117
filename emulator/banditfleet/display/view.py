"""Follows a run: a board that redraws itself in a terminal, and plain lines anywhere else."""

import shlex
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from banditfleet.display.terminal import STYLES, Terminal
from banditfleet.display.text import counted, event_text, named
from banditfleet.result import Result
from banditfleet.scenario.plans import Plan
from banditfleet.tasks import task_part
from banditfleet.updates import Notice, Update
from banditfleet_agent.events import AllExcluded, Back, Event, SecondChance, Unreachable

_MOST_KEPT = 30
_MOST_TIME_DRAWING = 0.02  # as a share of all time
_LINE_EVERY_S = (2.0, 60.0)  # between two lines in a pipe: early in a run, and late
_WIDEST_BOARD = 110
_FEED_LINES = 6


class Board(Protocol):
    """A task's picture of a run as it goes on. `advance` is called before `draw` or `line`."""

    def on_event(self, event: Event) -> None: ...
    def advance(self, progress: Any, now: float) -> None: ...
    def draw(self, width: int, height: int) -> list[Text]: ...
    def line(self) -> str:
        """The board in one line, for a pipe."""


class Display(Protocol):
    """A run in a terminal."""

    @property
    def UNIT(self) -> str:
        """What the task calls a round."""

    def opening_notes(self, plan: Any) -> list[str]: ...
    def open_board(self, plan: Any) -> Board: ...
    def closing_table(self, plan: Any, summary: Any) -> list[RenderableType]: ...


class Feed:
    """The latest events, for a screen. The record has them all.

    Second chances can come by the thousand, so they share one line.
    """

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._events: deque[Event] = deque(maxlen=_MOST_KEPT)
        self._count = 0
        self._last_chance: Event | None = None
        self._chances = 0

    def add(self, event: Event) -> None:
        if isinstance(event, SecondChance):
            self._last_chance = event
            self._chances += 1
        else:
            self._events.append(event)
            self._count += 1

    def line(self, event: Event) -> Text:
        kind = event.kind, STYLES.get(event.kind, "")
        when = f"{self._unit} {event.round:,}  {event.time or ''}".rstrip()
        return Text.assemble((when, "dim"), "  ", kind, "  ", event_text(event))

    def latest(self, console: Console, height: int) -> list[Text]:
        """As many whole events as fit."""
        lines: list[Text] = []
        if (last := self._last_chance) and height > 0:
            tally = counted(self._chances, "second chance")
            lines.append(Text(f"{tally}, last at round {last.round:,} for {last.machine}", "dim"))
        for event in reversed(self._events):
            wrapped = self._wrapped(console, event)
            if len(lines) + len(wrapped) > height:
                break
            lines[:0] = wrapped
        return lines

    def kept(self, console: Console) -> Iterator[Text]:
        if earlier := self._count - len(self._events):
            yield Text(f"{counted(earlier, 'earlier event')}: see the report.", "dim")
        for event in self._events:
            yield from self._wrapped(console, event)

    def _wrapped(self, console: Console, event: Event) -> list[Text]:
        first, *others = self.line(event).wrap(console, max(console.width - 2, 1))
        return [first, *(Text("  ") + line for line in others)]


class View:
    """Shows a run's updates. It is an `Observer`.

    Events and progress that arrive before `showing` begins are held until it has printed the
    opening line.
    """

    def __init__(self, plan: Plan, *, to_stderr: bool) -> None:
        self._plan = plan
        self._display: Display = task_part(plan.task_name, "display")
        self._terminal = Terminal(stderr=to_stderr)
        self._feed, self._board = Feed(self._display.UNIT), self._display.open_board(plan)
        self._early: list[Update] | None = []
        self._live: Live | None = None
        self._has_progress = False
        self._began_at = self._show_at = time.monotonic()
        self._last_line = ""
        self._outage: list[Event] = []  # like events of several machines, to be told in one line

    @contextmanager
    def showing(self, plan: Plan, folder: Path, url: str) -> Iterator[None]:
        """`plan` is the one being played: a resumed run keeps the seed that it began with."""
        self._terminal.line_of(f"Seed {plan.seed}, broker {url}, recording to {folder}")
        for line in self._display.opening_notes(plan):
            self._terminal.line_of(line)
        early, self._early = self._early or [], None
        with self._redrawing():
            for update in early:
                self(update)
            try:
                yield
            finally:
                self._tell_outage()

    def __call__(self, update: Update) -> None:
        if isinstance(update, Notice):  # it may explain why `showing` never comes
            self._terminal.line_of(update.text)
        elif self._early is not None:
            self._early.append(update)
        elif isinstance(update, Event):
            self._on_event(self._plan.with_time(update))
        else:
            self._tell_outage()
            self._board.advance(update, time.monotonic())
            self._has_progress = True
            self._show()

    def conclude(self, result: Result, resume: str | None = None) -> None:
        """`resume` is the command that would go on with the run, if it is unfinished."""
        terminal = self._terminal
        terminal.line()
        for part in self._display.closing_table(result.plan, result.summary):
            terminal.print(part)
        first, *others = result.answer
        paragraphs = [Text(first, "bold"), *map(Text, others)]
        if result.finished:  # until then, an expectation may still come true
            paragraphs += (
                Text.assemble((each.heading, "green" if each.held else "bold red"), f" {each}")
                for each in result.expectations
            )
        for paragraph in paragraphs:
            terminal.print(paragraph, soft_wrap=not terminal.redraws)
        terminal.line()
        if resume and not result.finished:
            terminal.line_of(Text.assemble(("To resume: ", "dim"), resume))
        report = shlex.join(["banditfleet", "report", str(result.folder)])
        terminal.line_of(Text.assemble(("For the report: ", "dim"), report))

    @contextmanager
    def _redrawing(self) -> Iterator[None]:
        if not self._terminal.redraws:
            self._show_at = time.monotonic() + _LINE_EVERY_S[0]
            yield
            return
        self._terminal.line()
        try:
            # Rich would send all standard output to the board's stream, which may be stderr.
            with Live(
                console=self._terminal, auto_refresh=False, transient=True, redirect_stdout=False
            ) as self._live:
                yield
        finally:
            self._live = None
            for line in self._feed.kept(self._terminal):
                self._terminal.print(line)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, AllExcluded):
            return  # the closing words say why
        self._board.on_event(event)
        if self._outage and self._outage[0] != replace(event, machine=self._outage[0].machine):
            self._tell_outage()
        if isinstance(event, Unreachable | Back):
            self._outage.append(event)
        else:
            self._tell(event)

    def _tell_outage(self) -> None:
        events, self._outage = self._outage, []
        if events:
            who = named([each.machine or "" for each in events])
            self._tell(replace(events[0], machine=f"each of {who}") if events[1:] else events[0])

    def _tell(self, event: Event) -> None:
        self._feed.add(event)
        if isinstance(event, SecondChance):
            return  # they are only counted, and shown with the next progress
        if self._live:
            self._show()
        else:
            self._terminal.line_of(self._feed.line(event))

    def _show(self) -> None:
        now = time.monotonic()
        if now < self._show_at or not self._has_progress:
            return
        if self._live:
            before = time.thread_time()
            self._live.update(self._frame(), refresh=True)
            self._show_at = now + (time.thread_time() - before) / _MOST_TIME_DRAWING
        elif (line := self._board.line()) != self._last_line:
            self._terminal.line_of(line)
            self._last_line = line
            shortest_s, longest_s = _LINE_EVERY_S
            self._show_at = now + min(max((now - self._began_at) / 10, shortest_s), longest_s)

    def _frame(self) -> Text:
        size = self._terminal.size
        width, height = min(size.width, _WIDEST_BOARD), size.height - 3
        lines = self._board.draw(width, height - min(_FEED_LINES, height // 3))
        lines += [Text(), *self._feed.latest(self._terminal, height - len(lines) - 1)]
        return Text("\n", no_wrap=True, overflow="crop").join(lines)
