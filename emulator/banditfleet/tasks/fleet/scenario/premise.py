"""Whether a fleet meets the premise of the calibrated rules' guarantee, and if not, what to set.

The agent cannot know, since it is never told who is faulty. The emulator knows the noises and the
means that it plays. It takes real devices and the machines of a trace to be honest.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from banditfleet.scenario.faults import Fault
from banditfleet_agent.comparison.state import MOST_WITHOUT_A_PANEL, PANEL_SEATS
from banditfleet_agent.events import Event, Injected, PremiseBroken
from banditfleet_agent.settings import AgentSettings
from banditfleet_machines.emulated import BanditSettings
from banditfleet_machines.noise import Noise, timeline


def applies(agent: AgentSettings) -> bool:
    return agent.exclusion.rules == "calibrated"


def breach(
    agent: AgentSettings,
    bandits: Mapping[str, BanditSettings],
    injected: Iterable[Fault],
    *,
    has_trace: bool,
) -> str | None:
    """The cause and the fix, or None if the premise holds for the whole run."""
    if not applies(agent):
        return None
    faulty = {id: noises for id, noises in _noises(agent, bandits, injected) if noises}
    liars = sum(any(noise.falsifies for noise in noises) for noises in faulty.values())
    cause = _too_few_honest(agent, len(agent.machines) - len(faulty), liars)
    if not (cause or has_trace):
        cause = _unlike_arms(agent, [each for id, each in bandits.items() if id not in faulty])
    return cause and f"The guarantee for honest machines does not hold, since {cause}."


def injections(events: Iterable[Event]) -> list[Fault]:
    """Each injected noise, as the `set-noise` fault that would have done the same."""
    return [
        Fault(event.round, "set-noise", event.machine, noise=Noise.model_validate(event.noise))
        for event in events
        if isinstance(event, Injected) and event.machine
    ]


def recorded_breach(events: Iterable[Event]) -> str | None:
    """The last breach that these events record, if any."""
    return [None, *(event.text for event in events if isinstance(event, PremiseBroken))][-1]


def _noises(
    agent: AgentSettings, bandits: Mapping[str, BanditSettings], injected: Iterable[Fault]
) -> Iterator[tuple[str, list[Noise]]]:
    """Each faulty noise that a machine ever has. One that has ended still leaves evidence."""
    added = defaultdict(list)
    for fault in injected:
        added[fault.target].append((fault.at, fault.noise or Noise()))
    for id, bandit in bandits.items():
        stretches = timeline(sorted([*bandit.noises, *added[id]], key=lambda n: n[0]))
        played = (noise for first, noise in stretches if first <= agent.rounds)
        yield id, [noise for noise in played if noise.faulty]


def _too_few_honest(agent: AgentSettings, honest: int, liars: int) -> str | None:
    size, assumed = len(agent.machines), agent.exclusion.honest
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


def _unlike_arms(agent: AgentSettings, honest: Sequence[BanditSettings]) -> str | None:
    exclusion = agent.exclusion
    kinds = {id(bandit.rewards): bandit.rewards for bandit in honest}.values()
    if len(kinds) < 2:
        return None
    by_arm = by_best = 0.0
    for start in {start for each in kinds for start in each.starts if start <= agent.rounds}:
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
