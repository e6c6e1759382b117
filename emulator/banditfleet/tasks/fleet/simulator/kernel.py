"""The loop that the simulator compiles. Every decision in it is a call to a service's own step.

A batch ends at a check, at a stop, and wherever a noise or a mean changes.
"""

from banditfleet.tasks.fleet.simulator.pulling import World, needs_rounds, pull_arms
from banditfleet.tasks.fleet.simulator.tables import (
    CALIBRATED,
    DOWN,
    PAPER,
    POINT,
    READMIT,
    RunState,
    Setup,
)
from banditfleet_agent import roster
from banditfleet_agent.comparison.pairs import ones
from banditfleet_agent.comparison.readmission import readmit
from banditfleet_agent.comparison.state import NOTHING, State
from banditfleet_agent.evidence import add_silent_streak, start_check
from banditfleet_agent.exclusion import calibrated, next_multiple, paper
from banditfleet_agent.selection import BLOCK, draw
from banditfleet_core.arrays import Ints
from banditfleet_core.policies import index


def play(setup: Setup, world: World, fleet: RunState, state: State, played: int, until: int) -> int:
    """Go on from round `played` through round `until`, or until nobody is left. Return the last."""
    while True:
        is_over = _list_playing(fleet, state) == 0  # Algorithm 2 can exclude all, and readmits none
        stop = _pass_stops(setup, fleet, state, setup.rounds if is_over else played)
        if is_over or played == until:
            break
        if setup.rules == PAPER:
            due = paper.next_judged_round(played, setup.paper)
        else:
            due = next_multiple(played, setup.check_every)
        pool = fleet.pool[: _list_pool(fleet, state, played)]
        last = _advance(setup, world, fleet, pool, played + 1, min(due, stop, until))
        blocks = (last - played + BLOCK - 1) // BLOCK
        for block in range(blocks):
            start, masks = played + 1 + block * BLOCK, fleet.masks[block, : len(pool)]
            draw(fleet.key, start, min(BLOCK, last + 1 - start), state.terms.h, masks, fleet.picks)
        for place in range(len(pool)):
            _play_machine(world, fleet, state, pool[place], fleet.masks[:blocks, place], played + 1)
        played = last
        if played == due:
            _check(setup, fleet, state, played)
    for machine in range(len(fleet.machines)):
        _tally(setup, fleet, machine)
    return played


def _pass_stops(setup: Setup, fleet: RunState, state: State, played: int) -> int:
    """Do what is due after round `played`, and return the round of the next stop."""
    progress = fleet.progress[0]
    while setup.stops[progress["stop"]]["after"] <= played:
        stop = setup.stops[progress["stop"]]
        progress["stop"] += 1
        if stop["kind"] == POINT:
            point = fleet.points[stop["number"]]
            for machine in range(len(fleet.machines)):
                _tally(setup, fleet, machine)
                own = fleet.machines[machine]
                point["caught"] += own["excluded_at"] > own["honest_through"]
            point["earned"] = progress["earned"]
        elif stop["kind"] != READMIT:
            fleet.machines[stop["number"]]["down"] = stop["kind"] == DOWN
        elif roster.is_convicted(state.roster, stop["number"]):
            _readmit(fleet, state, stop["number"], played)
    return int(setup.stops[progress["stop"]]["after"])


def _tally(setup: Setup, fleet: RunState, machine: int) -> None:
    """Move the machine's recent pulls into its phase's row."""
    row = fleet.machines[machine]["tally"]
    for arm in range(fleet.recent.shape[1]):
        fleet.pulled[row, arm] += fleet.recent[machine, arm]
        fleet.progress[0]["earned"] += fleet.recent[machine, arm] * setup.worth[row, arm]
        fleet.recent[machine, arm] = 0


def _list_playing(fleet: RunState, state: State) -> int:
    """List in `playing` the machines that are not excluded, and return their number."""
    size = 0
    for machine in range(len(fleet.machines)):
        if not state.roster.excluded[machine]:
            fleet.playing[size] = machine
            size += 1
    return size


def _list_pool(fleet: RunState, state: State, played: int) -> int:
    """The same for those that can be selected. A machine that is up returns as soon as it may."""
    size = 0
    for machine in range(len(fleet.machines)):
        if roster.may_return(state.roster, machine) and not fleet.machines[machine]["down"]:
            roster.take_back(state.roster, machine, played)
        if state.roster.selectable[machine]:
            fleet.pool[size] = machine
            size += 1
    return size


def _advance(setup: Setup, world: World, fleet: RunState, pool: Ints, first: int, last: int) -> int:
    """Bring each noise and phase up to round `first`. Return how far towards `last` they hold."""
    for machine in pool:
        own = fleet.machines[machine]
        while world.stretches[own["stretch"]]["last"] < first:
            own["stretch"] += 1
            own["spent"] = 0
        while world.phases[own["phase"]]["last"] < first:
            _tally(setup, fleet, machine)
            own["phase"] += 1
            own["tally"] += 1
        last = min(last, world.stretches[own["stretch"]]["last"])
        last = min(last, world.phases[own["phase"]]["last"])
    return last


def _play_machine(
    world: World, fleet: RunState, state: State, machine: int, masks: Ints, first: int
) -> None:
    """Pull once for each bit of `masks`, which stand for the rounds from `first` on."""
    log, own, turns = state.evidence.log, fleet.machines[machine], 0
    rounds = log.rounds[log.size[1] :]
    for block in range(len(masks)):
        mask = masks[block]
        if not (state.terms.drift or needs_rounds(world, own)):
            turns += ones(mask)
            continue
        while mask:
            rounds[turns] = first + block * BLOCK + ones((mask & -mask) - 1)
            mask &= mask - 1
            turns += 1
    if own["down"] or state.roster.unreachable[machine]:
        if turns > 0:
            add_silent_streak(state.evidence, machine, turns)
            if not state.roster.unreachable[machine]:
                roster.lose(state.roster, machine)
        return
    pull_arms(
        state.machines[machine]["policy"],
        state.machines[machine]["exploration"],
        world,
        own,
        state.evidence,
        machine,
        fleet.indices[machine],
        fleet.memory[machine],
        fleet.recent[machine],
        turns,
        rounds,
    )


def _check(setup: Setup, fleet: RunState, state: State, round: int) -> None:
    """What `Agent.close` does at a check."""
    evidence, due = state.evidence, round % state.terms.period == 0
    if due:
        roster.pause_failing(state.roster, evidence)
    if setup.rules == CALIBRATED and due:
        calibrated.apply_verdicts(state, round, calibrated.find_verdicts(state, round))
    elif setup.rules == PAPER:
        playing = fleet.playing[: _list_playing(fleet, state)]
        leaders, lines = (fleet.leaders, fleet.former_leaders), fleet.lines
        if paper.judge_round(
            round, setup.paper, evidence.counts, evidence.sums, playing, *leaders, lines
        ):
            for machine in playing:
                state.roster.excluded[machine] = lines[machine] > 0
    if due:
        start_check(evidence)
    for machine in range(len(fleet.machines)):
        own, checked = fleet.machines[machine], state.machines[machine]
        if own["excluded_at"] == 0 and state.roster.excluded[machine]:
            own["excluded_at"] = round
        second_chance = due and checked["cleared"] != NOTHING
        fleet.progress[0]["second_chances"] += second_chance
        if second_chance or (due and evidence.failures[machine] > 0):
            _refresh_indices(fleet, state, machine)
    roster.pass_check(state.roster)
    for machine in range(len(fleet.machines) if setup.readmit_after else 0):
        if roster.has_served(state.roster, machine, round, setup.readmit_after):
            _readmit(fleet, state, machine, round)


def _readmit(fleet: RunState, state: State, machine: int, after_round: int) -> None:
    readmit(state, machine, after_round)
    fleet.machines[machine]["excluded_at"] = 0
    _refresh_indices(fleet, state, machine)


def _refresh_indices(fleet: RunState, state: State, machine: int) -> None:
    counts, sums = state.evidence.record_counts[machine], state.evidence.record_sums[machine]
    policy, exploration = state.machines[machine]["policy"], state.machines[machine]["exploration"]
    for command in range(len(counts)):
        fleet.indices[machine, command] = index(policy, exploration, sums[command], counts[command])
