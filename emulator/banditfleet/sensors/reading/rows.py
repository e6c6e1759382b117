"""Sorts the rows of a long table by the names in a column."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from banditfleet_core.arrays import Flags, Ints
from banditfleet_core.names import check_name, from_cell


def names_in(column: pd.Series) -> tuple[Ints, list[str]]:
    """Each row's place among the names, or -1 if its cell cannot be a name; and the names."""
    codes, cells = pd.factorize(column)
    places: dict[str, int] = {}
    known = np.full(len(cells) + 1, -1)  # the code of a missing cell is -1
    for code, cell in enumerate(cells):
        try:
            name = check_name(from_cell(str(cell).strip()))
        except ValueError:
            continue
        known[code] = places.setdefault(name, len(places))
    return known[codes], list(places)


def by_group(codes: Ints) -> Iterator[tuple[int, Ints]]:
    """Each code but -1, and its rows in their order."""
    # NumPy sorts small integers in linear time.
    small = (codes + 1).astype(np.min_scalar_type(int(codes.max(initial=0)) + 1))
    order = np.argsort(small, kind="stable")
    ends = np.cumsum(np.bincount(small, minlength=1))
    for code in np.flatnonzero(np.diff(ends)).tolist():
        yield code, order[ends[code] : ends[code + 1]]


def strays(codes: Ints) -> Flags:
    """The rows whose name hardly any other has, where most have hundreds. It was garbled."""
    counts = np.bincount(codes + 1)
    counts[0] = 0
    rare = (counts > 0) & (counts <= 2)
    if counts.max() < 100 or counts[rare].sum() > 0.01 * len(codes):
        rare[:] = False
    found: Flags = rare[codes + 1]
    return found
