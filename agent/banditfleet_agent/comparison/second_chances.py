"""Has a machine try again, by clearing part of the record that its policy is handed.

A policy can give up on the best arm: honestly after a dark night, or because a fault hid that arm.
Then it earns less and gives no evidence either way.

A machine gets a second chance if it *lags*: its leader earns less than its peers' leaders. It also
gets one, called a *reminder*, if it *strays*: for many checks its leader is not the fleet's. The
r-th reminder takes 4·r² such checks in a row.
"""

from banditfleet_agent.comparison.peers import lags
from banditfleet_agent.comparison.state import (
    DECAY,
    EVERYTHING,
    NO_RULE,
    NOTHING,
    OWN_POLICY,
    State,
)
from banditfleet_agent.comparison.trials import undo_false_win
from banditfleet_agent.evidence import Evidence, gave_another, was_given
from banditfleet_core.arrays import Ints


def give_second_chances(state: State, judged: Ints, round: int) -> None:
    """Update the leaders and clear the records. Each machine's `cleared` says what it has lost.

    Without the built-in rules nothing is cleared, but a user's rule may still read the leaders.
    """
    _count_followers(state, judged)
    for machine in judged:
        own = state.machines[machine]
        own["cleared"] = NOTHING
        if own["repeats"] >= 0 and gave_another(state.evidence, machine, own["repeated"]):
            own["repeats"] = -1
        is_lagging = state.terms.built_in and own["rule"] == NO_RULE and lags(state, machine)
        if is_lagging and not undo_false_win(state, machine, round):
            _choose_what_to_clear(state, machine, round)
    for machine in judged:
        _update_leader(state, machine, round)
    _count_followers(state, judged)
    if not state.terms.built_in:
        return
    favourite = _commonest_leader(state, NOTHING)
    agreed = state.terms.same_arms and state.followers[favourite] >= state.quorum[0]["majority"]
    for machine in judged:
        own = state.machines[machine]
        strays = agreed and own["leader"] != favourite and own["rule"] == NO_RULE
        silent = state.roster.unreachable[machine]  # a reminder would not reach it
        own["strayed"] = own["strayed"] + 1 if strays and not silent else 0
        if own["strayed"] >= 4 * (own["reminders"] + 1) * (own["reminders"] + 1):
            own["strayed"], own["reminders"] = 0, own["reminders"] + 1
            own["cleared"] = EVERYTHING if own["cleared"] == EVERYTHING else favourite
        _clear(state, machine, own["cleared"])


def _choose_what_to_clear(state: State, machine: int, round: int) -> None:
    """Decide what to clear for a machine that lags.

    Clearing the whole record every time would let an attacker cause linear regret.
    """
    own = state.machines[machine]
    wanted = _commonest_leader(state, own["leader"])
    if own["policy"] == OWN_POLICY:
        if own["repeats"] < 0:
            own["repeated"], own["repeated_since"] = own["leader"], round
        own["repeats"] += 1
    overdue = not state.terms.same_arms and round >= 4 * own["cleared_at"]
    if own["cleared_at"] == 0 or overdue or own["repeats"] > 0:
        own["cleared"], own["cleared_at"] = EVERYTHING, round
    elif state.terms.same_arms and not _looks_dead(state.evidence, machine, wanted):
        own["cleared"] = wanted


def _looks_dead(evidence: Evidence, machine: int, command: int) -> bool:
    """Whether the machine has had failed reads, and the command has earned it nothing.

    Trying a dead arm wastes whole checks. So only reminders, which grow rarer, clear such a one.
    """
    return bool(evidence.failures[machine] > 0 and evidence.record_sums[machine, command] == 0.0)


def _update_leader(state: State, machine: int, round: int) -> None:
    """E ← 0.75·E + the command's reward sum in this check. The leader has the highest E."""
    evidence, earnings, own, leader = state.evidence, state.earnings, state.machines[machine], 0
    decay = 0.0 if own["cleared"] == EVERYTHING else DECAY
    for command in range(earnings.shape[1]):
        earned = evidence.record_sums[machine, command] - evidence.checked_sums[machine, command]
        kept = decay * earnings[machine, command] + earned
        earnings[machine, command] = kept if kept > 1e-300 else 0.0  # subnormals are slow
        if earnings[machine, command] > earnings[machine, leader]:
            leader = command
        if state.first_given[machine, command] == 0 and was_given(evidence, machine, command):
            state.first_given[machine, command] = round
    own["leader"] = leader


def _count_followers(state: State, judged: Ints) -> None:
    for command in range(len(state.followers)):
        state.followers[command] = 0
    for machine in judged:
        own = state.machines[machine]
        state.followers[own["leader"]] += own["rule"] == NO_RULE and own["probation"] == 0


def _commonest_leader(state: State, other_than: int) -> int:
    commonest, most = 0, -1
    for command in range(len(state.followers)):
        if command != other_than and state.followers[command] > most:
            commonest, most = command, state.followers[command]
    return commonest


def _clear(state: State, machine: int, what: int) -> None:
    """Clear one command from the machine's record, or EVERYTHING, or NOTHING.

    A user's policy may divide by T once it has tried each arm. So for it, a single command is
    cleared to T = S = 1.
    """
    if what != NOTHING:
        left = int(state.machines[machine]["policy"] == OWN_POLICY and what != EVERYTHING)
        for command in range(len(state.followers)):
            if what == EVERYTHING or what == command:
                state.evidence.record_counts[machine, command] = left
                state.evidence.record_sums[machine, command] = left
