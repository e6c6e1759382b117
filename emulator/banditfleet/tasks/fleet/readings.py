"""A run with telemetry as a table that scores a backend: what was published, and what was true."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator

from banditfleet.scenario.faults import UNDOES, VERBS
from banditfleet.tasks.fleet.scenario import premise
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.timeline import timelines
from banditfleet_agent.events import Event, FaultApplied
from banditfleet_agent.journal import Batch, MachineBatch
from banditfleet_core.mqtt.impairment import Impairment
from banditfleet_core.names import csv_cell
from banditfleet_core.protocol import MAX_ROUNDS
from banditfleet_core.protocol.messages import NO_ARM
from banditfleet_core.streams import machine_seed
from banditfleet_machines.emulated import stream_keys
from banditfleet_machines.noise import timeline
from banditfleet_machines.rewards import InOrder, reward_draws

_SILENT = "silent"  # and no fault of the run's explains it
_ABSENCES = {"unreachable": _SILENT, "excluded": "excluded"}


def reading_rows(
    plan: FleetPlan, batches: Iterable[Batch], events: Iterable[Event]
) -> Iterator[list[str]]:
    """A row for each round in which a machine was asked to read, or was away."""
    own_events = defaultdict(list)
    for event in events:
        own_events[event.machine].append(event)
    machines = [_Machine(plan, id, own_events[id]) for id in plan.all_ids]
    ever_away = {number for number, machine in enumerate(machines) if machine.is_ever_away}
    names, played, is_whole = [*map(csv_cell, plan.all_ids)], 0, True
    for header, entries, *_ in batches:
        is_whole &= header.first == played + 1  # a damaged record has gaps
        played = header.last
        cells = {
            (round, number): machines[number].no_reading(round)
            for number in ever_away.union(header.busy)
            for round in range(header.first, header.last + 1)
            if number in header.busy or machines[number].is_away(round)
        }
        for entry in entries:
            own = machines[entry.machine].cells(entry, is_whole=is_whole)
            cells |= {(round, entry.machine): text for round, text in own}
        yield [f"{round},{names[m]},{text}\n" for (round, m), text in sorted(cells.items())]


class _Course:
    """What was in force through a run. Each name holds from its round on, and "" is nothing."""

    def __init__(self, changes: Iterable[tuple[int, str]]) -> None:
        self._firsts, self._names = zip((0, ""), *sorted(changes, key=lambda c: c[0]), strict=True)
        self.ever = any(self._names)

    def at(self, round: int) -> str:
        return str(self._names[bisect_right(self._firsts, round) - 1])


class _Machine:
    def __init__(self, plan: FleetPlan, id: str, events: list[Event]) -> None:
        assert plan.telemetry
        self._value = plan.telemetry.value
        self._arms = dict(enumerate(map(csv_cell, plan.arm_names))) | {NO_ARM: ""}
        self._bandit = bandit = plan.machines[id].bandit if id in plan.machines else None
        self._reward_key = stream_keys(machine_seed(plan.seed, id))[1]
        self._pulls = 0
        injected = [(each.at, each.noise) for each in premise.injections(events) if each.noise]
        noises = sorted([*(bandit.noises if bandit else ()), *injected], key=lambda n: n[0])
        self._noise = _Course(
            (first, (noise.attack or noise.kind) if noise.faulty else "")
            for first, noise in timeline(noises)
        )
        faults = [event for event in events if isinstance(event, FaultApplied)]
        self._outage = _Course(
            (each.round + 1, "" if each.do in UNDOES else each.do)
            for each in faults
            if each.do in UNDOES or VERBS[each.do].undone_by
        )
        stretches = timelines(events, MAX_ROUNDS)[id].stretches()
        self._absence = _Course(
            (each.after + 1, _ABSENCES.get(each.status, "")) for each in stretches
        )
        self.is_ever_away = self._outage.ever or self._absence.ever
        links = [(1, plan.link(id) not in (None, Impairment()))]
        links += [(each.round + 1, bool(each.link)) for each in faults if each.link is not None]
        self._link = _Course((first, "link" * is_degraded) for first, is_degraded in links)
        self._has_faults = self._noise.ever or self._outage.ever or self._link.ever

    def is_away(self, round: int) -> bool:
        return bool(self._outage.at(round) or self._absence.at(round))

    def no_reading(self, round: int) -> str:
        """The cells of a round in which it was away, or did not answer."""
        return f",,,,,{self._fault(round, self._absence.at(round) or _SILENT)}"

    def _fault(self, round: int, absence: str = "") -> str:
        if not self._has_faults:
            return absence
        names = self._outage.at(round) or absence, self._noise.at(round), self._link.at(round)
        return csv_cell("+".join(filter(None, names)))

    def cells(self, entry: MachineBatch, *, is_whole: bool) -> Iterator[tuple[int, str]]:
        """Give it the machine's entries in order. Without all of them, its draws are unknown."""
        _, rounds, commands, rewards, pulled = entry
        if commands is None or rewards is None:
            yield from ((round, self.no_reading(round)) for round in rounds)
            return
        arms = self._arms
        for round, command, reward, arm in zip(
            rounds, commands, rewards, pulled or [NO_ARM] * len(rounds), strict=True
        ):
            value = true_value = "" if reward is None or not self._bandit else self._value(reward)
            if self._has_faults and self._noise.at(round):
                true_value = self._true_value(round, command, is_whole=is_whole)
            self._pulls += 1
            made = "," if reward is None else f"{reward!r},{arms[arm]}"
            yield round, f"{arms[command]},{made},{value},{true_value},{self._fault(round)}"

    def _true_value(self, round: int, command: int, *, is_whole: bool) -> str:
        """What this very pull of the commanded arm gives a machine with no noise."""
        assert self._bandit
        rewards = self._bandit.rewards
        if isinstance(rewards, InOrder):
            reward = rewards.reward(0, command, round)
        elif is_whole:
            draw = reward_draws(rewards, self._reward_key, self._pulls, 1).item()
            reward = rewards.reward(bisect_right(rewards.starts, round) - 1, command, draw)
        else:
            return ""
        return "" if math.isnan(reward) else self._value(reward)
