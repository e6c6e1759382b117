"""The logs of a run's children: their names, and their last lines for a message."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from banditfleet_core.service_log import printable

_MOST_LINES = 12
_LAST_BYTES = 16_384
_SAYS_NOTHING = re.compile(r"\s*$|[ ?]+at ")  # it is empty, or a frame of Node's or Java's stack
_NODES_ERROR = re.compile(r"\w*Error\b")
_TIME_OR_TALLY = re.compile(r"^\d{4}-\d\d-\d\d[ T][\d:.,]+Z? | \(\d+ so far\)")


def log_name(user: str) -> str:
    return f"{user:.240}.log"


def describe_exit(code: int, log_file: Path, noted_at: int) -> str:
    """How a program ended, with the last words of its log after the first `noted_at` bytes."""
    how = f"exited with code {code}" if code >= 0 else f"died of signal {-code}"
    lines = _tail(log_file, min(log_file.stat().st_size - noted_at, _LAST_BYTES))
    if lines and lines[-1].startswith("Node.js v"):  # it prints the error first, and then details
        lines = [line for line in lines if _NODES_ERROR.match(line)] or lines
    return f'{how}, and its log ends with "{lines[-1]}"' if lines else how


def last_lines(log_file: Path) -> list[str]:
    lines = _tail(log_file, _LAST_BYTES)
    return once_each(line for line in lines if not _SAYS_NOTHING.match(line))[-_MOST_LINES:]


def once_each(lines: Iterable[str]) -> list[str]:
    """Each line where it last stood, without its time, and with a count if it repeats."""
    counts = Counter(_TIME_OR_TALLY.sub("", line) for line in reversed(list(lines)))
    return [line + f" ({count:,} times)" * (count > 1) for line, count in reversed(counts.items())]


def _tail(log_file: Path, size: int) -> list[str]:
    """The lines in its last `size` bytes, made safe for a terminal."""
    with log_file.open("rb") as file:
        file.seek(max(log_file.stat().st_size - size, 0))
        return [*map(printable, file.read(size).decode(errors="replace").strip().splitlines())]
