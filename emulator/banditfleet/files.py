"""Paths as users write them, and a file that appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """With its `~` spelled out. `Path.expanduser` would raise at a name that is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write. It takes the place of `path`, unless the block raises."""
    draft = path.with_name(f".banditfleet-{os.getpid()}.part")
    try:
        yield draft
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
