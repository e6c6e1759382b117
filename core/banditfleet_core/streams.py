"""Named random streams, derived from one seed.

A stream is a key, and its n-th draw is a pure function of the key and n (SplitMix64; Steele, Lea
and Flood, 2014). So there is no generator state to save, and a restarted machine goes on where it
was.
"""

import hashlib
import json
import math
from typing import Any

import numpy as np

from banditfleet_core.arrays import Floats, Ints

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_MASK_64 = 2**64 - 1


def derive(seed: int, *names: str) -> int:
    """The key of the stream called `names`. It has 63 bits, so that an int64 array holds it."""
    digest = hashlib.blake2b(json.dumps([seed, *names]).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def machine_seed(seed: int, machine: str) -> int:
    return derive(seed, "machine", machine)


def wrap(number: int) -> int:
    """`number` modulo 2⁶⁴. Compiled, this is a cast to uint64."""
    return number & _MASK_64


def bits(key: int, position: int) -> int:
    """The stream's 64 bits at `position`. Both must be Python's integers, not NumPy's."""
    mixed = wrap(wrap(key) + wrap(position + 1) * _GOLDEN_GAMMA)
    mixed = wrap((mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9)
    mixed = wrap((mixed ^ (mixed >> 27)) * 0x94D049BB133111EB)
    return mixed ^ (mixed >> 31)


def uniform(key: int, position: int) -> float:
    """The stream's draw from [0, 1) at `position`."""
    return int(bits(key, position) >> 11) * 2.0**-53


def uniforms(key: int, first: int, count: int) -> Floats:
    """`uniform` at so many positions from `first` on, at a hundredth of the cost for each."""
    return uniforms_at(key, np.arange(first, first + count))


def uniforms_at(key: int, positions: Ints) -> Floats:
    unsigned: Any = positions.astype(np.uint64)
    return np.asarray(bits(key, unsigned) >> 11, np.float64) * 2.0**-53


def normal(key: int, position: int) -> float:
    """The stream's draw from N(0, 1) at `position`, by Box and Muller."""
    radius = math.sqrt(-2 * math.log1p(-uniform(key, 2 * position)))
    return radius * math.cos(2 * math.pi * uniform(key, 2 * position + 1))
