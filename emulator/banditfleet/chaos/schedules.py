"""Draws a schedule of faults from a seed, and shrinks one that fails. No I/O."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import get_args

from banditfleet.scenario.faults import SERVICES, VERBS, Fault
from banditfleet_agent.roster import longest_pause
from banditfleet_core.errors import InputError
from banditfleet_core.mqtt.impairment import Direction

MOST_INCIDENTS = 4
_MOST_ON_A_MACHINE = 3
_SERVICE_OUTAGES_S = (0.0, 0.2, 1.0)

_ON_SERVICES = [do for do, verb in VERBS.items() if verb.services]
_ON_MACHINES = [do for do, verb in VERBS.items() if verb.interrupts and not verb.needs]


@dataclass(frozen=True)
class Incident:
    """A fault and its end, which are only ever drawn or dropped together."""

    fault: Fault
    rounds: int = 0  # until it is undone

    @property
    def faults(self) -> list[Fault]:
        fault, undo = self.fault, self.fault.verb.undone_by
        if fault.on_service or not undo:
            return [fault]
        return [fault, Fault(fault.at + self.rounds, undo, fault.target)]

    def overlaps(self, other: "Incident") -> bool:
        start, theirs = self.fault.at, other.fault.at
        return start <= theirs + other.rounds and theirs <= start + self.rounds


Schedule = tuple[Incident, ...]


def faults_of(schedule: Schedule) -> list[Fault]:
    return sorted((f for incident in schedule for f in incident.faults), key=lambda fault: fault.at)


def describe(schedule: Schedule) -> str:
    def words(fault: Fault) -> str:
        lasting = f" for {fault.for_s:g} s" if fault.for_s else ""
        way = f" ({fault.direction})" if fault.direction else ""
        return f"{fault.do} {fault.target}{way} at {fault.at:,}{lasting}"

    return "; ".join(map(words, faults_of(schedule))) or "no faults"


def last_round(rounds: int, check_every: int) -> int:
    """The round by which all faults must end.

    A machine that keeps going silent is paused for some checks, and needs time to pull again.
    """
    quiet_rounds = (longest_pause(_MOST_ON_A_MACHINE) + 1) * check_every
    if rounds < quiet_rounds + check_every:
        raise InputError(
            f"In {rounds:,} rounds a machine has no time to come back from its faults. "
            f"Raise rounds to {quiet_rounds + check_every:,}, or lower exclusion.check_every."
        )
    return rounds - quiet_rounds


def draw(random: Random, machines: Sequence[str], programs: Sequence[str], last: int) -> Schedule:
    """Half of the incidents hit the user's programs, if any, and a quarter a service."""
    incidents: list[Incident] = []
    for _ in range(random.randint(1, MOST_INCIDENTS)):
        at = random.randint(1, last)
        targets = random.choice([SERVICES, machines, programs or machines, programs or machines])
        target = random.choice(targets)
        if targets is SERVICES:
            for_s = random.choice(_SERVICE_OUTAGES_S)
            new = Incident(Fault(at, random.choice(_ON_SERVICES), target, for_s))
        else:
            fault = Fault(at, random.choice(_ON_MACHINES), target)
            if fault.verb.takes == "direction":
                fault = replace(fault, direction=random.choice([None, *get_args(Direction)]))
            # Short outages, which end before the next check, are as likely as long ones.
            rounds = int((last - at + 1) ** random.random()) - 1
            new = Incident(fault, rounds if fault.verb.undone_by else 0)
        same = [incident for incident in incidents if incident.fault.target == target]
        if len(same) < _MOST_ON_A_MACHINE and not any(map(new.overlaps, same)):
            incidents.append(new)
    return tuple(incidents)


async def shrink(schedule: Schedule, fails: Callable[[Schedule], Awaitable[bool]]) -> Schedule:
    """A schedule that still fails, but passes if any incident is dropped or made instant."""
    passed = set()
    while True:
        for simpler in _simpler(schedule):
            if simpler not in passed and await fails(simpler):
                schedule = simpler
                break
            passed.add(simpler)
        else:
            return schedule


def _simpler(schedule: Schedule) -> Iterator[Schedule]:
    """The shortest first, since a failing run is slow, and most bugs need only one incident."""
    if len(schedule) > 1:
        yield from ((incident,) for incident in schedule)
    for place in range(len(schedule)):
        yield schedule[:place] + schedule[place + 1 :]
    for place, incident in enumerate(schedule):
        fault = incident.fault
        instant = Incident(replace(fault, for_s=0.0) if fault.on_service else fault)
        if instant != incident:
            yield (*schedule[:place], instant, *schedule[place + 1 :])
