"""Carries the scores over when devices are added or removed, within the δ that the run began with.

The chance of a wrong verdict is at most the sum of all deposits that pairs are ever paid, each
divided by Θ. A change never adds to that sum:

- Θ is that of the largest fleet so far. When it rises, every stake rises with it, so no evidence
  is lost, and each deposit still to come is worth less by as much as there are more pairs.
- A new pair's deposits begin where they would be had it been compared at every check. So it has no
  more left to come than any other pair, or than the pair of a removed device whose share it takes.

A panel stays, with its q, while devices are only added: they take nobody's seat. Any other change
of a fleet that has or gets one seats new peers, whose scores begin like a new pair's.

Each new draw of a panel may seat too many faulty machines, and that chance must fit into δ too.
From its first panel on, a run's deposits use only δ/2. If it began with a panel, the first draw
used δ/4, and δ/4 is left. Otherwise half of the deposits that were still to come is left, which is
over δ/50 even after 10⁹ checks. So the c-th later draw is allowed δ/(50c(c+1)), or δ/50 for all.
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
from banditfleet_agent.settings import AgentSettings, PanelDraw


def following(settings: AgentSettings, before: AgentSettings) -> AgentSettings:
    """`settings`, for a run that goes on from `before`: with its largest size, and its draw."""
    had_panel, has_panel = (len(s.machines) > MOST_WITHOUT_A_PANEL for s in (before, settings))
    draw = before.draw
    if has_panel and not (had_panel and set(before.machines) <= set(settings.machines)):
        draw = PanelDraw(draw.number + 1, settings.machines, settings.exclusion.honest)
    most = max(before.most_machines, len(before.machines), len(settings.machines))
    return replace(settings, most_machines=most, changed_draw=draw)


def inherit(state: State, before: State, kept: Kept) -> None:
    """Carry what `before` has learnt into a new state, whose roster is already filled in."""
    move_rows(learnt_by_machine(state), learnt_by_machine(before), kept)
    state.trial[:], state.unheard_dissent[:] = before.trial, before.unheard_dissent
    state.scores["u"] = state.roster.checks[0]
    had_panel, has_panel = before.terms.panel_quorum > 0, state.terms.panel_quorum > 0
    if not (had_panel or has_panel):
        _keep_seats(state, before, kept, kept)  # machine m has seat m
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
    """Copy the peers in the kept seats, and the kept machines' scores against them."""
    numbers = {NOBODY: NOBODY, **dict(zip(*kept, strict=True))}
    state.peers[seats.after] = [numbers[peer] for peer in before.peers[seats.before].tolist()]
    for table, earlier in (state.raised, before.raised), (state.paired_at, before.paired_at):
        table[np.ix_(kept.after, seats.after)] = earlier[np.ix_(kept.before, seats.before)]
    kinds = range(state.scores.shape[1])
    scores = before.scores[np.ix_(kept.before, kinds, seats.before)]
    cells = np.ix_(kept.after, kinds, seats.after)
    state.scores["u"][cells] = scores["u"]
    state.scores["w"][cells] = rescaled(scores["w"], before.bets, state.bets)
