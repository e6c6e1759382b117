"""Keeps a long job going when its output cannot be written, as on a full disk."""

import io
import sys
from typing import Any, TextIO

import typer

_STANDARD_OUTPUT = 1


class _LossyFile(io.FileIO):
    """Drops what cannot be written. Each write is tried, so output resumes once there is room."""

    problem: str | None = None  # why something was dropped, unless it only had no reader

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            pass
        except OSError as error:
            is_news, self.problem = not self.problem, error.strerror
            if is_news and self.fileno() == _STANDARD_OUTPUT:
                note = f"Cannot write to standard output: {self.problem}. Going on without it."
                typer.echo(note, err=True)
        return len(data)


def outlast_output_errors() -> None:
    """From now on, no write to standard output or standard error raises."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        sys.stdout = _lossy(sys.__stdout__)
    if sys.__stderr__ and sys.stderr is sys.__stderr__:
        sys.stderr = _lossy(sys.__stderr__)


def output_problem() -> str | None:
    """Why some of the standard output was dropped, if any was."""
    file = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return file.problem if isinstance(file, _LossyFile) else None


def _lossy(stream: TextIO) -> TextIO:
    file = io.BufferedWriter(_LossyFile(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)
