"""An emulated machine's pulls, compiled: a streak of equal commands at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditfleet_agent.evidence import Evidence, add_streak
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.distributions import ziggurat
from banditfleet_core.policies import index
from banditfleet_core.protocol import MAX_ROUNDS
from banditfleet_core.protocol.messages import NO_ARM
from banditfleet_core.streams import uniform
from banditfleet_core.usercode import policies as userpolicy
from banditfleet_core.usercode.calling import MAX_SETTINGS, call_back
from banditfleet_core.usercode.policies import Turn, turn_key
from banditfleet_machines.emulated import BanditSettings
from banditfleet_machines.noise import (
    PARAM_TYPES,
    SETTING_KEYS,
    forced_command,
    leaves_alone,
    pulled_arm,
    reported,
    timeline,
)
from banditfleet_machines.noise_types import Pull
from banditfleet_machines.rewards import (
    Gaussian,
    InOrder,
    Replay,
    bernoulli_reward,
    replayed_reward,
    reward_in_order,
    scattered_reward,
)

Records = NDArray[Any]

# For the numbers that a user's file is given: its settings, the built-in ones, and a few more.
_SPARE = "spare", float, (MAX_SETTINGS + len(PARAM_TYPES) + 8,)

STATE = [
    ("stretch", int),  # its current row of World.stretches,
    ("phase", int),  # and of World.phases
    ("noise_key", int),
    ("reward_key", int),
    ("pulls", int),
    ("spent", int),
    ("last_reward", float),  # NaN before the first
    ("policy_key", int),
    ("chooser", int),  # the number of the user's file that picks its commands, or 0,
    ("updates", bool),  # whether that has `update`,
    ("memory", int),  # and the length of its memory
    ("class_command", int),  # these three are for `call_back`, or 0
    ("class_pull", int),
    ("class_update", int),
    _SPARE,
]
"""The fields that a machine keeps from one pull to the next."""

_STRETCH = np.dtype([("last", int), ("is_class", bool), *PARAM_TYPES.items(), _SPARE], align=True)
_PHASE = np.dtype(
    [("last", int), ("best", int), ("worst", int), ("source", int), ("sd", float)], align=True
)

BERNOULLI, GAUSSIAN, REPLAY, IN_ORDER = range(4)

_INDEX_ERROR = 1e-9  # far above the error of an index that is found by iteration, like KL-UCB's


class World(NamedTuple):
    """What every seed shares. Each row holds through its round `last`."""

    stretches: Records
    tables: Floats  # the noise's, by stretch
    phases: Records
    means: Floats  # of Gaussian arms, before their rewards are clamped
    offsets: Ints
    values: Floats
    rounds: int


def lay_out(bandits: Sequence[BanditSettings], rounds: int, machines: Records) -> World:
    """The world of these machines. It also puts `machines` at the start of a run."""
    arms = bandits[0].rewards.means.shape[1]
    machines["last_reward"] = np.nan
    noises = _lay_out_noises(bandits, arms, rounds, machines)
    return World(*noises, *_lay_out_rewards(bandits, arms, machines), rounds)


def _lay_out_noises(
    bandits: Sequence[BanditSettings], arms: int, rounds: int, machines: Records
) -> tuple[Records, Floats]:
    stretches: list[tuple[float, ...]] = []
    tables = []
    first_rows: dict[object, int] = {}
    for bandit in bandits:
        if bandit.noises not in first_rows:
            first_rows[bandit.noises] = len(stretches)
            starts, noises = zip(*timeline(bandit.noises), strict=True)
            for first, last, noise in zip(starts, _last_rounds(starts), noises, strict=True):
                params, table = noise.resolve(first, arms, rounds)
                numbers = (
                    0 if noise.is_file and key in SETTING_KEYS else getattr(params, key)
                    for key in PARAM_TYPES
                )
                stretches.append((last, noise.is_class, *numbers, 0))
                tables.append(table)
    machines["stretch"] = [first_rows[bandit.noises] for bandit in bandits]
    return np.array(stretches, _STRETCH), np.array(tables)


def _lay_out_rewards(
    bandits: Sequence[BanditSettings], arms: int, machines: Records
) -> tuple[Records, Floats, Ints, Floats]:
    phases: list[tuple[int, int, int, int, float]] = []
    means, offsets, values = [], [], [np.zeros(0)]
    first_rows: dict[int, int] = {}
    stored = 0
    for rewards in {id(bandit.rewards): bandit.rewards for bandit in bandits}.values():
        first_rows[id(rewards)] = len(phases)
        own_offsets = np.zeros(arms + 1, np.int64)
        source, sd = BERNOULLI, 0.0
        means.append(rewards.centres if isinstance(rewards, Gaussian) else rewards.means)
        if isinstance(rewards, Gaussian):
            source, sd = GAUSSIAN, rewards.sd
        elif isinstance(rewards, Replay):
            source = REPLAY
            own_offsets = rewards.offsets + stored
            values.append(rewards.values)
            stored += len(rewards.values)
        elif isinstance(rewards, InOrder):
            source = IN_ORDER
            own_offsets = np.arange(arms + 1) * len(rewards.steps) + stored
            values.append(rewards.steps.T.ravel())
            stored += rewards.steps.size
        for last, row in zip(_last_rounds(rewards.starts), rewards.means, strict=True):
            phases.append((last, row.argmax(), row.argmin(), source, sd))
            offsets.append(own_offsets)
    machines["phase"] = [first_rows[id(bandit.rewards)] for bandit in bandits]
    return np.array(phases, _PHASE), np.vstack(means), np.array(offsets), np.concatenate(values)


def _last_rounds(starts: Sequence[int]) -> list[int]:
    return [*(start - 1 for start in starts[1:]), MAX_ROUNDS]


def needs_rounds(world: World, state: Any) -> bool:
    """Whether the machine must be told the round of each pull."""
    by_user = state["chooser"] or state["class_command"] or state["class_pull"]
    in_order = world.phases[state["phase"]]["source"] == IN_ORDER
    return bool(by_user or in_order or world.stretches[state["stretch"]]["needs_round"])


def pull_arms(
    policy: int,
    exploration: float,
    world: World,
    state: Any,
    evidence: Evidence,
    machine: int,
    indices: Floats,
    memory: Floats,
    pulled: Ints,
    turns: int,
    rounds: NDArray[np.int32],
) -> None:
    """`EmulatedBandit.play` for so many turns, all within one stretch and one phase.

    `state` is the machine's row of `world.STATE`. `pulled` counts the arms really pulled, with
    none in its last place. `rounds` has the round of each turn, if it `needs_rounds`.
    """
    counts, sums = evidence.record_counts[machine], evidence.record_sums[machine]
    noise, table = world.stretches[state["stretch"]], world.tables[state["stretch"]]
    phase, means = world.phases[state["phase"]], world.means[state["phase"]]
    best, worst, last = phase["best"], phase["worst"], state["last_reward"]
    key, reward_key, spent = state["noise_key"], state["reward_key"], state["spent"]
    first, end = state["pulls"], state["pulls"] + turns
    forced = forced_command(noise.model, noise)
    chooser, class_command = state["chooser"], state["class_command"]
    learns = state["updates"] or state["class_update"] != 0
    while first < end:
        most = 1 if learns else end - first
        if forced != NO_ARM:
            command, streak = forced, most
        elif chooser:
            turn = _turn(state, counts, sums, memory, rounds, first)
            command, streak = userpolicy.choose(chooser, state, turn), 1
        elif class_command:
            command, streak = call_back(class_command, (rounds[first - state["pulls"]], first)), 1
        else:
            command, streak = _streak(policy, exploration, indices, counts, sums, most)
        total, count = sums[command], counts[command]
        rewards, wins = evidence.log.rewards[evidence.log.size[1] :], -1
        pulled[command] += streak
        obeys = spent >= noise.budget or leaves_alone(noise.model, noise, key, first, streak)
        if obeys and phase["source"] == BERNOULLI and total == int(total):
            wins = _wins(means[command], reward_key, first, streak, rewards)
            total, count, last = total + wins, count + streak, rewards[streak - 1]
        else:
            for number in range(first, first + streak):
                sums[command], counts[command] = total, count
                round = rounds[number - state["pulls"]]
                when = round if noise.needs_round else 0
                kept = last if noise.needs_last else math.nan
                pull = Pull(command, best, worst, counts, sums, key, number, table, when, kept)
                acts = spent < noise.budget
                arm = pulled_arm(noise.model, noise, pull) if acts else command
                if acts and noise.is_class:
                    asked = state["stretch"], command, round, number
                    arm = call_back(state["class_pull"], asked)
                read = command if arm == NO_ARM else arm
                reading = _reading(world, state["phase"], read, reward_key, number, round)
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
        if learns and not math.isnan(rewards[0]):
            if state["updates"]:
                turn = _turn(state, counts, sums, memory, rounds, first)
                userpolicy.update(chooser, state, turn, command, rewards[0])
            if state["class_update"]:
                call_back(state["class_update"], (command, rewards[0]))
        sums[command], counts[command] = total, count
        if policy >= 0:
            indices[command] = index(policy, exploration, total, count)
        add_streak(evidence, machine, command, streak, wins)
        first += streak
    state["pulls"], state["spent"], state["last_reward"] = end, spent, last


def _turn(
    state: Any, counts: Ints, sums: Floats, memory: Floats, rounds: NDArray[np.int32], number: int
) -> Turn:
    key, round = turn_key(state["policy_key"], number), rounds[number - state["pulls"]] + 0
    return Turn(counts, sums, key, number, round, memory[: state["memory"]])


def _reading(world: World, phase: int, arm: int, key: int, pull: int, round: int) -> float:
    """`EmulatedBandit._reading`."""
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
    """The rewards of one Bernoulli arm. Whole numbers add up in any order, so this vectorizes."""
    wins = 0
    for pull in range(pulls):
        rewards[pull] = reward = bernoulli_reward(mean, uniform(key, first + pull))
        wins += int(reward)
    return wins


def _streak(
    policy: int, exploration: float, indices: Floats, counts: Ints, sums: Floats, most: int
) -> tuple[int, int]:
    """The next command, and a number of pulls for which it stays so even if they all earn 0."""
    command, rival = 0, -math.inf
    for other in range(1, len(indices)):
        rival = max(rival, min(indices[other], indices[command]))
        if indices[other] > indices[command]:
            command = other
    count = counts[command]
    if count == 0:
        return command, 1
    # A pull lowers an index by about 1/T at most. That is a guess, which the index then confirms.
    streak = int(min(0.9 * (indices[command] - rival) * count + 1.0, most))
    if streak > 1:
        lowest = index(policy, exploration, sums[command], count + streak - 1)
        if lowest > rival + _INDEX_ERROR:
            return command, streak
    return command, 1
