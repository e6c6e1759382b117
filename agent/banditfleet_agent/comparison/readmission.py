"""Puts a convicted machine back, with a clean record and on probation.

Its scores restart at 0 while their deposits go on, so the deposits of a score still add up to 1,
and the one δ covers all readmissions together. On probation it is judged, but it has no seat and
does not count in A, so readmitting a machine that is still faulty moves no quorum.
"""

from banditfleet_agent import roster
from banditfleet_agent.comparison.peers import forget, reseat, seat_peers
from banditfleet_agent.comparison.state import NO_RULE, NOBODY, NOTHING, State
from banditfleet_agent.evidence import clear_record, is_silent
from banditfleet_core.arrays import Ints

PROBATION_CHECKS = 16


def readmit(state: State, machine: int, after_round: int) -> None:
    """Call it between two batches, for a machine that is excluded or a suspect."""
    seat_peers(state)  # it may still hold the seat that it had when it was convicted
    if state.terms.panel_quorum == 0:
        reseat(state, machine)  # which clears the scores of an earlier probation
    state.waiting[machine] = False
    for seat in range(len(state.peers)):
        forget(state, machine, seat)
    for command in range(state.earnings.shape[1]):
        state.earnings[machine, command] = state.first_given[machine, command] = 0
    for command in range(state.usage.shape[1]):
        state.usage[machine, command] = 0.0
    own = state.machines[machine]
    own["won_at"] = own["false_wins"] = own["sits_out"] = 0
    own["missing_changes"] = 0.0
    own["rule"], own["cleared"], own["repeats"] = NO_RULE, NOTHING, -1
    own["leader"] = own["cleared_at"] = own["strayed"] = own["reminders"] = 0
    own["probation"] = PROBATION_CHECKS
    clear_record(state.evidence, machine)
    roster.readmit(state.roster, machine, after_round)


def serve_probation(state: State, judged: Ints) -> int:
    """Count a check for each machine on probation that gave a reward. Returns how many are done."""
    done = 0
    for machine in judged:
        own = state.machines[machine]
        if own["rule"] != NO_RULE:
            own["probation"] = 0
        elif own["probation"] > 0 and not is_silent(state.evidence, machine):
            own["probation"] -= 1
            if own["probation"] == 0:
                _seat(state, machine)
                done += 1
    return done


def _seat(state: State, machine: int) -> None:
    """Make the machine a peer again.

    On a panel it waits for an empty seat, so faulty machines never hold more seats than they drew.
    """
    if state.terms.panel_quorum == 0:
        state.peers[machine] = machine
        return
    state.waiting[machine] = True
    for seat in range(len(state.peers)):
        if state.peers[seat] == NOBODY and state.waiting[machine]:
            reseat(state, seat)
