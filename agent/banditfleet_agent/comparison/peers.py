"""The scores that each machine i has against each peer j, and how many peers make a quorum.

below(i, j, k)    both gave command k
below(i, j, all)  with drift, those pairs over all k
beaten(i, j, k)   i gave k, and j its own leader
lagging(i, j)     each gave its own leader, and the two differ
above(i, j, …)    the same as below(j, i, …). It is stored only with a panel, where i may have no
                  seat, so that j has no score against it.
"""

import math
from collections.abc import Callable

from banditfleet_agent.comparison import pairs
from banditfleet_agent.comparison.frozen import leave_out_frozen
from banditfleet_agent.comparison.scores import Gains, next_deposit, pay, reset, value
from banditfleet_agent.comparison.state import NOBODY, State
from banditfleet_core.arrays import Ints
from banditfleet_core.streams import uniform

BELOW, BEATEN, ABOVE = range(3)
"""Each kind has K + 1 scores. The last is `all` for BELOW and ABOVE, and `lagging` for BEATEN."""

# `lagging` has its own bit in `raised`. It cannot share BEATEN's, which is nearly always set:
# every machine is beaten on its poor commands.
_LAGGING = 3

_Test = Callable[[State, int, int], bool]  # of a machine and a seat


def seat_peers(state: State) -> int:
    """Seat the peers and work out the quorums. Returns the length of `judged`."""
    roster, terms, judged, size, seated = state.roster, state.terms, 0, 0, 0
    for machine in range(len(state.judged)):
        if not (roster.excluded[machine] or roster.suspect[machine]):
            state.judged[judged] = machine
            judged += 1
            size += state.machines[machine]["probation"] == 0  # A
    for seat in range(len(state.peers)):
        peer = state.peers[seat]
        if peer != NOBODY and (roster.excluded[peer] or roster.suspect[peer]):
            reseat(state, seat)
        seated += state.peers[seat] != NOBODY

    majority = outvoted = max(size - terms.honest + 1, size // 2 + 1)  # any v include an honest one
    trailing = min(majority, terms.honest)
    if terms.panel_quorum > 0:
        outvoted = min(majority, max(terms.panel_quorum, seated // 2 + 1))
        share = max(2, trailing * seated // max(size, 1))
        trailing = min(trailing, outvoted if 2 * terms.honest > len(state.judged) else share)
    quorum = state.quorum[0]
    quorum["machines"], quorum["majority"] = judged, majority
    quorum["outvoted"], quorum["trailing"] = outvoted, trailing
    return judged


def slot_length(state: State) -> int:
    """L: the machines that are not excluded, divided by h and rounded."""
    playing = 0
    for machine in range(len(state.judged)):
        playing += not state.roster.excluded[machine]
    return max((2 * playing + state.terms.h) // (2 * state.terms.h), 1)


def compare(state: State, judged: Ints, round: int) -> None:
    """Pair the pulls of the check that ends with `round`, and move the scores."""
    terms, pairing, log = state.terms, state.pairing, state.evidence.log
    draw = uniform(terms.key, round)
    if terms.drift:
        first, length = round - terms.period + 1, slot_length(state)
        forced = max(state.trial[0]["forced_until"] + 1 - first, 0)
        slots = pairs.Slots(first, round, length, forced, int(draw * length))
        count = pairs.keep_first_attempts(pairing, log, judged, state.roster.returned_at, slots)
        leave_out_frozen(state, judged, count, round)
        for slot in range(count):
            pairs.set_margins(pairing, judged, slot, state.bets.tolerance)
    pairs.sort_pulls(pairing, log, terms.drift)
    if not terms.drift:
        for machine in judged:
            pairs.pack_bits(pairing, machine)
    for machine in judged:
        for seat in range(len(state.pooled)):
            state.pooled[seat] = False
        for command in range(pairing.cells.shape[1]):
            cell = pairing.cells[machine, command]
            if cell["start"] < cell["end"]:
                _compare_command(state, machine, command, draw < 0.5, round)
    if terms.drift and round > terms.trials_after:
        _forget_defeats_by_frozen(state, round)


def _forget_defeats_by_frozen(state: State, round: int) -> None:
    """If enough peers for `trailing` were frozen in this check, nobody stays beaten by them.

    A peer that is frozen at 0 beats nobody, so a dark night costs no evidence.
    """
    frozen, scores = 0, state.earnings.shape[1] + 1
    for peer in state.peers:
        frozen += peer != NOBODY and state.machines[peer]["frozen_in"] == round
    for seat in range(len(state.peers) if frozen >= state.quorum[0]["trailing"] else 0):
        if state.peers[seat] != NOBODY and state.machines[state.peers[seat]]["frozen_in"] == round:
            for machine in range(len(state.scores)):
                for number in range(BEATEN * scores, (BEATEN + 1) * scores):
                    reset(state.scores[machine, number, seat])


def _compare_command(
    state: State, machine: int, command: int, drops_surplus: bool, round: int
) -> None:
    """Pair the machine's pulls of one command with each peer's pulls of it, and of its leader.

    If either machine's chance of selection was not the others' in this check or the one before,
    only attempts of the same round are paired.
    """
    terms, pairing, bets = state.terms, state.pairing, state.bets
    own, arms = pairing.cells[machine, command], pairing.cells.shape[1]
    lately = max(round - 2 * terms.period, 0)
    for seat in range(len(state.peers)):
        peer = state.peers[seat]
        if terms.panel_quorum == 0 and state.machines[seat]["probation"] > 0:
            peer = seat  # it is no peer yet, but these scores serve as its own `above`
        if peer == NOBODY or peer == machine:
            continue
        leader = state.machines[peer]["leader"]
        surplus = int(pairing.selections[machine] - pairing.selections[peer]) * drops_surplus
        for with_leader in range(1 if leader == command else 2):
            theirs = leader if with_leader else command
            both = theirs == command and terms.same_arms and terms.panel_quorum > 0
            if terms.drift:
                exact = max(state.roster.uneven_at[machine], state.roster.uneven_at[peer]) > lately
                got = pairs.pair_by_slot(pairing, bets, own, machine, peer, theirs, exact, both)
            else:
                other = pairing.cells[peer, theirs]
                got = pairs.pair_in_order(pairing, bets, own, other, surplus, both)
            if got.number <= 0:
                continue
            state.paired_at[machine, seat] = round
            if theirs == command:
                for pooled in range(1 + terms.drift):
                    number, first = arms if pooled else command, not (pooled and state.pooled[seat])
                    _bet(state, machine, seat, BELOW, number, got.gains, got.precise_gain, first)
                    if both:
                        gains, precise = got.opposite_gains, got.opposite_precise_gain
                        _bet(state, machine, seat, ABOVE, number, gains, precise, first)
                state.pooled[seat] = True
            if theirs == leader:
                _bet(state, machine, seat, BEATEN, command, got.gains, 1.0, True)
                if theirs != command and command == state.machines[machine]["leader"]:
                    _bet(state, machine, seat, BEATEN, arms, got.gains, 1.0, True)


def _bet(
    state: State,
    machine: int,
    seat: int,
    kind: int,
    command: int,
    gains: Gains,
    precise: float,
    first: bool,
) -> None:
    """Apply the gains to one score. If they are its `first` in this check, it gets its deposit."""
    score = state.scores[machine, kind * (state.earnings.shape[1] + 1) + command, seat]
    if pay(state.bets, score, gains, precise, next_deposit(state.bets, score) if first else 0.0):
        is_lagging = kind == BEATEN and command == state.earnings.shape[1]
        state.raised[machine, seat] |= 1 << (_LAGGING if is_lagging else kind)


def reseat(state: State, seat: int) -> None:
    """Give a seat to the next machine in the draw, if any is left."""
    state.peers[seat] = NOBODY
    for peer in state.draw:
        if state.waiting[peer] and not (state.roster.excluded[peer] or state.roster.suspect[peer]):
            state.peers[seat], state.waiting[peer] = peer, False
            break
    for machine in range(len(state.scores)):
        forget(state, machine, seat)


def forget(state: State, machine: int, seat: int) -> None:
    """Drop all that is known of the machine against that seat."""
    state.raised[machine, seat] = state.paired_at[machine, seat] = 0
    for number in range(state.scores.shape[1]):
        reset(state.scores[machine, number, seat])


def is_raised(state: State, machine: int, seat: int, kind: int) -> bool:
    """Whether a score of this kind may have reached Θ. It is a quick test that saves adding up."""
    if state.peers[seat] == NOBODY:
        return False
    if kind == ABOVE and state.terms.panel_quorum == 0:
        return bool(state.raised[seat, machine] >> BELOW & 1)
    return bool(state.raised[machine, seat] >> kind & 1)


def has_quorum(state: State, machine: int, needed: int, may_be: _Test, is_against: _Test) -> bool:
    """Whether at least `needed` peers are against the machine.

    `may_be` is a quick test that never misses one. The slow `is_against` is asked only for as long
    as enough peers may still be against it.
    """
    peers = 0
    for seat in range(len(state.peers)):
        peers += may_be(state, machine, seat)
    for seat in range(len(state.peers)):
        if peers < needed:
            return False
        peers -= may_be(state, machine, seat) and not is_against(state, machine, seat)
    return bool(peers >= needed)


def below(state: State, machine: int, seat: int) -> float:
    """The mean value of the K + 1 `below` scores. At Θ or more, the machine is below that peer."""
    return _mean_value(state, machine, seat, BELOW) if state.peers[seat] != NOBODY else 0.0


def above(state: State, machine: int, seat: int) -> float:
    if state.terms.panel_quorum > 0:
        return _mean_value(state, machine, seat, ABOVE)
    return _mean_value(state, seat, machine, BELOW) if state.peers[seat] != NOBODY else 0.0


def beaten(state: State, machine: int, seat: int) -> float:
    """The least value of the K `beaten` scores."""
    arms, least = state.earnings.shape[1], math.inf
    for command in range(arms):
        least = min(least, value(state.scores[machine, BEATEN * (arms + 1) + command, seat]))
    return least if state.peers[seat] != NOBODY else 0.0


def lags(state: State, machine: int) -> bool:
    """Whether `lagging` has reached Θ with as many peers as `trailing` needs. If so, reset it."""
    lagging, peers = state.scores[machine, 2 * state.earnings.shape[1] + 1], 0
    for seat in range(len(state.peers)):
        if is_raised(state, machine, seat, _LAGGING):
            peers += value(lagging[seat]) >= state.bets.threshold
    if peers < state.quorum[0]["trailing"]:
        return False
    for seat in range(len(state.peers)):
        reset(lagging[seat])
    return True


def _mean_value(state: State, machine: int, seat: int, kind: int) -> float:
    scores, total = state.earnings.shape[1] + 1, 0.0
    for number in range(kind * scores, (kind + 1) * scores):
        total += value(state.scores[machine, number, seat])
    return float(total / scores)
