"""Follows a run: a board that redraws itself in a terminal, and plain lines anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.live import Live
from rich.text import Text

from banditfleet.news import CovertProgress, News, Notice, Progress
from banditfleet.result import Result
from banditfleet.scenario import CovertPlan, FleetPlan, Plan
from banditfleet.view.board import as_convicted, covert_board, fleet_board, progress_line
from banditfleet.view.closing import close
from banditfleet.view.feed import Feed
from banditfleet.view.pace import Pace
from banditfleet.view.terminal import Terminal
from banditfleet_agent.journal import Event

_MOST_OF_THE_TIME = 0.02
_LINE_EVERY_S = (2.0, 60.0)  # at first, and at last
_WIDEST_BOARD = 110
_FEED_LINES = 6


class View:
    """A `Watch`. Events and progress that come before `showing` wait for the opening line."""

    def __init__(self, plan: Plan, *, to_stderr: bool) -> None:
        self._plan = plan
        self._terminal = Terminal(stderr=to_stderr)
        self._feed, self._pace = Feed(plan), Pace()
        self._early: list[News] | None = []
        self._live: Live | None = None
        self._progress: Progress | CovertProgress | None = None
        self._convictions: dict[int, dict[str, Any]] = {}
        self._left_s: float | None = None
        self._began_at = self._show_at = time.monotonic()
        self._last_line = ""

    @contextmanager
    def showing(self, plan: Plan, folder: Path, url: str) -> Iterator[None]:
        """`plan` is the one being played: a resumed run keeps the seed that it began with."""
        self._terminal.line_of(f"Seed {plan.seed}, broker {url}, recording to {folder}")
        if isinstance(plan, CovertPlan) and plan.tied:
            self._terminal.line_of(
                f"The best arms tie, so expect up to {plan.max_pulls:,} pulls and no answer. "
                "To wait less, lower max_pulls or use simulate."
            )
        early, self._early = self._early or [], None
        with self._board():
            for news in early:
                self(news)
            yield

    def __call__(self, news: News) -> None:
        if isinstance(news, Notice):  # it may explain why `showing` never comes
            self._terminal.line_of(news.text)
        elif self._early is not None:
            self._early.append(news)
        elif isinstance(news, Event):
            self._tell(news)
        else:
            self._advance(news)

    def conclude(self, result: Result) -> None:
        close(self._terminal, result)

    @contextmanager
    def _board(self) -> Iterator[None]:
        if not self._terminal.redraws:
            self._show_at = time.monotonic() + _LINE_EVERY_S[0]
            yield
            return
        self._terminal.line()
        try:
            # Redirected, what is meant for standard output would go wherever the board does.
            with Live(
                console=self._terminal, auto_refresh=False, transient=True, redirect_stdout=False
            ) as self._live:
                yield
        finally:
            self._live = None
            for line in self._feed.kept(self._terminal):
                self._terminal.print(line)

    def _tell(self, event: Event) -> None:
        if event.kind == "all-excluded":
            return  # the closing words say why
        if self._live:
            if event.kind == "excluded" and "interval" in event.detail.get("evidence", {}):
                machine = self._plan.machine_ids.index(event.machine)
                self._convictions[machine] = event.detail["evidence"]
            self._feed.add(event)
            self._show()
        else:
            self._terminal.line_of(self._feed.line(event))

    def _advance(self, progress: Progress | CovertProgress) -> None:
        self._progress = progress
        if isinstance(progress, Progress):
            now = time.monotonic()
            self._left_s = self._pace.seconds_left(now, progress.round, progress.rounds)
        self._show()

    def _show(self) -> None:
        now = time.monotonic()
        if now < self._show_at or self._progress is None:
            return
        if self._live:
            before = time.thread_time()
            self._live.update(self._frame(self._progress), refresh=True)
            self._show_at = now + (time.thread_time() - before) / _MOST_OF_THE_TIME
        elif (line := progress_line(self._progress, self._left_s)) != self._last_line:
            self._terminal.line_of(line)
            self._last_line = line
            shortest_s, longest_s = _LINE_EVERY_S
            self._show_at = now + min(max((now - self._began_at) / 10, shortest_s), longest_s)

    def _frame(self, progress: Progress | CovertProgress) -> Text:
        size = self._terminal.size
        width, height = min(size.width, _WIDEST_BOARD), size.height - 3
        if isinstance(progress, Progress):
            assert isinstance(self._plan, FleetPlan)
            room = height - min(_FEED_LINES, height // 3)
            shown = as_convicted(progress, self._convictions)
            lines = fleet_board(self._plan, shown, self._left_s, width, room)
        else:
            assert isinstance(self._plan, CovertPlan)
            lines = covert_board(self._plan, progress, width)
        lines += [Text(), *self._feed.latest(self._terminal, height - len(lines) - 1)]
        return Text("\n", no_wrap=True, overflow="crop").join(lines)
