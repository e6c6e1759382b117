"""The console, and the colours that it gives to statuses and events."""

import io
import os
import sys

from rich.console import Console
from rich.text import Text

# Red, yellow and blue stay apart for colour-blind readers, and the word always says it too.
STYLES = {
    "active": "blue",
    "back": "blue",
    "excluded": "bold red",
    "suspect": "bold yellow",
    "unreachable": "yellow",
    "short": "yellow",
    "fault": "magenta",
    "injected": "magenta",
}


class Terminal(Console):
    """It reads no markup, so a name stays text. Nothing that befalls the output stops a run."""

    def __init__(self, *, stderr: bool) -> None:
        if isinstance(stream := sys.stderr if stderr else sys.stdout, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)

    @property
    def redraws(self) -> bool:
        """FORCE_COLOR makes a pipe pass for a terminal, but a log cannot be drawn over."""
        return self.is_interactive and self.file.isatty()

    def line_of(self, text: str | Text) -> None:
        """One line however long, so that it can be copied or searched for."""
        self.print(text, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.file.fileno())
        self.quiet = True
