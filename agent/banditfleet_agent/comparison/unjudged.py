"""Finds the machines that the rules cannot judge, so that nobody takes them for sound.

None of this decides anything. It is for the status, the live view and the summary.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from banditfleet_agent.comparison.frozen import FROZEN_AT
from banditfleet_agent.comparison.peers import ABOVE, BELOW, seat_peers
from banditfleet_agent.comparison.state import NOBODY, State
from banditfleet_agent.roster import Roster, flagged
from banditfleet_core.arrays import Flags, Ints
from banditfleet_core.protocol.status import Unjudged as Unjudged

DEVICE_REASONS: dict[Unjudged, str] = {  # the agent finds these, and not the rules
    "duplicate-id": "two devices answer to one id",
    "out-of-range": "the readings lie outside the reward_range that the device was given",
    "not-heard": "no word has come since the agent started",
    "reads-fail": "the latest reads have all failed",
}
REASONS: dict[Unjudged, str] = {
    "no-rules": 'the scenario has rules = "none"',
    "too-early": "the rules have made no check yet",
    "too-few-machines": "the fleet has too few machines for a verdict",
    "peers-silent": "too few peers answer for a verdict",
    "peers-frozen": "too many machines' readings have stopped varying",
    "few-peers-met": "too few peers have lately read at the same time",
    "disputed": "some peers disagree, but too few for a verdict",
    "frozen": "the readings have stopped varying, at a level that may be right",
    **DEVICE_REASONS,
}

_CHECKS_REMEMBERED = 16  # a peer counts as met if they had a pair in so many checks
_DISSENT_TO_TELL = 8  # slots. At dawn, one machine sees the light a slot or two before the others.


@dataclass(frozen=True)
class Doubts:
    """Each is by machine, and has only machines that answer and have no verdict."""

    unjudged: dict[int, Unjudged] = field(default_factory=dict)
    shortfalls: dict[int, tuple[int, int]] = field(default_factory=dict)  # peers had, and needed
    disputed: dict[int, list[int]] = field(default_factory=dict)  # the seats against it
    frozen: list[int] = field(default_factory=list)  # while they are a quorum, and not all agree


def doubt_all(roster: Roster, reason: Unjudged) -> Doubts:
    return Doubts(dict.fromkeys(flagged(_in_play(roster)), reason))


def peers_needed(state: State, peers: ArrayLike) -> Ints:
    """The quorum of `outvoted`. Where the settings put that out of reach, that of `trailing`."""
    quorum = state.quorum[0]
    can_outvote = state.terms.same_arms & (np.asarray(peers) >= quorum["outvoted"])
    needed: Ints = np.where(can_outvote, quorum["outvoted"], quorum["trailing"])
    return needed


def find_doubts(state: State, round: int) -> Doubts:
    roster, period = state.roster, state.terms.period
    if round < period:
        return doubt_all(roster, "too-early")
    if not state.terms.built_in:
        return Doubts()  # what a user's rule needs for a verdict is not known
    seat_peers(state)
    in_play, machines = _in_play(roster), np.arange(len(state.machines))
    # These are by machine and seat, and each is a part of the one before.
    peers = (state.peers != NOBODY) & (state.peers != machines[:, None])
    answering = peers & in_play[state.peers]
    paired = state.paired_at > max(round - _CHECKS_REMEMBERED * period, 0)
    frozen = in_play & (state.machines["missing_changes"] >= FROZEN_AT)
    # While all machines agree, as in the dark, their earlier pairs still speak for them.
    is_dispute = state.unheard_dissent[0] >= _DISSENT_TO_TELL
    varying = answering & ~(frozen[state.peers] & (is_dispute | ~paired))
    met = varying & paired

    disputed = _disputed(state, answering & in_play[:, None])
    doubts = Doubts({}, {}, disputed, flagged(frozen & is_dispute))
    doubts.unjudged.update(dict.fromkeys(_frozen_alone(state, in_play), "frozen"))
    doubts.unjudged.update(dict.fromkeys(disputed, "disputed"))
    needed = peers_needed(state, peers.sum(axis=1))
    causes: dict[Unjudged, Flags] = {  # a later one replaces an earlier one
        "few-peers-met": met,
        "peers-frozen": varying,
        "peers-silent": answering,
        "too-few-machines": peers,
    }
    for reason, seats in causes.items():
        had = seats.sum(axis=1)
        for machine in flagged(in_play & (had < needed)):
            doubts.unjudged[machine] = reason
            doubts.shortfalls[machine] = int(had[machine]), int(needed[machine])
    return doubts


def _in_play(roster: Roster) -> Flags:
    return ~(roster.excluded | roster.suspect | roster.unreachable)


def _frozen_alone(state: State, in_play: Flags) -> list[int]:
    """The machines that have long been frozen while most others vary.

    A reward of 0 or 1 is left to the rules, since sound machines repeat those at length. A machine
    that has never varied is expected to change as often as most others do.
    """
    missing, reward = state.machines["missing_changes"], state.machines["last_reward"]
    if 2 * np.count_nonzero(in_play & (missing >= FROZEN_AT)) > np.count_nonzero(in_play):
        return []
    attempts, changes = (state.habits[name].sum(axis=1) for name in ("attempts", "changes"))
    if (has_read := in_play & (attempts > 0)).any():
        usual_rate = np.median((changes[has_read] - 1) / attempts[has_read])
        missing = np.where(changes == 1, attempts * usual_rate, missing)  # the first is a change
    return flagged(in_play & (missing >= 3 * FROZEN_AT) & (reward > 0) & (reward < 1))


def _disputed(state: State, voters: Flags) -> dict[int, list[int]]:
    """The machines that are in a minority, each with the seats against it.

    Either over half of its voting peers are against it, or several that are each less disputed.
    """
    if not state.terms.same_arms:
        return {}
    has_panel = state.terms.panel_quorum > 0
    raised = (state.raised & (1 << BELOW | 1 << ABOVE)) > 0
    may_be_against = voters & (raised if has_panel else raised | raised.T)
    half = voters.sum(axis=1) / 2
    if not (rows := flagged(may_be_against.sum(axis=1) > np.minimum(half, 1))):
        return {}
    if has_panel:
        against = _have_reached(state, BELOW, rows) | _have_reached(state, ABOVE, rows)
    else:
        below = _have_reached(state, BELOW, slice(None))
        against = (below | below.T)[rows]
    against &= voters[rows]
    votes = np.zeros(len(voters), np.int64)
    votes[rows] = against.sum(axis=1)
    return {
        machine: flagged(seats)
        for machine, seats in zip(rows, against, strict=True)
        if votes[machine] > min(half[machine], votes[state.peers[seats]].max(initial=1))
    }


def _have_reached(state: State, kind: int, machines: list[int] | slice) -> Flags:
    """By machine and seat: whether the mean of the scores of this kind is Θ or more."""
    scores = state.earnings.shape[1] + 1
    stakes = state.scores["w"][machines, kind * scores : (kind + 1) * scores]
    return np.asarray(stakes.mean(axis=(1, 3), dtype=np.float64) >= state.bets.threshold)
