"""The loop that the simulator compiles. It makes each decision by calling the services' own code.

It plays in batches, each machine in turn. A batch ends at a check, at a stop, after a trial's
forced rounds, and wherever a noise or a mean changes. A machine plays a *streak* at a time: pulls
that all have the same command.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditfleet.tasks.fleet.regret import DIGITS
from banditfleet.tasks.fleet.simulator.tables import (
    BERNOULLI,
    CALIBRATED,
    DOWN,
    GAUSSIAN,
    IN_ORDER,
    PAPER,
    POINT,
    READMIT,
    RunState,
    Setup,
    World,
)
from banditfleet_agent import roster
from banditfleet_agent.comparison.pairs import ones
from banditfleet_agent.comparison.readmission import readmit
from banditfleet_agent.comparison.state import NOTHING, State
from banditfleet_agent.evidence import (
    Evidence,
    add_silent_streak,
    add_streak,
    count_in_a_row,
    start_period,
)
from banditfleet_agent.exclusion import calibrated, next_multiple, paper
from banditfleet_agent.jit.sources import call_kernel
from banditfleet_agent.selection import BLOCK, draw
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.distributions import ziggurat
from banditfleet_core.policies import POLICIES, index
from banditfleet_core.protocol.messages import NO_ARM
from banditfleet_core.streams import uniform
from banditfleet_core.usercode import policies as userpolicy
from banditfleet_core.usercode.calling import NeedsPython, call_back
from banditfleet_core.usercode.policies import Turn, turn_key
from banditfleet_machines.noise import (
    forced_command,
    leaves_alone,
    pulled_arm,
    reported,
)
from banditfleet_machines.noise_types import Pull
from banditfleet_machines.rewards import (
    bernoulli_reward,
    replayed_reward,
    reward_in_order,
    scattered_reward,
)

_BUILT_IN_POLICIES = len(POLICIES)  # a higher number is that of a user's index
_INDEX_ERROR = 1e-9  # far above the error of an index that is found by iteration, like KL-UCB's


# The agent's side


def play(setup: Setup, world: World, fleet: RunState, state: State, played: int, until: int) -> int:
    """Play the rounds after `played` through `until`, or until no machine is left.

    Returns the last round that was played.
    """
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
        forced_until = state.trial[0]["forced_until"]
        if forced_until > played:
            stop = min(stop, forced_until)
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
            for digit in range(DIGITS):
                point["earned"][digit] = progress["earned"][digit]
        elif stop["kind"] != READMIT:
            fleet.machines[stop["number"]]["down"] = stop["kind"] == DOWN
        elif roster.is_convicted(state.roster, stop["number"]):
            _readmit(fleet, state, stop["number"], played)
    return int(setup.stops[progress["stop"]]["after"])


def _tally(setup: Setup, fleet: RunState, machine: int) -> None:
    """Move the machine's recent pulls into its phase's row."""
    row, earned = fleet.machines[machine]["tally"], fleet.progress[0]["earned"]
    for arm in range(fleet.recent.shape[1]):
        fleet.pulled[row, arm] += fleet.recent[machine, arm]
        for digit in range(DIGITS):
            earned[digit] += fleet.recent[machine, arm] * setup.worth[row, arm, digit]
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
    """List in `pool` the machines that can be selected, and return their number.

    An unreachable machine that is up again is taken back as soon as the roster allows.
    """
    size = 0
    for machine in range(len(fleet.machines)):
        if roster.may_return(state.roster, machine) and not fleet.machines[machine]["down"]:
            roster.take_back(state.roster, machine, played)
        if state.roster.selectable[machine]:
            fleet.pool[size] = machine
            size += 1
    return size


def _advance(setup: Setup, world: World, fleet: RunState, pool: Ints, first: int, last: int) -> int:
    """Move each machine to the stretch and the phase of round `first`.

    Returns the last round in which all of those still hold, or `last` if that is sooner.
    """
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
    """Pull once for each bit that is set in `masks`. The first bit stands for round `first`."""
    log, own, turns = state.evidence.log, fleet.machines[machine], 0
    rounds = log.rounds[log.size[1] :]
    for block in range(len(masks)):
        mask = masks[block]
        if not (state.terms.drift or _needs_rounds(world, own)):
            turns += ones(mask)
            continue
        while mask:
            rounds[turns] = first + block * BLOCK + ones((mask & -mask) - 1)  # the lowest bit
            mask &= mask - 1
            turns += 1
    if own["down"] or state.roster.unreachable[machine]:
        if turns > 0:
            add_silent_streak(state.evidence, machine, turns)
            if not state.roster.unreachable[machine]:
                roster.mark_silent(state.roster, machine)
        return
    is_forced = turns > 0 and first <= state.evidence.forced_until[machine]
    if is_forced:
        _exchange_records(fleet, state, machine)
    _pull_arms(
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
    if len(state.extra_rules):  # no built-in rule reads these counts
        count_in_a_row(state.evidence, machine, turns, is_forced)
    if is_forced:
        _exchange_records(fleet, state, machine)


def _exchange_records(fleet: RunState, state: State, machine: int) -> None:
    """Put the forced record in the record's place, where the machine looks for it, or back again.

    Forced rounds come first in a check, so any new failed reads are forced, and do not count.
    """
    evidence = state.evidence
    for command in range(evidence.counts.shape[1]):
        cell = machine, command
        count, total = evidence.record_counts[cell], evidence.record_sums[cell]
        evidence.record_counts[cell] = evidence.forced_counts[cell]
        evidence.record_sums[cell] = evidence.forced_sums[cell]
        evidence.forced_counts[cell], evidence.forced_sums[cell] = count, total
        evidence.new_failures[cell] = 0
    _refresh_indices(fleet, state, machine)


def _check(setup: Setup, fleet: RunState, state: State, round: int) -> None:
    """What `Agent.close` does at a check."""
    evidence, due = state.evidence, round % state.terms.period == 0
    if due:
        roster.pause_failing(state.roster, evidence)
    if setup.rules == CALIBRATED and due:
        convicted = call_kernel(setup.checks, (state, calibrated.FIND, round, 0))
        call_kernel(setup.checks, (state, calibrated.APPLY, round, convicted))
    elif setup.rules == PAPER:
        playing = fleet.playing[: _list_playing(fleet, state)]
        leaders, lines = (fleet.leaders, fleet.former_leaders), fleet.lines
        if paper.judge_round(
            round, setup.paper, evidence.counts, evidence.sums, playing, *leaders, lines
        ):
            for machine in playing:
                state.roster.excluded[machine] = lines[machine] > 0
    if due:
        start_period(evidence)
    for machine in range(len(fleet.machines)):
        own, checked = fleet.machines[machine], state.machines[machine]
        if own["excluded_at"] == 0 and state.roster.excluded[machine]:
            own["excluded_at"] = round
        second_chance = due and checked["cleared"] != NOTHING
        fleet.progress[0]["second_chances"] += second_chance
        is_changed = checked["replaced"] != NOTHING or evidence.failures[machine] > 0
        if second_chance or (due and is_changed):
            _refresh_indices(fleet, state, machine)
    roster.finish_check(state.roster)
    if setup.telemetry:
        roster.forgive_all(state.roster)
    for machine in range(len(fleet.machines) if setup.readmit_after else 0):
        if roster.readmission_is_due(state.roster, machine, round, setup.readmit_after):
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


# A machine's side. `own` is its row of `RunState.machines`.


def _needs_rounds(world: World, own: Any) -> bool:
    """Whether the machine must be told the round of each pull."""
    by_user = own["chooser"] or own["class_command"] or own["class_pull"]
    in_order = world.phases[own["phase"]]["source"] == IN_ORDER
    return bool(by_user or in_order or world.stretches[own["stretch"]]["needs_round"])


def _pull_arms(
    policy: int,
    exploration: float,
    world: World,
    own: Any,
    evidence: Evidence,
    machine: int,
    indices: Floats,
    memory: Floats,
    pulled: Ints,
    turns: int,
    rounds: NDArray[np.int32],
) -> None:
    """What `EmulatedBandit.play` does, for `turns` pulls within one stretch and one phase.

    `pulled` counts the arms that are really pulled, and in its last place the pulls of NO_ARM.
    `rounds` holds the round of each turn, but only if the machine `_needs_rounds`.
    """
    counts, sums = evidence.record_counts[machine], evidence.record_sums[machine]
    noise, table = world.stretches[own["stretch"]], world.tables[own["stretch"]]
    phase, means = world.phases[own["phase"]], world.means[own["phase"]]
    best, worst, last = phase["best"], phase["worst"], own["last_reward"]
    key, reward_key, spent = own["noise_key"], own["reward_key"], own["spent"]
    first, end = own["pulls"], own["pulls"] + turns
    forced = forced_command(noise.model, noise)
    chooser, class_command = own["chooser"], own["class_command"]
    learns = own["updates"] or own["class_update"] != 0
    while first < end:
        most = 1 if learns else end - first
        if forced != NO_ARM:
            command, streak = forced, most
        elif chooser:
            turn = _turn(own, counts, sums, memory, rounds, first)
            command, streak = userpolicy.choose(chooser, own, turn), 1
        elif class_command:
            command, streak = call_back(class_command, (rounds[first - own["pulls"]], first)), 1
        else:
            command, streak = _streak(policy, exploration, indices, counts, sums, most)
        total, count = sum_before, count_before = sums[command], counts[command]
        rewards, wins = evidence.log.rewards[evidence.log.size[1] :], -1
        pulled[command] += streak
        obeys = spent >= noise.budget or leaves_alone(noise.model, noise, key, first, streak)
        if obeys and phase["source"] == BERNOULLI and total == int(total):
            wins = _wins(means[command], reward_key, first, streak, rewards)
            total, count, last = total + wins, count + streak, rewards[streak - 1]
        else:
            for number in range(first, first + streak):
                sums[command], counts[command] = total, count
                round = rounds[number - own["pulls"]]
                when = round if noise.needs_round else 0
                kept = last if noise.needs_last else math.nan
                pull = Pull(command, best, worst, counts, sums, key, number, table, when, kept)
                acts = spent < noise.budget
                arm = pulled_arm(noise.model, noise, pull) if acts else command
                if acts and noise.is_class:
                    asked = own["stretch"], command, round, number
                    arm = call_back(own["class_pull"], asked)
                read = command if arm == NO_ARM else arm
                reading = _reading(world, own["phase"], read, reward_key, number, round)
                in_gap = math.isnan(reading)
                acts = acts and not in_gap
                reward = reported(noise.model, noise, pull, reading) if acts else reading
                rewards[number - first] = reward
                spent += acts and (arm != command or reward != reading)
                if arm != command:
                    pulled[command] -= 1
                    pulled[arm] += 1
                if math.isnan(reward):
                    pulled[arm] -= 1
                else:
                    total, count, last = total + reward, count + 1, reward
        if policy >= _BUILT_IN_POLICIES and forced == NO_ARM and not chooser:
            before = sum_before, count_before
            _confirm_streak(policy, exploration, indices, command, *before, rewards[: streak - 1])
        if learns and not math.isnan(rewards[0]):
            if own["updates"]:
                turn = _turn(own, counts, sums, memory, rounds, first)
                userpolicy.update(chooser, own, turn, command, rewards[0])
            if own["class_update"]:
                call_back(own["class_update"], (command, rewards[0]))
        sums[command], counts[command] = total, count
        if policy >= 0:
            indices[command] = index(policy, exploration, total, count)
        add_streak(evidence, machine, command, streak, wins)
        first += streak
    own["pulls"], own["spent"], own["last_reward"] = end, spent, last


def _turn(
    own: Any, counts: Ints, sums: Floats, memory: Floats, rounds: NDArray[np.int32], number: int
) -> Turn:
    key, round = turn_key(own["policy_key"], number), rounds[number - own["pulls"]] + 0
    return Turn(counts, sums, key, number, round, memory[: own["memory"]])


def _reading(world: World, phase: int, arm: int, key: int, pull: int, round: int) -> float:
    """What `EmulatedBandit._reading` does."""
    source, mean = world.phases[phase]["source"], world.means[phase, arm]
    if source == BERNOULLI:
        return bernoulli_reward(mean, uniform(key, pull))
    if source == GAUSSIAN:
        return scattered_reward(mean, world.phases[phase]["sd"], ziggurat(key, pull))
    if source == IN_ORDER:
        first, end = world.offsets[phase, arm], world.offsets[phase, arm + 1]
        return reward_in_order(world.values, first, end - first, round, world.rounds)
    return replayed_reward(world.values, world.offsets[phase], arm, uniform(key, pull))


def _wins(mean: float, key: int, first: int, pulls: int, rewards: Floats) -> int:
    """Draw so many rewards of one Bernoulli arm into `rewards`, and return their sum.

    It adds integers, whose order does not matter, so the compiler can use vector instructions.
    """
    wins = 0
    for pull in range(pulls):
        rewards[pull] = reward = bernoulli_reward(mean, uniform(key, first + pull))
        wins += int(reward)
    return wins


def _streak(
    policy: int, exploration: float, indices: Floats, counts: Ints, sums: Floats, most: int
) -> tuple[int, int]:
    """The next command, and a number of pulls in which it stays ahead even if they all earn 0."""
    command, rival = 0, -math.inf
    for other in range(1, len(indices)):
        rival = max(rival, min(indices[other], indices[command]))
        if indices[other] > indices[command]:
            command = other
    count = counts[command]
    if count == 0:
        return command, 1
    # Guess the length, since a pull lowers an index by about 1/T at most. Then check the guess.
    streak = int(min(0.9 * (indices[command] - rival) * count + 1.0, most))
    if streak > 1:
        lowest = index(policy, exploration, sums[command], count + streak - 1)
        if lowest > rival + _INDEX_ERROR:
            return command, streak
    return command, 1


def _confirm_streak(
    policy: int,
    exploration: float,
    indices: Floats,
    command: int,
    total: float,
    count: int,
    rewards: Floats,
) -> None:
    """Call a user's index after each of these rewards, as `run` would, and see that it still leads.

    `_streak` relies on a monotone index, and a user's is only known to be so on a grid.
    """
    rival = -math.inf
    for other in range(len(indices) if len(rewards) else 0):
        if other != command:
            rival = max(rival, indices[other])
    for reward in rewards:
        if not math.isnan(reward):
            total, count = total + reward, count + 1
            if index(policy, exploration, total, count) <= rival:
                raise NeedsPython("the index falls as the total grows, or rises with the count")
