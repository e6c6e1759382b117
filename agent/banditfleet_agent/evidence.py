"""All that the rules may look at: commands and rewards, by machine."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditfleet_agent.saving import Saved, arrays, fill
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.arrays import Floats, Ints

FROZEN = 32

_STREAK = np.dtype([("machine", np.int32), ("command", np.int32), ("length", np.int32)])


class Log(NamedTuple):
    """The pulls since the last check, in streaks of one machine giving one command.

    Each machine's streaks are in order of time. A reward is NaN if there was none.
    """

    size: Ints  # the streaks, and the pulls
    streaks: NDArray[np.void]
    rounds: NDArray[np.int32]
    rewards: Floats


class Evidence(NamedTuple):
    """T and S, the count and the reward sum of each machine's each command, three times over."""

    counts: Ints  # the whole run's totals
    sums: Floats
    record_counts: Ints  # the record that a policy is handed, which a second chance may clear
    record_sums: Floats
    checked_counts: Ints  # that record as the last check left it
    checked_sums: Floats
    new_failures: Ints  # failed reads since the last check
    failures: Ints  # by machine alone, over the whole run
    repeats: Floats  # by machine: its last reward, and how many in a row were equal to it
    log: Log

    def add(
        self,
        machine: int,
        rounds: Sequence[int],
        commands: Sequence[int],
        rewards: Sequence[float | None],
    ) -> None:
        """Add pulls one by one, as the machine did, so that both ends' sums agree to the bit."""
        pulls = _as_arrays(commands, rewards)
        self._log(machine, rounds, *pulls)
        self._count(machine, *pulls, self.new_failures)

    def add_unjudged(
        self, machine: int, commands: Sequence[int], rewards: Sequence[float | None]
    ) -> None:
        """Pulls whose check has passed, of a machine that has made none since.

        Its policy learns from them. The rules never see them as new, since its peers' pulls are
        gone, and the record by which it picked these commands may have changed.
        """
        self._count(machine, *_as_arrays(commands, rewards), self.record_counts)
        self.checked_counts[machine] = self.record_counts[machine]
        self.checked_sums[machine] = self.record_sums[machine]

    def add_silence(self, machine: int, rounds: Sequence[int]) -> None:
        """Selections that got no reply. They pair with nothing, and count for nothing else."""
        self._log(machine, rounds, np.zeros(len(rounds), np.int64), np.full(len(rounds), np.nan))

    def pulls(self, machine: int) -> int:
        """The pulls that the machine has reported, with a reward or without."""
        return int(sum(self.counts[machine].tolist()) + self.failures.item(machine))

    def frozen_at(self, machine: int) -> float | None:
        """The machine's last reward, if its last `FROZEN` were all equal."""
        reward, times = self.repeats[machine].tolist()
        return float(reward) if times >= FROZEN else None

    def save(self) -> Saved:
        log, (streaks, pulls) = self.log, self.log.size
        used = Log(log.size, log.streaks[:streaks], log.rounds[:pulls], log.rewards[:pulls])
        return arrays(self) | {"log": arrays(used)}

    def restore(self, saved: Saved) -> None:
        fill(arrays(self), saved)
        for name, array in arrays(self.log).items():
            array[: len(saved["log"][name])] = saved["log"][name]

    def _count(self, machine: int, commands: Ints, rewards: Floats, failures: Ints) -> None:
        if np.count_nonzero(failed := np.isnan(rewards)):
            np.add.at(failures[machine], commands[failed], 1)
            self.failures[machine] += np.count_nonzero(failed)
            commands, rewards = commands[~failed], rewards[~failed]
        for counts, sums in (self.counts, self.sums), (self.record_counts, self.record_sums):
            np.add.at(counts[machine], commands, 1)
            np.add.at(sums[machine], commands, rewards)  # in order, unlike `sum`
        if len(rewards):
            reward, (last, times) = rewards.item(-1), self.repeats[machine].tolist()
            if len(others := (rewards != reward).nonzero()[0]):
                times = len(rewards) - 1 - others.item(-1)
            else:
                times = len(rewards) + (times if reward == last else 0)
            self.repeats[machine] = reward, times

    def _log(self, machine: int, rounds: Sequence[int], commands: Ints, rewards: Floats) -> None:
        log, (streak, pull) = self.log, self.log.size.tolist()
        changes = (commands[1:] != commands[:-1]).nonzero()[0]
        last_streak, last = streak + len(changes) + 1, pull + len(rounds)
        if len(changes):
            ends = np.concatenate(([-1], changes, [len(commands) - 1]))
            streaks = log.streaks[streak:last_streak]
            streaks["machine"], streaks["command"] = machine, commands[ends[1:]]
            streaks["length"] = ends[1:] - ends[:-1]
        else:
            log.streaks[streak] = machine, commands[0], len(commands)
        log.size[0], log.size[1] = last_streak, last
        log.rounds[pull:last], log.rewards[pull:last] = rounds, rewards


def _as_arrays(commands: Sequence[int], rewards: Sequence[float | None]) -> tuple[Ints, Floats]:
    """A failed read becomes NaN."""
    return np.fromiter(commands, np.int64), np.fromiter(rewards, np.float64)


def new_evidence(settings: AgentSettings) -> Evidence:
    machines, arms = len(settings.machines), len(settings.arms)
    pulls_in_a_check = min(settings.period, settings.rounds) * settings.h
    counts, record_counts, checked_counts, new_failures = np.zeros((4, machines, arms), np.int64)
    sums, record_sums, checked_sums = np.zeros((3, machines, arms))
    log = Log(
        np.zeros(2, np.int64),
        np.zeros(pulls_in_a_check, _STREAK),
        np.zeros(pulls_in_a_check, np.int32),
        np.zeros(pulls_in_a_check),
    )
    record = record_counts, record_sums, checked_counts, checked_sums
    failures, repeats = np.zeros(machines, np.int64), np.zeros((machines, 2))
    return Evidence(counts, sums, *record, new_failures, failures, repeats, log)


def add_streak(evidence: Evidence, machine: int, command: int, length: int, wins: int) -> None:
    """`Evidence.add` for a simulator, which keeps the record itself and has filled in the log.

    `wins` is the rewards' sum if each is 0 or 1, and otherwise -1.
    """
    log, total = evidence.log, evidence.sums[machine, command]
    first, failed = _log_streak(log, machine, command, length), 0
    if wins >= 0 and total == int(total):  # whole numbers add up in any order
        total += wins
    else:
        for pull in range(first, first + length):
            if math.isnan(log.rewards[pull]):
                failed += 1
            else:
                total += log.rewards[pull]
        evidence.new_failures[machine, command] += failed
        evidence.failures[machine] += failed
    evidence.sums[machine, command] = total
    evidence.counts[machine, command] += length - failed


def add_silent_streak(evidence: Evidence, machine: int, length: int) -> None:
    """`Evidence.add_silence` for a simulator, which has filled in the log's rounds."""
    first = _log_streak(evidence.log, machine, 0, length)
    for pull in range(first, first + length):
        evidence.log.rewards[pull] = math.nan


def _log_streak(log: Log, machine: int, command: int, length: int) -> int:
    """Returns the place of its first pull."""
    streak, first = log.streaks[max(log.size[0] - 1, 0)], int(log.size[1])
    if log.size[0] > 0 and streak["machine"] == machine and streak["command"] == command:
        streak["length"] += length
    else:
        streak = log.streaks[log.size[0]]
        streak["machine"], streak["command"], streak["length"] = machine, command, length
        log.size[0] += 1
    log.size[1] = first + length
    return first


def start_check(evidence: Evidence) -> None:
    """Begin gathering for the next check.

    Only now does a failed read add 1 to T in the record, so that a policy moves on from a dead arm.
    Any sooner, and the record would differ from the one that the machine picked its commands by.
    """
    for machine in range(len(evidence.counts)):
        for command in range(evidence.counts.shape[1]):
            evidence.record_counts[machine, command] += evidence.new_failures[machine, command]
            evidence.new_failures[machine, command] = 0
            evidence.checked_counts[machine, command] = evidence.record_counts[machine, command]
            evidence.checked_sums[machine, command] = evidence.record_sums[machine, command]
    evidence.log.size[0] = evidence.log.size[1] = 0


def clear_record(evidence: Evidence, machine: int) -> None:
    """Drop all that the rules hold against a machine, and its policy's record. The totals stay."""
    for command in range(evidence.counts.shape[1]):
        evidence.record_counts[machine, command] = evidence.checked_counts[machine, command] = 0
        evidence.record_sums[machine, command] = evidence.checked_sums[machine, command] = 0.0
        evidence.new_failures[machine, command] = 0
    evidence.repeats[machine, 1] = 0
    log, first = evidence.log, 0
    for number in range(log.size[0]):
        end = first + int(log.streaks[number]["length"])
        if log.streaks[number]["machine"] == machine:
            for pull in range(first, end):
                log.rewards[pull] = math.nan
        first = end


def is_silent(evidence: Evidence, machine: int) -> bool:
    """Whether it has earned no reward since the last check."""
    for command in range(evidence.counts.shape[1]):
        if new_rewards(evidence, machine, command) > 0:
            return False
    return True


def new_rewards(evidence: Evidence, machine: int, command: int) -> int:
    """How many rewards the command has earned the machine since the last check."""
    return int(evidence.record_counts[machine, command] - evidence.checked_counts[machine, command])


def was_given(evidence: Evidence, machine: int, command: int) -> bool:
    """Whether the machine has given the command since the last check, even if the read failed."""
    return bool(new_rewards(evidence, machine, command) + evidence.new_failures[machine, command])


def gave_another(evidence: Evidence, machine: int, command: int) -> bool:
    """Whether it has given any other command since the last check."""
    for other in range(evidence.counts.shape[1]):
        if other != command and was_given(evidence, machine, other):
            return True
    return False


def leading_command(counts: Ints, sums: Floats, machine: int) -> int:
    """The machine's command with the highest mean, the first on a tie."""
    leader, best = 0, -1.0
    for command in range(counts.shape[1]):
        mean = mean_reward(sums[machine, command], counts[machine, command])
        if mean > best:
            leader, best = command, mean
    return leader


def mean_reward(total: float, count: int) -> float:
    """S/T, taken as 0 for a command that was never given."""
    return total / count if count > 0 else 0.0
