"""Carrying the scores into a fleet with other devices, within the δ that the run began with.

The chance of a wrong verdict is at most the sum of all deposits that pairs are ever paid, each
divided by Θ. A change never adds to that sum:

- Θ is that of the largest fleet so far. When it rises, every stake rises with it, so no evidence
  is lost, and each deposit still to come is worth less by as much as there are more pairs.
- A new pair's deposits begin where they would be had it been compared at every check. So it has no
  more left to come than any other pair, or than the pair of a removed device whose share it takes.

A panel stays, with its q, while devices are only added: they take nobody's seat. Any other change
of a fleet that has or gets one seats new peers, whose scores begin like a new pair's.

From its first panel on, a run's deposits come to δ/2 and not δ. That leaves δ/4 if it began with a
panel, whose draw took the other δ/4. Otherwise it leaves half of what was still to come, which
even after 10⁹ checks is over δ/50. So the c-th later draw may be unlucky with chance δ/(50c(c+1)).
"""

from dataclasses import replace

import numpy as np

from banditfleet_agent.comparison.peers import reseat
from banditfleet_agent.comparison.scores import rescaled
from banditfleet_agent.comparison.state import (
    MOST_WITHOUT_A_PANEL,
    NOBODY,
    State,
    learnt_by_machine,
)
from banditfleet_agent.saving import Kept, move_rows
from banditfleet_agent.settings import AgentSettings, Draw


def following(settings: AgentSettings, before: AgentSettings) -> AgentSettings:
    """The settings of a run that had those before."""
    had_panel, has_panel = (len(s.machines) > MOST_WITHOUT_A_PANEL for s in (before, settings))
    draw = before.draw
    if has_panel and not (had_panel and set(before.machines) <= set(settings.machines)):
        draw = Draw(draw.number + 1, settings.machines, settings.exclusion.honest)
    most = max(before.most_machines, len(before.machines), len(settings.machines))
    return replace(settings, most_machines=most, changed_draw=draw)


def inherit(state: State, before: State, kept: Kept) -> None:
    """`state` is new, but for its roster."""
    move_rows(learnt_by_machine(state), learnt_by_machine(before), kept)
    state.scores["u"] = state.roster.checks[0]
    had_panel, has_panel = before.terms.panel_quorum > 0, state.terms.panel_quorum > 0
    if not (had_panel or has_panel):
        _keep_seats(state, before, kept, kept)  # each machine's is its own
    elif had_panel and len(kept.before) == len(before.machines):
        seats = list(range(len(before.peers)))
        _keep_seats(state, before, kept, Kept(seats, seats))
        state.waiting[kept.after] = before.waiting[kept.before]
    else:
        on_probation = state.machines["probation"] > 0
        state.waiting[on_probation] = False
        for seat in np.flatnonzero(on_probation[state.peers]).tolist():
            reseat(state, seat)


def _keep_seats(state: State, before: State, kept: Kept, seats: Kept) -> None:
    numbers = {NOBODY: NOBODY, **dict(zip(*kept, strict=True))}
    state.peers[seats.after] = [numbers[peer] for peer in before.peers[seats.before].tolist()]
    raised = before.raised[np.ix_(kept.before, seats.before)]
    state.raised[np.ix_(kept.after, seats.after)] = raised
    kinds = range(state.scores.shape[1])
    scores = before.scores[np.ix_(kept.before, kinds, seats.before)]
    cells = np.ix_(kept.after, kinds, seats.after)
    state.scores["u"][cells] = scores["u"]
    state.scores["w"][cells] = rescaled(scores["w"], before.bets, state.bets)
