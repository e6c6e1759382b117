"""Whether what a record states is what follows from it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_close(ours: object, theirs: object) -> bool:
    """Equal, but for the last digits of floats, in which platforms and orders of adding differ."""
    if isinstance(ours, np.ndarray) or isinstance(theirs, np.ndarray):
        return _arrays_are_close(np.asarray(ours), np.asarray(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(is_close(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(is_close, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-11, abs_tol=1e-6)
    return ours == theirs


def _arrays_are_close(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if ours.dtype.names:
        return all(_arrays_are_close(ours[name], theirs[name]) for name in ours.dtype.names)
    if ours.dtype.kind != "f":
        return bool((ours == theirs).all())
    share = 1e-4 if ours.dtype == np.float32 else 1e-11
    return np.allclose(ours, theirs, rtol=share, atol=1e-30, equal_nan=True)


def differences(due: Mapping[str, Any], stated: Mapping[str, Any], at: str = "") -> Iterator[str]:
    for key in {**due, **stated}:
        ours, theirs = due.get(key), stated.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from differences(ours, theirs, f"{at}{key}.")
        elif not is_close(ours, theirs):
            yield f"{at}{key} is {theirs!r:.80} in the summary, and {ours!r:.80} by the record."
