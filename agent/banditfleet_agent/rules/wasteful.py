"""After line 13 of Algorithm 2: a machine gave a command that its policy cannot have picked.

The rule compares two bounds, both from the record that the machine was handed. When a command was
last given, its index was at most index(S, T − 1). Since the last check, each command's index has
been at least index(S′, T), where S′ is its sum at that check.

The same goes for the record of a trial's forced rounds, by which only the challenger can be picked.
"""

import math

from banditfleet_agent.comparison.explaining import Explanation, Verdict
from banditfleet_agent.comparison.state import State
from banditfleet_agent.evidence import FORCED_COUNT, new_rewards
from banditfleet_core.policies import index

ORDER = 3
SUMMARY = "The machine gave a command that its own policy cannot have picked."

ROUNDING_SLACK = 0.01  # covers a device that computes its indices in single precision


def indices(state: State, machine: int) -> tuple[int, float, float]:
    """Of the commands given since the last check, the one with the lowest upper bound.

    Returns that command, its upper bound, and the highest lower bound of any command.
    """
    evidence, row = state.evidence, state.machines[machine]
    policy, exploration = row["policy"], row["exploration"]
    worst, lowest, rival = 0, math.inf, -math.inf
    for command in range(evidence.counts.shape[1]):
        count, before = evidence.record_counts[machine, command], evidence.checked_sums
        rival = max(rival, index(policy, exploration, before[machine, command], count))
        if new_rewards(evidence, machine, command) > 0:
            own = index(policy, exploration, evidence.record_sums[machine, command], count - 1)
            if own < lowest:
                worst, lowest = command, own
    return worst, lowest, rival


def forced_indices(state: State, machine: int) -> tuple[int, float, float]:
    """Like `indices`, for the forced rounds since the last check."""
    evidence, row = state.evidence, state.machines[machine]
    policy, exploration = row["policy"], row["exploration"]
    worst, lowest, rival = 0, math.inf, -math.inf
    for command in range(evidence.counts.shape[1] if evidence.forced_until[machine] else 0):
        count, total = (
            evidence.forced_counts[machine, command],
            evidence.forced_sums[machine, command],
        )
        if command == state.trial[0]["challenger"]:
            rival = index(policy, exploration, float(FORCED_COUNT), count)
        elif count > FORCED_COUNT:
            worst, lowest = command, index(policy, exploration, total, count - 1)
    return worst, lowest, rival


def worst_indices(state: State, machine: int) -> tuple[int, float, float]:
    """Those of the free rounds if they show a waste, and otherwise those of the forced ones."""
    command, own, rival = indices(state, machine)
    if is_wasteful(state, own, rival):
        return command, own, rival
    return forced_indices(state, machine)


def is_wasteful(state: State, own: float, rival: float) -> bool:
    return bool(own + ROUNDING_SLACK + state.bets.tolerance < rival)


def holds(state: State, machine: int) -> bool:
    if state.machines[machine]["policy"] < 0:
        return False
    _, own, rival = worst_indices(state, machine)
    return is_wasteful(state, own, rival)


def explain(verdict: Verdict) -> Explanation:
    command, own, rival = worst_indices(verdict.state, verdict.machine)
    arm, untried = verdict.settings.arms[command], math.isinf(rival)
    sentence = (
        f"it repeated command {arm} while another was untried, which its policy never does"
        if untried
        else f"it gave command {arm}, which its policy cannot have picked: "
        f"that index was at most {own:.3f}, and another at least {rival:.3f}"
    )
    first = verdict.round - verdict.state.terms.period + 1
    return f"since round {first:,} {sentence}", {
        "span": [first, verdict.round],
        "command": command,
        "index": float(own),
        "rival": None if untried else float(rival),
    }
