"""A fleet's plan, and how it may change when a stopped run is resumed."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any, Self, cast

from banditfleet.scenario.faults import Fault
from banditfleet.scenario.plans import Change, Plan
from banditfleet.tasks.fleet.scenario import premise, repeatability
from banditfleet_agent.comparison.changes import following
from banditfleet_agent.comparison.state import user_rules
from banditfleet_agent.dispatcher import RESENDS_PER_DEADLINE
from banditfleet_agent.events import Convicted, Event, Injected, ScenarioChanged
from banditfleet_agent.settings import AgentSettings, Timing
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.mqtt.impairment import Impairment
from banditfleet_core.names import listing, members
from banditfleet_machines.emulated import BanditSettings, EmulatedBandit
from banditfleet_machines.machine import Player

_NEGLIGIBLE_MISSES = 0.001  # deadlines that one link is expected to miss in a run
_MESSAGE_BYTES, _BYTES_AN_ENTRY = 200, 30  # of a request or a reply, and each round or arm in it
_MAY_CHANGE = "rounds", "batch", "exclusion.trials", "unit", *(each.name for each in fields(Timing))
_MAY_CHANGE_WITH_DEVICES = "machines", "faults", "h", "exclusion.honest"  # when one comes or goes


@dataclass(frozen=True, eq=False)
class MachinePlan:
    id: str
    bandit: BanditSettings | None  # None for a real device
    link: Impairment | None

    @property
    def faulty(self) -> bool:
        return self.turns_after is not None

    @cached_property
    def turns_after(self) -> int | None:
        """The last round in which the machine is honest, or None if it always is."""
        noises = self.bandit.noises if self.bandit else ()
        for position, (at, noise) in enumerate(noises, 1):
            turn = max(at, noise.after)
            if noise.faulty and (position == len(noises) or turn < noises[position][0]):
                return turn
        return None


@dataclass(frozen=True)
class Expect:
    excluded: tuple[str, ...] | None = None
    active: tuple[str, ...] | None = None
    max_regret: float | None = None
    max_missed: int | None = None
    caught_within: dict[str, int] | None = None
    back_within: dict[str, int] | None = None

    def __bool__(self) -> bool:
        return self != Expect()


@dataclass(frozen=True, eq=False, kw_only=True)
class FleetPlan(Plan):
    task_name = "fleet"

    agent: AgentSettings
    machines: dict[str, MachinePlan] = field(repr=False)
    expect: Expect
    client_links: dict[str, Impairment | None] = field(default_factory=dict, repr=False)

    @property
    def machine_ids(self) -> tuple[str, ...]:
        return self.agent.machines

    @property
    def arm_names(self) -> tuple[str, ...]:
        return self.agent.arms

    @property
    def is_endless(self) -> bool:
        """Whether it has no `rounds`. Its agent and machines then use the protocol's limit."""
        return "rounds" not in self.resolved

    @property
    def has_truth(self) -> bool:
        """Whether its run has only ever had emulated machines, whose true means are known."""
        return not any(plan.devices for _, plan in self.history)

    def pulls_due(self, rounds: int) -> int:
        """How many pulls the run's first `rounds` rounds ask for. h may have changed meanwhile."""
        ends = [*(change.round for change in self.changes), rounds]
        return sum(
            plan.agent.h * max(min(end, rounds) - after, 0)
            for (after, plan), end in zip(self.history, ends, strict=True)
        )

    def with_changes(self, changes: tuple[Change, ...]) -> Self:
        if not changes:
            return self
        before = cast(FleetPlan, changes[-1].before)
        return replace(self, changes=changes, agent=following(self.agent, before.agent))

    def forbidden_changes(self, before: Self, played: int) -> list[str]:
        free = {
            *_MAY_CHANGE,
            *(_MAY_CHANGE_WITH_DEVICES if _added_or_removed(self, before) else ()),
        }
        if not (self.trace or self.telemetry):  # otherwise the rewards or the payloads depend on it
            free.add("reward_range")
        reasons = dict(_reasons_against(self, before, played))
        return [
            f"{key} ({reasons[key]})" if key in reasons else key
            for key in self.differences(before)
            if key in reasons or not (key in free or key.startswith("expect."))
        ]

    def goes_beyond(self, before: Self) -> bool:
        return self.agent.rounds > before.agent.rounds

    def change_event(self) -> Event:
        round, before = self.history[-1][0], self.history[-2][1]
        return change_event(self, before, round)

    def player(self, id: str) -> Callable[[], Player]:
        bandit = self.machines[id].bandit
        assert bandit
        return partial(EmulatedBandit, bandit)

    @property
    def bandits(self) -> dict[str, BanditSettings]:
        """The emulated machines' settings."""
        return {id: machine.bandit for id, machine in self.machines.items() if machine.bandit}

    @property
    def may_be_binary(self) -> bool:
        """False if some machine is known to have rewards other than 0 and 1."""
        return all(each.rewards.is_binary for each in self.bandits.values())

    def import_own_code(self) -> None:
        for name, method in self.classes.items():
            if not hasattr(self.modules.load_class(name), method.partition("(")[0]):
                raise InputError(f"{name} lacks a method; add def {method}")
        bandits = self.bandits.values()
        attack_files = {noise for each in bandits for _, noise in each.noises if noise.is_file}
        try:
            for policy in (bandit.custom_policy for bandit in bandits):
                if policy and policy.is_file:
                    _ = policy.loaded
            for noise in attack_files:
                noise.resolve(1, len(self.agent.arms), self.agent.rounds)
            user_rules(self.agent)
        except RunError as error:
            raise InputError(str(error)) from None

    def check_repeatable(self) -> None:
        if self.classes or self.files:
            repeatability.check(self.agent, self.bandits.values())

    def as_recorded(self, events: Iterable[Event]) -> Self:
        """The plan for reading a record. It takes these verdicts, and runs no user's code."""
        return replace(
            self,
            agent=replace(self.agent, recorded=[e for e in events if isinstance(e, Convicted)]),
        )

    def link(self, id: str) -> Impairment | None:
        return self.machines[id].link if id in self.machines else self.client_links.get(id)

    def breach(self, injected: Iterable[Fault] = ()) -> str | None:
        return premise.breach(self.agent, self.bandits, injected, has_trace=bool(self.trace))

    def simulator_warning(self) -> str | None:
        if self.telemetry or self.clients:  # a link then degrades only the telemetry
            return "The simulator publishes no telemetry and starts no client. Use `run` for those."
        links = [(id, machine.link) for id, machine in self.machines.items()]
        links += [(fault.target, fault.link) for fault in self.faults]
        risky = {link for link in {link for _, link in links} if link and self.is_risky(link)}
        if not (ids := list(dict.fromkeys(id for id, link in links if link in risky))):
            return None
        return (
            f"The simulator ignores links, and that of {listing(ids)} is bad enough to make it "
            "miss a deadline. Use `run` to see the effect."
        )

    @property
    def least_bytes_per_s(self) -> float:
        """The bandwidth that carries the largest message as often as the agent may resend it."""
        size = _MESSAGE_BYTES + _BYTES_AN_ENTRY * max(self.agent.batch, len(self.agent.arms))
        return size * RESENDS_PER_DEADLINE / self.timing.deadline_s

    def is_risky(self, link: Impairment) -> bool:
        """Whether the link may lose every copy of some request, or of its reply, or clog with them.

        Only the copies that are sent early enough for the slowest round trip count.
        """
        if link.bytes_per_s and link.bytes_per_s < self.least_bytes_per_s:
            return True
        in_time = max(1 - 2 * link.delay_ms[1] / 1000 / self.timing.deadline_s, 0)
        requests = math.ceil(self.agent.rounds / self.agent.batch)
        copies = math.ceil(RESENDS_PER_DEADLINE * in_time)
        return requests * link.chance_of_silence(copies) > _NEGLIGIBLE_MISSES

    def time_of(self, round: int) -> datetime | None:
        course = self.trace.course if self.trace else None
        return course.clock(self.agent.rounds)(round) if course else None

    def dated(self, text: str) -> str:
        return super().dated(self.by_the_clock(text, self.time_of))

    def by_the_clock(self, text: str, time_of: Callable[[int], datetime | None]) -> str:
        """A verdict that speaks of readings says since what time, and not since which round."""

        def since(match: re.Match[str]) -> str:
            time = time_of(int(match[1].replace(",", "")))
            return f"since {time.day} {time:%b %H:%M %Z}".rstrip() if time else match[0]

        pattern = r"\bsince about round (\d{1,3}(?:,\d{3}){0,3})\b"
        return re.sub(pattern, since, text) if self.agent.scale else text

    @property
    def has_own_arms(self) -> bool:
        """Whether machines have means of their own, so that one with no noise can be weak."""
        sources = {id(m.bandit.rewards) for m in self.machines.values() if m.bandit}
        return self.trace is not None or len(sources) > 1

    def with_seed(self, seed: int) -> Self:
        return replace(super().with_seed(seed), agent=replace(self.agent, seed=seed))

    def last_honest_rounds(self, events: Iterable[Event]) -> dict[str, int]:
        """The last honest round of each machine that gets a noise, scheduled or injected."""
        found = {
            id: at for id, each in self.machines.items() if (at := each.turns_after) is not None
        }
        for event in injected_noises(events):
            id, at = event.machine or "", max(event.round, event.noise.get("after", 0))
            found[id] = min(at, found.get(id, at))
        return found


def injected_noises(events: Iterable[Event]) -> Iterator[Injected]:
    """The injections that made a machine faulty, and not those that made one honest again."""
    return (event for event in events if isinstance(event, Injected) and not event.is_honest)


def change_event(plan: FleetPlan, before: FleetPlan, round: int) -> Event:
    """The event for a run that was stopped after `round`, and resumed with another plan."""
    added = [id for id in plan.machines if id not in before.machines]
    removed = [id for id in before.machines if id not in plan.machines]
    now, then = plan.fingerprint(), before.fingerprint()
    keys = {
        key: [then.get(key), now.get(key)]
        for key in plan.differences(before)
        if key not in ("machines", "faults")
    }
    parts = [f"{listing(added)} added"] if added else []
    parts += [f"{listing(removed)} removed"] if removed else []
    parts += (f"{key} from {_shown(old)} to {_shown(new)}" for key, (old, new) in keys.items())
    text = f"The scenario changes: {'; '.join(parts)}."
    return ScenarioChanged(round, None, text, added, removed, keys)


def _reasons_against(plan: FleetPlan, before: FleetPlan, played: int) -> Iterator[tuple[str, str]]:
    """The keys that other runs may change and this one may not, each with the reason."""
    moved, rules = _added_or_removed(plan, before), plan.agent.exclusion.rules
    if before.is_endless and plan.agent.rounds <= played:
        yield "rounds", f"it has played {played:,}"
    elif not before.is_endless and plan.agent.rounds < before.agent.rounds:
        yield "rounds", f"they can only rise, from {before.agent.rounds:,}"
    if plan.trace and plan.trace.course:
        yield "rounds", "they set the speed of a trace that is replayed in order"
    if plan.resolved.get("reward_range") and before.resolved.get("reward_range"):
        yield "reward_range", "the recorded rewards stand for readings in the old one"
    if rules == "paper":
        yield from ((key, "Algorithm 2 fixes that") for key in ("rounds", "machines"))
    elif not moved or not moved <= plan.devices | before.devices:
        yield "machines", "only devices can be added or removed"
    elif _entries(plan, moved) != _entries(before, moved):
        yield "machines", "those that stay must stay as they are"
    staying = [[f for f in each.faults if f.target not in moved] for each in (plan, before)]
    if staying[0] != staying[1]:
        yield "faults", "only those of an added or removed device can change"


def _added_or_removed(plan: FleetPlan, before: FleetPlan) -> set[str]:
    return plan.machines.keys() ^ before.machines.keys()


def _entries(plan: FleetPlan, left_out: set[str]) -> dict[str, dict[str, Any]]:
    """Each machine's keys, whether it is listed alone or as part of a group."""
    return {
        id: {**entry, "id": id, "count": None}
        for entry in plan.resolved.get("machines", ())
        for id in members(entry["id"], entry.get("count"))
        if id not in left_out
    }


def _shown(value: object) -> str:
    return "none" if value is None else f"{value:,}" if isinstance(value, int) else f"{value!s:.80}"
