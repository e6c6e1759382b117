"""Helpers for copying the agent's state: to and from a snapshot, or into a changed fleet."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Saved = dict[str, Any]
"""Some state as plain data. Each value is an array, another `Saved`, or something JSON can hold.

The arrays are the agent's own, not copies, so use it before the agent takes its next batch. The
keys are stored in users' run folders.
"""


class Kept(NamedTuple):
    """The machines that stay when a fleet changes. Number `before[i]` becomes `after[i]`."""

    before: list[int]
    after: list[int]


def arrays(table: Any) -> dict[str, NDArray[Any]]:
    """The fields of a named tuple that are arrays, by name."""
    return {name: each for name, each in table._asdict().items() if isinstance(each, np.ndarray)}


def restore_arrays(targets: Mapping[str, NDArray[Any]], saved: Saved) -> None:
    """Overwrite each target, in place, with the saved array of the same name."""
    for name, target in targets.items():
        if target.shape != saved[name].shape:
            raise ValueError(f"{name} has the shape {saved[name].shape}, not {target.shape}")
        target[...] = saved[name]


def move_rows(targets: Mapping[str, NDArray[Any]], saved: Saved, kept: Kept) -> None:
    """For arrays with one row for each machine: copy each kept machine's row to its new number."""
    for name, target in targets.items():
        target[kept.after] = saved[name][kept.before]
