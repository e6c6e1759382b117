"""After lines 15 and 18 of Algorithm 2: v peers earn more, or less, with the same commands.

Any v peers include an honest one. It applies only where honest machines have the same arms.

A panel may hold too few honest machines for its quorum. But its members are compared with the whole
fleet, which can outvote the faulty ones, and others then take their seats.
"""

from banditfleet_agent.comparison.explaining import Explanation, Verdict
from banditfleet_agent.comparison.peers import ABOVE, BELOW, above, below, has_quorum, is_raised
from banditfleet_agent.comparison.state import State

ORDER = 2
SUMMARY = "So many peers dispute what the machine's commands earn that one of them must be honest."


def score(state: State, machine: int, seat: int) -> float:
    if not state.terms.same_arms:
        return 0.0
    return max(below(state, machine, seat), above(state, machine, seat))


def may_be_against(state: State, machine: int, seat: int) -> bool:
    return is_raised(state, machine, seat, BELOW) or is_raised(state, machine, seat, ABOVE)


def is_against(state: State, machine: int, seat: int) -> bool:
    raised = may_be_against(state, machine, seat)
    return raised and score(state, machine, seat) >= state.bets.threshold


def holds(state: State, machine: int) -> bool:
    if _peers_outvote(state, machine):
        return True
    if state.terms.panel_quorum > 0:
        for seat in range(len(state.peers)):
            if state.peers[seat] == machine:
                return _fleet_outvotes(state, seat)
    return False


def _peers_outvote(state: State, machine: int) -> bool:
    return has_quorum(state, machine, state.quorum[0]["outvoted"], may_be_against, is_against)


def _fleet_outvotes(state: State, seat: int) -> bool:
    """Whether v machines of the whole fleet dispute the panel member in this seat."""
    judged, needed = state.judged[: state.quorum[0]["machines"]], state.quorum[0]["majority"]
    votes = 0
    for other in judged:
        votes += may_be_against(state, other, seat)
    for other in judged:  # as in `has_quorum`, the slow test is made only while it can matter
        if votes < needed:
            return False
        votes -= may_be_against(state, other, seat) and not _disputes(state, other, seat)
    return bool(votes >= needed)


def _disputes(state: State, other: int, seat: int) -> bool:
    return state.machines[other]["probation"] == 0 and is_against(state, other, seat)


def explain(verdict: Verdict) -> Explanation:
    state, machine = verdict.state, verdict.machine
    if _peers_outvote(state, machine):
        seats = range(len(state.peers))
        return verdict.against([seat for seat in seats if is_against(state, machine, seat)])
    seat = state.peers.tolist().index(machine)
    judged = state.judged[: state.quorum[0]["machines"]].tolist()
    disputing = [other for other in judged if _disputes(state, other, seat)]
    return verdict.against_machines(disputing, len(judged) - 1)
