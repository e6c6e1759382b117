"""After line 12 of Algorithm 2: a machine is below its peers, and beaten on every command.

No attack on commands lets a peer beat an honest machine's best arm. So this needs no majority:
min(v, `honest`) peers will do.
"""

from banditfleet_agent.comparison.explaining import Explanation, Verdict
from banditfleet_agent.comparison.peers import BELOW, beaten, below, has_quorum, is_raised
from banditfleet_agent.comparison.state import State

ORDER = 1
SUMMARY = "Whatever command the machine gives, it earns less than its peers do with their best."


def score(state: State, machine: int, seat: int) -> float:
    return min(below(state, machine, seat), beaten(state, machine, seat))


def may_be_against(state: State, machine: int, seat: int) -> bool:
    return is_raised(state, machine, seat, BELOW)


def is_against(state: State, machine: int, seat: int) -> bool:
    raised = may_be_against(state, machine, seat)
    return raised and score(state, machine, seat) >= state.bets.threshold


def holds(state: State, machine: int) -> bool:
    return has_quorum(state, machine, state.quorum[0]["trailing"], may_be_against, is_against)


def explain(verdict: Verdict) -> Explanation:
    seats = [
        s for s in range(len(verdict.state.peers)) if is_against(verdict.state, verdict.machine, s)
    ]
    sentence, figures = verdict.against(seats, only_less=True)
    if len(verdict.settings.arms) > 1 and verdict.settings.scale:
        sentence += ", and none of its arms reads as high as their best"
    elif len(verdict.settings.arms) > 1:
        sentence += ", and none of its commands earns as much as their best"
    return sentence, figures
