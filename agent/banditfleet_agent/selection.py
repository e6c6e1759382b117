"""Selecting h machines uniformly in each round (Algorithm 2, lines 4 and 21)."""

from collections.abc import Sequence
from itertools import compress

from banditfleet_core.arrays import Ints
from banditfleet_core.protocol import MAX_MACHINES
from banditfleet_core.streams import uniform

BLOCK = 32
"""The most rounds drawn at once. Each is one bit of a machine's mask."""

_BITS = [bytes(byte >> bit & 1 for bit in range(8)) for byte in range(256)]


def select(key: int, first: int, last: int, pool: Sequence[int], h: int) -> dict[int, list[int]]:
    """The rounds in `first`..`last` of each machine that is selected at all.

    A round's draw depends on the key, the round and the pool alone, so batches of any size agree.
    """
    selected: dict[int, list[int]] = {machine: [] for machine in sorted(pool)}
    masks, picks = [0] * len(selected), [0] * BLOCK
    for start in range(first, last + 1, BLOCK):
        length = min(BLOCK, last + 1 - start)
        draw(key, start, length, h, masks, picks)
        numbers = list(range(start, start + length))
        for rounds, mask in zip(selected.values(), masks, strict=True):
            if mask == (1 << length) - 1:
                rounds += numbers
            elif mask:
                octets = mask.to_bytes(BLOCK // 8, "little")
                rounds += compress(numbers, b"".join(map(_BITS.__getitem__, octets)))
    return {machine: rounds for machine, rounds in selected.items() if rounds}


def select_woken_first(
    key: int, first: int, last: int, pool: Sequence[int], h: int, woken: Sequence[int]
) -> dict[int, list[int]]:
    """Each of `woken` gets round `first` and no other. The rest is drawn as by `select`."""
    if not woken:
        return select(key, first, last, pool, h)
    others = sorted(set(pool).difference(woken))
    selected = select(key, first, first, others, h - len(woken))
    for machine, rounds in select(key, first + 1, last, others, h).items():
        selected.setdefault(machine, []).extend(rounds)
    return dict(sorted((selected | {machine: [first] for machine in woken}).items()))


def draw(
    key: int, start: int, length: int, h: int, masks: list[int] | Ints, picks: list[int] | Ints
) -> None:
    """Set bit i of `masks[place]` if round `start` + i selects the machine at that place.

    This is Floyd's sampling algorithm, run for `length` rounds side by side: each step draws a
    place up to `top`, and takes `top` itself in the rounds that already have that place.
    """
    size = len(masks)
    steps = min(h, max(size - h, 0))  # where fewer sit out than play, draw those instead
    for place in range(size):
        masks[place] = 0
    for step in range(steps):
        top = size - steps + step
        for bit in range(length):  # on its own, this loop compiles to vector instructions
            picks[bit] = int(uniform(key, (start + bit) * MAX_MACHINES + step) * (top + 1))
        taken = 0
        for bit in range(length):
            place = picks[bit]
            taken |= masks[place] & 1 << bit
            masks[place] |= 1 << bit
        masks[top] |= taken
    if steps != h:
        for place in range(size):
            masks[place] ^= (1 << length) - 1
