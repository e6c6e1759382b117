"""The agent's state as plain data, for a snapshot or for an agent with other settings."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Saved = dict[str, Any]
"""Each value is an array, another `Saved`, or made of JSON's lists, numbers and text.

It holds the live arrays and no copies, so use it before the agent goes on.
"""


class Kept(NamedTuple):
    """The machines that a changed fleet keeps: their numbers before it, and after."""

    before: list[int]
    after: list[int]


def arrays(table: Any) -> dict[str, NDArray[Any]]:
    """The fields of a named tuple that are arrays."""
    return {name: each for name, each in table._asdict().items() if isinstance(each, np.ndarray)}


def fill(targets: Mapping[str, NDArray[Any]], saved: Saved) -> None:
    for name, target in targets.items():
        if target.shape != saved[name].shape:
            raise ValueError(f"{name} has the shape {saved[name].shape}, not {target.shape}")
        target[...] = saved[name]


def move_rows(targets: Mapping[str, NDArray[Any]], saved: Saved, kept: Kept) -> None:
    """`fill`, for arrays by machine whose machines have other numbers now."""
    for name, target in targets.items():
        target[kept.after] = saved[name][kept.before]
