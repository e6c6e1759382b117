"""The console and its colours, and the progress bar and time left of the live view."""

import io
import os
import sys
from collections import deque

from rich.console import Console
from rich.text import Text

from banditfleet_core.errors import escaped

# Red, yellow and blue stay apart for colour-blind readers, and no colour is the only sign.
STYLES = {
    "active": "blue",
    "back": "blue",
    "sleeping": "dim",
    "readmitted": "blue",
    "switched": "blue",
    "removed": "dim",
    "excluded": "bold red",
    "suspect": "bold yellow",
    "undecided": "bold yellow",
    "unreachable": "yellow",
    "failing": "yellow",
    "flooding": "yellow",
    "dawdling": "yellow",
    "slow": "yellow",
    "short": "yellow",
    "premise": "yellow",
    "fault": "magenta",
    "injected": "magenta",
}
_SAMPLE_EVERY_S = 1.0
_SAMPLES = 30


class Terminal(Console):
    """A console that reads no markup, so that a name stays text. Output errors never stop a run."""

    def __init__(self, *, stderr: bool) -> None:
        if isinstance(stream := sys.stderr if stderr else sys.stdout, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)

    @property
    def redraws(self) -> bool:
        """Whether the screen can be redrawn. With FORCE_COLOR, Rich takes a pipe for a terminal."""
        return self.is_interactive and self.file.isatty()

    def line_of(self, text: str | Text) -> None:
        """Print a line without wrapping it, so that it can be copied or searched for."""
        self.print(escaped(text) if isinstance(text, str) else text, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.file.fileno())
        self.quiet = True


class Countdown:
    """Estimates the time left from recent rounds, so that an outage is soon forgotten."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque(maxlen=_SAMPLES)
        self._start: int | None = None

    def seconds_left(self, now: float, round: int, rounds: int) -> float | None:
        """Take note of the round. None until the rounds have moved for a while, and at the end."""
        if self._start is None:
            self._start = round
        if round == self._start:
            return None  # still waiting for the machines
        samples = self._samples
        if not samples or (now - samples[-1][0] >= _SAMPLE_EVERY_S and round > samples[-1][1]):
            samples.append((now, round))
        if len(samples) < 2 or round == rounds:
            return None
        then, round_then = samples[0]
        return (rounds - round) * (now - then) / (round - round_then)


def duration(seconds: float) -> str:
    for unit, length_s in ("days", 86_400), ("h", 3_600), ("min", 60):
        if seconds >= 2 * length_s:
            return f"{seconds / length_s:,.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"


def meter(before: str, fraction: float, after: str, width: int) -> Text:
    cells = max(width - len(before) - len(after) - 4, 0)
    full = int(min(fraction, 1) * cells)
    bar = ("━" * full, "blue"), ("─" * (cells - full), "dim")
    return Text.assemble((before, "bold"), "  ", *bar, "  ", after)
