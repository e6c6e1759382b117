"""After line 13 of Algorithm 2, for a user's own policy, whose index the agent does not know.

It holds if all of these do, with R = log₂ Θ:

- The machine keeps earning less than its peers.
- Its record has been cleared R times, and each time it went back to the same command.
- That has lasted R times as long as most of its peers took to first try their own leader.

Only peers with the same policy count. So an honest machine has about an even chance of finding the
better command after each fresh start.
"""

import math

from banditfleet_agent.comparison.explaining import Explanation, Verdict
from banditfleet_agent.comparison.state import NOBODY, State
from banditfleet_agent.evidence import gave_another

ORDER = 4
SUMMARY = "However often it starts afresh, the machine gives only one command, and a poor one."


def is_kin(state: State, machine: int, seat: int) -> bool:
    """Whether another machine with the same policy has that seat."""
    peer = state.peers[seat]
    if peer == NOBODY or peer == machine:
        return False
    return bool(state.machines[peer]["kin"] == state.machines[machine]["kin"])


def is_against(state: State, machine: int, seat: int) -> bool:
    """Whether the peer has another leader, and tried it R times sooner than this has lasted."""
    own, peer = state.machines[machine], state.peers[seat]
    if not is_kin(state, machine, seat) or state.machines[peer]["leader"] == own["repeated"]:
        return False
    took = state.first_given[peer, state.machines[peer]["leader"]]
    waited = own["cleared_at"] - own["repeated_since"]
    return bool(0 < took * math.log2(state.bets.threshold) <= waited)


def holds(state: State, machine: int) -> bool:
    own = state.machines[machine]
    if own["repeats"] <= 0 or own["repeats"] < math.log2(state.bets.threshold):
        return False
    against = others = 0
    for seat in range(len(state.peers)):
        against += is_against(state, machine, seat)
        others += is_kin(state, machine, seat)
    return 2 * against > others and not gave_another(state.evidence, machine, own["repeated"])


def explain(verdict: Verdict) -> Explanation:
    state, own = verdict.state, verdict.state.machines[verdict.machine]
    since, command, starts = (int(own[key]) for key in ("repeated_since", "repeated", "repeats"))
    seats = [s for s in range(len(state.peers)) if is_against(state, verdict.machine, s)]
    sentence = (
        f"since round {since:,} it has given only command {verdict.settings.arms[command]}, though "
        f"its record was cleared {starts} times and {len(seats)} of the others prefer another"
    )
    peers = [verdict.settings.machines[peer] for peer in sorted(state.peers[seats])]
    return sentence, {"span": [since + 1, verdict.round], "command": command, "peers": peers}
