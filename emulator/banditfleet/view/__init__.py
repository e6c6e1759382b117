"""What `run` and `agent` show."""

import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.table import Table

from banditfleet.covert import CovertSummary
from banditfleet.covert.display import verdict
from banditfleet.news import CovertProgress, News, Notice, Progress
from banditfleet.result import Result
from banditfleet.scenario import CovertPlan, Plan


class View:
    def __init__(self, plan: Plan, *, to_stderr: bool) -> None:
        self._console = Console(stderr=to_stderr, markup=False, emoji=False, highlight=False)
        self._show_at = 0.0

    @contextmanager
    def showing(self, plan: Plan, folder: Path, url: str) -> Iterator[None]:
        self._say(f"Seed {plan.seed}, broker {url}, recording to {folder}")
        yield

    def __call__(self, news: News) -> None:
        if isinstance(news, Notice):
            self._say(news.text)
        elif not isinstance(news, Progress | CovertProgress):
            self._say(f"Round {news.round:,}, {news.kind}: {news.machine or ''}: {news.text}")
        elif time.monotonic() > self._show_at:
            self._show_at = time.monotonic() + 2
            if isinstance(news, Progress):
                self._say(f"Round {news.round:,} of {news.rounds:,}")
            else:
                self._say(f"Step {news.steps:,}, {news.pulls:,} pulls")

    def conclude(self, result: Result) -> None:
        if isinstance(result.summary, CovertSummary):
            assert isinstance(result.plan, CovertPlan)
            self._console.print(verdict(result.plan, result.summary))
        else:
            table = Table("machine", "status", "excluded at", "rule", "pulls")
            for id, m in result.summary.machines.items():
                table.add_row(id, m.status, str(m.excluded_at or ""), m.rule, f"{m.pulls:,}")
            self._console.print(table)
        for account in result.unmet:
            self._say(f"Unmet expectation, {account}")
        self._say(f"{result.summary.outcome}: banditfleet report {shlex.quote(str(result.folder))}")

    def _say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)
