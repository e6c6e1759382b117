"""Keeps frozen sensors from convicting sound ones. Sensors that stick together agree perfectly.

A machine is *frozen* if its rewards used to vary, and have now stayed the same for so long that
a dozen changes were to be expected. That takes 12 readings of a precise sensor, and far more of one
that often repeats itself. A command whose reward has never varied does not count.

A verdict must hold without the evidence of frozen peers. That evidence is dropped, and not just
passed over, or it would convict as soon as they vary again. Dropping evidence costs none of δ.
"""

import math

from banditfleet_agent.comparison.peers import drop_scores
from banditfleet_agent.comparison.state import NOBODY, State
from banditfleet_agent.evidence import mean_reward

_MISSING_CHANGES = 12.0
_CHANGES_TO_VARY = 4  # fewer may be steps from one steady level to another


def find_frozen(state: State) -> None:
    """Mark each machine that was frozen at any time in this check. Call it before `compare`."""
    evidence, log, first = state.evidence, state.evidence.log, 0
    for machine in range(len(state.machines)):
        state.machines[machine]["frozen"] = 0
        _note_if_frozen(state, machine, state.machines[machine]["missing_changes"])
    for number in range(log.size[0]):
        streak = log.streaks[number]
        end = first + int(streak["length"])
        _follow_streak(state, streak["machine"], streak["command"], first, end)
        first = end
    any_frozen = False
    for machine in range(len(state.machines)):
        any_frozen |= state.machines[machine]["frozen"] > 0 and not state.roster.excluded[machine]
        for command in range(state.variation.shape[1]):
            cell = state.variation[machine, command]
            if cell["changes"] >= _CHANGES_TO_VARY:
                cell["rate"] = cell["changes"] / evidence.counts[machine, command]
    for machine in range(0 if any_frozen else len(state.machines)):
        state.machines[machine]["spared"] = 0


def _follow_streak(state: State, machine: int, command: int, first: int, end: int) -> None:
    """Add up the chance that each repeated reward had of being another. A change starts afresh.

    That chance is how often the command's reward changes. It is taken as higher for a reward that
    is far from the command's mean, as when a coarse sensor drops to 0.
    """
    evidence, own, cell = state.evidence, state.machines[machine], state.variation[machine, command]
    mean = mean_reward(evidence.sums[machine, command], evidence.counts[machine, command])
    rate, last, previous = cell["rate"], cell["last"], own["last_reward"]
    missing, most, changes = own["missing_changes"], 0.0, 0
    for pull in range(first, end):
        reward = evidence.log.rewards[pull]
        if not math.isnan(reward):
            is_repeat = (reward == last) | (reward == previous)
            missing = (missing + (rate > 0.0) * max(rate, abs(reward - mean))) * is_repeat
            most = max(most, missing)
            changes += 1 - is_repeat
            last = previous = reward
    cell["changes"] += changes
    cell["last"], own["last_reward"], own["missing_changes"] = last, previous, missing
    _note_if_frozen(state, machine, most)


def _note_if_frozen(state: State, machine: int, missing_changes: float) -> None:
    if missing_changes >= _MISSING_CHANGES:
        state.machines[machine]["frozen"] = 1


def drop_frozen_evidence(state: State, machine: int) -> bool:
    """Reset all scores between the machine and frozen others. Returns whether there are any."""
    found = False
    for seat in range(len(state.peers)):
        peer = state.peers[seat]
        if peer == machine:
            for other in state.judged[: state.quorum[0]["machines"]]:
                if other != machine and state.machines[other]["frozen"]:
                    drop_scores(state, other, seat)
                    found = True
        elif peer != NOBODY and state.machines[peer]["frozen"]:
            drop_scores(state, machine, seat)
            if state.terms.panel_quorum == 0:  # on probation it has no seat, but has these scores
                drop_scores(state, peer, machine)
            found = True
    return found
