"""Follows the best arm as it changes, by having each machine try another arm now and then.

A UCB policy trusts its whole record, so an old one takes months to leave an arm that has died. In a
*trial*, a machine is made to command the *challenger* in the first slots of each check. Those
*forced* rewards are set against the next ones from its *incumbent*, the command that it mostly
gives. If the challenger wins, the two arms swap places in the machine's record.

A machine is compared only with itself, so a trial needs no trust in any other. See
docs/internals/trials.md.
"""

import math

from banditfleet_agent.comparison.peers import slot_length
from banditfleet_agent.comparison.state import DECAY, NO_RULE, NOTHING, State
from banditfleet_agent.evidence import force, mean_reward, new_rewards
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.policies import POLICIES

_CHECKS_BETWEEN, _SLOTS_BETWEEN = 8, 256  # from one trial's start to the next's, at least
_LONGEST_CHECKS, _LONGEST_SLOTS = 16, 512
_TO_WIN = 12.0  # between equal arms, D² ≥ 12·Q has a chance of about e⁻⁶ at each check
_CHECKS_TO_UNDO = 64

# A device that sleeps or is late may read so seldom that no forced reward ever finds a partner. It
# would then lose a quarter of its pulls to trials that cannot end. This C is four attempts a check.
_LEAST_USAGE_IF_UNEVEN = 16.0

_BUILT_IN_POLICIES = len(POLICIES)
_MOST_DOUBLINGS = 30
_NONE = -1


def pair_forced_pulls(state: State) -> None:
    """Add this check's differences to each machine's D and Q. Call it before `compare`.

    Each forced reward goes with the next unused reward of the incumbent. A failed read counts as 0.
    Until it has a partner, it waits in its machine's queue, which is a list linked through
    `next_in_queue`.
    """
    log, forced_until, first = state.evidence.log, state.evidence.forced_until, 0
    heads, tails, next_in_queue = state.queues[0], state.queues[1], state.next_in_queue
    for machine in range(len(heads)):
        heads[machine] = _NONE
    for number in range(log.size[0] if state.trial[0]["forced_until"] else 0):
        streak = log.streaks[number]
        machine, end = int(streak["machine"]), first + int(streak["length"])
        own = state.machines[machine]
        for pull in range(first, end):
            if log.rounds[pull] <= forced_until[machine]:
                if streak["command"] == state.trial[0]["challenger"]:
                    if heads[machine] == _NONE:
                        heads[machine] = pull
                    else:
                        next_in_queue[tails[machine]] = pull
                    tails[machine], next_in_queue[pull] = pull, _NONE
            elif heads[machine] == _NONE or streak["command"] != own["incumbent"]:
                break
            else:
                difference = _earned(log.rewards[heads[machine]]) - _earned(log.rewards[pull])
                heads[machine] = next_in_queue[heads[machine]]
                own["lead"] += difference
                own["squares"] += difference * difference
        first = end


def _earned(reward: float) -> float:
    return 0.0 if math.isnan(reward) else float(reward)


def advance_trial(state: State, judged: Ints, round: int) -> None:
    """After a check's verdicts: decide the trial, and say who is forced in the next check.

    A machine's `replaced` is then the incumbent that has lost, or NOTHING.
    """
    trial, length = state.trial[0], slot_length(state)
    slots = state.terms.period // length
    trial["checks"] += 1
    trial["slots"] += slots
    is_too_long = trial["checks"] >= _LONGEST_CHECKS and trial["slots"] >= _LONGEST_SLOTS
    taking_part = 0
    for machine in judged:
        _update_incumbent(state, machine)
        state.machines[machine]["replaced"] = NOTHING
        if state.evidence.forced_until[machine] > 0:
            if _is_decided(state, machine, round) or is_too_long:
                state.evidence.forced_until[machine] = 0
            else:
                taking_part += 1
    is_due = trial["checks"] >= _CHECKS_BETWEEN and trial["slots"] >= _SLOTS_BETWEEN
    if taking_part == 0 and is_due and round > state.terms.trials_after:
        taking_part = _begin_trial(state, judged, round)
    forced_slots = min(1 << min(trial["checks"], _MOST_DOUBLINGS), max(slots // 4, 1))
    trial["forced_until"] = round + forced_slots * length if taking_part else 0
    for machine in judged:
        if state.evidence.forced_until[machine] > 0:
            force(state.evidence, machine, trial["challenger"], trial["forced_until"])


def end_trial(state: State) -> None:
    """End the trial for every machine, with no winner."""
    state.trial["forced_until"] = state.evidence.forced_until[:] = 0
    state.machines["replaced"] = NOTHING


def _update_incumbent(state: State, machine: int) -> None:
    """C ← 0.75·C + the command's attempts that were not forced. The incumbent has the highest C."""
    evidence, usage, incumbent = state.evidence, state.usage, 0
    for command in range(usage.shape[1]):
        attempts = new_rewards(evidence, machine, command) + evidence.new_failures[machine, command]
        kept = DECAY * usage[machine, command] + attempts
        usage[machine, command] = kept if kept > 1e-300 else 0.0  # subnormals are slow
        if usage[machine, command] > usage[machine, incumbent]:
            incumbent = command
    state.machines[machine]["incumbent"] = incumbent


def _begin_trial(state: State, judged: Ints, round: int) -> int:
    """Take the next arm as the challenger. Returns how many machines take part."""
    trial, taking_part = state.trial[0], 0
    trial["challenger"] = trial["begun"] % state.usage.shape[1]
    trial["begun"] += 1
    trial["checks"] = trial["slots"] = 0
    for machine in judged:
        own = state.machines[machine]
        is_uneven = state.roster.uneven_at[machine] > max(round - 2 * state.terms.period, 0)
        least_usage = _LEAST_USAGE_IF_UNEVEN if is_uneven else 0.0
        if own["sits_out"] > 0:
            own["sits_out"] -= 1
        elif (
            0 <= own["policy"] < _BUILT_IN_POLICIES
            and _can_go_on(state, machine)
            and state.usage[machine, own["incumbent"]] > least_usage
        ):
            own["lead"] = own["squares"] = 0.0
            state.evidence.forced_until[machine] = round  # until `force` gives the real round
            taking_part += 1
    return taking_part


def _can_go_on(state: State, machine: int) -> bool:
    """An unreachable machine is let go, since it would hold up the next trial for all others."""
    own = state.machines[machine]
    is_in_play = own["rule"] == NO_RULE and not state.roster.unreachable[machine]
    return bool(is_in_play and own["incumbent"] != state.trial[0]["challenger"])


def _is_decided(state: State, machine: int, round: int) -> bool:
    """Whether the trial is over for the machine. If the challenger has won, it switches."""
    own = state.machines[machine]
    if not _can_go_on(state, machine) or own["lead"] < 0.0:
        return True
    has_won = own["lead"] > 0.0 and own["lead"] * own["lead"] >= _TO_WIN * own["squares"]
    if has_won:
        own["won_at"], own["loser"] = round, own["incumbent"]
        own["losers_mean"] = _incumbents_mean(state, machine)
        _switch(state, machine, state.trial[0]["challenger"])
    return bool(has_won)


def undo_false_win(state: State, machine: int, round: int) -> bool:
    """For a machine that lags: switch back if it has earned less since its last win than before.

    A faulty machine can win every trial by spoiling a few pulls, too few for a verdict, and then
    waste many on a poor arm. So after its r-th false win, a machine sits out r² trials.
    """
    own, won_at = state.machines[machine], state.machines[machine]["won_at"]
    if not state.terms.trials or won_at in (0, round):  # if it has just won, the loser lagged
        return False
    own["won_at"] = 0
    is_recent = round - won_at <= _CHECKS_TO_UNDO * state.terms.period
    is_false = is_recent and _incumbents_mean(state, machine) < own["losers_mean"]
    if not is_false or own["incumbent"] == own["loser"]:
        return False
    own["false_wins"] += 1
    own["sits_out"] = own["false_wins"] * own["false_wins"]
    state.evidence.forced_until[machine] = 0
    _switch(state, machine, own["loser"])
    return True


def _incumbents_mean(state: State, machine: int) -> float:
    """E/C, where E is as it will be after this check."""
    evidence, cell = state.evidence, (machine, state.machines[machine]["incumbent"])
    earned = evidence.record_sums[cell] - evidence.checked_sums[cell]
    return mean_reward(DECAY * state.earnings[cell] + earned, state.usage[cell])


def _switch(state: State, machine: int, challenger: int) -> None:
    """Swap its T, S, E and C with the incumbent's, and what this check has yet to add to them."""
    evidence, incumbent = state.evidence, state.machines[machine]["incumbent"]
    for counts in evidence.record_counts, evidence.checked_counts, evidence.new_failures:
        _swap(counts, machine, incumbent, challenger)
    for sums in evidence.record_sums, evidence.checked_sums, state.earnings, state.usage:
        _swap(sums, machine, incumbent, challenger)
    state.machines[machine]["incumbent"] = challenger
    state.machines[machine]["replaced"] = incumbent


def _swap(table: Ints | Floats, machine: int, one: int, other: int) -> None:
    table[machine, one], table[machine, other] = table[machine, other], table[machine, one]
