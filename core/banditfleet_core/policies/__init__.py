"""The built-in policies, one file each. A file's name is the policy's name, and it has:

index(total, count, exploration)    a command's index after `count` ≥ 1 rewards that sum to `total`
exploration(run)                    optional: that number, from a `Run`. Left out, it is ln n
SETTINGS                            optional: its own keys under [policy], each a `Setting`

Machines use an index to pick commands, and the agent to see whether a command could have been
picked. So it must not fall as `total` grows, nor rise as `count` does. The simulator compiles it.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from heapq import heapify, heapreplace
from types import ModuleType, SimpleNamespace
from typing import Any

from banditfleet_core.protocol import MAX_ARMS
from banditfleet_core.registry import discover, settings_of, switch


class Run(SimpleNamespace):
    """What exploration may depend on. The policy's own settings are attributes too."""

    rounds: int
    machines: int
    arms: int
    delta: float
    lambda_: float
    alpha: float


POLICIES = discover(sys.modules[__name__])
POLICY_NUMBERS = {name: number for number, name in enumerate(POLICIES)}
POLICY_SETTINGS = settings_of(
    POLICIES, taken=["name", "options", "lambda", "exploration", *Run.__annotations__]
)

_index: Callable[[int, float, int, float], float] = switch(
    (p.index for p in POLICIES.values()), "index", float
)


def defaults(name: str) -> dict[str, Any]:
    """The defaults of a built-in policy's own settings. A user's policy has `options` instead."""
    settings = getattr(POLICIES.get(name), "SETTINGS", {})
    return {key: setting.example for key, setting in settings.items()}


def exploration(name: str, run: Run) -> float:
    """The one number that a policy's index needs besides the sum and the count."""
    return exploration_of(POLICIES[name], run)


def exploration_of(policy: ModuleType, run: Run) -> float:
    return float(policy.exploration(run) if "exploration" in vars(policy) else math.log(run.rounds))


def index(policy: int, exploration: float, total: float, count: int) -> float:
    """A command's index under the policy of that number. Untried, it is infinite."""
    return _index(policy, total, count, exploration) if count else math.inf


def commander(
    name: str | int, exploration: float
) -> Callable[[Sequence[int], Sequence[float]], Iterator[int]]:
    """A function from a machine's counts and reward sums to its commands, one after another.

    Add each command's reward to those lists before taking the next command. `name` is that of a
    built-in policy, or the number of a user's `UserSteps`.
    """
    policy = POLICY_NUMBERS[name] if isinstance(name, str) else name
    # From one request to the next, most indices stay as they are.
    index_of = lru_cache(2 * MAX_ARMS)(partial(index, policy, exploration))
    index_once_tried = POLICIES[name].index if isinstance(name, str) else partial(_index, policy)

    def commands(counts: Sequence[int], sums: Sequence[float]) -> Iterator[int]:
        """Algorithm 1, line 3: the highest index, and the first arm on a tie."""
        ranking = [(-each, arm) for arm, each in enumerate(map(index_of, sums, counts))]
        heapify(ranking)
        while True:
            command = ranking[0][1]
            yield command
            if count := counts[command]:
                value = index_once_tried(sums[command], count, exploration)
                heapreplace(ranking, (-value, command))

    return commands


def chooser(name: str | int, exploration: float) -> Callable[[Sequence[int], Sequence[float]], int]:
    """A function from a machine's counts and reward sums to its next command."""
    commands = commander(name, exploration)
    return lambda counts, sums: next(commands(counts, sums))
