"""A user's policy. As a file it has `index`, as a built-in one does, or else:

choose(policy, turn)                   the next command. `policy` holds the settings
update(policy, turn, command, reward)  optional: called after each pull that gave a reward
memory(run)                            optional: the length of `turn.memory`
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from banditfleet_core.errors import InputError
from banditfleet_core.policies import Run, exploration_of
from banditfleet_core.registry import UserSteps, switch
from banditfleet_core.streams import bits
from banditfleet_core.usercode import calling as usercode
from banditfleet_core.usercode.calling import ResultError, guarded
from banditfleet_core.usercode.loading import UserModules

MAX_MEMORY = 2_048  # so many numbers fit in a memo


class Turn(NamedTuple):
    """All that a policy knows at one pull. Its sequences have `len` and indexing."""

    counts: Any  # T, by command. It is read-only, like `sums`.
    sums: Any  # S
    key: int  # of a stream for this pull alone: draw at positions 0, 1, 2, …
    number: int  # of pulls before this one
    round: int
    memory: Any  # the machine's own numbers, all 0 at first


def turn_key(policy_key: int, number: int) -> int:
    return int(bits(policy_key, number) >> 1)


choose: Callable[..., int] = switch([], "choose", int)
update: Callable[..., int] = switch([], "update", int)


def is_fresh_start(counts: Any) -> bool:
    """Whether the record is empty, as after a second chance. The memory is then cleared too."""
    for count in counts:  # noqa: SIM110 (Numba compiles no generator)
        if count:
            return False
    return True


@dataclass(frozen=True)
class UserPolicy:
    """A file or a class, as a scenario names it. Its code runs only once `loaded` is read."""

    name: str
    modules: UserModules = field(compare=False)
    options: Mapping[str, Any]
    run: Run
    exploration: float | None = None
    has_index: bool = False

    @property
    def is_file(self) -> bool:
        return self.name.endswith(".py")

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "loaded"}

    @cached_property
    def loaded(self) -> "LoadedPolicy":
        steps = self.modules.load_file(self.name, _steps)
        module, taken = steps.module, ["exploration", *Run.__annotations__]
        run = Run(**vars(self.run), **usercode.settings(self.name, module, self.options, taken))
        exploration = self.exploration
        if exploration is None:
            exploration = guarded(f"{self.name}: exploration", exploration_of)(module, run)
        memory = guarded(f"{self.name}: memory", getattr(module, "memory", lambda run: 0))(run)
        if not (isinstance(memory, int) and 0 <= memory <= MAX_MEMORY):
            raise InputError(
                f"{self.name}: memory returned {memory!r:.60}; "
                f"it must be an integer from 0 to {MAX_MEMORY:,}"
            )
        params = SimpleNamespace(**vars(run), exploration=exploration)
        monotone = self.has_index and guarded(f"{self.name}: index", _is_monotone)(
            steps.checked["index"], float(exploration), run.rounds
        )
        return LoadedPolicy(steps, params, memory, monotone)


class LoadedPolicy(NamedTuple):
    steps: UserSteps
    params: SimpleNamespace
    memory: int
    monotone: bool  # whether it has a monotone index. If not, the step `choose` picks commands.


def _is_monotone(index: Callable[..., float], exploration: float, rounds: int) -> bool:
    """Whether, on a grid, the index never falls as the total grows nor rises as the count does."""
    count = 1
    while count <= rounds:
        more, last = count + 1 + count // 64, -math.inf
        for total in sorted({*(count * n / 8 for n in range(9)), 1.0, count - 1.0}):
            now = index(total, count, exploration)
            if now < last - 1e-10 or index(total, more, exploration) > now + 1e-10:
                return False
            last = now
        count = more
    return True


def _steps(name: str, module: ModuleType) -> UserSteps:
    """The file's functions, each wrapped in the check of its result."""
    own_choose: Any = getattr(module, "choose", None)
    own_index: Any = getattr(module, "index", None)
    own_update: Any = getattr(module, "update", None)

    def index(total: float, count: int, exploration: float) -> float:
        # The rule `wasteful` passes a total of count + 1 rewards, which may exceed the count.
        value = float(own_index(min(total, float(count)), count, exploration))
        if math.isnan(value):
            raise ResultError("returned NaN; it must return a number")
        return value

    def choose_by_index(policy: Any, turn: Turn) -> int:
        best, highest = 0, -math.inf
        for command in range(len(turn.counts)):
            count = turn.counts[command]
            value = index(turn.sums[command], count, policy.exploration) if count else math.inf
            if value > highest:
                best, highest = command, value
        return best

    def choose(policy: Any, turn: Turn) -> int:
        if len(turn.memory) and is_fresh_start(turn.counts):
            for place in range(len(turn.memory)):
                turn.memory[place] = 0.0
        command = own_choose(policy, turn)
        if not (0 <= command < len(turn.counts) and command == int(command)):
            raise ResultError("returned no command; it must return an integer from 0 to K − 1")
        return int(command)

    def update(policy: Any, turn: Turn, command: int, reward: float) -> int:
        own_update(policy, turn, command, reward)
        return 0

    if not own_choose:
        return UserSteps(name, module, {"index": index, "choose": choose_by_index})
    return UserSteps(name, module, {"choose": choose} | ({"update": update} if own_update else {}))
