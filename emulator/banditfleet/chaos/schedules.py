"""Deals schedules of faults from a seed, and shrinks one that fails. No I/O.

Faults are dealt like cards. A *deck* has every kind of fault once for each of the user's programs
and for each service, so none is left untried by bad luck.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import TYPE_CHECKING, Any, get_args

from banditfleet.scenario.faults import VERBS, Fault, fault_event
from banditfleet_agent.roster import longest_pause
from banditfleet_core.errors import InputError
from banditfleet_core.mqtt.impairment import SOUND, Direction, Impairment
from banditfleet_core.protocol import RETRY_S

if TYPE_CHECKING:
    from banditfleet.tasks.fleet.scenario.plan import FleetPlan

MOST_INCIDENTS = 4
LONG_OUTAGE_S = 8.0  # of the broker, once in each deck

_MOST_OUTAGES = 3  # of one machine
_CARDS_FOR_EMULATED = 6
_LINK_CHECKS = 3  # how long a bad link lasts
_SERVICE_OUTAGES_S = {
    "process": (0.0, 0.2, 1.0),
    "link": (1.25 * RETRY_S,),  # so that every machine tries to connect meanwhile
}
_SERVER_UNAVAILABLE = 3
_ARGUMENTS: dict[str | None, list[dict[str, Any]]] = {  # to try, for what a verb `takes`
    None: [],
    "direction": [{"direction": each} for each in get_args(Direction)],
    "code": [{"code": _SERVER_UNAVAILABLE}],
}


@dataclass(frozen=True)
class Incident:
    """A fault and its end, which are only ever dealt or dropped together."""

    fault: Fault
    end: Fault | None = None

    @property
    def last(self) -> int:
        return (self.end or self.fault).at

    @property
    def instant(self) -> "Incident":
        """The same, over as soon as it has begun."""
        fault, end = self.fault, self.end
        if fault.on_service:
            return Incident(replace(fault, for_s=0.0))
        return Incident(fault, end and replace(end, at=fault.at))

    def fits(self, others: Sequence["Incident"]) -> bool:
        """A machine has one outage at a time, and one bad link."""
        kind = self.fault.target, self.fault.verb.interrupts
        same = [each for each in others if (each.fault.target, each.fault.verb.interrupts) == kind]
        overlaps = any(self.fault.at <= each.last and each.fault.at <= self.last for each in same)
        return len(same) < _MOST_OUTAGES and not overlaps


Schedule = tuple[Incident, ...]
"""In the order in which they begin."""


def faults_of(schedule: Schedule) -> list[Fault]:
    faults = (fault for each in schedule for fault in (each.fault, each.end) if fault)
    return sorted(faults, key=lambda fault: fault.at)


def describe(schedule: Schedule) -> str:
    def words(fault: Fault) -> str:
        how = fault_event(fault).text.removeprefix(fault.do)
        return f"{fault.do} {fault.target} at {fault.at:,}{how}"

    return "; ".join(map(words, faults_of(schedule))) or "no faults"


def last_round(rounds: int, check_every: int) -> int:
    """The round by which all faults must end.

    A machine that keeps going silent is paused for some checks, and needs time to pull again.
    """
    quiet_rounds = (longest_pause(_MOST_OUTAGES) + 1) * check_every
    if rounds < quiet_rounds + check_every:
        raise InputError(
            f"In {rounds:,} rounds a machine has no time to come back from its faults. "
            f"Raise rounds to {quiet_rounds + check_every:,}, or lower exclusion.check_every."
        )
    return rounds - quiet_rounds


def deal(random: Random, plan: "FleetPlan") -> list[Schedule]:
    """One whole deck, shuffled and dealt out into schedules. The quickest come first."""
    deck = _deck(random, plan)
    random.shuffle(deck)
    schedules = []
    while deck:
        incidents: list[Incident] = []
        for _ in range(random.randint(1, MOST_INCIDENTS)):
            if deck and (new := _placed(random, deck[-1], plan)).fits(incidents):
                incidents.append(new)
                deck.pop()
        schedules.append(tuple(sorted(incidents, key=lambda each: each.fault.at)))
    return sorted(schedules, key=_waiting_s)


def _waiting_s(schedule: Schedule) -> float:
    """Roughly how long its run will wait for outages to end, and for timeouts."""
    faults = [each.fault for each in schedule]
    return sum(
        (f.for_s or 0) + RETRY_S * (f.verb.needs_timeout or f.do == "refuse") for f in faults
    )


def _deck(random: Random, plan: "FleetPlan") -> list[Fault]:
    """The faults, all at round 0 for now."""
    deck = [Fault(0, "kill", "broker", LONG_OUTAGE_S)]
    for kind in _kinds():
        for service in kind.verb.services:
            for_s = random.choice(_SERVICE_OUTAGES_S[kind.verb.acts_on])
            deck.append(replace(kind, target=service, for_s=for_s))
    kinds = [*_kinds(), *(Fault(0, "set-link", "", link=link) for link in _links(plan))]
    deck += [replace(kind, target=id) for id in plan.programs for kind in kinds]
    if emulated := plan.emulated_ids:
        some = random.sample(kinds, _CARDS_FOR_EMULATED) if plan.programs else kinds
        deck += [replace(kind, target=random.choice(emulated)) for kind in some]
    return deck


def _kinds() -> Iterator[Fault]:
    """Each verb that takes a machine down or makes it connect again, with each argument."""
    for do, verb in VERBS.items():
        if verb.interrupts and not verb.needs:
            yield from (Fault(0, do, "", **keys) for keys in [{}, *_ARGUMENTS[verb.takes]])


def _links(plan: "FleetPlan") -> list[Impairment]:
    """Bad links over which a sound machine misses no deadline."""
    links = (
        Impairment(split=1, join=0.5),
        Impairment(loss=0.05, duplicate=0.5, delay_ms=(0, 20)),
        Impairment(bytes_per_s=min(max(round(4 * plan.least_bytes_per_s), 10_000), 10**9)),
    )
    return [link for link in links if not plan.is_risky(link)]


def _placed(random: Random, card: Fault, plan: "FleetPlan") -> Incident:
    check_every = plan.agent.exclusion.check_every
    last = last_round(plan.agent.rounds, check_every)
    fault = replace(card, at=random.randint(1, last))
    if fault.link:
        own = plan.link(fault.target) or SOUND
        return Incident(fault, replace(fault, at=fault.at + _LINK_CHECKS * check_every, link=own))
    if fault.on_service or not (undo := fault.verb.undone_by):
        return Incident(fault)
    # Short outages, which end before the next check, are as likely as long ones.
    rounds = int((last - fault.at + 1) ** random.random()) - 1
    return Incident(fault, Fault(fault.at + rounds, undo, fault.target))


async def shrink(schedule: Schedule, fails: Callable[[Schedule], Awaitable[bool]]) -> Schedule:
    """A schedule that still fails, but passes if any incident is dropped or made instant.

    It tries several at a time, goes on with the first that fails, and cancels those that are then
    of no use. It tries none twice.
    """
    tries: dict[Schedule, asyncio.Future[bool]] = {}

    async def first_to_fail(schedules: list[Schedule]) -> Schedule | None:
        for each in schedules:
            if each not in tries:
                tries[each] = asyncio.ensure_future(fails(each))
        while True:
            if failed := [s for s in schedules if tries[s].done() and tries[s].result()]:
                return failed[0]
            if not (going := [tries[each] for each in schedules if not tries[each].done()]):
                return None
            await asyncio.wait(going, return_when=asyncio.FIRST_COMPLETED)

    try:
        while True:
            likely, others = _simpler(schedule)
            for each in tries.keys() - {*likely, *others}:
                if tries[each].cancel():
                    del tries[each]
            simpler = await first_to_fail(likely)
            if simpler is None and (simpler := await first_to_fail(others)) is None:
                return schedule
            schedule = simpler
    finally:
        for each_try in tries.values():
            each_try.cancel()


def _simpler(schedule: Schedule) -> tuple[list[Schedule], list[Schedule]]:
    """The likely ones, and the others. Most bugs need only the last incident before they show."""
    likely: list[Schedule] = [()]
    others: list[Schedule] = []
    if schedule:
        likely += (schedule[-1].instant,), schedule[-1:]
    for place, incident in enumerate(schedule):
        before, after = schedule[:place], schedule[place + 1 :]
        others += (incident,), (*before, *after), (*before, incident.instant, *after)
    return [s for s in likely if s != schedule], [s for s in others if s != schedule]
