"""Keeps frozen sensors from convicting sound ones. Sensors that stick together agree perfectly.

A machine is *frozen* once its reward has stayed the same for so long that a dozen changes were to
be expected. That takes 12 readings of a precise sensor, and far more of one that often repeats
itself. While v peers are frozen, their attempts are not paired. Fewer cannot outvote anyone, and
their pairs are what convicts them. They may still be enough for `trailing`, which `peers` prevents.

Whether an attempt is left out follows from the earlier slots alone, so the guarantee stands.
"""

import math

from banditfleet_agent.comparison.pairs import leave_out
from banditfleet_agent.comparison.state import State
from banditfleet_agent.evidence import mean_reward
from banditfleet_core.arrays import Ints

FROZEN_AT = 12.0  # missing changes
_CHANGES_TO_VARY = 4  # fewer may be steps from one steady level to another
_CHANCE_OF_LEAVING_ZERO = 0.5  # for a command that has never varied


def leave_out_frozen(state: State, judged: Ints, slots: int, round: int) -> None:
    """Go through the check's first attempts, slot by slot. Call it before they are sorted."""
    pairing, frozen = state.pairing, 0
    for machine in judged:
        frozen += _is_frozen_peer(state, machine)
    for slot in range(slots):
        is_quorum = frozen >= state.quorum[0]["majority"] and round > state.terms.trials_after
        could_convict = frozen >= state.quorum[0]["trailing"]
        lowest, highest = math.inf, -math.inf
        for machine in judged:
            attempt = pairing.attempts[pairing.rows[machine] + slot]
            if attempt["command"] >= 0:
                reward = float(attempt["reward"])
                lowest, highest = min(lowest, reward), max(highest, reward)
                was_frozen = _is_frozen_peer(state, machine)
                _count_missing_change(state, machine, attempt["command"], reward)
                if _is_frozen_peer(state, machine):
                    frozen += 1
                    if reward > 0.0:
                        state.machines[machine]["frozen_in"] = round
                frozen -= int(was_frozen)
                if is_quorum and was_frozen:
                    leave_out(state.evidence.log, attempt)
        differ = highest - lowest > state.bets.tolerance
        state.unheard_dissent[0] = (state.unheard_dissent[0] + differ) * could_convict
    for machine in judged:
        _update_habits(state, machine)


def _is_frozen_peer(state: State, machine: int) -> bool:
    """A machine on probation is no peer, so it makes no quorum."""
    own = state.machines[machine]
    return bool((own["missing_changes"] >= FROZEN_AT) & (own["probation"] == 0))


def _count_missing_change(state: State, machine: int, command: int, reward: float) -> None:
    """Add up the chance that each repeated reward had of being another. A change starts afresh.

    That chance is how often the command's reward changes. It is taken as higher for a reward far
    from the command's mean, as when a coarse sensor drops to 0. A command that has never varied may
    be a perfect link's, so it counts only at 0, where it may be a sensor that was never plugged in.
    """
    own, habit = state.machines[machine], state.habits[machine, command]
    is_repeat = (reward == habit["last"]) | (reward == own["last_reward"])
    chance = max(habit["rate"], abs(reward - habit["mean"]))
    if habit["rate"] == 0.0:
        chance = _CHANCE_OF_LEAVING_ZERO * (reward == 0.0)
    own["missing_changes"] = (own["missing_changes"] + chance) * is_repeat
    habit["attempts"] += 1
    habit["changes"] += 1 - is_repeat
    habit["last"] = own["last_reward"] = reward


def _update_habits(state: State, machine: int) -> None:
    sums, counts = state.evidence.sums, state.evidence.counts
    for command in range(state.habits.shape[1]):
        habit = state.habits[machine, command]
        if habit["changes"] >= _CHANGES_TO_VARY:
            habit["rate"] = habit["changes"] / habit["attempts"]
            habit["mean"] = mean_reward(sums[machine, command], counts[machine, command])
