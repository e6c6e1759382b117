"""Selects h machines uniformly at random in each round (Algorithm 2, lines 4 and 21).

For speed, rounds are drawn a block at a time. The result for a block is one integer for each
machine, its *mask*, whose bit i says whether the block's round i selects that machine.
"""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from itertools import compress

import numpy as np

from banditfleet_core.arrays import Ints
from banditfleet_core.streams import uniform

BLOCK = 32  # the most rounds in a block

# See `position_of`. Every stored run's selections depend on these two.
_DRAWS_IN_A_ROW = 10_000
_PAGE = 2**44  # more positions than the rows of the longest run take

_MOST_INTERPRETED = 200  # machines in a pool; for a larger one, `draw` is compiled

# Each byte's eight bits, lowest first.
_BITS = [bytes(byte >> bit & 1 for bit in range(8)) for byte in range(256)]


def select(key: int, first: int, last: int, pool: Sequence[int], h: int) -> dict[int, list[int]]:
    """By machine, the rounds from `first` to `last` that select it. One with none is left out.

    A round's selection depends only on the key, the round and the pool, not on the batch's size.
    """
    selected: dict[int, list[int]] = {machine: [] for machine in sorted(pool)}
    for start in range(first, last + 1, BLOCK):
        length = min(BLOCK, last + 1 - start)
        masks = _masks(key, start, length, h, len(selected))
        block = list(range(start, start + length))
        for rounds, mask in zip(selected.values(), masks, strict=True):
            if mask == (1 << length) - 1:
                rounds += block
            elif mask:
                bits = b"".join(map(_BITS.__getitem__, mask.to_bytes(BLOCK // 8, "little")))
                rounds += compress(block, bits)
    return {machine: rounds for machine, rounds in selected.items() if rounds}


def select_woken_first(
    key: int, first: int, last: int, pool: Sequence[int], h: int, woken: Sequence[int]
) -> dict[int, list[int]]:
    """Like `select`, but each machine in `woken` gets round `first`, with no draw, and no other."""
    if not woken:
        return select(key, first, last, pool, h)
    others = sorted(set(pool).difference(woken))
    selected = select(key, first, first, others, h - len(woken))
    for machine, rounds in select(key, first + 1, last, others, h).items():
        selected.setdefault(machine, []).extend(rounds)
    return dict(sorted((selected | {machine: [first] for machine in woken}).items()))


def prepare_selection(machines: int) -> None:
    """Compile now what a fleet of this size needs, so that its first batch does not wait."""
    if machines > _MOST_INTERPRETED:
        _compiled_draw()


def _masks(key: int, start: int, length: int, h: int, size: int) -> list[int]:
    if size > _MOST_INTERPRETED and (compiled_draw := _compiled_draw()):
        array = np.empty(size, np.int64)
        compiled_draw(key, start, length, h, array, np.empty(BLOCK, np.int64))
        return list(array.tolist())
    masks = [0] * size
    draw(key, start, length, h, masks, [0] * BLOCK)
    return masks


@cache
def _compiled_draw() -> Callable[[int, int, int, int, Ints, Ints], None] | None:
    if not find_spec("numba"):  # a 32-bit Raspberry Pi has none
        return None
    from banditfleet_agent.jit.kernels import Kernel

    array = np.empty(BLOCK, np.int64)
    return Kernel(draw, compile_s=1.5).compiled_for(0, 0, 0, 0, array, array)


def position_of(round: int, number: int) -> int:
    """Where in a stream a round's draw with this number is.

    Each round has a row of draws. If it needs more, it gets the same row of further pages.
    """
    return number // _DRAWS_IN_A_ROW * _PAGE + round * _DRAWS_IN_A_ROW + number % _DRAWS_IN_A_ROW


def draw(
    key: int, start: int, length: int, h: int, masks: list[int] | Ints, picks: list[int] | Ints
) -> None:
    """Fill `masks`, which has one entry for each machine in the pool, for one block of rounds.

    `picks` is scratch space. This is Floyd's sampling algorithm, run for `length` rounds side by
    side. Each step picks a position from 0 to `top`. In the rounds that have already chosen that
    position, it chooses `top` instead.
    """
    size = len(masks)
    steps = min(h, max(size - h, 0))  # if fewer machines are left out than selected, draw those
    for position in range(size):
        masks[position] = 0
    for step in range(steps):
        top = size - steps + step
        first = position_of(start, step)
        for bit in range(length):  # a loop of its own, so that it compiles to vector instructions
            picks[bit] = int(uniform(key, first + bit * _DRAWS_IN_A_ROW) * (top + 1))
        already_chosen = 0
        for bit in range(length):
            position = picks[bit]
            already_chosen |= masks[position] & (1 << bit)
            masks[position] |= 1 << bit
        masks[top] |= already_chosen
    if steps != h:  # the machines that were drawn are those to leave out
        for position in range(size):
            masks[position] ^= (1 << length) - 1
