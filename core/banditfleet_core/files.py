"""Paths as users write them, and a file that appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from banditfleet_core.errors import InputError
from banditfleet_core.names import nearest

DRAFTS = ".banditfleet-*.part"  # the names of the temporary files of `replacing`


def expanded(path: str | os.PathLike[str]) -> Path:
    """`path` with a leading `~` expanded. `Path.expanduser` would raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def unreadable(path: Path, error: OSError | UnicodeDecodeError) -> InputError:
    if isinstance(error, UnicodeDecodeError):
        return InputError(f"{path}: not UTF-8 text; save it again with the encoding UTF-8")
    if isinstance(error, FileNotFoundError):
        match = nearest(path.name, (other.name for other in path.parent.glob(f"*{path.suffix}")))
        fix = f'did you mean "{match}"?' if match else "check the path"
        return InputError(f"{path}: no such file; {fix}")
    return InputError(f"{path}: cannot be read: {error.strerror}")


def cannot_write(path: Path, error: OSError) -> str:
    return (
        f"Cannot write {path}: {error.strerror}. "
        "Make room or get permission there, or use another folder."
    )


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary file to write, which replaces `path` unless the block raises.

    It is flushed to the disk first. Otherwise a power cut could lose both the old file and the new.
    """
    draft = path.with_name(DRAFTS.replace("*", str(os.getpid())))
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
