"""Named random streams, derived from one seed.

A stream is a key, and its n-th draw is a pure function of the key and n (SplitMix64; Steele, Lea
and Flood, 2014). So there is no generator state to save, and a restarted machine goes on where it
was.
"""

import hashlib
import json

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_MASK_64 = 2**64 - 1


def derive(seed: int, *names: str) -> int:
    """The key of the stream called `names`. It has 63 bits, so that an int64 array holds it."""
    digest = hashlib.blake2b(json.dumps([seed, *names]).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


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
