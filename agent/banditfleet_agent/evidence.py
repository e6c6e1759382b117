"""All that the rules may look at: each machine's commands and rewards.

The agent adds whole batches, with the methods of `Evidence`. The functions after that class are
plain loops, because the simulator and the compiled checks call them too.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditfleet_agent.journal import MachineBatch
from banditfleet_agent.saving import Saved, arrays, restore_arrays
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.arrays import Flags, Floats, Ints, joined

REPEATS_TO_TELL = 32  # a verdict's sentence mentions this many equal rewards in a row
FORCED_COUNT = 1_000_000  # T of every command in a forced record, and S of the challenger
SILENT = -1  # in the log, in place of the command of a machine that did not reply

_FADING = 0.25  # the share of recent rewards that each check makes old

_STREAK = np.dtype([("machine", np.int32), ("command", np.int32), ("length", np.int32)])


class Log(NamedTuple):
    """Every pull since the last check.

    A streak is a run of pulls in which one machine gave one command. `rounds` and `rewards` list
    the first streak's pulls, then the second's, and so on. A machine's streaks are in time order.
    """

    size: Ints  # two numbers: how many streaks, and how many pulls, the arrays hold so far
    streaks: NDArray[np.void]  # each has a machine, a command and a length
    rounds: NDArray[np.int32]
    rewards: Floats  # NaN if the read failed or the machine was silent


class _Pulls(NamedTuple):
    """The pulls of several machines, as columns. Each machine's are together, and in time order."""

    machines: Ints
    commands: Ints
    rewards: Floats  # NaN if the read failed or the machine was silent

    @classmethod
    def of(cls, entries: Sequence[MachineBatch]) -> "_Pulls":
        machines = np.array([entry.machine for entry in entries])
        commands = (entry.commands or [SILENT] * len(entry.rounds) for entry in entries)
        rewards = (entry.rewards or [None] * len(entry.rounds) for entry in entries)
        return cls(
            machines.repeat([len(entry.rounds) for entry in entries]),
            joined(commands, np.int64),
            joined(rewards, np.float64),
        )

    def where(self, wanted: Flags) -> "_Pulls":
        return _Pulls(self.machines[wanted], self.commands[wanted], self.rewards[wanted])


class Evidence(NamedTuple):
    """The count T and the reward sum S, indexed by machine and command, in four versions.

    Snapshots store the arrays under these names, and users' rules may read them.
    """

    counts: Ints  # the totals of the whole run, without failed reads; they are never cleared
    sums: Floats
    record_counts: Ints  # the record, which each request carries; a second chance may clear it
    record_sums: Floats
    checked_counts: Ints  # the record as it was at the last check
    checked_sums: Floats
    # What a trial's forced requests carry in place of the record. Without drift it has no commands.
    forced_counts: Ints
    forced_sums: Floats
    forced_until: Ints  # by machine: its last forced round in this check, or 0 outside a trial
    owes_forced: Flags  # by machine: whether its overdue request, if it has one, was forced
    old_sums: Floats  # a moving average of `sums`. What is beyond it has been earned lately.
    new_failures: Ints  # by machine and command: the failed reads since the last check
    failures: Ints  # by machine: the failed reads of the whole run
    failures_in_a_row: Ints  # by machine. A simulator counts these two only for users' rules.
    repeats: Floats  # by machine: its last reward, and how many times in a row it reported that
    log: Log

    def add(self, entries: Sequence[MachineBatch]) -> None:
        """Add a batch's entries, each of a different machine.

        A silent machine's entry changes no count. The rules need it only to know when the machine
        was selected.
        """
        if not entries:
            return
        pulls = _Pulls.of(entries)
        self._log(joined((entry.rounds for entry in entries), np.int32), pulls)
        if any(entry.commands is None for entry in entries):
            pulls = pulls.where(pulls.commands != SILENT)
        if np.count_nonzero(self.forced_until):
            forced = [e.machine for e in entries if self.is_forced(e.machine, e.rounds[0])]
            is_forced = np.isin(pulls.machines, forced)
            self._count(pulls.where(is_forced), (self.forced_counts, self.forced_sums), None)
            pulls = pulls.where(~is_forced)
        self._count(pulls, (self.record_counts, self.record_sums), self.new_failures)

    def add_unjudged(self, entry: MachineBatch) -> None:
        """Add a reply that came too late for its check. The machine must have no newer pulls.

        The pulls go into the totals and the record, so its policy learns from them. The rules never
        judge them: its peers' pulls from that time are gone, and the check may have changed the
        record by which it picked these commands. Forced pulls go only into the totals.
        """
        machine, pulls = entry.machine, _Pulls.of([entry])
        if self.owes_forced[machine]:
            self._count(pulls, None, None)
            return
        # Failed reads go straight into the record, as `start_period` would have put them there.
        self._count(pulls, (self.record_counts, self.record_sums), self.record_counts)
        self.checked_counts[machine] = self.record_counts[machine]
        self.checked_sums[machine] = self.record_sums[machine]

    def is_forced(self, machine: int, round: int) -> bool:
        """`round` must be one of the present check."""
        return bool(round <= self.forced_until.item(machine))

    def records(
        self, machines: Sequence[int], rounds: Sequence[int]
    ) -> tuple[list[list[int]], list[list[float]], list[int]]:
        """For requests to these machines that begin with these rounds: counts, sums and pulls.

        The last is how many pulls the machine has reported, failed reads included.
        """
        rows = np.array(machines, np.int64)
        counts, sums = self.record_counts[rows], self.record_sums[rows]
        if np.count_nonzero(forced := self.forced_until[rows] >= rounds):
            counts[forced] = self.forced_counts[rows[forced]]
            sums[forced] = self.forced_sums[rows[forced]]
        pulls = self.counts[rows].sum(axis=1) + self.failures[rows]
        return counts.tolist(), sums.tolist(), pulls.tolist()

    def since_last_check(self) -> tuple[Ints, Floats]:
        """T and S of the pulls that the coming check judges, forced or not."""
        counts = self.record_counts - self.checked_counts
        sums = self.record_sums - self.checked_sums
        if len(forced := self.forced_until.nonzero()[0]):
            counts[forced] += self.forced_counts[forced] - FORCED_COUNT
            # The challenger's S began at FORCED_COUNT, and the others' at 0.
            sums[forced] += self.forced_sums[forced] % FORCED_COUNT
        return counts, sums

    def recent_sums(self) -> Floats:
        """S, where a reward counts a quarter less with each check that has passed."""
        return self.sums - self.old_sums

    def repeated_reward(self, machine: int) -> float | None:
        """The machine's last reward, if its last `REPEATS_TO_TELL` were all equal."""
        reward, times = self.repeats[machine].tolist()
        return float(reward) if times >= REPEATS_TO_TELL else None

    def save(self) -> Saved:
        log, (streaks, pulls) = self.log, self.log.size
        used = Log(log.size, log.streaks[:streaks], log.rounds[:pulls], log.rewards[:pulls])
        return arrays(self) | {"log": arrays(used)}

    def restore(self, saved: Saved) -> None:
        restore_arrays(arrays(self), saved)
        for name, array in arrays(self.log).items():
            array[: len(saved["log"][name])] = saved["log"][name]

    def _count(
        self, pulls: _Pulls, record: tuple[Ints, Floats] | None, failures: Ints | None
    ) -> None:
        """Add pulls to the totals and to `record`. Failed reads are counted in `failures`.

        Forced reads have no `failures`. It is not the machine's fault if a challenger is dead.
        """
        if np.count_nonzero(failed := np.isnan(pulls.rewards)):
            self._count_failures(pulls, failed, failures)
            pulls = pulls.where(~failed)
        else:
            self.failures_in_a_row[pulls.machines] = 0
        if not len(pulls.machines):
            return
        cells = np.ravel_multi_index((pulls.machines, pulls.commands), self.counts.shape)
        for counts, sums in filter(None, [(self.counts, self.sums), record]):
            np.add.at(counts.reshape(-1), cells, 1)
            # This adds one reward at a time, as the machine did, so both get the very same sum.
            np.add.at(sums.reshape(-1), cells, pulls.rewards)
        self._count_repeats(pulls)

    def _count_failures(self, pulls: _Pulls, failed: Flags, failures: Ints | None) -> None:
        self.failures_in_a_row[pulls.machines[~failed]] = 0
        np.add.at(self.failures, pulls.machines[failed], 1)
        if failures is not None:
            np.add.at(failures, (pulls.machines[failed], pulls.commands[failed]), 1)
            last, length, _ = _last_runs(pulls.machines, failed)
            self.failures_in_a_row[pulls.machines[last]] += length * failed[last]

    def _count_repeats(self, pulls: _Pulls) -> None:
        last, length, is_only_run = _last_runs(pulls.machines, pulls.rewards)
        machines, latest = pulls.machines[last], pulls.rewards[last]
        earlier, earlier_times = self.repeats[machines].T
        self.repeats[machines, 0] = latest
        self.repeats[machines, 1] = length + earlier_times * (is_only_run & (latest == earlier))

    def _log(self, rounds: NDArray[np.int32], pulls: _Pulls) -> None:
        log = self.log
        first_streak, first_pull = log.size.tolist()
        starts, lengths = _runs(pulls.machines, pulls.commands)
        end_streak, end_pull = first_streak + len(starts), first_pull + len(rounds)
        streaks = log.streaks[first_streak:end_streak]
        streaks["machine"], streaks["command"] = pulls.machines[starts], pulls.commands[starts]
        streaks["length"] = lengths
        log.size[0], log.size[1] = end_streak, end_pull
        log.rounds[first_pull:end_pull] = rounds
        log.rewards[first_pull:end_pull] = pulls.rewards


def _runs(machines: Ints, values: NDArray[Any]) -> tuple[Ints, Ints]:
    """The start and the length of each run in which one machine has one value."""
    is_bound = np.ones(len(machines) + 1, np.bool_)
    is_bound[1:-1] = (machines[1:] != machines[:-1]) | (values[1:] != values[:-1])
    bounds = is_bound.nonzero()[0]
    return bounds[:-1], bounds[1:] - bounds[:-1]


def _last_runs(machines: Ints, values: NDArray[Any]) -> tuple[Ints, Ints, Flags]:
    """For each machine's last run of equal values: its start, its length, and if it is the only."""
    starts, lengths = _runs(machines, values)
    owners = machines[starts]
    first, how_many = _runs(owners, owners)
    last = first + how_many - 1
    return starts[last], lengths[last], how_many == 1


def new_evidence(settings: AgentSettings) -> Evidence:
    machines, arms = len(settings.machines), len(settings.arms)
    pulls_in_a_check = min(settings.period, settings.rounds) * settings.h
    shape, forced_shape = (machines, arms), (machines, arms * settings.exclusion.allow_drift)
    return Evidence(
        counts=np.zeros(shape, np.int64),
        sums=np.zeros(shape),
        record_counts=np.zeros(shape, np.int64),
        record_sums=np.zeros(shape),
        checked_counts=np.zeros(shape, np.int64),
        checked_sums=np.zeros(shape),
        forced_counts=np.zeros(forced_shape, np.int64),
        forced_sums=np.zeros(forced_shape),
        forced_until=np.zeros(machines, np.int64),
        owes_forced=np.zeros(machines, np.bool_),
        old_sums=np.zeros(shape),
        new_failures=np.zeros(shape, np.int64),
        failures=np.zeros(machines, np.int64),
        failures_in_a_row=np.zeros(machines, np.int64),
        repeats=np.zeros((machines, 2)),
        log=Log(
            np.zeros(2, np.int64),
            np.zeros(pulls_in_a_check, _STREAK),
            np.zeros(pulls_in_a_check, np.int32),
            np.zeros(pulls_in_a_check),
        ),
    )


def add_streak(evidence: Evidence, machine: int, command: int, length: int, wins: int) -> None:
    """The simulator's `Evidence.add`, for `length` pulls of one command.

    The simulator has already written their rounds and rewards into the log, and it updates the
    record itself. `wins` is the rewards' sum if each is 0 or 1, and otherwise -1.
    """
    log, total = evidence.log, evidence.sums[machine, command]
    first, failed = _log_streak(log, machine, command, length), 0
    if wins >= 0 and total == int(total):  # with whole numbers, the order of adding cannot matter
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


def count_in_a_row(evidence: Evidence, machine: int, pulls: int, is_forced: bool) -> None:
    """The simulator's count of `failures_in_a_row` and `repeats`, for the log's last pulls."""
    log, repeats = evidence.log, evidence.repeats[machine]
    for pull in range(log.size[1] - pulls, log.size[1]):
        reward = log.rewards[pull]
        if math.isnan(reward):
            evidence.failures_in_a_row[machine] += not is_forced
        else:
            evidence.failures_in_a_row[machine] = 0
            repeats[1] = repeats[1] + 1 if reward == repeats[0] else 1.0
            repeats[0] = reward


def add_silent_streak(evidence: Evidence, machine: int, length: int) -> None:
    """The simulator's `Evidence.add` for a silent machine. The rounds are already in the log."""
    first = _log_streak(evidence.log, machine, SILENT, length)
    for pull in range(first, first + length):
        evidence.log.rewards[pull] = math.nan


def _log_streak(log: Log, machine: int, command: int, length: int) -> int:
    """Append a streak, or lengthen the last one. Returns the index of the first new pull."""
    streak, first = log.streaks[max(log.size[0] - 1, 0)], int(log.size[1])
    if log.size[0] > 0 and streak["machine"] == machine and streak["command"] == command:
        streak["length"] += length
    else:
        streak = log.streaks[log.size[0]]
        streak["machine"], streak["command"], streak["length"] = machine, command, length
        log.size[0] += 1
    log.size[1] = first + length
    return first


def start_period(evidence: Evidence) -> None:
    """Call this after a check. It empties the log, to collect the pulls for the next check.

    It also adds the failed reads to the record, as rewards of 0, so that a policy moves on from a
    dead arm. That waits until now because the rules must see the same record by which the machine
    picked its commands.
    """
    for machine in range(len(evidence.counts)):
        for command in range(evidence.counts.shape[1]):
            evidence.record_counts[machine, command] += evidence.new_failures[machine, command]
            evidence.new_failures[machine, command] = 0
            evidence.checked_counts[machine, command] = evidence.record_counts[machine, command]
            evidence.checked_sums[machine, command] = evidence.record_sums[machine, command]
            recent = evidence.sums[machine, command] - evidence.old_sums[machine, command]
            evidence.old_sums[machine, command] += _FADING * recent
    evidence.log.size[0] = evidence.log.size[1] = 0


def force(evidence: Evidence, machine: int, challenger: int, until: int) -> None:
    """Up to round `until`, hand the machine a record in which the challenger leads by far."""
    evidence.forced_until[machine] = until
    for command in range(evidence.counts.shape[1]):
        evidence.forced_counts[machine, command] = FORCED_COUNT
        evidence.forced_sums[machine, command] = FORCED_COUNT if command == challenger else 0.0


def clear_record(evidence: Evidence, machine: int) -> None:
    """Empty a machine's record, and blank its rewards in the log. Its totals stay."""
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
    """Whether the machine has reported no reward since the last check."""
    for command in range(evidence.counts.shape[1]):
        if new_rewards(evidence, machine, command) > 0:
            return False
    return True


def new_rewards(evidence: Evidence, machine: int, command: int) -> int:
    """How many rewards the machine has reported for this command since the last check."""
    return int(evidence.record_counts[machine, command] - evidence.checked_counts[machine, command])


def was_given(evidence: Evidence, machine: int, command: int) -> bool:
    """Whether the machine has given the command since the last check, even if the read failed."""
    return bool(new_rewards(evidence, machine, command) + evidence.new_failures[machine, command])


def gave_another(evidence: Evidence, machine: int, command: int) -> bool:
    """Whether the machine has given any other command since the last check."""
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


def mean_reward(total: float, count: float) -> float:
    """S/T, taken as 0 for a command that was never given."""
    return total / count if count > 0 else 0.0
