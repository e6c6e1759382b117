"""Whether a run ends on the best arm, judged by what its machines command in its last rounds."""

from bisect import bisect
from collections.abc import Collection, Iterable

import numpy as np

from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.summary import Summary
from banditfleet_core.arrays import Flags, Ints


def ending_after(rounds: int, changes: Iterable[int]) -> int:
    """The round after which the ending begins: the last tenth, cut short at a change of means."""
    return max([rounds * 9 // 10, *(round for round in changes if round < rounds)])


def best_arms(plan: FleetPlan, faulty: Collection[str]) -> Flags:
    """By arm: whether it has the highest mean in the last round, for every machine that is honest.

    None has if those machines disagree, or have no choice. Nor does a trace that is replayed in
    order have true means for its last round.
    """
    agent, bandits = plan.agent, plan.bandits
    if len(agent.arms) == 1 or (plan.trace and plan.trace.course):
        return np.zeros(len(agent.arms), np.bool_)
    honest = [each for name, each in bandits.items() if name not in faulty] or bandits.values()
    sources = {id(each.rewards): each.rewards for each in honest}.values()
    means = np.array([each.means[bisect(each.starts, agent.rounds) - 1] for each in sources])
    return np.asarray((means == means.max(axis=1, keepdims=True)).all(axis=0))


def ends_on(arms: Flags, summary: Summary, before: Ints) -> bool:
    """Whether the machines that are left commanded one of `arms` more than any other arm.

    `before` has the commands up to the ending, by machine and arm. They do not count.
    """
    machines = summary.machines.values()
    commands = np.array([machine.commands for machine in machines]) - before
    by_arm = commands[[machine.status != "excluded" for machine in machines]].sum(axis=0)
    return bool(by_arm[arms].max() > by_arm[~arms].max(initial=0))
