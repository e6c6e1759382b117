"""What stays on the screen when a run is over."""

import shlex
import sys

from rich.table import Column, Table
from rich.text import Text

from banditfleet.result import Result
from banditfleet.summary import Summary
from banditfleet.view.terminal import STYLES, Terminal
from banditfleet.wording import machine_table


def close(terminal: Terminal, result: Result) -> None:
    terminal.line()
    if isinstance(result.summary, Summary) and result.summary.rounds:
        _print_table(terminal, result.summary)
    first, *others = result.answer
    paragraphs = [Text(first, "bold"), *map(Text, others)]
    if result.finished:  # until then, an expectation may still come true
        paragraphs += (
            Text.assemble(("Unmet expectation, ", "bold red"), each) for each in result.unmet
        )
    for paragraph in paragraphs:
        terminal.print(paragraph, soft_wrap=not terminal.redraws)
    terminal.line()
    if not result.finished:
        terminal.line_of(Text.assemble(("To resume: ", "dim"), _same_command(result)))
    report = shlex.join(["banditfleet", "report", str(result.folder)])
    terminal.line_of(Text.assemble(("For the report: ", "dim"), report))


def _print_table(terminal: Terminal, summary: Summary) -> None:
    (headings, *rows), others = machine_table(summary)
    columns = [
        Column(heading, justify="right" if place in (2, 4, 5) else "left", no_wrap=place > 0)
        for place, heading in enumerate(headings)
    ]
    columns[0].overflow = "fold"
    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for id, status, *figures in rows:
        table.add_row(Text(id), Text(status, STYLES[status]), *figures)
    terminal.print(table)
    if others:
        terminal.print(others, style="dim")
    terminal.line()


def _same_command(result: Result) -> str:
    """The command as it was typed, so that it keeps its broker, its settings and its address."""
    arguments = sys.argv[1:]
    if not any(argument.partition("=")[0] == "--out" for argument in arguments):
        arguments += ["--out", str(result.folder)]
    return shlex.join(["banditfleet", *arguments])
