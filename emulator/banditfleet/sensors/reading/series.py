"""Small calculations on one sensor's series, which reading and judging both need."""

import numpy as np

from banditfleet_core.arrays import Flags, Floats, Ints


def runs(flags: Flags) -> Ints:
    """The start and the stop of each run of True, a row each."""
    padded = np.concatenate(([False], flags, [False]))
    return np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2)


def distinct(numbers: Ints) -> Ints:
    """In order. `np.unique` is far slower at this for whole numbers."""
    ordered = np.sort(numbers)
    is_new: Flags = np.append(True, ordered[1:] != ordered[:-1])
    return ordered[is_new]


def places_by_code(codes: Ints) -> list[Ints]:
    """The places that have each code, from the lowest code to the highest. None is negative."""
    if not len(codes):
        return []
    narrow = codes.astype(np.min_scalar_type(codes.max()))  # NumPy sorts 16 bits in linear time
    order = np.argsort(narrow, kind="stable")
    ordered = narrow[order]
    return np.split(order, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1)


def correlation(some: Floats, others: Floats) -> float:
    """Over the places where both have a number. It is 0 if either never changes."""
    both = ~np.isnan(some + others)
    some, others = some[both], others[both]
    if len(some) < 2 or not (np.ptp(some) and np.ptp(others)):
        return 0.0
    return float(np.corrcoef(some, others)[0, 1])
