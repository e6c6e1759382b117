"""Pairing one check's pulls between two machines. Pulls that are left over are dropped.

Without drift, a machine's m-th pull of a command goes with its peer's m-th. With drift, the rounds
are cut into slots, and only each machine's first attempt in a slot is paired. A secret draw U moves
the pairing at each check, or an attacker could cheat on just the pulls that are never paired.

A *cell* is one machine's rewards from one command. The loops over pulls avoid branches that depend
on a reward, since a mispredicted branch costs more than the bet itself.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditfleet_agent.comparison.scores import (
    BITS,
    MOST_GAIN,
    Bets,
    Gains,
    no_gains,
    of_counts,
    precise_factor,
    times,
    with_pair,
)
from banditfleet_agent.evidence import Log
from banditfleet_agent.jit.views import numbers_of
from banditfleet_core.arrays import Floats, Ints

_EMPTY, _FAILED = -2, -1  # in place of a slot's command
_FEWEST_FOR_A_MARGIN = 3
_MOST_TO_SORT = 12
_ALL_BITS = (1 << BITS) - 1

_CELL = np.dtype([("start", int), ("end", int), ("binary", bool)], align=True)
_ATTEMPT = np.dtype(
    [
        ("command", int),
        ("reward", float),
        ("margin", float),
        ("round", np.int32),
        ("pull", np.int32),  # its place in the log
    ]
)


class Pairs(NamedTuple):
    """What some pairs multiply the stakes by, in the bet that y exceeds x and in the opposite bet.

    The opposite gains are worked out only if the caller asks for `both`.
    """

    number: int
    gains: Gains
    opposite_gains: Gains
    precise_gain: float
    opposite_precise_gain: float


class Pairing(NamedTuple):
    """One check's rewards, sorted by machine, command and time."""

    cells: NDArray[np.void]  # by machine and command: where its rewards are, and if all are 0 or 1
    rewards: Floats
    places: NDArray[np.int32]  # by reward: which selection gave it, or with drift which slot
    bits: Ints  # by reward, if all are 0 or 1: it and the following ones, as the bits of a word
    selections: Ints  # by machine: how often it was selected
    rows: Ints  # by machine, where its slots begin in `attempts`
    attempts: NDArray[np.void]  # each slot's first attempt
    # For each command, a linked list of the machines that gave it in one slot:
    last_giver: Ints  # by command: the head of its list
    earlier_giver: Ints  # by machine: the next in its list
    sample: Floats  # scratch space
    paired: Ints  # lists the rewards of one cell that have a pair


class Slots(NamedTuple):
    """How a check's rounds are cut. A trial's forced rounds come first, and are not shifted."""

    first: int
    last: int
    length: int  # L
    forced: int  # the number of forced rounds
    shift: int  # ⌊U·L⌋


def new_pairing(machines: int, arms: int, pulls: int, *, drift: bool) -> Pairing:
    return Pairing(
        cells=np.zeros((machines, arms), _CELL),
        rewards=np.zeros(pulls),
        places=np.zeros(pulls, np.int32),
        bits=np.zeros(0 if drift else pulls, np.int64),
        selections=np.zeros(machines, np.int64),
        rows=np.zeros(machines, np.int64),
        attempts=np.zeros(2 * (pulls + machines) if drift else 0, _ATTEMPT),
        last_giver=np.full(arms + 2, -1, np.int64),  # the last two are for _EMPTY and _FAILED
        earlier_giver=np.zeros(machines, np.int64),
        sample=np.zeros(machines),
        paired=np.zeros(pulls if drift else 0, np.int64),
    )


def sort_pulls(pairing: Pairing, log: Log, by_slot: bool) -> None:
    """Sort the log's rewards into cells. With `by_slot`, call `keep_first_attempts` first."""
    cells, selections = pairing.cells, pairing.selections
    rewards, places = numbers_of(pairing.rewards), numbers_of(pairing.places)
    logged, rounds = numbers_of(log.rewards), numbers_of(log.rounds)
    for machine in range(cells.shape[0]):
        selections[machine] = 0
        for command in range(cells.shape[1]):
            cells[machine, command]["end"] = 0
    for number in range(log.size[0]):
        streak = log.streaks[number]
        cells[streak["machine"], streak["command"]]["end"] += streak["length"]
    start = 0
    for machine in range(cells.shape[0]):
        for command in range(cells.shape[1]):
            cell = cells[machine, command]
            length = int(cell["end"])
            cell["start"] = cell["end"] = start
            start += length
    first = 0
    for number in range(log.size[0]):
        streak = log.streaks[number]
        machine, length = int(streak["machine"]), int(streak["length"])
        cell = cells[machine, streak["command"]]
        end, selection = int(cell["end"]), int(selections[machine]) - first
        for pull in range(first, first + length):
            reward = logged[pull]
            rewards[end], places[end] = reward, rounds[pull] if by_slot else selection + pull
            end += not math.isnan(reward)
        cell["end"] = end
        selections[machine] += length
        first += length


def pack_bits(pairing: Pairing, machine: int) -> None:
    """Fill `bits` for a machine's cells, and note for each whether all its rewards are 0 or 1."""
    rewards, bits = numbers_of(pairing.rewards), numbers_of(pairing.bits)
    for command in range(pairing.cells.shape[1]):
        cell, word, binary = pairing.cells[machine, command], 0, True
        for pull in range(int(cell["end"]) - 1, int(cell["start"]) - 1, -1):
            reward = rewards[pull]
            is_one = reward == 1.0
            bits[pull] = word = (word << 1 | is_one) & _ALL_BITS
            binary &= is_one | (reward == 0.0)
        cell["binary"] = binary


def pair_in_order(
    pairing: Pairing, bets: Bets, own: Any, other: Any, surplus: int, both: bool
) -> Pairs:
    """Pair the rewards of two cells in order.

    The first `surplus` selections of `own` are left out, or if it is negative, those of `other`.
    """
    x, y = _skip(pairing, own, surplus), _skip(pairing, other, -surplus)
    pairs = min(int(own["end"]) - x, int(other["end"]) - y)
    gains = opposite = no_gains(bets)
    if own["binary"] and other["binary"]:
        for pair in range(0, pairs, BITS):
            length = min(BITS, pairs - pair)
            mask = (1 << length) - 1
            xs, ys = int(pairing.bits[x + pair]) & mask, int(pairing.bits[y + pair]) & mask
            losses, wins = ones(xs & ~ys), ones(ys & ~xs)
            more = of_counts(bets, losses, length - losses - wins, wins)
            gains = times(gains, more) if pair else more
            if both:
                more = of_counts(bets, wins, length - losses - wins, losses)
                opposite = times(opposite, more) if pair else more
    else:
        rewards = numbers_of(pairing.rewards)
        for pair in range(pairs):
            difference = rewards[y + pair] - rewards[x + pair]
            gains = with_pair(gains, bets, difference)
            if both:
                opposite = with_pair(opposite, bets, -difference)
    return Pairs(pairs, gains, opposite, 1.0, 1.0)


def pair_by_slot(
    pairing: Pairing,
    bets: Bets,
    own: Any,
    machine: int,
    peer: int,
    command: int,
    exact: bool,
    both: bool,
) -> Pairs:
    """Pair the machine's cell `own` with the slots in which the peer gave `command`.

    If `exact`, both attempts must be of the same round. Such pairs are fair even if the two
    machines had different chances of being selected.
    """
    attempts, pairs = pairing.attempts, 0
    row, own_row, given = pairing.rows[peer], pairing.rows[machine], pairing.cells[peer, command]
    for pull in range(own["start"], own["end"] if given["start"] < given["end"] else 0):
        slot = pairing.places[pull]
        is_pair = attempts[row + slot]["command"] == command
        if exact:
            is_pair &= attempts[row + slot]["round"] == attempts[own_row + slot]["round"]
        pairing.paired[pairs] = pull
        pairs += int(is_pair)
    gains = opposite = no_gains(bets)
    precise = opposite_precise = 1.0
    for pair in range(pairs):
        pull = pairing.paired[pair]
        attempt = attempts[row + pairing.places[pull]]
        x, y = float(pairing.rewards[pull]), float(attempt["reward"])
        gains = with_pair(gains, bets, y - x)
        # A reading at an end of the range may be a coarse sensor's, whose errors are large.
        inside, margin = (min(x, y) > 0.0) & (max(x, y) < 1.0), float(attempt["margin"])
        precise = _with_precise_pair(precise, inside & (y - x > margin), margin)
        if both:
            opposite, won = with_pair(opposite, bets, x - y), inside & (x - y > margin)
            opposite_precise = _with_precise_pair(opposite_precise, won, margin)
    return Pairs(pairs, gains, opposite, precise, opposite_precise)


def _with_precise_pair(gain: float, won: bool, margin: float) -> float:
    """With no margin there is no bet."""
    return float(min(gain * (precise_factor(won) if margin > 0.0 else 1.0), MOST_GAIN))


def keep_first_attempts(
    pairing: Pairing, log: Log, machines: Ints, returned_at: Ints, slots: Slots
) -> int:
    """Cut the check's rounds into slots, and return their number.

    This changes the log: each round is replaced by its slot, and each reward by NaN unless it is
    from a machine's first attempt in its slot.
    """
    length, first_free = slots.length, slots.first + slots.forced
    forced_slots = (slots.forced + length - 1) // length
    # The free slots are counted on from the forced ones, as if slot 0 had begun in this round.
    free_start = first_free - slots.shift - forced_slots * length
    count = (slots.last - free_start) // length + 1
    for machine in range(len(pairing.rows)):
        pairing.rows[machine] = -1
    for row in range(len(machines)):
        machine = machines[row]
        pairing.rows[machine] = row * count
        for slot in range(count):
            # A machine that came back within a slot could not be selected in its early rounds.
            start = slots.first if slot < forced_slots else free_start
            late = max(start + slot * length, 1) <= returned_at[machine]
            pairing.attempts[row * count + slot]["command"] = _FAILED if late else _EMPTY
    first = 0
    for number in range(log.size[0]):
        streak = log.streaks[number]
        row, end = pairing.rows[streak["machine"]], first + int(streak["length"])
        for pull in range(first, end):
            round, reward = int(log.rounds[pull]), log.rewards[pull]
            slot = (round - (slots.first if round < first_free else free_start)) // length
            log.rounds[pull], log.rewards[pull] = slot, math.nan
            attempt = pairing.attempts[max(row, 0) + slot]
            if row >= 0 and attempt["command"] == _EMPTY:
                attempt["command"] = _FAILED if math.isnan(reward) else streak["command"]
                attempt["reward"] = log.rewards[pull] = reward
                attempt["round"], attempt["pull"] = round, pull
        first = end
    return count


def leave_out(log: Log, attempt: Any) -> None:
    """Pair one of the first attempts with nothing, as if its read had failed."""
    attempt["command"], log.rewards[attempt["pull"]] = _FAILED, math.nan


def set_margins(pairing: Pairing, machines: Ints, slot: int, tolerance: float) -> None:
    """Give each attempt in a slot the margin of all rewards that its command got in that slot.

    If those are too few, the margin is 0.
    """
    attempts, last_giver, earlier_giver = (
        pairing.attempts,
        pairing.last_giver,
        pairing.earlier_giver,
    )
    for machine in machines:
        command = attempts[pairing.rows[machine] + slot]["command"]
        earlier_giver[machine], last_giver[command] = last_giver[command], machine
    last_giver[_EMPTY] = last_giver[_FAILED] = -1
    for machine in machines:
        command = attempts[pairing.rows[machine] + slot]["command"]
        if last_giver[command] < 0:
            continue
        giver, size = last_giver[command], 0
        while giver >= 0:
            pairing.sample[size] = attempts[pairing.rows[giver] + slot]["reward"]
            giver, size = earlier_giver[giver], size + 1
        width = margin(pairing.sample, size, tolerance) if size >= _FEWEST_FOR_A_MARGIN else 0.0
        giver, last_giver[command] = last_giver[command], -1
        while giver >= 0:
            attempts[pairing.rows[giver] + slot]["margin"] = width
            giver = earlier_giver[giver]


def margin(sample: Floats, size: int, tolerance: float) -> float:
    """The margin of the first `size` rewards in `sample`, which it overwrites."""
    middle = _lower_median(sample, size)
    for place in range(size):
        sample[place] = abs(sample[place] - middle)
    return float(margin_of(_lower_median(sample, size), tolerance))


def _lower_median(sample: Floats, size: int) -> float:
    """It reorders `sample`. A small one is sorted by min and max alone, with no branches."""
    if size > _MOST_TO_SORT:
        return smallest(sample, size, (size + 1) // 2)
    for end in range(1, size):
        highest = sample[end]
        for place in range(end):
            other = sample[place]
            sample[place], highest = min(other, highest), max(other, highest)
        sample[end] = highest
    return float(sample[(size - 1) // 2])


def margin_of(spread: Any, tolerance: float) -> Any:
    """ε + 5·spread, where the spread is the lower median of the distances from the lower median."""
    return tolerance + 5.0 * spread + 1e-9


def smallest(sample: Floats, size: int, rank: int) -> float:
    """The `rank`-th smallest of the first `size`, by quickselect. It reorders `sample`.

    `np.partition` would do, but takes long to compile.
    """
    wanted, low, high = rank - 1, 0, size - 1
    while low < high:
        pivot = sample[wanted]
        left, right = low, high
        while left <= right:
            while sample[left] < pivot:
                left += 1
            while pivot < sample[right]:
                right -= 1
            if left <= right:
                sample[left], sample[right] = sample[right], sample[left]
                left, right = left + 1, right - 1
        if right < wanted:
            low = left
        if wanted < left:
            high = right
    return float(sample[wanted])


def ones(word: int) -> int:
    """The number of bits that are set."""
    count = 0
    while word:  # LLVM turns this into one instruction
        word &= word - 1
        count += 1
    return count


def _skip(pairing: Pairing, cell: Any, selections: int) -> int:
    """The place of the cell's first reward that came after its machine's first `selections`."""
    start = int(cell["start"])
    if selections <= 0:
        return start
    pull = min(start + selections, int(cell["end"]))
    while pull > start and pairing.places[pull - 1] >= selections:
        pull -= 1
    return pull
