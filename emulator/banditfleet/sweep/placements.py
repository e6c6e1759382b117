"""Which machines are faulty. The paper's universal regret (2) is the worst case over this."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from banditfleet.scenario import FleetPlan
from banditfleet.scenario.faults import SERVICES
from banditfleet_core.errors import InputError
from banditfleet_machines.noise import Noise

MAX_PLACEMENTS = 1_000

_Noises = tuple[tuple[int, Noise], ...]
_HONEST: _Noises = ((0, Noise()),)


def interchangeable(plan: FleetPlan) -> bool:
    """Whether the machines differ only in noise, so that every placement has the same regret."""
    outages = any(f.do != "set-noise" and f.target not in SERVICES for f in plan.faults)
    return plan.trace is None and not outages


def placements(plan: FleetPlan) -> list[FleetPlan]:
    """`plan`, and then each other way to deal its faulty machines' noises to the machines."""
    written = {id: m.bandit.noises for id, m in plan.machines.items() if m.bandit and m.faulty}
    kinds = list(Counter(written.values()).items())
    ways = math.perm(len(plan.machines), len(written))
    if ways > MAX_PLACEMENTS * math.prod(math.factorial(count) for _, count in kinds):
        hint = " These machines are alike, so without it the regret is the universal regret."
        raise InputError(
            f"--universal tries at most {MAX_PLACEMENTS:,} placements, and {len(written):,} faulty "
            f"machines among {len(plan.machines):,} have more."
            + (hint if interchangeable(plan) else " Use fewer machines or fewer kinds of noise.")
        )
    others = (deal for deal in _deals(plan.machine_ids, kinds) if deal != written)
    return [plan, *(_placed(plan, deal) for deal in others)]


def _deals(
    free: Sequence[str], kinds: Sequence[tuple[_Noises, int]]
) -> Iterator[dict[str, _Noises]]:
    if not kinds:
        yield {}
        return
    noises, count = kinds[0]
    for chosen in combinations(free, count):
        dealt = dict.fromkeys(chosen, noises)
        for rest in _deals([id for id in free if id not in dealt], kinds[1:]):
            yield dealt | rest


def _placed(plan: FleetPlan, deal: dict[str, _Noises]) -> FleetPlan:
    machines = {
        id: replace(machine, bandit=replace(machine.bandit, noises=deal.get(id, _HONEST)))
        if machine.bandit and (machine.faulty or id in deal)
        else machine
        for id, machine in plan.machines.items()
    }
    return replace(plan, machines=machines)
