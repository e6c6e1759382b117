"""Eight floats, or *lanes*, that are worked on side by side with `+`, `*` and the functions here.

In plain Python they are a NumPy array. In compiled code `internals.py` makes them one vector
register. Both round each lane as they would a single float, so they agree to the bit.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditfleet_core.arrays import Floats

WIDTH = 8

Lanes = Floats


def load(array: NDArray[Any]) -> Lanes:
    """The first eight numbers of an array, in double precision. Do not write to them."""
    return array[:WIDTH].astype(np.float64, copy=False)


def store(array: NDArray[Any], lanes: Lanes) -> None:
    array[:WIDTH] = lanes


def at_most(lanes: Lanes, most: float) -> Lanes:
    return np.minimum(lanes, most)


def any_reaches(lanes: Lanes, level: float) -> bool:
    return bool(max(lanes.tolist()) >= level)
