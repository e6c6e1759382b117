"""One covert run, compiled from the very functions that the agent and the machine call."""

import numpy as np

from banditfleet.simulator.compiling import compiled
from banditfleet_agent.covert import (
    budgeted,
    divergence,
    ledger,
    paper,
    planner,
    settings,
    state,
    stopping,
    strategy,
)
from banditfleet_agent.covert import open as open_mode
from banditfleet_agent.covert.ledger import Ledger
from banditfleet_agent.covert.state import Keys, Record, Task
from banditfleet_core.arrays import Floats, Ints
from banditfleet_machines import gaussian

UNDECIDED, UNFINISHED = -1, -2

_SLICE = 10_000  # pulls between two chances to hear Ctrl-C


def _play(
    task: Task,
    keys: Keys,
    record: Record,
    account: Ledger,
    means: Floats,
    rewards: int,
    ends: Ints,
    timetable: Ints,
) -> tuple[int, Ledger]:
    """Go on for one slice. Return the best arm, UNDECIDED or UNFINISHED, and the ledger.

    Each pull is counted in `timetable`, by period and arm. `ends` has each period's last step.
    """
    period = 0
    for _ in range(_SLICE):
        account, arm = strategy.next_pull(task, keys, record, account)
        if arm == strategy.NO_PULL:
            return UNDECIDED, account
        while account.steps > ends[period]:
            period += 1
        timetable[period, arm] += 1
        state.observe(record, arm, gaussian.gaussian_reward(means[arm], rewards, account.pulls))
        evidence, threshold = strategy.weigh(task, record, account)
        if evidence > threshold:
            return int(np.argmax(record.means)), account
    return UNFINISHED, account


play = compiled(
    _play,
    *(budgeted, paper, open_mode, strategy, stopping),
    *(divergence, ledger, planner, settings, state, gaussian),
)
