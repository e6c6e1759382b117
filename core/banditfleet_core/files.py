"""Paths as users write them, and a file that appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from banditfleet_core.errors import InputError
from banditfleet_core.names import nearest


def expanded(path: str | os.PathLike[str]) -> Path:
    """With its `~` spelled out. `Path.expanduser` would raise at a name that is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def unreadable(path: Path, error: OSError | UnicodeDecodeError) -> InputError:
    if isinstance(error, UnicodeDecodeError):
        return InputError(f"{path}: not UTF-8 text; save it again with the encoding UTF-8")
    if isinstance(error, FileNotFoundError):
        match = nearest(path.name, (other.name for other in path.parent.glob(f"*{path.suffix}")))
        fix = f'did you mean "{match}"?' if match else "check the path"
        return InputError(f"{path}: no such file; {fix}")
    return InputError(f"{path}: cannot be read: {error.strerror}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write. It takes the place of `path`, unless the block raises.

    It is on the disk by then, or a power cut could leave an empty file in place of both.
    """
    draft = path.with_name(f".banditfleet-{os.getpid()}.part")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
