"""Whether a fleet meets the premise of the calibrated rules' guarantee, and if not, what to set.

The agent cannot know, since it is never told who is faulty. The emulator knows the noises and the
means that it plays. It takes real devices and the machines of a trace to be honest.
"""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from banditfleet.scenario.faults import Fault
from banditfleet_agent.comparison.state import MOST_WITHOUT_A_PANEL, PANEL_SEATS
from banditfleet_agent.events import Event, Injected, PremiseBroken
from banditfleet_machines.noise import Noise, timeline

if TYPE_CHECKING:
    from banditfleet.tasks.fleet.scenario.plan import FleetPlan


def applies(plan: FleetPlan) -> bool:
    return plan.agent.exclusion.rules == "calibrated"


def breach(plan: FleetPlan, injected: Iterable[Fault] = ()) -> str | None:
    """The cause and the fix, or None if the premise holds for the whole run."""
    if not applies(plan):
        return None
    faulty = {id: noises for id, noises in _noises(plan, injected) if noises}
    liars = sum(any(noise.falsifies for noise in noises) for noises in faulty.values())
    honest = [id for id in plan.machines if id not in faulty]
    cause = _too_few_honest(plan, len(honest), liars) or _unlike_arms(plan, honest)
    return cause and f"The guarantee for honest machines does not hold, since {cause}."


def injections(events: Iterable[Event]) -> list[Fault]:
    return [
        Fault(event.round, "set-noise", event.machine, noise=Noise.model_validate(event.noise))
        for event in events
        if isinstance(event, Injected) and event.machine
    ]


def recorded_breach(events: Iterable[Event]) -> str | None:
    """The last word of a run's record on its premise."""
    return [None, *(event.text for event in events if isinstance(event, PremiseBroken))][-1]


def _noises(plan: FleetPlan, injected: Iterable[Fault]) -> Iterator[tuple[str, list[Noise]]]:
    """Every noise that each emulated machine ever has. Its evidence outlasts it."""
    added = defaultdict(list)
    for fault in injected:
        added[fault.target].append((fault.at, fault.noise or Noise()))
    for id, machine in plan.machines.items():
        if machine.bandit:
            stretches = timeline(sorted([*machine.bandit.noises, *added[id]], key=lambda n: n[0]))
            played = (noise for first, noise in stretches if first <= plan.agent.rounds)
            yield id, [noise for noise in played if noise.faulty]


def _too_few_honest(plan: FleetPlan, honest: int, liars: int) -> str | None:
    size, assumed = len(plan.machines), plan.agent.exclusion.honest
    if honest < assumed:
        stay = f"{honest:,} of {size:,} machines {'stays' if honest == 1 else 'stay'}"
        cause = f"{stay} honest and the rules count on {assumed:,}"
    elif not _withstands(size, assumed, liars):
        falsify = f"{liars:,} of {size:,} machines {'falsifies' if liars == 1 else 'falsify'}"
        cause = f"{falsify} rewards, enough to convict while the rules count on {assumed:,} honest"
    else:
        return None
    safe = [count for count in range(1, honest + 1) if _withstands(size, count, liars)]
    if not safe:
        return f"{cause}; no value of exclusion.honest covers that, so keep more machines honest"
    return f"{cause}; set exclusion.honest = {min(safe, key=lambda count: abs(count - assumed))}"


def _withstands(size: int, honest: int, liars: int) -> bool:
    """Whether the liars are too few to cause a verdict, if `honest` machines are honest."""
    return 2 * honest > size or liars < _trailing_peers(size, honest)


def _trailing_peers(size: int, honest: int) -> int:
    """The peers that `trailing` needs at the start of a run, if `honest` is no majority."""
    if size <= MOST_WITHOUT_A_PANEL:
        return honest
    return min(honest, max(2, honest * PANEL_SEATS // size))


def _unlike_arms(plan: FleetPlan, honest: Sequence[str]) -> str | None:
    exclusion = plan.agent.exclusion
    bandits = (plan.machines[id].bandit for id in honest)
    kinds = {id(bandit.rewards): bandit.rewards for bandit in bandits if bandit}.values()
    if plan.trace or len(kinds) < 2:
        return None
    by_arm = by_best = 0.0
    for start in {start for each in kinds for start in each.starts if start <= plan.agent.rounds}:
        means = np.array([each.means[bisect(each.starts, start) - 1] for each in kinds])
        by_arm = max(by_arm, round(float(np.ptp(means, axis=0).max()), 9))
        by_best = max(by_best, round(float(np.ptp(means.max(axis=1))), 9))
    if exclusion.same_arms and by_arm > exclusion.tolerance:
        alike = by_best <= exclusion.tolerance
        fix = "same_arms = false" if alike else f"tolerance = {by_arm}"
        return f"their means on one arm differ by {by_arm}; set exclusion.{fix}"
    if by_best > exclusion.tolerance:
        return f"their best arms differ by {by_best}; set exclusion.tolerance = {by_best}"
    return None
