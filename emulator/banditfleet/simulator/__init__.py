"""The fleet without a network, at compiled speed. Each seed's summary equals that of a real run."""

from collections.abc import Sequence
from threading import Event

from banditfleet.scenario import FleetPlan
from banditfleet.scenario.faults import SERVICES
from banditfleet.summary import Summary


def simulate_seeds(
    plan: FleetPlan,
    seeds: Sequence[int],
    threads: int | None = None,
    abandoned: Event | None = None,
) -> list[Summary]:
    """One summary for each seed.

    A compiled plan uses `threads` cores, or else all of them, and gives up once `abandoned` is set.
    """
    # Each path is imported only when taken: the first loads Numba, the second the whole agent.
    if is_compilable(plan):
        from banditfleet.simulator import fleet

        return fleet.simulate(plan, seeds, threads, abandoned)
    from banditfleet import socketless

    return [socketless.play(plan.with_seed(seed)) for seed in seeds]


def is_compilable(plan: FleetPlan) -> bool:
    """Users' classes, and machines that go silent, need the state machines."""
    silenced = any(f.do != "set-noise" and f.target not in SERVICES for f in plan.faults)
    return not (plan.classes or plan.agent.devices or silenced)
