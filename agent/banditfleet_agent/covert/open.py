"""`open` mode: the baseline that ignores the warden and pulls at every step."""

import numpy as np

from banditfleet_agent.covert.planner import proportions
from banditfleet_agent.covert.state import Record, copy_into, explore_or_follow, plan_is_due


def propose(record: Record, pulls: int, ties: int) -> float:
    """Set the record's mix to the proportions that maximise g, and return α = 1."""
    if plan_is_due(record, pulls):
        arms = len(record.counts)
        copy_into(record.plan, proportions(np.zeros((arms, arms)), 1.0, record.means))
    explore_or_follow(record, pulls, ties)
    return 1.0
