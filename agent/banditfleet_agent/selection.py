"""Selects h machines uniformly at random in each round (Algorithm 2, lines 4 and 21).

For speed, rounds are drawn a block at a time. The result for a block is one integer for each
machine, its *mask*, whose bit i says whether the block's round i selects that machine.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from banditfleet_core.arrays import Ints
from banditfleet_core.streams import uniform, uniforms_at

BLOCK = 32  # the most rounds in a block

# See `position_of`. Every stored run's selections depend on these two.
_DRAWS_IN_A_ROW = 10_000
_PAGE = 2**44  # more positions than the rows of the longest run take

_FEWEST_PICKS_FOR_NUMPY = 40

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


def _masks(key: int, start: int, length: int, h: int, size: int) -> list[int]:
    """What `draw` gives. In plain Python it is far quicker to have NumPy make all the picks."""
    masks, steps = [0] * size, _steps(h, size)
    if steps * length < _FEWEST_PICKS_FOR_NUMPY:
        draw(key, start, length, h, masks, [0] * BLOCK)
        return masks
    step = np.arange(steps)[:, None]
    draws = uniforms_at(key, position_of(start + np.arange(length), step))
    rows = (draws * (size - steps + step + 1)).astype(np.int64).tolist()
    for top, picks in enumerate(rows, size - steps):
        _choose(masks, picks, length, top)
    _invert_if_left_out(masks, length, h)
    return masks


def position_of(round: Any, number: Any) -> Any:
    """Where in a stream a round's draw with this number is. Both may be arrays.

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
    steps = _steps(h, size)
    for position in range(size):
        masks[position] = 0
    for step in range(steps):
        top = size - steps + step
        first = position_of(start, step)
        for bit in range(length):  # a loop of its own, so that it compiles to vector instructions
            picks[bit] = int(uniform(key, first + bit * _DRAWS_IN_A_ROW) * (top + 1))
        _choose(masks, picks, length, top)
    _invert_if_left_out(masks, length, h)


def _steps(h: int, size: int) -> int:
    """If fewer machines are left out than selected, those are drawn."""
    return min(h, max(size - h, 0))


def _choose(masks: list[int] | Ints, picks: list[int] | Ints, length: int, top: int) -> None:
    already_chosen = 0
    for bit in range(length):
        position, flag = picks[bit], 1 << bit
        already_chosen |= masks[position] & flag
        masks[position] |= flag
    masks[top] |= already_chosen


def _invert_if_left_out(masks: list[int] | Ints, length: int, h: int) -> None:
    if _steps(h, len(masks)) != h:
        for position in range(len(masks)):
            masks[position] ^= (1 << length) - 1
