"""Names for the NumPy arrays that the numeric steps take."""

import struct
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


def joined(lists: Iterable[Sequence[float | None]], dtype: type[np.number[Any]]) -> NDArray[Any]:
    """The lists end to end, as an array to read. A None becomes NaN."""
    numbers: list[float | None] = reduce(iadd, lists, [])
    try:  # `struct` is twice as fast as NumPy at this
        packed = struct.Struct(f"{len(numbers)}{np.dtype(dtype).char}").pack(*numbers)
    except struct.error:
        return np.array(numbers, dtype)
    return np.frombuffer(packed, dtype)
